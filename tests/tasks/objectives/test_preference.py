"""Preferences: their rows, their reference, their scores, and resuming."""

import json
import math

import pytest
import torch

from megatron_ptune import UserError, load, train
from megatron_ptune.formats.storage.archive import read_archive
from megatron_ptune.inference.predict.predictor import Predictor
from tests.support.feedback import feedback_config, judged
from tests.support.models import load_reference
from tests.support.runs import (
    DEEP,
    DEEP_LORA,
    KEEP,
    LORA,
    TPMLP,
    make_config,
    make_plan,
    make_train_step,
    read_metrics,
    records,
    results,
    run_folder,
    write_rows,
)
from tests.support.tokenizers import WORDS
from tests.support.worker import train_until

LONG = {"trainer.max_steps": 40, "model.optim.lr": 0.02, "exp_manager.report_rows": 50}


def logprob(model, row, ids):
    """transformers' log-probability of an answer after a row's input, without virtual tokens."""
    start = row.decoder_ids[: row.answer_start]
    text = torch.tensor([[*start[start >= 0], *ids]], dtype=torch.int64)
    if row.encoder_ids is None:
        logits = model(text).logits
    else:
        source = torch.tensor(row.encoder_ids[row.encoder_ids >= 0], dtype=torch.int64)
        logits = model(source[None], decoder_input_ids=text).logits
    logprobs = logits[0, :-1].log_softmax(1).gather(1, text[0, 1:, None])
    return logprobs[-len(ids) :].sum().item()


@pytest.mark.parametrize("name", ["gpt2", "flan-t5", "qwen3_5"])
@pytest.mark.parametrize("method", [LORA, DEEP], ids=["lora", "deep"])
def test_the_start_is_the_bare_backbone_as_transformers_has_it(tiny, tmp_path, name, method):
    config = feedback_config(tmp_path, tiny(name), "pairs", method | {"exp_manager.report_rows": 9})
    train(config)
    model, rows = load_reference(tiny(name)), make_plan(config).data.validation.rows
    margins = [
        logprob(model, x, x.continuations[0].ids) - logprob(model, x, x.continuations[1].ids)
        for x in rows
    ]
    (standing,) = json.loads((run_folder(config) / "standings.json").read_text())["standings"]
    (start,) = standing["baselines"]
    assert start["score"] == pytest.approx(sum(x > 0 for x in margins) / len(rows))
    mean = f"margin {sum(margins) / len(rows):.1f} to"
    assert mean in (run_folder(config) / "report.html").read_text()
    if method is LORA:
        assert read_metrics(config, "train_loss")[0] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("name", ["llama3", "flan-t5"])
def test_a_pairs_input_is_computed_once(tiny, tmp_path, name):
    plan, step = make_train_step(feedback_config(tmp_path, tiny(name), "pairs", LORA))
    row = plan.data.training.rows[0]
    batch = step.runner.pack({0: row}).microbatch
    if batch.encoder is None:
        assert len(batch.decoder.ids) <= len(row) < 2 * row.answer_start
    else:
        assert len(batch.encoder.ids) == len(row.encoder_ids)


@pytest.mark.parametrize("kind", ["pairs", "marks"])
@pytest.mark.parametrize(("name", "method"), [("llama3", LORA), ("flan-t5", LORA), ("gpt2", DEEP)])
def test_good_answers_gain_on_bad_ones(tiny, tmp_path, kind, name, method):
    changes = method | LONG | {"model.data.validation_ds": [str(tmp_path / "train.jsonl")]}
    config = feedback_config(tmp_path, tiny(name), kind, changes)
    archive = train(config)
    (scores,) = [x for x in read_metrics(config) if "val_loss" in x][-1:]
    assert scores["val_reward_accuracy"] > 0.8
    assert load(archive).evaluate(tmp_path / "train.jsonl")["loss"] == pytest.approx(
        read_archive(archive).tasks["kind"].tuning.validation["val_loss"], rel=1e-3
    )


@pytest.mark.parametrize("kind", ["pairs", "marks"])
def test_resuming_is_exact_and_finds_the_reference_cached(tiny, tmp_path, monkeypatch, kind):
    changes = DEEP_LORA | {"trainer.max_steps": 6, f"{KEEP}.monitor": "val_reward_accuracy"}
    whole, broken = (feedback_config(tmp_path / x, tiny("gpt2"), kind, changes) for x in "ab")
    train(whole)
    scored, score = [], Predictor.score
    monkeypatch.setattr(Predictor, "score", lambda *x: scored.extend(x[1]) or score(*x))
    train_until(broken, 2)
    assert not scored
    train(broken)
    assert results(broken) == results(whole)


