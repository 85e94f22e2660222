"""What the attention programs share: finding and loading a block, and scoring it."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from megatron_ptune.kernels.attention.work_items import ITEM_SIZE

LOG2_E = tl.constexpr(math.log2(math.e))
"""Exponentials are taken to base two, which is one instruction."""

_ITEM_SIZE = tl.constexpr(ITEM_SIZE)
_FAR = tl.constexpr(2**30)


@dataclass(frozen=True)
class Shape:
    """All that a program is compiled for."""

    heads: int
    key_heads: int
    group: int
    head_size: int
    scale: float
    causal: bool
    window: int
    """0 for none."""
    softcap: float
    """0 for none."""
    max_distance: int
    block_queries: int
    block_keys: int
    block_features: int
    run_heads: int
    """How many of each query's heads a block has, in a run of queries."""
    has_runs: bool
    """Decoding's items have none."""


@triton.jit
def item_of_program(items: tl.tensor) -> tuple[tl.tensor, ...]:
    """The entries of this program's item."""
    item = items + tl.program_id(0) * _ITEM_SIZE
    return (
        tl.load(item).to(tl.int32),
        tl.load(item + 1).to(tl.int32),
        tl.load(item + 2).to(tl.int32),
        tl.load(item + 3).to(tl.int32),
        tl.load(item + 4).to(tl.int32),
        tl.load(item + 5).to(tl.int32),
        tl.load(item + 6).to(tl.int32),
        tl.load(item + 7).to(tl.int32),
    )


@triton.jit
def listed_queries(
    query_list: tl.tensor,
    position_list: tl.tensor,
    query_heads: tl.tensor,
    end: tl.tensor,
    shape: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each query head's token, head and position, and whether it exists."""
    live = query_heads < end
    tokens = tl.load(query_list + query_heads // shape.group, live, 0)
    positions = tl.load(position_list + query_heads // shape.group, live, 0).to(tl.int32)
    return tokens, tl.program_id(1) * shape.group + query_heads % shape.group, positions, live


@triton.jit
def listed_keys(
    key_list: tl.tensor,
    keys_values: tl.tensor,
    key_stride: tl.tensor,
    positions: tl.tensor,
    end: tl.tensor,
    shape: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The indices, keys and values at these positions of a segment."""
    live = positions < end
    indices = tl.load(key_list + positions, live, 0)
    starts = indices * key_stride + tl.program_id(1) * shape.head_size
    values = keys_values + shape.key_heads * shape.head_size
    return indices, load(keys_values, starts, live, shape), load(values, starts, live, shape)


@triton.jit
def consecutive_keys(
    keys_values: tl.tensor, key_stride: tl.tensor, first: tl.tensor, shape: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block of keys and values, from the index `first` on."""
    keys = keys_values + (first * key_stride + tl.program_id(1) * shape.head_size)
    values = keys + shape.key_heads * shape.head_size
    starts = tl.arange(0, shape.block_keys) * key_stride
    return load(keys, starts, None, shape), load(values, starts, None, shape)


@triton.jit
def seen_keys(
    positions: tl.tensor,
    live: tl.tensor,
    count: tl.tensor,
    global_keys: tl.tensor,
    shape: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """How many keys after the global ones no query here sees, and where those seen end."""
    first = tl.zeros_like(count)
    if shape.window:
        first = tl.maximum(first, tl.min(tl.where(live, positions, _FAR)) + 1 - shape.window)
    if shape.causal:
        count = tl.minimum(count, tl.max(positions) + 1)
    elif shape.window:
        count = tl.minimum(count, tl.max(tl.where(live, positions, -_FAR)) + shape.window)
    return tl.maximum(tl.minimum(first, count) - global_keys, 0), count


@triton.jit
def key_positions_outside(
    start: tl.tensor,
    gap: tl.tensor,
    global_keys: tl.tensor,
    run_start: tl.tensor,
    run_size: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    """The positions of a block of the keys that are seen, and are not in the run."""
    positions = start + tl.arange(0, shape.block_keys)
    if shape.window:
        positions += tl.where(positions < global_keys, 0, gap)
    return positions + tl.where(positions < run_start, 0, run_size)


@triton.jit
def masked(
    scores: tl.tensor,
    key_positions: tl.tensor,
    positions: tl.tensor,
    end: tl.tensor,
    global_keys: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    visible = key_positions < end
    if shape.causal:
        visible = visible & (key_positions <= positions)
    if shape.window:
        is_near = tl.abs(key_positions - positions) < shape.window
        visible = visible & (is_near | (key_positions < global_keys))
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def scores_of(
    down: tl.tensor,
    across: tl.tensor,
    bias: tl.tensor,
    heads: tl.tensor,
    offsets: tl.tensor,
    shape: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores over `shape.scale`, and their slopes by the products.

    `offsets` are the keys' positions less the queries'. The scale is left for the exponential's
    multiply-add, where it costs nothing.
    """
    scores = tl.dot(down, tl.trans(across), input_precision="ieee")
    slopes = tl.full((1, 1), 1.0, tl.float32)
    if shape.softcap > 0:
        tanh = 2 * tl.sigmoid(scores * (2 * shape.scale / shape.softcap)) - 1
        scores, slopes = tanh * (shape.softcap / shape.scale), 1 - tanh * tanh
    if bias is not None:
        columns = tl.minimum(tl.maximum(offsets, -shape.max_distance), shape.max_distance)
        centres = bias + (heads * (2 * shape.max_distance + 1) + shape.max_distance)
        scores += tl.load(centres + columns) * (1 / shape.scale)
    return scores, slopes


@triton.jit
def weights_of(scores: tl.tensor, offsets: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """The exponentials of what `scores_of` gave, over two to the power of `offsets`."""
    return tl.exp2(scores * (LOG2_E * shape.scale) - offsets)


@triton.jit
def places_of(
    starts: tl.tensor, live: tl.tensor | None, shape: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the features of heads lie, and which exist. With no `live`, all the heads do."""
    features = tl.arange(0, shape.block_features)[None, :]
    mask = features < shape.head_size
    if live is not None:
        mask = mask & live[:, None]
    return starts[:, None] + features, mask


@triton.jit
def load(
    tensor: tl.tensor, starts: tl.tensor, live: tl.tensor | None, shape: tl.constexpr
) -> tl.tensor:
    places, mask = places_of(starts, live, shape)
    return tl.load(tensor + places, mask, 0.0)


@triton.jit
def store(
    tensor: tl.tensor, starts: tl.tensor, heads: tl.tensor, live: tl.tensor, shape: tl.constexpr
) -> None:
    places, mask = places_of(starts, live, shape)
    tl.store(tensor + places, heads, mask)
