"""A step of decoding as lists of work for the Triton attention kernel."""

import math

import numpy as np

from megatron_ptune.kernels.attention.blocks import BlockConfig
from megatron_ptune.kernels.attention.gpu_kernel import AttentionPattern, Metadata
from megatron_ptune.kernels.attention.plan import DecodePlan
from megatron_ptune.kernels.attention.work_items import (
    ITEM_SIZE,
    cut_items,
    item_bounds,
    range_steps,
)

_PROGRAMS = 256  # about two for each of an H100's multiprocessors
_MIN_PIECE_BLOCKS = 2


def list_decode_work(plan: DecodePlan, pattern: AttentionPattern, num_queries: int) -> Metadata:
    """The lists for one token of each sequence. Their room holds any plan of that many queries.

    Few queries would leave most of a GPU idle, so long runs of keys are cut into *pieces*. Each
    gives its queries a partial result, and a second program merges those by their log-sum-exps.

    - `queries` and `positions`: each piece's in turn. The list of `keys` is the plan's own table.
    - `parts`: where each of those leaves its partial result.
    - `items`: a block of query heads, with the keys of their piece.
    - `first_parts` and `part_counts`: each query's partial results. Padding has none.
    """
    block, count = BlockConfig.of(pattern).attend, plan.num_queries
    # A segment for each sequence's own keys, and then one for each shared prefix.
    queries = np.concatenate([np.arange(count), *(x.queries for x in plan.shared)])
    counts = np.array([1] * count + [len(x.queries) for x in plan.shared], np.int64)
    first_entries = counts.cumsum() - counts
    leaders = queries[first_entries]
    starts = np.append(plan.shared_lengths, np.zeros(len(plan.shared), np.int64))
    ends = np.append(plan.lengths, plan.shared_lengths[leaders[count:]])
    if pattern.window is not None and count:
        first_seen = np.minimum.reduceat(plan.lengths[queries], first_entries) - pattern.window
        has_global_keys = plan.global_keys[leaders] > starts
        starts = np.where(has_global_keys, starts, first_seen.clip(starts, ends))

    budget = math.ceil(_PROGRAMS / pattern.key_heads)
    query_blocks = -(-pattern.group * counts // block.query_heads)
    blocks = math.ceil(((ends - starts) * query_blocks).sum() / (budget * block.keys))
    piece_size = block.keys * max(_MIN_PIECE_BLOCKS, blocks)
    segments, piece_starts = range_steps(starts, ends, piece_size)
    piece_ends = np.minimum(piece_starts + piece_size, ends[segments])

    pieces, entries = range_steps(first_entries[segments], counts.cumsum()[segments], 1)
    queries, leaders = queries[entries], leaders[segments]
    in_table = plan.lines[leaders] * plan.table.shape[1]
    bounds = item_bounds(
        pattern.group * counts[segments],
        in_table + piece_starts,
        in_table + piece_ends,
        (plan.global_keys[leaders] - piece_starts).clip(0),
    )
    part_counts = np.bincount(queries, minlength=num_queries)
    arrays = {
        "queries": queries,
        "positions": plan.lengths[queries] - 1 - piece_starts[pieces],
        "parts": queries.argsort(kind="stable").argsort(),
        "items": cut_items(bounds, block.query_heads).ravel(),
        "first_parts": part_counts.cumsum() - part_counts,
        "part_counts": part_counts,
    }

    # Beyond the budget, only each segment's last piece adds items.
    most_items = budget + 2 * num_queries * math.ceil(pattern.group / block.query_heads)
    queries_in_item = min(num_queries, math.ceil(block.query_heads / pattern.group))
    most_parts = budget * queries_in_item + 2 * num_queries
    room = dict.fromkeys(("queries", "positions", "parts"), most_parts)
    room |= {
        "items": ITEM_SIZE * most_items,
        "first_parts": num_queries,
        "part_counts": num_queries,
    }
    return Metadata(arrays, room, resident={"keys": plan.device_table.view(-1)})
