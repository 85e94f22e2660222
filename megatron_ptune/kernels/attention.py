"""Attention over a packed run of tokens.

A segment names some queries and the keys that they may see, by their places in the run. Segments
may name the same keys, which is how rows attend to a prefix that is computed once. Rows are
padded only here, and only to the longest of a bundle of similar segments.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]

# Costs in query-key pairs: gathering a key is worth this many queries, and a bundle this many.
_KEY_COST = 32
_BUNDLE_COST = 4096


@dataclass(frozen=True)
class Segment:
    queries: Indices
    positions: Indices
    """Each query's position in its row."""
    keys: Indices
    """The row's keys in order: the first is at position 0."""


@dataclass(frozen=True)
class _Bundle:
    """Segments padded to one size: [segments, queries], [segments, keys] and [segments]."""

    queries: Tensor
    positions: Tensor
    keys: Tensor
    key_counts: Tensor


class AttentionPlan:
    """Who attends to whom in a microbatch. Every query must be in exactly one segment."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.bundles: list[_Bundle] = []
        padded_places = np.empty(sum(len(segment.queries) for segment in segments), np.int64)
        place = 0
        for members in _bundle_similar([s for s in segments if len(s.queries)]):
            arrays = (
                _pad([segment.queries for segment in members]),
                _pad([segment.positions for segment in members]),
                _pad([segment.keys for segment in members]),
                np.array([len(segment.keys) for segment in members]),
            )
            self.bundles.append(_Bundle(*(torch.from_numpy(a).to(device) for a in arrays)))
            for segment in members:
                padded_places[segment.queries] = place + np.arange(len(segment.queries))
                place += arrays[0].shape[1]
        self.padded_places = torch.from_numpy(padded_places).to(device)


class PackedAttention:
    """A plan with its masks, made once for all the layers that use it.

    `bias` maps key positions less query positions, [..., queries, keys], to [..., heads, queries,
    keys]. With a `window`, a query sees that many keys, itself included.
    """

    def __init__(
        self,
        plan: AttentionPlan,
        dtype: torch.dtype,
        *,
        causal: bool,
        window: int | None = None,
        bias: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._plan = plan
        self._masks = []
        for bundle in plan.bundles:
            key_positions = torch.arange(bundle.keys.shape[1], device=bundle.keys.device)
            offsets = key_positions - bundle.positions[:, :, None]
            # Padding queries are at position 0, so they too see a key and stay finite.
            visible = offsets <= 0 if causal else key_positions < bundle.key_counts[:, None, None]
            if window is not None:
                visible &= offsets > -window
            scores = 0.0 if bias is None else bias(offsets)
            self._masks.append(torch.where(visible[:, None], scores, -torch.inf).to(dtype))

    def __call__(self, queries: Tensor, keys_values: Tensor, scale: float) -> Tensor:
        """[queries, heads, width] and [keys, 2, key heads, width] to [queries, heads × width]."""
        outputs = []
        for bundle, mask in zip(self._plan.bundles, self._masks, strict=True):
            keys, values = _gather(keys_values, bundle.keys).unbind(2)
            attended = F.scaled_dot_product_attention(
                _gather(queries, bundle.queries).transpose(1, 2),
                keys.transpose(1, 2),
                values.transpose(1, 2),
                attn_mask=mask,
                scale=scale,
                enable_gqa=keys.shape[2] != queries.shape[1],
            )
            outputs.append(attended.transpose(1, 2).flatten(2).flatten(0, 1))
        padded = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return padded.index_select(0, self._plan.padded_places)


def _bundle_similar(segments: list[Segment]) -> Iterator[list[Segment]]:
    """Start a new bundle whenever padding the present one would cost more than that."""
    members: list[Segment] = []
    most_queries = cost = 0
    for segment in sorted(segments, key=lambda segment: len(segment.keys)):
        queries, keys = len(segment.queries), len(segment.keys)
        own_cost = keys * (queries + _KEY_COST)
        padded_cost = (len(members) + 1) * keys * (max(most_queries, queries) + _KEY_COST)
        if members and padded_cost > cost + own_cost + _BUNDLE_COST:
            yield members
            members, most_queries, cost = [], 0, 0
        members.append(segment)
        most_queries, cost = max(most_queries, queries), cost + own_cost
    yield members


def _pad(rows: list[Indices]) -> Indices:
    padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


def _gather(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens.index_select(0, places.flatten()).unflatten(0, places.shape)
