"""The fused kernels inside graphs on two ranks, beside one process's plain run."""

import pytest

from tests.support.devices import INTERPRETS, USES_NCCL
from tests.support.parity import Case, assert_same_run
from tests.support.processes import LARGE_WORLD_SECONDS, run_in_one_world, waits_for_a_large_world

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(not (USES_NCCL or INTERPRETS), reason="needs 2 GPUs or TRITON_INTERPRET=1"),
    waits_for_a_large_world,
]

FUSED = {"use_flash_attention": True, "fused_kernels": True}
RECOMPUTE = {"activations_checkpoint_granularity": "full"}
CASES = {
    "tp-recompute": Case("slim-mistral", "deep", (2, 1, 1), FUSED | RECOMPUTE),
    "sequence-parallel": Case("slim-gpt2", "table", (2, 1, 1), FUSED | {"sequence_parallel": True}),
    "pp": Case("slim-flan-t5", "table", (1, 2, 1), FUSED | {"micro_batch_size": 2}),
}


@pytest.fixture(scope="module")
def world(case_config):
    jobs = [case_config(case) | {"on_tapes": not USES_NCCL} for case in CASES.values()]
    return run_in_one_world(2, jobs, LARGE_WORLD_SECONDS)


@pytest.mark.parametrize("name", CASES)
def test_graphs_give_the_unsharded_answer(world, name, case_config, unsharded):
    assert world.returncode == 0, world.stderr
    assert "is off, because" not in world.stderr
    assert_same_run(case_config(CASES[name]), unsharded(CASES[name]))
