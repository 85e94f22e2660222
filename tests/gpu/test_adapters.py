"""Adapters in mixed batches on a GPU, through CUDA graphs."""

import numpy as np
import pytest

from megatron_ptune import load
from megatron_ptune.kernels.linear import low_rank
from tests.support.beside_the_cpu import NOTICE, waits_and_replays_of_a_step
from tests.support.devices import counted_graphs, needs_gpu
from tests.support.mixed_tasks import ROWS, mixed_archive
from tests.support.runs import LORA

pytestmark = needs_gpu

OPTIONS = {"tokens_to_generate": 4, "compute_logprob": True, "max_batch_size": 5}


@pytest.fixture(scope="module")
def archive(tiny, tmp_path_factory):
    return mixed_archive(tmp_path_factory.mktemp("mixed"), tiny("mistral"))


def answers(archive, device, precision, task=None):
    model = load(archive, [f"trainer.accelerator={device}", f"trainer.precision={precision}"])
    rows = [row | {"taskname": task or row["taskname"]} for row in ROWS]
    return model.generate(rows, **OPTIONS)


@pytest.mark.parametrize("task", [None, "large"], ids=["mixed", "alone"])
def test_replays_give_the_cpus_answers(archive, caplog, task):
    archive = archive if task is None else archive.parent / task / "run"
    with counted_graphs() as counts:
        found = answers(archive, "gpu", 32, task)
    for ours, plain in zip(found, answers(archive, "cpu", 32, task), strict=True):
        assert ours.tokens == plain.tokens
        assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
    assert counts["replays"] > counts["captures"]
    assert NOTICE not in caplog.text


def test_grouped_products_are_as_near_to_float32_as_dense_ones(archive, caplog, monkeypatch):
    exact = [x.logprobs[0] for x in answers(archive, "cpu", 32)]

    def error():
        found = [x.logprobs[0] for x in answers(archive, "gpu", "bf16")]
        return np.linalg.norm(np.subtract(found, exact))

    grouped = error()
    monkeypatch.setattr(low_rank, "_FEW_ADAPTERS", 100)
    assert grouped < 2 * error()
    assert NOTICE not in caplog.text


def test_a_training_step_waits_once_and_replays_both_passes(tiny, tmp_path):
    assert waits_and_replays_of_a_step(tmp_path, tiny("mistral"), LORA) == (1, 2)
