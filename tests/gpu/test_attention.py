"""Both of a GPU's attention kernels, beside dense attention in float64."""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from megatron_ptune.kernels.agreement import outcome, require_agreement
from megatron_ptune.kernels.attention import varlen
from megatron_ptune.kernels.attention.flash import TorchFlashAttention
from megatron_ptune.kernels.attention.gpu_kernel import AttentionPattern
from megatron_ptune.kernels.attention.kernel import Masking
from megatron_ptune.kernels.attention.plan import AttentionPlan, Segment
from megatron_ptune.kernels.attention.trial import AttentionTrial
from tests.support.attention import Case, cases, decode_plan
from tests.support.devices import GPU, needs_gpu
from tests.support.suites import nightly

fused = pytest.importorskip("megatron_ptune.kernels.fused")
pytestmark = needs_gpu

BF16_TOLERANCE = 0.01  # of the norm; one rounding is a quarter of that


def rows_behind(prefix_length, *lengths, computes_prefix=True):
    """A prefix, which is a deep prompt unless it is computed, and rows that start with it."""
    prefix = np.arange(prefix_length)
    segments = [Segment(prefix, prefix, prefix)] * computes_prefix
    first = 0 if computes_prefix else prefix_length
    for end, length in zip(prefix_length + np.cumsum(lengths), lengths, strict=True):
        own, positions = np.arange(end - length, end), prefix_length + np.arange(length)
        segments.append(Segment(own - first, positions, np.append(prefix, own)))
    return segments


def case_of(segments, head_size, masking):
    generator = torch.Generator().manual_seed(0)
    count, keys = segments[-1].queries[-1] + 1, segments[-1].keys[-1] + 1
    queries = 2 * torch.randn(count, 2, head_size, generator=generator).bfloat16()
    keys_values = torch.randn(keys, 2, 1, head_size, generator=generator).bfloat16()
    return Case(segments, masking, queries, keys_values, head_size**-0.5)


def exact(case):
    return outcome(case.dense, case.queries.double(), case.keys_values.double())


def assert_close_in_bf16(case, kernel, expected):
    inputs = (x.to(GPU) for x in (case.queries, case.keys_values))
    found = outcome(lambda *x: kernel(*x, case.scale), *inputs)
    require_agreement("attention", [x.cpu() for x in found], expected, BF16_TOLERANCE)


@cache
def long_rows(head_size):
    case = case_of(rows_behind(2000, 1000, 70, 3), head_size, Masking(causal=True))
    return case, exact(case)


@pytest.mark.parametrize("kind", [TorchFlashAttention, fused.TritonAttention], ids=lambda x: x.name)
@pytest.mark.parametrize("head_size", [64, *nightly(128, 256)])
def test_training_in_bf16_on_3000_keys(head_size, kind):
    case, expected = long_rows(head_size)
    kernel = case.gpu_kernel(kind, AttentionPlan(case.segments, GPU), torch.bfloat16)
    assert_close_in_bf16(case, kernel, expected)


@pytest.mark.parametrize("head_size", [64, *nightly(128, 256)])
def test_decoding_in_bf16_on_3000_keys(head_size):
    case, _ = long_rows(head_size)
    rows = [Segment(np.array([n]), x.positions[-1:], x.keys) for n, x in enumerate(case.segments)]
    case = replace(case, segments=rows, queries=case.queries[: len(rows)])
    kernel = case.gpu_kernel(fused.TritonAttention, decode_plan(case, GPU), torch.bfloat16)
    found = kernel(case.queries.to(GPU), case.keys_values.to(GPU), case.scale)
    expected = case.dense(case.queries, case.keys_values)
    require_agreement("attention", [found.cpu()], [expected], BF16_TOLERANCE)


