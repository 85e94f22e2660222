"""An archive gives the same answers on every layout."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from megatron_ptune import load
from tests.support.models import VOCAB_SIZE
from tests.support.processes import PTUNE, run, run_in_one_world, torchrun
from tests.support.runs import records, write_rows

ROWS = records(41, ["kind", "echo"])
LAYOUTS = {
    "tp": ["model.tensor_model_parallel_size=2"],
    "pp": ["model.pipeline_model_parallel_size=2"],
    "dp": ["model.data_parallel_size=auto"],
}
OPTIONS = {
    "greedy": {"max_batch_size": 1, "tokens_to_generate": 2},
    "overlapped": {"max_batch_size": 5, "inference_batch_times_seqlen_threshold": 4},
    "sampled": {"temperature": 2, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.3},
}
CHOICES = ["model.task_templates.0.choices=[fruit, animal, tool]"]
FLOAT32 = ["trainer.precision=32"]  # a GPU's default rounds too much for equal answers
MODELS = ["gpt2", "flan-t5", "deep-t5"]


@pytest.fixture(scope="module")
def gloomy(tiny, tmp_path_factory):
    """A backbone whose real logits are all negative, so that a padding id's zero would win."""
    folder = shutil.copytree(tiny("gpt2"), tmp_path_factory.mktemp("gloomy") / "backbone")
    weights = load_file(folder / "model.safetensors")
    weights["transformer.wte.weight"][:, 0] = -1
    weights["transformer.ln_f.bias"][0] = 50
    save_file(weights, folder / "model.safetensors")
    return [f"model.language_model_path={folder}"]


@pytest.fixture(scope="module")
def calls(tuned, gloomy, tmp_path_factory):
    """For each named call, its result in one process and on each rank of each layout."""
    folder = tmp_path_factory.mktemp("inference")
    data = write_rows(folder / "rows.jsonl", ROWS[:5])
    jobs = {"gloomy": ("generate", None, gloomy, [[row["text"] for row in ROWS[:8]]], {})}
    for model in MODELS:
        archive = str(tuned(model))
        for name, options in OPTIONS.items():
            # One at a time, all the rows make more than one exchange between replicas.
            rows = ROWS if (model, name) == ("gpt2", "greedy") else ROWS[:11]
            jobs[f"{model}-{name}"] = ("generate", archive, [], [rows], options)
        jobs[f"{model}-evaluate"] = ("evaluate", archive, CHOICES, [data], {})
    keys = ("call", "archive", "overrides", "arguments", "options")
    world = run_in_one_world(
        2,
        [
            dict(zip(keys, job, strict=True))
            | {"overrides": job[2] + FLOAT32 + sizes, "record": str(folder / f"{name}-{layout}")}
            for layout, sizes in LAYOUTS.items()
            for name, job in jobs.items()
        ],
    )
    assert world.returncode == 0, world.stderr

    def results(name, layout):
        call, archive, overrides, arguments, options = jobs[name]
        alone = getattr(load(archive, overrides + FLOAT32), call)(*arguments, **options)
        ranks = [json.loads((folder / f"{name}-{layout}.{rank}").read_text()) for rank in (0, 1)]
        assert ranks[0] == ranks[1]
        return json.loads(json.dumps(alone, default=asdict)), ranks[0]

    return results


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("model", MODELS)
def test_generation_equals_one_process(calls, model, options, layout):
    alone, split = calls(f"{model}-{options}", layout)
    assert split == alone


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", MODELS)
def test_evaluation_equals_one_process(calls, model, layout):
    alone, split = calls(f"{model}-evaluate", layout)
    for task in ("kind", "echo"):
        assert split["tasks"][task] == pytest.approx(alone["tasks"][task], rel=1e-4)


def test_the_best_token_may_be_in_either_shard_and_is_never_padding(calls):
    alone, split = calls("gloomy", "tp")
    assert split == alone
    tokens = [token for result in split for token in result["tokens"]]
    assert min(tokens) < VOCAB_SIZE // 2 < max(tokens) < VOCAB_SIZE


def test_the_launch_script_and_trainer_devices_write_the_same_file(tuned, tmp_path):
    data, archive = write_rows(tmp_path / "rows.jsonl", ROWS), str(tuned("flan-t5"))
    load(archive).predict(data, tmp_path / "alone.txt")
    commands = {
        "pp": [*torchrun(2), "launch/predict.py"],
        "dp": [*PTUNE, "predict", "trainer.devices=2"],
    }
    for layout, command in commands.items():
        output = str(tmp_path / f"{layout}.txt")
        result = run([*command, archive, data, "--output", output, *LAYOUTS[layout]])
        assert result.returncode == 0, result.stderr
        assert result.stderr.count("wrote 41 lines") == 1
        assert Path(output).read_bytes() == (tmp_path / "alone.txt").read_bytes()
