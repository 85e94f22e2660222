"""The fused kernels inside graphs on two ranks, beside one process's plain run."""

import pytest

from megatron_ptune import train
from tests.support.devices import FUSED_SETTINGS, GPUS, INTERPRETS, accelerator_for
from tests.support.processes import LARGE_WORLD_SECONDS, run_in_one_world, waits_for_a_large_world
from tests.support.runs import DEEP, make_config, read_metrics

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(not (GPUS or INTERPRETS), reason="needs a GPU or TRITON_INTERPRET=1"),
    waits_for_a_large_world,
]

# The first step records, and the second replays on other rows.
SHORT = {"trainer.max_steps": 2, "model.global_batch_size": 2, "model.data.validation_ds": []}
SHORT |= {"model.optim.lr": 0.01}
TP, PP = {"model.tensor_model_parallel_size": 2}, {"model.pipeline_model_parallel_size": 2}
CASES = {
    "tp-recompute": ("mistral", DEEP, TP | {"model.activations_checkpoint_granularity": "full"}),
    "sequence-parallel": ("gpt2", {}, TP | {"model.sequence_parallel": True}),
    "pp": ("flan-t5", {}, PP | {"model.micro_batch_size": 1}),
}


@pytest.fixture(scope="module")
def sharded(tiny, tmp_path_factory):
    """The configs of their finished runs."""
    fused = SHORT | FUSED_SETTINGS | {"trainer.accelerator": accelerator_for(2)}
    configs = {
        name: make_config(
            tmp_path_factory.mktemp(name), tiny(f"slim-{model}"), fused | method | layout
        )
        for name, (model, method, layout) in CASES.items()
    }
    jobs = [config | {"on_tapes": not GPUS} for config in configs.values()]
    world = run_in_one_world(2, jobs, LARGE_WORLD_SECONDS)
    assert world.returncode == 0, world.stderr
    assert "is off, because" not in world.stderr
    return configs


@pytest.mark.parametrize("name", CASES)
def test_graphs_give_the_unsharded_answer(sharded, name, tiny, tmp_path):
    model, method, _ = CASES[name]
    plain = make_config(tmp_path, tiny(f"slim-{model}"), SHORT | method)
    train(plain)
    for key in ("train_loss", "grad_norm"):
        assert read_metrics(sharded[name], key) == pytest.approx(read_metrics(plain, key), rel=1e-4)
