"""From segments to tiles of a bounded size: long segments are cut, and short ones batched."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.kernels.attention.kernel import HIDDEN_SCORE, Masking
from megatron_ptune.kernels.attention.plan import AttentionPlan, Indices, Segment
from megatron_ptune.kernels.transfer import to_device

# A tile has at most this many queries by this many keys, or as many pairs in another shape.
SIDE = 1024
# Costs in query-key pairs: gathering a key is worth this many queries, and a tile this many.
_KEY_COST = 32
_CPU_TILE_COST = 4096
_GPU_TILE_COST = 2**20
# PyTorch's CPU kernel skips hidden keys only by whole blocks. Bands of queries leave out more.
_CPU_KEY_BLOCK, _BAND = 512, 64


class TokenIndex:
    """Some tokens of a tensor. Consecutive ones are a slice, which spares a gather's copy."""

    def __init__(self, indices: Indices, device: torch.device) -> None:
        self._indices = to_device(indices, device)
        self.is_consecutive = bool((np.diff(indices) == 1).all())
        self._slice = slice(int(indices[0]), int(indices[-1]) + 1) if self.is_consecutive else None

    def read(self, packed: Tensor) -> Tensor:
        """Returns these tokens, as a copy or as a view."""
        if self._slice is None:
            return packed.index_select(0, self._indices)
        return packed[self._slice]

    def write(self, packed: Tensor, values: Tensor) -> None:
        if self._slice is None:
            packed.index_copy_(0, self._indices, values)
        else:
            packed[self._slice].copy_(values)

    def add(self, packed: Tensor, values: Tensor) -> None:
        if self._slice is None:
            packed.index_add_(0, self._indices, values)
        else:
            packed[self._slice].add_(values)


class Tile:
    """A batch of segments, padded to the longest. No query is in it twice."""

    def __init__(self, segments: Sequence[Segment], plan: AttentionPlan, masking: Masking) -> None:
        device, self._masking = plan.device, masking
        slots = _pad([segment.queries for segment in segments], plan.num_queries)
        # With its own key, since another row's NaN would be NaN even when masked.
        keys = _pad([segment.keys for segment in segments], None)
        self.shape = (*slots.shape, keys.shape[1])
        """Segments, queries and keys."""
        self.slots = TokenIndex(slots.ravel(), device)
        """Where each query's result belongs. That of padding goes after the last query's."""
        self.queries = TokenIndex(slots.ravel().clip(max=plan.num_queries - 1), device)
        self.keys = TokenIndex(keys.ravel(), device)

        positions = _pad([segment.positions for segment in segments], 0)
        key_counts = np.array([len(segment.keys) for segment in segments])[:, None]
        self._positions = to_device(positions, device)
        self._key_counts = to_device(key_counts, device)
        self._global_keys = to_device(np.array([x.global_keys for x in segments]), device)
        is_padding = slots == plan.num_queries
        farthest = positions.max()
        if not masking.causal:
            farthest = max(farthest, keys.shape[1] - 1 - positions.min())
        is_plain = masking.bias is None and farthest < (masking.window or np.inf)
        on_diagonal = (positions == np.arange(slots.shape[1])) & (positions < key_counts)
        sees_all = not masking.causal or (is_padding | (positions >= key_counts - 1)).all()

        self.is_triangle = bool(is_plain and masking.causal and (is_padding | on_diagonal).all())
        """Whether each query sees the keys up to its own number, which needs no mask."""
        self._mask_queries = 1 if is_plain and sees_all else slots.shape[1]
        is_whole = is_plain and sees_all and key_counts.min() == keys.shape[1]
        self._needs_mask = not (self.is_triangle or is_whole)

    @property
    def mask_size(self) -> int:
        segments, _, keys = self.shape
        heads = 1 if self._masking.bias is None else len(self._masking.bias)
        return segments * heads * self._mask_queries * keys if self._needs_mask else 0

    def mask(self) -> Tensor | None:
        """What is added to the scores, [segments, heads or 1, queries or 1, keys]."""
        if not self._needs_mask:
            return None
        masking = self._masking
        key_positions = torch.arange(self.shape[2], device=self._positions.device)
        offsets = key_positions - self._positions[:, : self._mask_queries, None]
        visible = (key_positions < self._key_counts)[:, None]
        if masking.causal:
            visible = visible & (offsets <= 0)
        if masking.window is not None:
            is_global = key_positions < self._global_keys[:, None, None]
            visible = visible & ((offsets.abs() < masking.window) | is_global)
        if masking.bias is None:
            return torch.where(visible[:, None], 0.0, HIDDEN_SCORE)
        columns = offsets.clamp_(-masking.max_distance, masking.max_distance).add_(
            masking.max_distance
        )
        bias = masking.bias.index_select(1, columns.flatten()).unflatten(1, columns.shape)
        return bias.masked_fill_(~visible, HIDDEN_SCORE).transpose(0, 1)