@pytest.mark.parametrize("padding", [None, 9])
@pytest.mark.parametrize(
    ("segments", "masking", "variant"),
    [
        (rows_behind(20, 30, 41, 5), Masking(causal=True), "own"),
        (rows_behind(500, 30, 41, 5, 1), Masking(causal=True), "own+shared"),
        (rows_behind(500, 30, 41, 5, computes_prefix=False), Masking(causal=True), "own+shared"),
        (rows_behind(500, 30, 41, 5, computes_prefix=False), Masking(causal=False), "own+shared"),
        (rows_behind(500, 30, 41, 5, 1), Masking(causal=True, window=541), "own+shared"),
        (rows_behind(500, 30, 41, 5, 1), Masking(causal=True, window=64), "own"),
        (rows_behind(9, 30, 41, computes_prefix=False), Masking(causal=False, window=12), "own"),
    ],
    ids=["short", "long", "deep", "deep-encoder", "wide-window", "window", "encoder-window"],
)
def test_pytorchs_kernel_takes_shared_prefixes(segments, masking, variant, padding):
    case, plan = case_of(segments, 32, masking), AttentionPlan(segments, GPU)
    pattern = case.pattern(torch.bfloat16)
    assert TorchFlashAttention.metadata(plan, pattern, plan.num_queries, True).variant == variant
    kernel = case.gpu_kernel(TorchFlashAttention, plan, torch.bfloat16, padding)
    assert_close_in_bf16(case, kernel, exact(case))


@pytest.mark.parametrize("merges", [False, True])
@settings(max_examples=100)
@given(cases(shapes=[(2, 2, 8), (6, 2, 16)]), st.sampled_from([None, 0, 5]))
def test_pytorchs_kernel_is_right_on_any_plan_that_it_takes(merges, case, padding):
    case.masking = replace(case.masking, bias=None, softcap=None)
    plan = AttentionPlan(case.segments, GPU)
    with patch.object(varlen, "_COPIES_PER_MERGE", -plan.num_queries if merges else 10**6):
        kernel = case.gpu_kernel(TorchFlashAttention, plan, torch.float16, padding)
    assume(kernel is not None)
    case.assert_matches(kernel, GPU, torch.float16, tolerance=1e-2)


@pytest.mark.parametrize("in_a_row", [1, 150])
def test_pytorchs_kernel_leaves_what_it_would_have_to_copy_over_and_over(in_a_row):
    """As 150 choices after each of two long inputs, which either take turns or do not."""
    inputs = [np.arange(900), np.append(0, 900 + np.arange(899))]
    segments = [
        Segment(np.array([n]), np.array([900]), np.append(inputs[n // in_a_row % 2], 2000 + n))
        for n in range(300)
    ]
    case = case_of(segments, 32, Masking(causal=True))
    kernel = case.gpu_kernel(TorchFlashAttention, AttentionPlan(segments, GPU), torch.bfloat16)
    assert (kernel is None) == (in_a_row == 1)
    if kernel is not None:
        assert_close_in_bf16(case, kernel, exact(case))


@pytest.mark.parametrize("kind", [TorchFlashAttention, fused.TritonAttention], ids=lambda x: x.name)
def test_a_prefix_that_takes_nearly_all_the_weight_costs_no_digits(kind):
    """As in a trained decoder, whose first key draws attention and has a value near zero."""
    segments = rows_behind(500, 30, 41, 50, 20, computes_prefix=False)
    case = case_of(segments, 64, Masking(causal=True))
    case.queries[:, :, 0], case.keys_values[:, 0, :, 0] = 8, 0
    case.keys_values[0], case.keys_values[:500, 1] = 0, 0
    case.keys_values[0, 0, :, 0] = 12
    kernel = case.gpu_kernel(kind, AttentionPlan(segments, GPU), torch.bfloat16)
    assert_close_in_bf16(case, kernel, exact(case))


def test_the_start_up_check_tries_both_forms_of_pytorchs_kernel():
    variants, metadata = set(), TorchFlashAttention.metadata

    def noted(*arguments):
        result = metadata(*arguments)
        variants.add(result and result.variant)
        return result

    pattern = AttentionPattern(2, 1, 16, torch.bfloat16, causal=True)
    with patch.object(TorchFlashAttention, "metadata", noted):
        AttentionTrial(pattern, 0.25, 0, GPU).run(TorchFlashAttention)
    assert variants >= {"own", "own+shared"}
