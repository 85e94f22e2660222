"""An archive that was tuned on the CPU, answering on one GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from megatron_ptune import load
from megatron_ptune.inference.engine.cache_size import bytes_per_token, tokens_that_fit
from megatron_ptune.utils.prefixes import common_length
from tests.support.devices import needs_gpu
from tests.support.models import VARIANTS
from tests.support.runs import records, write_rows
from tests.support.suites import nightly, nightly_except

pytestmark = needs_gpu

ROWS = records(11, ["kind", "echo"])
MODELS = ["gpt2", "mistral", "flan-t5", "deep-mistral", "deep-t5"]
GENERIC = ["deep-any-gpt_oss", "deep-any-gemma4_text", "lora-any-deepseek_v3"]


def on(device, archive, *overrides, precision=32):
    return load(
        archive, [f"trainer.accelerator={device}", f"trainer.precision={precision}", *overrides]
    )


@pytest.mark.parametrize(
    "name", nightly_except([*MODELS, *VARIANTS, *GENERIC], "gpt2", "deep-t5", "gemma2")
)
def test_a_gpu_writes_the_cpus_answers(tuned, name):
    found, expected = (
        [answer.text for answer in on(device, tuned(name)).generate(ROWS, max_batch_size=4)]
        for device in ("gpu", "cpu")
    )
    assert found == expected


@pytest.mark.parametrize("name", nightly_except(MODELS, "flan-t5"))
def test_a_gpu_gives_the_cpus_scores(tuned, tmp_path, name):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    choices = "model.task_templates.0.choices=[fruit, animal, tool]"
    found, expected = (on(device, tuned(name), choices).evaluate(data) for device in ("gpu", "cpu"))
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    assert found["accuracy"] == expected["accuracy"]


@pytest.mark.parametrize("name", ["deep-mistral", *nightly("mistral", "flan-t5")])
def test_flash_decoding_is_as_near_to_float32_as_tiled_decoding(tuned, name):
    options = {"max_batch_size": 4, "compute_logprob": True}
    exact = on("cpu", tuned(name)).generate(ROWS, **options)

    def error(flashes):
        """Up to any near tie that goes the other way, after which two answers have no relation."""
        model = on("gpu", tuned(name), f"inference.enable_flash_decode={flashes}", precision=16)
        errors, answers = [], model.generate(ROWS, **options)
        for ours, plain in zip(answers, exact, strict=True):
            compared = common_length([np.array(ours.tokens), np.array(plain.tokens)]) + 1
            errors += np.subtract(ours.logprobs[:compared], plain.logprobs[:compared]).tolist()
        return np.sqrt(np.mean(np.square(errors)))

    assert error(flashes=True) < 2 * error(flashes=False)


def test_seeded_samples_do_not_depend_on_the_batch(tuned):
    model, options = on("gpu", tuned("gpt2")), {"temperature": 2, "top_p": 0.9, "seed": 1}
    alone, together = (
        [answer.text for answer in model.generate(ROWS, max_batch_size=size, **options)]
        for size in (1, 5)
    )
    assert alone == together
    assert alone != [answer.text for answer in model.generate(ROWS)]


def test_another_thread_computes_on_the_ranks_device(tuned):
    model = on("gpu", tuned("gpt2"))
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(model.generate, ROWS).result()
    assert answers == on("cpu", tuned("gpt2")).generate(ROWS)


def test_the_cache_does_not_count_on_memory_that_graphs_hold(tuned, monkeypatch):
    stage = on("gpu", tuned("gpt2")).predictor.model.stage
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**9, 80 * 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 70 * 10**9)
    assert 0.5e9 < tokens_that_fit(stage) * bytes_per_token(stage) < 1e9