def tile_plan(plan: AttentionPlan, masking: Masking) -> tuple[list[Tile], list[Tile]]:
    """Tiles in which their queries first appear, and those whose results are merged in."""
    side = SIDE if masking.bias is None else SIDE // 2  # a bias has a mask for each head
    own = _rounds(plan.own, masking, side, in_bands=masking.causal and plan.device.type == "cpu")
    shared = _rounds(plan.shared, masking, side, in_bands=False)

    def tiles(rounds: list[list[Segment]]) -> list[Tile]:
        batches = (
            batch for pieces in rounds for batch in _batch_by_size(pieces, plan.device, side)
        )
        return [Tile(batch, plan, masking) for batch in batches]

    return tiles(own[:1]), tiles(own[1:] + shared)


def _batch_by_size(
    segments: list[Segment], device: torch.device, side: int
) -> Iterator[list[Segment]]:
    """Start a new batch whenever the present one is full, or padding it would cost more."""
    tile_cost = _CPU_TILE_COST if device.type == "cpu" else _GPU_TILE_COST
    members: list[Segment] = []
    most_queries = cost = 0
    for segment in sorted(segments, key=lambda segment: len(segment.keys)):
        queries, keys = len(segment.queries), len(segment.keys)
        segment_cost = keys * (queries + _KEY_COST)
        padded_cost = (len(members) + 1) * keys * (max(most_queries, queries) + _KEY_COST)
        if members and padded_cost > min(side**2, cost + segment_cost + tile_cost):
            yield members
            members, most_queries, cost = [], 0, 0
        members.append(segment)
        most_queries = max(most_queries, queries)
        cost += segment_cost
    yield members


def _rounds(
    segments: list[Segment], masking: Masking, side: int, *, in_bands: bool
) -> list[list[Segment]]:
    """Pieces of the segments. Each round has a query at most once, with its next keys."""
    rounds = defaultdict(list)
    for segment in segments:
        height = side * max(1, side // len(segment.keys))
        if in_bands and len(segment.keys) <= _CPU_KEY_BLOCK and _is_large_triangle(segment):
            height = _BAND
        elif masking.window is None and len(segment.queries) * len(segment.keys) <= side**2:
            rounds[0].append(segment)
            continue
        for start in range(0, len(segment.queries), height):
            part = slice(start, start + height)
            band = replace(
                segment, queries=segment.queries[part], positions=segment.positions[part]
            )
            for number, piece in enumerate(_cut_keys(band, masking, side)):
                rounds[number].append(piece)
    return list(rounds.values())


def _is_large_triangle(segment: Segment) -> bool:
    return len(segment.queries) >= 2 * _BAND and 2 * len(segment.queries) > len(segment.keys)


def _cut_keys(segment: Segment, masking: Masking, side: int) -> Iterator[Segment]:
    """Cuts a segment's keys into pieces, leaving out those that none of its queries sees."""
    first, end = 0, len(segment.keys)
    if masking.causal:
        end = min(end, int(segment.positions.max()) + 1)
    if masking.window is not None:
        first = max(first, int(segment.positions.min()) + 1 - masking.window)
        end = min(end, int(segment.positions.max()) + masking.window)
    width = side * max(1, side // len(segment.queries))
    has_gap = first > segment.global_keys
    for low, high in [(0, segment.global_keys), (first, end)] if has_gap else [(0, end)]:
        for start in range(low, high, width):
            yield segment.cut(start, min(start + width, high))


def _pad(arrays: list[Indices], filler: int | None) -> Indices:
    """Stacks arrays, padded with `filler` or else each with its own last entry."""
    if len(arrays) == 1:
        return arrays[0][None]
    padded = np.empty((len(arrays), max(map(len, arrays))), np.int64)
    for target, array in zip(padded, arrays, strict=True):
        target[: len(array)] = array
        target[len(array) :] = array[-1] if filler is None else filler
    return padded
