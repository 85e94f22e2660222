"""The estimate beside a real step's tensors. `make bench` sets it beside a process's memory."""

import pytest

from megatron_ptune.training.check import memory
from megatron_ptune.training.check.memory import estimate_memory
from megatron_ptune.training.check.peak_microbatch import peak_microbatch
from tests.support.allocations import long_rows_config, peak_of_a_step, write_long_model
from tests.support.runs import (
    DEEP,
    ECHO_TASK,
    KIND_TASK,
    make_config,
    make_plan,
    make_train_step,
    records,
    write_rows,
)

GRANULARITY = "model.activations_checkpoint_granularity"


@pytest.mark.parametrize(
    ("name", "rows", "words", "virtual_tokens", "changes"),
    [
        ("gpt2", 64, 10, 4, {}),
        ("llama3", 64, 10, 500, {}),
        ("llama3", 64, 10, 500, DEEP),
        ("qwen3", 1, 2000, 4, {}),
        ("llama3", 8, 200, 4, {GRANULARITY: "full"}),
        ("llama3", 8, 200, 4, {GRANULARITY: "selective"}),
        ("flan-t5", 64, 10, 4, {}),
        ("flan-t5", 1, 1000, 4, {}),
    ],
)
def test_it_is_within_a_quarter(tmp_path, monkeypatch, name, rows, words, virtual_tokens, changes):
    monkeypatch.setattr(memory, "_WITH_HOLES", 1)  # only tensors are counted
    backbone = write_long_model(tmp_path / "backbone", name)
    config = long_rows_config(tmp_path, backbone, rows, words, changes, virtual_tokens)
    plan, peak = peak_of_a_step(config)
    assert estimate_memory(plan, 4, on_gpu=False)[0].activations == pytest.approx(peak, rel=0.25)


@pytest.mark.parametrize("name", ["gpt2", "flan-t5"])
@pytest.mark.parametrize("changes", [{}, DEEP, {"model.share_prefix": False}])
def test_the_tokens_are_those_that_packing_leaves(tiny, tmp_path, name, changes):
    whole = {"model.global_batch_size": 11, "trainer.max_steps": 1}
    tasks = [KIND_TASK] if changes is DEEP else [KIND_TASK, ECHO_TASK]
    config = make_config(tmp_path, tiny(name), whole | changes, tasks)
    rows = records(11, [task["taskname"] for task in tasks])
    # The estimate does not count on a start that only some rows share.
    texts = [row | {"text": f"{chr(ord('a') + n)} {row['text']}"} for n, row in enumerate(rows)]
    write_rows(tmp_path / "train.jsonl", texts)
    plan, train_step = make_train_step(config)
    packed = train_step.runner.pack(dict(enumerate(plan.data.batch(0)))).microbatch
    source = 0 if packed.encoder is None else len(packed.encoder.ids)
    assert peak_microbatch(plan)[:4] == (
        11,
        source,
        len(packed.decoder.ids),
        len(packed.output_indices),
    )


def test_one_long_row_among_short_ones_decides_it(tmp_path):
    backbone = write_long_model(tmp_path / "backbone", "llama3")
    settings = {"model.micro_batch_size": 2, "trainer.max_steps": 4}
    config = long_rows_config(tmp_path, backbone, 64, 1, settings)
    with (tmp_path / "train.jsonl").open("a") as file:
        print(f'{{"text": "{"the " * 5000}", "label": "tool"}}', file=file)
    assert peak_microbatch(make_plan(config)).decoder > 5000