@pytest.mark.parametrize("method", [{}, DEEP, LORA, TPMLP])
def test_a_continued_task_is_its_own_reference(tiny, tmp_path, caplog, method):
    parent = train(make_config(tmp_path, tiny("gpt2"), method | {"model.p_tuning.dropout": 0}))
    rows = [
        {"text": x["text"], "chosen": x["label"], "rejected": x["wrong"]}
        for x in judged(records(30), "pairs")
    ]
    settings = {"trainer.max_steps": 2, "trainer.precision": 32}
    child = train(None, settings, parent=parent, data=rows, output=tmp_path / "v2")
    first = json.loads(child.with_name("metrics.jsonl").read_text().partition("\n")[0])
    assert first["train_loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert "for the parent" in caplog.text

    held = {row["text"] for row in records(5, skip=11)}
    grandchild = train(None, settings, parent=child, data=rows, output=tmp_path / "v3")
    for run in (child, grandchild):
        training = make_plan(str(run.with_name("config.yaml"))).data.training
        assert not held & {example.record.fields["text"] for example in training}


@pytest.mark.parametrize(
    ("keys", "share"),
    [({}, 0.25), ({"choices": [*WORDS]}, 1), ({"choices": [*WORDS], "sft_weight": 0}, 0.25)],
)
def test_the_usual_rate_needs_choices_and_the_supervised_term(tiny, tmp_path, keys, share):
    changes = LORA | {"model.optim.lr": None, "trainer.max_steps": 1}
    usual = make_config(tmp_path / "a", tiny("gpt2"), changes)
    ours = feedback_config(tmp_path / "b", tiny("gpt2"), "marks", changes, **keys)
    for config in (usual, ours):
        train(config)
    assert read_metrics(ours, "lr") == pytest.approx(
        [share * x for x in read_metrics(usual, "lr")], rel=0.05
    )


def test_only_good_answers_have_a_supervised_term(tiny, tmp_path):
    losses = {}
    for weight in (0, 2):
        config = feedback_config(
            tmp_path / str(weight), tiny("gpt2"), "marks", LORA, sft_weight=weight
        )
        plan, step = make_train_step(config)
        rows = list(plan.data.training.rows)[:4]
        losses[weight] = step.runner.backward(rows, step.table(step=1).as_leaves()).item()
    good = [(x, x.continuations[0].ids) for x in rows if x.continuations[0].reward]
    model = load_reference(tiny("gpt2"))
    expected = -2 * sum(logprob(model, row, ids) / len(ids) for row, ids in good) / len(rows)
    assert 0 < len(good) < len(rows)
    assert losses[2] - losses[0] == pytest.approx(expected, rel=1e-4)


def test_both_answers_follow_the_same_cut_input(tiny, tmp_path):
    changes = {"model.data.max_seq_length": 40}
    config = feedback_config(tmp_path, tiny("gpt2"), "pairs", changes, truncate_field="text")
    write_rows(tmp_path / "train.jsonl", [{"text": "plum " * 50, "label": "a", "wrong": "b " * 9}])
    (row,) = make_plan(config).data.training.rows
    assert row.truncated
    assert row.answer_start + max(len(x.ids) for x in row.continuations) == 40


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("pairs", {"rejected_field": None}, "give it for pairs, or else label_field"),
        ("pairs", {"label_field": "good"}, "give it for pairs, or else label_field"),
        ("pairs", {"rejected_field": "label"}, "a field that the task reads"),
        ("pairs", {"desirable_weight": 2}, "needs a label_field"),
        ("pairs", {"answer_only_loss": False}, "always true for preference"),
        ("pairs", {"rejected_field": "worse"}, "line 1: has no field 'worse'"),
        ("marks", {"label_field": "word"}, "line 1: the field 'word' is .* Give true"),
    ],
)
def test_a_mistake_is_named(tiny, tmp_path, kind, keys, message):
    with pytest.raises(UserError, match=message):
        make_plan(feedback_config(tmp_path, tiny("gpt2"), kind, **keys))
