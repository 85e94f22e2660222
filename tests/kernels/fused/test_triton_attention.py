from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ptune.kernels.attention import work_lists
from megatron_ptune.kernels.attention.blocks import Block, BlockConfig
from megatron_ptune.kernels.attention.plan import AttentionPlan
from tests.support.attention import cases, decode_cases, decode_plan
from tests.support.devices import ON_REAL_GPU, TRITON_DEVICE, TRITON_DTYPES, runs_triton
from tests.support.suites import nightly_except

fused = pytest.importorskip("megatron_ptune.kernels.fused")
pytestmark = runs_triton

TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}
EXAMPLES = 3 if ON_REAL_GPU else 15  # on a GPU, each is compiled anew
PADDINGS = st.sampled_from([None, 0, 5])
SMALL_BLOCKS = BlockConfig(Block(16, 16), Block(16, 32), Block(32, 16))


def assert_matches_dense_attention(case, dtype, padding):
    plan = AttentionPlan(case.segments, TRITON_DEVICE)
    kernel = case.gpu_kernel(fused.TritonAttention, plan, dtype, padding)
    case.assert_matches(kernel, TRITON_DEVICE, dtype, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", nightly_except(TRITON_DTYPES, torch.float32), ids=str)
@settings(max_examples=EXAMPLES)
@given(cases(longest=90), PADDINGS)
def test_it_gives_dense_attention(dtype, case, padding):
    assert_matches_dense_attention(case, dtype, padding)


@settings(max_examples=EXAMPLES)
@given(cases(), PADDINGS)
@pytest.mark.nightly
def test_rows_of_many_blocks_and_chunks(case, padding):
    with (
        patch.multiple(work_lists, _MIN_CHUNK=64, SHORTEST_SHARED=8),
        patch.object(BlockConfig, "of", lambda _: SMALL_BLOCKS),
    ):
        assert_matches_dense_attention(case, torch.float32, padding)


@settings(max_examples=EXAMPLES)
@given(decode_cases(), PADDINGS)
def test_decoding_merges_pieces_of_the_slot_table(case, padding):
    plan = decode_plan(case, TRITON_DEVICE)
    with (
        patch.object(BlockConfig, "of", lambda _: SMALL_BLOCKS),
        patch.object(fused.attention_merge, "_BLOCK_PARTS", 2),
    ):
        kernel = case.gpu_kernel(fused.TritonAttention, plan, torch.float32, padding)
        inputs = (x.to(TRITON_DEVICE) for x in (case.queries, case.keys_values))
        found = kernel(*inputs, case.scale, case.sinks_on(TRITON_DEVICE))
    expected = case.dense(case.queries, case.keys_values)
    torch.testing.assert_close(found.cpu().double(), expected, rtol=2e-5, atol=2e-5)
