"""BERT's objectives, against transformers' model and tokenizer and plain PyTorch."""

import csv
import json

import pytest
import torch
import torch.nn.functional as F
import transformers

from megatron_ptune import UserError, load, train
from megatron_ptune.formats.storage.archive import read_archive
from tests.support.oracles import TOLERANCE
from tests.support.processes import exit_status
from tests.support.runs import (
    DEEP,
    KIND_TASK,
    READING_TASKS,
    gradients_of,
    make_config,
    make_plan,
    make_train_step,
    read_metrics,
    records,
    relative_error,
    write_config,
    write_rows,
)

CLASSES, TAGS, FIND = READING_TASKS
NAMES = [task["taskname"] for task in READING_TASKS]


def reference_states(model, ids, prompt):
    """At every position. A deep prompt's keys and values replace those of its positions."""
    words, hooks = model.get_input_embeddings().weight, []
    for number, layer in enumerate(() if "embeddings" in prompt else model.encoder.layer):
        for side, module in enumerate((layer.attention.self.key, layer.attention.self.value)):
            virtual = prompt[f"keys_values_{number}"][None, :, side].flatten(2)
            hooks.append(
                module.register_forward_hook(
                    lambda _, __, x, new=virtual: torch.cat([new, x[:, new.shape[1] :]], 1)
                )
            )
    vectors = [words[x] if x >= 0 else prompt.get("embeddings", words)[~x] for x in ids.tolist()]
    states = model(inputs_embeds=torch.stack(vectors)[None]).last_hidden_state[0]
    for hook in hooks:
        hook.remove()
    return states


@pytest.mark.parametrize("micro_rows", [1, 11])
@pytest.mark.parametrize(("name", "changes"), [("bert", {}), ("bert", DEEP), ("roberta", {})])
def test_loss_and_gradient_equal_one_plain_pass(tiny, tmp_path, name, changes, micro_rows):
    plan, train_step = make_train_step(make_config(tmp_path, tiny(name), changes, READING_TASKS))
    rows, model = plan.data.training.rows, transformers.AutoModel.from_pretrained(tiny(name)).eval()
    batch = train_step.runner.prepare(rows, micro_rows)
    train_step.run(batch, 1, train_step.peak_lr)  # so that the heads are not zero
    prompts, ours = (train_step.table(step=1).as_leaves() for _ in range(2))
    losses, embedded = [], []
    for row in rows:
        parts, texts = (
            prompts[row.task],
            torch.tensor(row.encoder_ids).split(row.labels.text_lengths),
        )
        states = [reference_states(model, ids, parts) for ids in texts]
        means = torch.stack([x[ids >= 0].mean(0) for x, ids in zip(states, texts, strict=True)])
        if row.task == "find":
            embedded.append(F.normalize(means))
            continue
        read = states[0][list(row.labels.word_positions)] if row.task == "tags" else means
        classes = READING_TASKS[NAMES.index(row.task)]["choices"]
        labels = torch.tensor([classes.index(label) for label in row.labels.names])
        losses += F.cross_entropy(
            read @ parts["head_weight"].T + parts["head_bias"], labels, reduction="none"
        )
    for number, vectors in enumerate(embedded):
        documents = torch.stack([*(other[1] for other in embedded), *vectors[2:]])
        losses.append(F.cross_entropy(20 * documents @ vectors[0], torch.tensor(number)))
    expected = torch.stack(losses).mean()
    expected.backward()
    loss = train_step.runner.backward(train_step.runner.prepare(rows, micro_rows), ours)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for task, parts in gradients_of(ours).items():
        for key, x in parts.items():
            assert relative_error(x, gradients_of(prompts)[task][key]) < 1e-4, (task, key)


