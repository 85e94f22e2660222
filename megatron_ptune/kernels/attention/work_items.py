"""The items of work that the Triton attention kernel's programs take, one each.

The heads that share a key head are attended together, so items count *query heads*: each is one
such head of one query. An item of zeros is empty, which lets a list be padded to a fixed size.

A program holds a block of queries and goes through their keys, or the other way round. An item's
*run* is some whole blocks of those that need no mask and lie one after another in memory, so that
they can be loaded ahead of their use.
"""

import numpy as np

from megatron_ptune.kernels.attention.plan import Indices

ITEM_SIZE = 8
QUERY_START, QUERY_END, KEY_START, KEY_END, GLOBAL_KEYS, RUN_START, RUN_SIZE, OWN = range(ITEM_SIZE)
"""An item's entries. The keys are all of its segment's, and each list defines the last entry."""


def item_bounds(
    query_heads: Indices, key_starts: Indices, key_ends: Indices, global_keys: Indices
) -> Indices:
    """One item for each segment, whose `query_heads` follow those of the segment before."""
    ends, items = query_heads.cumsum(), np.zeros((len(query_heads), ITEM_SIZE), np.int64)
    items.T[:RUN_START] = ends - query_heads, ends, key_starts, key_ends, global_keys
    return items


def cut_items(items: Indices, size: int) -> Indices:
    """Cuts items into ones of at most `size` query heads, and drops those that have none."""
    numbers, starts = range_steps(items[:, QUERY_START], items[:, QUERY_END], size)
    pieces = items[numbers]
    pieces[:, QUERY_START] = starts
    pieces[:, QUERY_END] = np.minimum(starts + size, pieces[:, QUERY_END])
    return pieces


def range_steps(starts: Indices, ends: Indices, step: int) -> tuple[Indices, Indices]:
    """Every value of each `range(start, end, step)`, after the number of its range."""
    counts = np.maximum(-((starts - ends) // step), 0)
    numbers = np.repeat(np.arange(len(counts)), counts)
    within = np.arange(len(numbers)) - (counts.cumsum() - counts)[numbers]
    return numbers, starts[numbers] + step * within
