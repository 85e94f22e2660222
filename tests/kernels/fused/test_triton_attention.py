from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings

from megatron_ptune.kernels.attention import work_lists
from megatron_ptune.kernels.attention.plan import AttentionPlan
from megatron_ptune.kernels.attention.work_lists import Blocking, WorkLists
from tests.support.attention import cases, decode_cases, decode_plan
from tests.support.devices import GPUS, TRITON_DEVICE, TRITON_DTYPES, runs_triton

fused = pytest.importorskip("megatron_ptune.kernels.fused")
pytestmark = runs_triton

TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}
EXAMPLES = 3 if GPUS else 15  # on a GPU, each is compiled anew


def assert_matches_dense_attention(case, dtype, block=None):
    heads, size = case.queries.shape[1:]
    spec = SimpleNamespace(heads=heads, key_heads=case.keys_values.shape[2], head_size=size)
    blocking = Blocking.of(spec, dtype)
    blocking = replace(blocking, block=block or blocking.block)
    work = WorkLists.of(AttentionPlan(case.segments, TRITON_DEVICE), blocking)
    bias = None if case.masking.bias is None else case.masking.bias.to(TRITON_DEVICE)
    kernel = fused.FlashAttention(work, replace(case.masking, bias=bias))
    case.assert_matches(kernel, TRITON_DEVICE, dtype, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TRITON_DTYPES, ids=str)
@settings(max_examples=EXAMPLES)
@given(cases(longest=90))
def test_it_gives_dense_attention(dtype, case):
    assert_matches_dense_attention(case, dtype)


@settings(max_examples=EXAMPLES)
@given(cases())
def test_rows_of_many_blocks_and_chunks(case):
    with (
        patch.object(work_lists, "BLOCKS_PER_CHUNK", 2),
        patch.object(fused.triton_attention, "BLOCKS_PER_CHUNK", 2),
    ):
        assert_matches_dense_attention(case, torch.float32, block=16)


@settings(max_examples=EXAMPLES)
@given(decode_cases())
def test_decoding_reads_the_slot_table(case):
    blocking = Blocking(case.queries.shape[1] // case.keys_values.shape[2], block=16)
    work = WorkLists.of(decode_plan(case, TRITON_DEVICE), blocking)
    bias = None if case.masking.bias is None else case.masking.bias.to(TRITON_DEVICE)
    kernel = fused.FlashAttention(work, replace(case.masking, bias=bias))
    found = kernel(case.queries.to(TRITON_DEVICE), case.keys_values.to(TRITON_DEVICE), case.scale)
    expected = case.dense(case.queries, case.keys_values)
    torch.testing.assert_close(found.cpu().double(), expected, rtol=2e-5, atol=2e-5)
