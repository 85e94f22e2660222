"""Prompts and adapters that share batches, beside each of them alone."""

import pytest

from megatron_ptune import load, train
from megatron_ptune.model.adapter_bank import AdapterBank
from tests.support.mixed_tasks import METHODS, ROWS, mixed_archive
from tests.support.runs import LORA, READING_TASKS, make_config, write_rows

OPTIONS = {"tokens_to_generate": 5, "compute_logprob": True}


@pytest.fixture(scope="module", params=["llama3", "flan-t5"])
def mixed(request, tiny, tmp_path_factory):
    """The archive of all tasks, and each row's answer from its task's own archive."""
    archive = mixed_archive(tmp_path_factory.mktemp("mixed"), tiny(request.param))
    alone = {task: load(archive.parent / task / "run") for task in METHODS}
    return archive, [alone[row["taskname"]].generate([row], **OPTIONS)[0] for row in ROWS]


def assert_same(found, expected):
    for ours, alone in zip(found, expected, strict=True):
        assert ours.tokens == alone.tokens
        assert ours.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


@pytest.mark.parametrize("batch_size", [1, 3, 16])
def test_a_mixed_batch_gives_each_task_its_own_answer(mixed, batch_size):
    archive, expected = mixed
    assert len({tuple(x.logprobs) for x in expected}) == len(ROWS)
    assert_same(load(archive).generate(ROWS, max_batch_size=batch_size, **OPTIONS), expected)


def stack_sizes(model):
    return {len(factor) for factor in model.predictor._registry.adapters._stack.values()}


def test_adapters_take_turns_on_a_device_that_holds_few(mixed, monkeypatch, tmp_path):
    archive, expected = mixed
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    loss = load(archive).evaluate(rows)["loss"]
    monkeypatch.setattr(AdapterBank, "_slots_that_fit", lambda *_: 2)
    model = load(archive)
    assert_same(model.generate(ROWS, max_batch_size=16, **OPTIONS), expected)
    assert model.evaluate(rows)["loss"] == pytest.approx(loss, rel=1e-5)
    assert stack_sizes(model) == {1 + 2}


def test_berts_adapters_take_turns_too(tiny, tmp_path, monkeypatch):
    archive = train(make_config(tmp_path, tiny("bert"), LORA, READING_TASKS))
    expected = load(archive).evaluate(tmp_path / "valid.jsonl")["tasks"]
    monkeypatch.setattr(AdapterBank, "_slots_that_fit", lambda *_: 1)
    model = load(archive)
    for task, scores in model.evaluate(tmp_path / "valid.jsonl")["tasks"].items():
        assert scores["loss"] == pytest.approx(expected[task]["loss"], rel=1e-5)
        assert scores.get("accuracy") == expected[task].get("accuracy")
    assert stack_sizes(model) == {1 + 1}


def test_rows_of_many_tasks_are_scored_together(mixed, tmp_path):
    archive, _ = mixed
    report = load(archive).evaluate(write_rows(tmp_path / "rows.jsonl", ROWS))
    for task in METHODS:
        own = write_rows(tmp_path / "own.jsonl", [x for x in ROWS if x["taskname"] == task])
        alone = load(archive.parent / task / "run").evaluate(own)
        assert report["tasks"][task]["loss"] == pytest.approx(alone["loss"], rel=1e-4)
