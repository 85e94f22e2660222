"""A microbatch's plan as lists of work for the Triton attention kernel."""

import math

import numpy as np

from megatron_ptune.kernels.attention.blocks import Block, BlockConfig
from megatron_ptune.kernels.attention.gpu_kernel import AttentionPattern, Metadata, with_headroom
from megatron_ptune.kernels.attention.plan import SHORTEST_SHARED, AttentionPlan, Indices, Segment
from megatron_ptune.kernels.attention.work_items import (
    GLOBAL_KEYS,
    ITEM_SIZE,
    KEY_END,
    KEY_START,
    OWN,
    QUERY_END,
    QUERY_START,
    RUN_SIZE,
    RUN_START,
    cut_items,
    item_bounds,
    range_steps,
)

# Programs in parallel sum a key's gradient, each over a chunk of query heads. Chunks are at least
# this long, and longer where there are enough items without that.
_MIN_CHUNK = 2048
_ENOUGH_KEY_ITEMS = 4096
_SPARE_ITEMS, _SPARE_INDICES = 32, 256
_FAR = 2**32


def list_work(
    plan: AttentionPlan, pattern: AttentionPattern, num_queries: int, with_gradient: bool
) -> Metadata:
    """The lists for training or a prefill.

    - `queries`, `positions` and `keys`: each segment's in turn, with queries in order of position.
    - `shared_items`: a block of query heads, with the keys that they share.
    - `own_items`: a block of them, with their own keys. The last entry is 1 if they share some too.
    - `key_items`: a chunk of query heads, with the block of keys that starts at the last entry.
    """
    own, shared = plan.own, plan.shared
    if all(len(segment.keys) < SHORTEST_SHARED for segment in shared):
        own, shared = plan.segments, []
    padding = np.arange(plan.num_queries, num_queries)
    own = [*own, Segment(padding, np.zeros_like(padding), plan.padding_key)]
    listed, blocks = _ListedSegments(own + shared, pattern), BlockConfig.of(pattern)

    has_shared = np.zeros(num_queries, np.int64)
    has_shared[listed.queries[num_queries:]] = 1
    key_block = max(blocks.attend.keys, blocks.query_gradient.keys)
    own_items, shared_items = (
        listed.query_items(segments, blocks.attend.query_heads, key_block)
        for segments in (slice(len(own)), slice(len(own), None))
    )
    own_items[:, OWN] = has_shared[listed.queries[own_items[:, QUERY_START] // pattern.group]]

    lists = {"queries": listed.queries, "positions": listed.positions, "keys": listed.keys}
    # Late queries see the most keys, so they start first.
    items = {"shared_items": shared_items, "own_items": own_items[::-1]}
    if with_gradient:
        items["key_items"] = listed.key_items(blocks.key_gradient)
    room = {name: with_headroom(len(x), _SPARE_INDICES) for name, x in lists.items()}
    room |= {name: ITEM_SIZE * with_headroom(len(x), _SPARE_ITEMS) for name, x in items.items()}
    return Metadata(lists | {name: x.ravel() for name, x in items.items()}, room)


class _ListedSegments:
    """Segments' queries, positions and keys, each in one list, and the items that cover them."""

    def __init__(self, segments: list[Segment], pattern: AttentionPattern) -> None:
        self._pattern = pattern
        counts = np.array([len(segment.queries) for segment in segments])
        key_counts = np.array([len(segment.keys) for segment in segments])
        queries = np.concatenate([segment.queries for segment in segments])
        positions = ranks = np.concatenate([segment.positions for segment in segments])
        if pattern.window is None:  # the queries past all the keys may stay in order, as a run
            ranks = np.minimum(positions, key_counts.repeat(counts))
        ranks = _FAR * np.arange(len(segments)).repeat(counts) + ranks
        order = ranks.argsort(kind="stable")
        self.queries, self.positions, self._ranks = queries[order], positions[order], ranks[order]
        self.keys = np.concatenate([segment.keys for segment in segments])

        ends, global_keys = key_counts.cumsum(), np.array([x.global_keys for x in segments])
        self._bounds = item_bounds(pattern.group * counts, ends - key_counts, ends, global_keys)

    def query_items(self, segments: slice, size: int, key_block: int) -> Indices:
        """An item for each `size` query heads of some segments, with a run of key positions."""
        pattern, items = self._pattern, cut_items(self._bounds[segments], size)
        lowest = self.positions[items[:, QUERY_START] // pattern.group]
        highest = self.positions[(items[:, QUERY_END] - 1) // pattern.group]
        starts = (_consecutive_from(self.keys, items[:, KEY_END]) - items[:, KEY_START]).clip(0)
        ends = items[:, KEY_END] - items[:, KEY_START]
        if pattern.causal:
            ends = np.minimum(ends, lowest + 1)
        if pattern.window:
            starts = np.maximum(starts, highest + 1 - pattern.window)
            ends = np.minimum(ends, lowest + pattern.window)
        return _with_runs(items, starts, ends, key_block)

    def key_items(self, block: Block) -> Indices:
        """An item for each block of keys and chunk of the query heads that see any of them."""
        pattern, bounds, window = self._pattern, self._bounds, self._pattern.window
        numbers, block_starts = range_steps(bounds[:, KEY_START], bounds[:, KEY_END], block.keys)
        items = bounds[numbers]
        items[:, OWN] = block_starts
        firsts = block_starts - items[:, KEY_START]
        lasts = np.minimum(firsts + block.keys, items[:, KEY_END] - items[:, KEY_START]) - 1

        def first_query_at(positions: Indices) -> Indices:
            return pattern.group * self._ranks.searchsorted(_FAR * numbers + positions)

        # A run's query heads see all of the block. `RUN_SIZE` carries its end through the cut.
        items[:, RUN_SIZE] = first_query_at(firsts + window) if window else items[:, QUERY_END]
        if pattern.causal or window:
            reach = 0 if pattern.causal or not window else window - 1
            items[:, QUERY_START] = first_query_at(firsts - reach)
            items[:, RUN_START] = first_query_at(lasts - reach)
        if window:
            is_global, beyond = firsts < items[:, GLOBAL_KEYS], first_query_at(lasts + window)
            items[:, QUERY_END] = np.where(is_global, items[:, QUERY_END], beyond)

        # A run's turn takes some of each query's heads, so it has whole queries only after several.
        unit = math.lcm(block.query_heads, pattern.group)
        total = int((items[:, QUERY_END] - items[:, QUERY_START]).sum())
        units = max(math.ceil(_MIN_CHUNK / unit), total // (_ENOUGH_KEY_ITEMS * unit))
        items = cut_items(items, units * unit)
        ends = np.minimum(items[:, RUN_SIZE], items[:, QUERY_END])
        in_order = pattern.group * _consecutive_from(self.queries, ends // pattern.group)
        starts = np.max([items[:, RUN_START], items[:, QUERY_START], in_order], axis=0)
        return _with_runs(items, starts, ends, unit)


def _consecutive_from(values: Indices, ends: Indices) -> Indices:
    """For each end, the earliest place from which the values up to that end rise by one."""
    breaks = np.append(0, 1 + np.flatnonzero(np.diff(values) != 1))
    return breaks[(breaks.searchsorted(ends) - 1).clip(0)]


def _with_runs(items: Indices, starts: Indices, ends: Indices, block: int) -> Indices:
    items[:, RUN_START], items[:, RUN_SIZE] = starts, (ends - starts).clip(0) // block * block
    return items
