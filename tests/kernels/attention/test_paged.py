import torch
from hypothesis import Phase, find, given, settings

from megatron_ptune.config.specs.architecture import AttentionSpec
from megatron_ptune.kernels.attention.paged import PagedAttention
from tests.support.attention import decode_cases, decode_plan

CPU = torch.device("cpu")
FIRST_FOUND = settings(phases=[Phase.generate], max_examples=500)


def assert_matches_dense_attention(case):
    heads, (key_heads, size) = case.queries.shape[1], case.keys_values.shape[2:]
    spec = AttentionSpec(
        heads=heads, key_heads=key_heads, head_size=size, scale=case.scale, causal=True
    )
    kernel = PagedAttention(decode_plan(case, CPU), case.masking, spec)
    found = kernel(case.queries, case.keys_values, case.scale, case.sinks)
    expected = case.dense(case.queries, case.keys_values)
    torch.testing.assert_close(found.double(), expected, rtol=2e-5, atol=2e-5)


@given(decode_cases())
def test_keys_that_are_read_in_place_give_dense_attention(case):
    assert_matches_dense_attention(case)


def test_a_long_prefix_is_attended_once_for_all_its_rows():
    def shares(case):
        return not case.masking.window and bool(decode_plan(case, CPU).shared)

    assert_matches_dense_attention(find(decode_cases(), shares, settings=FIRST_FOUND))
