"""The GPU's kernels and graphs on two ranks, beside one process on the CPU."""

import json
import os
from pathlib import Path

import pytest

from megatron_ptune import load, train
from tests.support.devices import GPUS, needs_gpu, on_device
from tests.support.processes import ROOT
from tests.support.runs import DEEP, make_config, read_metrics, records
from tests.support.worlds import World

pytestmark = [needs_gpu, pytest.mark.nightly, pytest.mark.together, pytest.mark.timeout(900)]

TP, PP = {"model.tensor_model_parallel_size": 2}, {"model.pipeline_model_parallel_size": 2}
SP = TP | {"model.sequence_parallel": True}
COMMON = {"model.optim.name": "adamw", "model.optim.lr": 0.01}
TRAINING = {
    "tp-recompute": ("mistral", DEEP, TP | {"model.activations_checkpoint_granularity": "full"}),
    "sequence-parallel": ("gpt2", {}, SP),
    "pp": ("flan-t5", {}, PP | {"model.micro_batch_size": 1}),
    "dp": ("gpt2", {}, {"model.data_parallel_size": 2}),
}
DECODING = {
    "tp": ("deep-mistral", TP),
    "sequence-parallel": ("flan-t5", SP),
    "pp": ("gpt2", PP),
    "pp-encoder": ("deep-flan-t5", PP),
    "pp-recurrent": ("deep-qwen3_5", PP),
}
ROWS = records(5, ["echo"]) + records(7, ["kind", "echo"])
OPTIONS = {"max_batch_size": 3, "tokens_to_generate": 4, "compute_logprob": True}
OPTIONS |= {"inference_batch_times_seqlen_threshold": 30}


@pytest.fixture(scope="module")
def world(tiny, tuned, tmp_path_factory):
    """The configs of the finished runs, and the folder of what the other jobs recorded."""
    folder, on_gpu = tmp_path_factory.mktemp("two-ranks"), COMMON | on_device(2)
    configs = {
        name: make_config(folder / name, tiny(model), on_gpu | method | layout)
        for name, (model, method, layout) in TRAINING.items()
    }
    jobs = list(configs.values())
    for name, layout in {"tp": TP, "pp": PP | {"model.micro_batch_size": 2}}.items():
        config = make_config(folder / f"{name}-waits", tiny("gpt2"), on_gpu | layout)
        jobs.append(config | {"count_waits": str(folder / f"{name}.waits")})
    for name, (model, layout) in DECODING.items():
        settings = on_device(2) | layout | {"trainer.precision": 32}
        call = {"method": "generate", "archive": str(tuned(model)), "keep": False}
        call |= {"overrides": [f"{key}={value}" for key, value in settings.items()]}
        jobs.append(call | {"inputs": ROWS, "options": OPTIONS, "record": str(folder / name)})
    with pytest.MonkeyPatch.context() as patch, World(2) as ranks:
        if GPUS == 1:
            patch.setenv("PYTHONPATH", str(ROOT / "tests/support/one_gpu"), prepend=os.pathsep)
        assert "is off, because" not in ranks.run(*jobs, timeout=600)
    return configs, folder


@pytest.mark.parametrize("name", TRAINING)
def test_training_gives_the_unsharded_answer(world, name, tiny, tmp_path):
    (configs, _), (model, method, _) = world, TRAINING[name]
    plain = make_config(tmp_path, tiny(model), COMMON | method)
    train(plain)
    for key in ("train_loss", "grad_norm", "val_loss"):
        assert read_metrics(configs[name], key) == pytest.approx(read_metrics(plain, key), rel=1e-4)


@pytest.mark.parametrize("name", DECODING)
def test_decoding_gives_the_unsharded_answer(world, name, tuned):
    (_, folder), (model, _) = world, DECODING[name]
    expected = load(tuned(model), ["trainer.accelerator=cpu"]).generate(ROWS, **OPTIONS)
    for rank in range(2):
        found = json.loads(Path(f"{folder / name}.{rank}").read_text())
        for ours, plain in zip(found, expected, strict=True):
            assert ours["tokens"] == plain.tokens
            assert ours["logprobs"] == pytest.approx(plain.logprobs, abs=1e-3)


@pytest.mark.parametrize("layout", ["tp", "pp"])
def test_a_step_waits_once_on_each_rank(world, layout):
    _, folder = world
    for rank in range(2):
        waits = json.loads((folder / f"{layout}.waits.{rank}").read_text())
        assert len(waits) == 1, waits
