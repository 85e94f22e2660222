"""How the Triton kernel's work is divided, at sizes that only a GPU could run."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_ptune.kernels.attention.blocks import Block, BlockConfig
from megatron_ptune.kernels.attention.decode_lists import list_decode_work
from megatron_ptune.kernels.attention.gpu_kernel import AttentionPattern
from megatron_ptune.kernels.attention.plan import AttentionPlan, DecodePlan, Segment
from megatron_ptune.kernels.attention.work_items import ITEM_SIZE, RUN_SIZE
from megatron_ptune.kernels.attention.work_lists import list_work
from tests.support.attention import cases

MULTIPROCESSORS = 132


def llama(heads=32, key_heads=8, window=None):
    return AttentionPattern(heads, key_heads, 128, torch.bfloat16, causal=True, window=window)


def decode_plan(rows):
    """Each row is the number of its prefix, that prefix's length, and the length of the rest."""
    lengths = np.array([shared + own for _, shared, own in rows], np.int64)
    width = lengths.max(initial=1)
    table = np.arange(len(rows) * width).reshape(len(rows), width)
    for slots, (prefix, shared, _) in zip(table, rows, strict=True):
        slots[:shared] = table.size + prefix * width + np.arange(shared)
    return DecodePlan(table, torch.from_numpy(table), np.arange(len(rows)), lengths, 0 * lengths)


@pytest.mark.parametrize("window", [None, 4096])
def test_a_long_row_has_few_items_for_its_keys_and_none_that_is_empty(window):
    tokens = np.arange(128 * 1024)
    plan = AttentionPlan([Segment(tokens, tokens, tokens)], torch.device("cpu"))
    items = list_work(plan, llama(window=window), len(tokens), True).arrays["key_items"]
    first_rows, end_rows, *_, first_keys = items.reshape(-1, ITEM_SIZE).T
    assert len(first_rows) < 8000
    assert (first_rows < end_rows).all()
    assert (first_rows // 4 >= first_keys).all()
    assert "key_items" not in list_work(plan, llama(), len(tokens), False).arrays


@pytest.mark.parametrize(
    "rows", [[(0, 0, 8000)], [(0, 0, 32_000)], [(0, 32_000, 30)] * 16, [(0, 0, 9000), (0, 0, 9)]]
)
def test_long_rows_keep_every_multiprocessor_busy_in_decoding(rows):
    items = list_decode_work(decode_plan(rows), llama(), len(rows)).arrays["items"]
    _, _, starts, ends, *_ = items.reshape(-1, ITEM_SIZE).T
    assert 8 * np.sum(ends - starts >= (ends - starts).max() / 2) >= MULTIPROCESSORS
    assert (ends - starts).sum() == rows[0][1] + sum(own for *_, own in rows)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5000), st.integers(1, 5000)), max_size=40),
    st.sampled_from([(32, 32), (32, 8), (28, 4), (8, 1), (96, 1)]),
)
def test_decodings_static_buffers_hold_any_step_of_their_size(rows, heads):
    size = max(1, len(rows))
    room = list_decode_work(decode_plan([]), llama(*heads), size).room
    for name, array in list_decode_work(decode_plan(rows), llama(*heads), size).arrays.items():
        assert len(array) <= room[name]


def test_only_a_windows_keys_are_divided_in_decoding():
    plan = decode_plan([(0, 32_000, 30), (0, 32_000, 500)])
    items = list_decode_work(plan, llama(window=1000), 2).arrays["items"]
    _, _, starts, ends, *_ = items.reshape(-1, ITEM_SIZE).T
    assert (ends - starts).sum() == 970 + 30 + 500
    assert (ends - starts).max() == 128


@pytest.mark.parametrize("window", [None, 4096])
@pytest.mark.parametrize("heads", [(32, 32), (32, 8), (28, 4)])
def test_nearly_all_the_work_on_long_rows_is_in_runs(heads, window):
    prefix, own = np.arange(3000), np.arange(9000)
    rows = [Segment(prefix, prefix, prefix)]
    rows += [Segment(x + own, 3000 + own, np.append(prefix, x + own)) for x in (3000, 12_000)]
    plan, pattern = AttentionPlan(rows, torch.device("cpu")), llama(*heads, window)
    arrays = list_work(plan, pattern, plan.num_queries, True).arrays
    starts, ends, *_, sizes, _ = arrays["key_items"].reshape(-1, ITEM_SIZE).T
    assert sizes.sum() > (0.6 if window else 0.95) * (ends - starts).sum()
    sizes = arrays["own_items"].reshape(-1, ITEM_SIZE)[:, RUN_SIZE]
    assert sizes.max() > 0.95 * (window or len(own))


@given(cases(longest=90), st.sampled_from([Block(16, 16), Block(32, 16), Block(16, 32)]))
def test_a_run_is_consecutive_and_has_nothing_to_mask(case, block):
    plan = AttentionPlan(case.segments, torch.device("cpu"))
    pattern = case.pattern(torch.float32)
    with patch.object(BlockConfig, "of", lambda _: BlockConfig(*[block] * 3)):
        arrays = list_work(plan, pattern, plan.num_queries, True).arrays

    def assert_plain(indices, entries, keys):
        assert (np.diff(indices) == 1).all()
        offsets = keys - arrays["positions"][entries, None]
        assert not pattern.causal or (offsets <= 0).all()
        assert not pattern.window or (abs(offsets) < pattern.window).all()

    for name in ("shared_items", "own_items", "key_items"):
        for start, end, first, last, _, run, size, own in arrays[name].reshape(-1, ITEM_SIZE):
            if size and name == "key_items":
                assert start <= run <= end - size
                entries = np.arange(run // pattern.group, (run + size) // pattern.group)
                keys = np.arange(own, min(own + block.keys, last)) - first
                assert_plain(arrays["queries"][entries], entries, keys)
            elif size:
                assert 0 <= run <= last - first - size
                entries, keys = np.arange(start, end) // pattern.group, run + np.arange(size)
                assert_plain(arrays["keys"][first + keys], entries, keys)
