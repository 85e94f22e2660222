"""Rows with a common start meet in a batch, and it is computed once, with the same results."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ptune import UserError, train
from megatron_ptune.data import shared_starts
from megatron_ptune.utils.prefixes import common_length
from tests.support.passages import passage_rows, with_passages
from tests.support.runs import (
    DEEP,
    DEEP_LORA,
    KIND_TASK,
    make_config,
    make_plan,
    make_train_step,
    relative_error,
    results,
    write_rows,
)
from tests.support.worker import train_until

BATCH = {"model.global_batch_size": 8}


def loss_and_gradients(config, micro_rows):
    plan, step = make_train_step(config)
    rows = [*plan.data.training.rows, plan.data.training.rows[0]]
    batch = step.runner.prepare(rows, micro_rows)
    loss = step.measure(batch, 1, lambda: False)[0].item()
    gradients = torch.cat([x.grad.flatten() for x in step.table.parameters()])
    return loss, gradients, sum(len(x.microbatch.decoder.ids) for x in batch.microbatches)


@pytest.mark.parametrize(
    ("name", "changes", "task", "micro_rows"),
    [
        ("gpt2", {}, {}, 13),
        ("gpt2", {}, {"answer_only_loss": False}, 13),
        ("llama3", DEEP_LORA, {}, 5),
        ("mistral", DEEP, {"visible_beyond_window": True}, 13),
        ("gemma2", DEEP, {}, 13),
        ("phi3", DEEP, {}, 13),
        ("qwen3_5", DEEP_LORA, {}, 13),
        ("qwen3_5", DEEP_LORA, {}, 4),
    ],
)
def test_loss_and_gradient_equal_the_unshared(tiny, tmp_path, name, changes, task, micro_rows):
    def measured(shares):
        settings = changes | {"model.share_prefix": shares}
        config = with_passages(make_config(tmp_path, tiny(name), settings, [KIND_TASK | task]))
        return loss_and_gradients(config, micro_rows)

    (loss, gradients, tokens), (wanted_loss, wanted_gradients, all_tokens) = map(measured, (1, 0))
    assert loss == pytest.approx(wanted_loss, rel=1e-5)
    assert relative_error(gradients, wanted_gradients) < 1e-4
    assert tokens < 0.55 * all_tokens


def passages_by_batch(tiny, tmp_path, name="gpt2", **changes):
    config = make_config(tmp_path, tiny(name), BATCH | changes)
    write_rows(tmp_path / "train.jsonl", passage_rows(6, 4))
    sampler = make_plan(config).data.sampler
    return [{row % 6 for row in sampler.batch(consumed)} for consumed in range(0, 48, 8)]


def test_a_passages_questions_meet_in_a_batch(tiny, tmp_path):
    batches = passages_by_batch(tiny, tmp_path)
    assert set(map(len, batches)) == {2}
    assert batches[:3] != batches[3:]


@pytest.mark.parametrize(("name", "changes"), [("t5", {}), ("gpt2", {"model.data.group_size": 1})])
def test_rows_that_are_not_grouped_are_shuffled_singly(tiny, tmp_path, name, changes):
    assert min(map(len, passages_by_batch(tiny, tmp_path, name, **changes))) > 2


def test_rows_with_nothing_long_in_common_keep_their_order(tiny, tmp_path):
    grouped, single = (
        make_plan(make_config(tmp_path, tiny("gpt2"), {"model.data.group_size": x})).data.sampler
        for x in (4, 1)
    )
    assert [grouped.batch(x) for x in range(20)] == [single.batch(x) for x in range(20)]


def test_answers_to_the_same_input_are_not_grouped(tiny, tmp_path):
    config = make_config(tmp_path, tiny("gpt2"), BATCH)
    write_rows(tmp_path / "train.jsonl", [passage_rows(1, 1)[0], *passage_rows(1, 1, skip=1) * 4])
    assert make_plan(config).data.sampler.families is None


def test_a_run_resumes_exactly_and_keeps_its_groups(tiny, tmp_path):
    changes = BATCH | {"trainer.max_steps": 5}
    whole, broken = (with_passages(make_config(tmp_path / x, tiny("gpt2"), changes)) for x in "ab")
    train(whole)
    train_until(broken, 2)
    with pytest.raises(UserError, match="group_size was 4 and is now 2"):
        train(broken, ["model.data.group_size=2"])
    train(broken)
    assert results(broken) == results(whole)


@settings(max_examples=15, deadline=None)
@given(st.lists(st.lists(st.sampled_from(["the", "the " * 20, "my"]), max_size=3), min_size=1))
def test_the_files_rows_are_sorted_by_their_tokens(tiny, tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("sorted")
    config = make_config(
        folder, tiny("gpt2"), {"model.data.train_ds": [str(folder / "rows.jsonl")]}
    )
    write_rows(folder / "rows.jsonl", [{"text": " ".join(["a", *x]), "label": "a"} for x in texts])
    examples = make_plan(config).data.training
    order, shared = shared_starts._sorted_by_start(examples, 0)
    ids = [examples[number].row.decoder_ids for number in order]
    assert sorted(order) == list(range(len(texts)))
    for place in range(1, len(ids)):
        assert shared[place] == common_length(ids[place - 1 : place + 1])
        assert shared[place] == max(common_length([x, ids[place]]) for x in ids[:place])


def test_a_large_family_is_divided_where_its_rows_share_still_more():
    """Six rows have a system text of 100 tokens, and two pairs of them also a passage."""
    lengths, shared = np.full(7, 200), np.array([0, 190, 100, 100, 190, 100, 0])
    assert list(shared_starts._nested_families(lengths, shared, 0, 6)) == [slice(0, 6)]
    nested = list(shared_starts._nested_families(lengths, shared, 0, 4))
    assert nested == [slice(0, 6), slice(0, 2), slice(3, 5)]
