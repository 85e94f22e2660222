"""Small configs and data, and ways to look inside a run."""

import json
from pathlib import Path

import torch
from omegaconf import OmegaConf

from megatron_ptune.formats.storage.archive import read_archive
from megatron_ptune.formats.storage.checkpoint import CheckpointStore
from megatron_ptune.formats.storage.shards import encode_arrays
from megatron_ptune.parallel.world import join_world
from megatron_ptune.training.build import build_train_step
from megatron_ptune.training.plan.job import read_job
from megatron_ptune.training.plan.planner import open_job, plan_run
from megatron_ptune.utils.nested import flattened
from tests.support.tokenizers import FRAMES, WORDS

KIND_TASK = {
    "taskname": "kind",
    "prompt_template": "<|VIRTUAL_PROMPT_0|>Text: {text} Kind: {label}",
    "total_virtual_tokens": 4,
    "answer_field": "label",
}
ECHO_TASK = {
    "taskname": "echo",
    "prompt_template": "Say <|VIRTUAL_PROMPT_0|>{text}<|VIRTUAL_PROMPT_1|> again: {word}",
    "virtual_token_splits": [2, 3],
    "answer_field": "word",
}
CHAT_TASK = {
    "taskname": "kind",
    "user": "{text} {word}",
    "total_virtual_tokens": 4,
    "answer_field": "label",
}

TPMLP = {
    "model.virtual_prompt_style": "p-tuning",
    "model.p_tuning": {"encoder_type": "tpmlp", "dropout": 0.2, "init_std": 0.2},
    "model.optim.lr": 0.01,
}
DEEP = {"model.virtual_prompt_style": "deep-prompt-tuning"}
LORA = {"model.virtual_prompt_style": "no-prompts", "model.lora": {"rank": 3}}
DEEP_LORA = LORA | DEEP
DEEP_TASKS = [
    KIND_TASK,
    {
        "taskname": "echo",
        "prompt_template": "Say {text} again: {word}",
        "total_virtual_tokens": 3,
        "answer_field": "word",
    },
]
WINDOW_TASKS = [
    KIND_TASK | {"visible_beyond_window": True},
    DEEP_TASKS[1] | {"visible_beyond_window": False},
]
READING_TASKS = [
    {
        "taskname": "kind",
        "objective": "classification",
        "prompt_template": "<|VIRTUAL_PROMPT_0|>{text}",
    }
    | {"total_virtual_tokens": 4, "answer_field": "label", "choices": list(WORDS)},
    {
        "taskname": "tags",
        "objective": "token-classification",
        "prompt_template": "<|VIRTUAL_PROMPT_0|>{words}",
    }
    | {"total_virtual_tokens": 3, "answer_field": "tags"}
    | {"choices": ["O", *(f"{role}-{kind}" for kind in WORDS for role in "BI")]},
    {"taskname": "find", "objective": "retrieval", "total_virtual_tokens": 2},
]
KEEP = "exp_manager.checkpoint_callback_params"


def records(count, tasks=("kind",), skip=0):
    words = [(word, kind) for kind, members in WORDS.items() for word in members]
    rows = []
    for index in range(skip, skip + count):
        word, kind = words[index * 7 % len(words)]
        text = FRAMES[index % len(FRAMES)].format(word)
        task = tasks[index % len(tasks)]
        rows.append({"taskname": task, "text": text, "label": kind, "word": word})
        if task == "tags":
            rows[-1]["words"] = ["my", *word.split(), "is", "old"]
            rows[-1]["tags"] = ["O", f"B-{kind}", *[f"I-{kind}"] * word.count(" "), "O", "O"]
        elif task == "find":
            others = [other for other, _ in words if other != word][index % 3 :][: 1 + index % 4]
            rows[-1] |= {"query": text, "pos_doc": f"the {word}", "neg_doc": others}
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def make_config(folder, backbone, changes=None, tasks=(KIND_TASK,)):
    """Three steps of 4 rows out of 11, with 5 validation rows. `changes` has dotted keys."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [task["taskname"] for task in tasks]
    config = OmegaConf.create(
        {
            "trainer": {"max_steps": 3, "precision": 32, "accelerator": "cpu"},
            "exp_manager": {"explicit_log_dir": str(folder / "run"), "report_rows": 0},
            "model": {
                "language_model_path": str(backbone),
                "matmul": "torch",
                "global_batch_size": 4,
                "task_templates": list(tasks),
                "data": {
                    "train_ds": [write_rows(folder / "train.jsonl", records(11, names))],
                    "validation_ds": [write_rows(folder / "valid.jsonl", records(5, names, 11))],
                },
            },
        }
    )
    for key, value in (changes or {}).items():
        OmegaConf.update(config, key, value)
    return OmegaConf.to_container(config)


def write_config(folder, config):
    OmegaConf.save(config, folder / "config.yaml")
    return str(folder / "config.yaml")


def run_folder(config):
    return Path(config["exp_manager"]["explicit_log_dir"])


def read_metrics(config, key=None):
    """The lines of a run's metrics.jsonl; with a key, its values in the lines that have it."""
    lines = [json.loads(x) for x in (run_folder(config) / "metrics.jsonl").read_text().splitlines()]
    return lines if key is None else [line[key] for line in lines if key in line]


def results(config):
    """All that a run computed: its metrics less timings and paths, and its stored prompts."""
    lines = [line | {"step_seconds": None, "skipped_rows": None} for line in read_metrics(config)]
    tasks = read_archive(run_folder(config)).tasks
    return lines, {name: encode_arrays(task.arrays) for name, task in tasks.items()}


def numbers_in(scores):
    """Nested scores in the form that `pytest.approx` takes."""
    return {key: x for key, x in flattened(scores).items() if x is not None}


def read_status(config):
    return json.loads((run_folder(config) / "status.json").read_text())


def saved_steps(config):
    return CheckpointStore(run_folder(config) / "checkpoints").steps()


def contents(folder):
    """Every file under a folder but the lock, to show that nothing in it has changed."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def make_plan(config):
    job = read_job(config)
    return plan_run(job, *open_job(job))


def make_train_step(config):
    plan = make_plan(config)
    world = join_world(plan.placement)
    return plan, build_train_step(plan, world)[0]


def loss_and_gradient(train_step, rows, micro_rows=None, loss_scale=1.0):
    """The gradient of all tasks' vectors, or keys and values, one after another."""
    prompts = train_step.table(step=1).as_leaves()
    batch = train_step.runner.prepare(rows, micro_rows or len(rows))
    loss = train_step.runner.backward(batch, prompts, loss_scale)
    gradients = gradients_of(prompts.only(lambda bundle: bundle.spec.rate_group == "prompt"))
    return loss.item(), torch.cat([x for parts in gradients.values() for x in parts.values()])


def gradients_of(leaves):
    return leaves.with_tensors([x.grad for x in leaves.tensors])


def vectors_of(table):
    return {task: torch.tensor(prompt["embeddings"]) for task, prompt in table.finished().items()}


def held_weights(stage):
    matrices = [stage.head_matrix, *(getattr(module, "matrix", None) for module in stage.modules())]
    plain = [weight for weight in stage.parameters() if not weight.is_meta]
    return plain + [matrix.dense() for matrix in matrices if matrix is not None]


def relative_error(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()