def test_an_archive_predicts_and_evaluates_all_three(tiny, tmp_path):
    config = make_config(
        tmp_path,
        tiny("bert"),
        {"trainer.max_steps": 30, "exp_manager.report_rows": 2},
        READING_TASKS,
    )
    model = load(archive := train(config))
    assert read_archive(archive).backbone.config["model_type"] == "bert"
    losses = read_metrics(config, "train_loss")
    assert sum(losses[-5:]) < sum(losses[:5])

    rows = records(12, NAMES)
    model.predict(data := write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out.jsonl")
    lines = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    scores = model.evaluate(data)["tasks"]
    assert scores["kind"]["accuracy"] == sum(x["prediction"] == x["label"] for x in lines[::3]) / 4
    assert sum(lines[0]["probabilities"].values()) == pytest.approx(1)
    assert all(len(x["prediction"].split()) == len(x["words"]) for x in lines[1::3])
    assert "entity_f1" in scores["tags"]
    ranks = []
    for line in lines[2::3]:
        documents = [{"document": text} for text in (line["pos_doc"], *line["neg_doc"])]
        vectors = torch.tensor([x.embedding for x in model.generate(documents, task="find")])
        similarities = vectors @ torch.tensor(line["embedding"])
        ranks.append(1 + (similarities > similarities[0]).sum().item())
    assert scores["find"]["mrr"] == pytest.approx(sum(1 / rank for rank in ranks) / 4)
    assert scores["find"]["recall_at_1"] == ranks.count(1) / 4


@pytest.mark.parametrize(
    ("backbone", "task", "row", "message"),
    [
        ("bert", KIND_TASK, {}, "must be classification, .*, retrieval or token-classification"),
        ("gpt2", CLASSES, {}, "must be distillation, generation, preference or reward"),
        (
            "bert",
            CLASSES,
            {"label": "stone"},
            "valid.jsonl, line 1: the answer 'stone' is not among",
        ),
        ("bert", TAGS, {"tags": ["O"]}, "line 1: has 4 words and 1 tag"),
        ("bert", TAGS, {"words": []}, "line 1: has no word"),
        ("bert", FIND, {"neg_doc": [None]}, "line 1: the field 'neg_doc' is null"),
        ("bert", FIND, {"neg_doc": [" "]}, "line 1: has no neg_doc"),
        ("bert", FIND | {"validation_metric": "bleu"}, {}, "should be one of: mrr"),
    ],
)
def test_a_mistake_is_named(tiny, tmp_path, backbone, task, row, message):
    config = make_config(tmp_path, tiny(backbone), tasks=[task])
    write_rows(tmp_path / "valid.jsonl", [records(1, [task["taskname"]])[0] | row])
    with pytest.raises(UserError, match=message):
        make_plan(config)


def test_check_shows_the_rows(tiny, tmp_path, capsys):
    path = write_config(tmp_path, make_config(tmp_path, tiny("bert"), tasks=READING_TASKS))
    assert exit_status("check", "--config", path) == 0
    assert "[CLS][4 virtual] i saw the apple today. [SEP]\n    «fruit»" in capsys.readouterr().out


def test_lists_in_a_table_are_lists(tiny, tmp_path):
    config = make_config(tmp_path, tiny("bert"), tasks=[TAGS, FIND])
    expected, rows = make_plan(config).digests, records(11, ["tags", "find"])
    with (tmp_path / "train.csv").open("w") as file:
        writer = csv.DictWriter(file, list(rows[0] | rows[1]))
        writer.writeheader()
        writer.writerows(rows)
    config["model"]["data"]["train_ds"] = str(tmp_path / "train.csv")
    assert make_plan(config).digests == expected


def test_a_pairs_states_equal_transformers(tiny, tmp_path):
    """The second text has BERT's second token type."""
    template = {
        "prompt_template": "<|VIRTUAL_PROMPT_0|>{text}[SEP]{word}",
        "total_virtual_tokens": 0,
    }
    config = make_config(tmp_path, tiny("bert"), tasks=[READING_TASKS[0] | template])
    plan, train_step = make_train_step(config)
    examples, runner = plan.data.training, train_step.runner
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("bert"))
    model = transformers.AutoModel.from_pretrained(tiny("bert")).eval()
    pairs = [tokenizer(*x.record.fields.values(), return_tensors="pt") for x in examples]
    with torch.no_grad():
        ours = runner.model.stage(runner.pack(dict(enumerate(examples.rows))).microbatch, None, {})
        theirs = torch.cat([model(**pair)[0][0] for pair in pairs])
    assert relative_error(ours, theirs) < TOLERANCE
