"""Calls give their usual results from any thread, and under any of the caller's torch modes."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Barrier

import pytest
import torch

from megatron_ptune import load, prompt_embeds, train
from tests.support.runs import TPMLP, make_config, records, results, write_rows

ROWS = records(4, ["kind", "echo"])
SHORT = {"tokens_to_generate": 3}


def at_once(calls):
    barrier, interval = Barrier(len(calls)), sys.getswitchinterval()

    def start(call):
        barrier.wait()
        return call()

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(calls)) as pool:
            return list(pool.map(start, calls))
    finally:
        sys.setswitchinterval(interval)


def every_call(model, folder):
    folder.mkdir()
    data = write_rows(folder / "rows.jsonl", ROWS)

    def predict():
        model.predict(data, folder / "out.txt", **SHORT)
        return (folder / "out.txt").read_text()

    return [
        lambda: [x.tokens for x in model.generate(ROWS, **SHORT)],
        lambda: [x.tokens for x in model.generate(ROWS[::-1], top_k=9, seed=1, **SHORT)],
        lambda: model.evaluate(data, max_batch_size=3, **SHORT)["tasks"],
        lambda: [x.tolist() for x in model.prompt_embeds(ROWS)],
        predict,
    ]


def test_threads_on_two_new_models_get_the_serial_answers(tuned, tmp_path):
    def calls(folder):
        names = ("gpt2", "flan-t5")
        return [x for n in names for x in every_call(load(tuned(n)), tmp_path / f"{folder}-{n}")]

    assert at_once(calls("threads")) == [call() for call in calls("serial")]


def test_runs_in_threads_equal_a_run_alone(tiny, tmp_path):
    alone, *others = (make_config(tmp_path / x, tiny("gpt2"), TPMLP) for x in "abc")
    train(alone)
    at_once([partial(train, config) for config in others])
    assert [results(config) for config in others] == [results(alone)] * 2


def test_a_generator_of_inputs_may_wait_for_another_threads_call(tuned):
    model = load(tuned("gpt2"))
    with ThreadPoolExecutor(1) as pool:
        rows = (row for row in ROWS if pool.submit(model.generate, row, **SHORT).result(60))
        assert len(model.generate(rows, **SHORT)) == len(ROWS)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_default_dtype(),
        torch.get_default_device(),
    )


MODES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
    "float64": partial(default_dtype, torch.float64),
    "meta": partial(torch.device, "meta"),
}


@pytest.fixture(scope="module")
def usual(tiny, tmp_path_factory):
    config = make_config(tmp_path_factory.mktemp("usual"), tiny("gpt2"), TPMLP)
    train(config)
    return results(config)


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_torch_mode_changes_nothing_and_stays(tiny, tuned, usual, tmp_path, mode):
    config, archive = make_config(tmp_path, tiny("gpt2"), TPMLP), tuned("gpt2")
    with MODES[mode]():
        before = modes()
        train(config)
        model = load(archive)
        inside = [call() for call in every_call(model, tmp_path / "inside")]
        vectors = prompt_embeds(archive, ROWS[0])
        assert modes() == before
    assert results(config) == usual
    expected = [call() for call in every_call(load(archive), tmp_path / "usual")]
    assert inside == expected
    assert [call() for call in every_call(model, tmp_path / "after")] == expected
    assert vectors.dtype == torch.float32
    assert torch.equal(vectors, prompt_embeds(archive, ROWS[0]))
