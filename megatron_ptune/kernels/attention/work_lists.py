"""A plan as lists of work for FlashAttention: an item for each of its programs.

The heads that share a key head are attended together, so a *row* is one query's one such head. An
item of zeros is empty, which lets a list be padded to a fixed size.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.kernels.attention.decode_plan import DecodePlan
from megatron_ptune.kernels.attention.kernel import AttentionKernel, Masking
from megatron_ptune.kernels.attention.plan import AttentionPlan, Indices, Segment
from megatron_ptune.kernels.transfer import IndexBuffer
from megatron_ptune.specs.architecture import AttentionSpec

ITEM_SIZE = 6
"""Its first and end row, its segment's first key, end key and count of global keys, and one entry
that each list defines."""
BLOCKS_PER_CHUNK = 32
"""A key's gradient is summed over this many blocks of rows at a time, by programs in parallel."""


@dataclass(frozen=True)
class Blocking:
    group: int
    """How many heads share a key head."""
    block: int
    """How many rows, and how many keys, a program holds at once."""

    @staticmethod
    def of(spec: AttentionSpec, dtype: torch.dtype) -> "Blocking":
        # The most that fits shared memory and, in float32, the registers.
        if dtype.itemsize == 2:
            block = 64 if spec.head_size <= 128 else 32
        else:
            block = 32 if spec.head_size <= 64 else 16
        return Blocking(spec.heads // spec.key_heads, block)


@dataclass(frozen=True, eq=False)
class WorkLists:
    blocking: Blocking
    queries: Tensor
    """Each segment's, in order of position."""
    positions: Tensor
    keys: Tensor
    shared_items: Tensor
    """A block of rows, with the keys that they share."""
    own_items: Tensor
    """A block of rows, with their own keys. The last entry is 1 if they have shared keys too."""
    key_items: Tensor
    """A chunk of rows, with the block of keys that starts at the last entry."""

    @staticmethod
    def of(plan: AttentionPlan | DecodePlan, blocking: Blocking) -> "WorkLists":
        if isinstance(plan, DecodePlan):
            arrays = list_decode_work(plan, blocking)
            in_place = {"keys": plan.device_table.view(-1)}
        else:
            arrays = list_work(plan, blocking, plan.num_queries)
            in_place = {}
        buffer = IndexBuffer({name: len(array) for name, array in arrays.items()}, plan.device)
        buffer.fill(arrays)
        return WorkLists(blocking, **buffer.tensors, **in_place)


FlashKernel = Callable[[WorkLists, Masking], AttentionKernel]
"""The class of the kernel that takes them."""


def list_work(plan: AttentionPlan, blocking: Blocking, num_queries: int) -> Mapping[str, Indices]:
    """The arrays of `WorkLists`. Queries past the plan's are padding, and attend to key 0."""
    padding = np.arange(plan.num_queries, num_queries)
    own = [*plan.own, Segment(padding, np.zeros_like(padding), np.zeros(1, np.int64))]
    segments = own + plan.shared
    counts = np.array([len(segment.queries) for segment in segments])
    key_counts = np.array([len(segment.keys) for segment in segments])
    queries = np.concatenate([segment.queries for segment in segments])
    positions = np.concatenate([segment.positions for segment in segments])
    order = np.lexsort((positions, np.repeat(np.arange(len(segments)), counts)))
    queries, positions = queries[order], positions[order]

    key_ends, global_keys = key_counts.cumsum(), np.array([x.global_keys for x in segments])
    bounds = _bounds(counts, key_ends - key_counts, key_ends, global_keys, blocking)
    chunks = _cut_rows(bounds, BLOCKS_PER_CHUNK * blocking.block)
    chunk_numbers, first_keys = _steps(chunks[:, 2], chunks[:, 3], blocking.block)
    return {
        "queries": queries,
        "positions": positions,
        "keys": np.concatenate([segment.keys for segment in segments]),
        **_query_items(bounds[: len(own)], bounds[len(own) :], queries, num_queries, blocking),
        "key_items": np.column_stack([chunks[chunk_numbers], first_keys]).ravel(),
    }


def list_decode_work(plan: DecodePlan, blocking: Blocking) -> Mapping[str, Indices]:
    """For a forward pass. The list of keys is the plan's table, which is on the device already."""
    count, starts = len(plan.rows), plan.rows * plan.table.shape[1]
    queries = np.concatenate([np.arange(count), *(x.queries for x in plan.shared)])
    positions = plan.lengths[queries] - 1
    positions[:count] -= plan.shared_lengths
    leaders = np.array([x.queries[0] for x in plan.shared], np.int64)
    own_starts = starts + plan.shared_lengths
    bounds = _bounds(
        np.array([1] * count + [len(x.queries) for x in plan.shared]),
        np.append(own_starts, starts[leaders]),
        np.append(starts + plan.lengths, own_starts[leaders]),
        np.append((plan.global_keys - plan.shared_lengths).clip(0), plan.global_keys[leaders]),
        blocking,
    )
    items = _query_items(bounds[:count], bounds[count:], queries, count, blocking)
    return {"queries": queries, "positions": positions, **items, "key_items": queries[:0]}


def _bounds(
    counts: Indices,
    key_starts: Indices,
    key_ends: Indices,
    global_keys: Indices,
    blocking: Blocking,
) -> Indices:
    """For segments with these counts of queries, the entries that all items have."""
    row_ends = blocking.group * counts.cumsum()
    row_starts = row_ends - blocking.group * counts
    return np.stack([row_starts, row_ends, key_starts, key_ends, global_keys], axis=1)


def _query_items(
    own: Indices, shared: Indices, queries: Indices, num_queries: int, blocking: Blocking
) -> dict[str, Indices]:
    has_shared = np.zeros(num_queries, np.int64)
    has_shared[queries[num_queries:]] = 1
    blocks = _cut_rows(own, blocking.block)
    own_items = np.column_stack([blocks, has_shared[queries[blocks[:, 0] // blocking.group]]])
    return {
        "shared_items": np.pad(_cut_rows(shared, blocking.block), ((0, 0), (0, 1))).ravel(),
        "own_items": own_items[::-1].ravel(),  # late rows see the most keys, so they start first
    }


def _cut_rows(bounds: Indices, size: int) -> Indices:
    """Each line of `bounds` becomes as many lines as give each at most `size` rows."""
    numbers, starts = _steps(bounds[:, 0], bounds[:, 1], size)
    pieces = bounds[numbers]
    pieces[:, 0], pieces[:, 1] = starts, np.minimum(starts + size, pieces[:, 1])
    return pieces


def _steps(starts: Indices, ends: Indices, step: int) -> tuple[Indices, Indices]:
    """Every value of each `range(start, end, step)`, after the number of its range."""
    counts = -((starts - ends) // step)
    numbers = np.repeat(np.arange(len(counts)), counts)
    within = np.arange(len(numbers)) - (counts.cumsum() - counts)[numbers]
    return numbers, starts[numbers] + step * within
