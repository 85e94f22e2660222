"""Attention over a packed run of tokens.

A segment names some queries and the keys that they may see, by their places in the run. Segments
may name the same keys, which is how rows attend to a prefix that is computed once. Rows are
padded only here, and only to the longest of a bundle of similar segments.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_ptune.kernels.transfer import to_device

Indices = NDArray[np.int64]

# Costs in query-key pairs: gathering a key is worth this many queries, and a bundle this many.
_KEY_COST = 32
_CPU_BUNDLE_COST = 4096
_GPU_BUNDLE_COST = 2**20
# All but cuDNN's, which takes up to a second to compile each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Segment:
    queries: Indices
    positions: Indices
    """Each query's position in its row."""
    keys: Indices
    """The row's keys in order: the first is at position 0."""


@dataclass(frozen=True)
class Bucket:
    """A row for each segment, padded with zeros. A row of zeros is a harmless segment too."""

    queries: Tensor
    positions: Tensor
    keys: Tensor
    last_key_positions: Tensor


def bundle_arrays(segments: Sequence[Segment]) -> dict[str, Indices]:
    """The fields of a `Bucket`, on the host."""
    return {
        "queries": _pad([segment.queries for segment in segments]),
        "positions": _pad([segment.positions for segment in segments]),
        "keys": _pad([segment.keys for segment in segments]),
        "last_key_positions": np.array([len(segment.keys) - 1 for segment in segments]),
    }


class AttentionPlan:
    """Who attends to whom in a microbatch. The segments have every query once, in order."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments = [segment for segment in segments if len(segment.queries)]
        self.device = device

    @cached_property
    def padded(self) -> "PaddedPlan":
        bundles, place = [], 0
        places = np.empty(sum(len(segment.queries) for segment in self.segments), np.int64)
        for members in _bundle_similar(self.segments, self.device):
            arrays = bundle_arrays(members)
            bundles.append(Bucket(**{k: to_device(x, self.device) for k, x in arrays.items()}))
            for segment in members:
                places[segment.queries] = place + np.arange(len(segment.queries))
                place += arrays["queries"].shape[1]
        return PaddedPlan(bundles, to_device(places, self.device))

    @property
    def most_queries(self) -> int:
        return max(len(segment.queries) for segment in self.segments)


class PaddedPlan:
    """A plan as tensors alone. `places` has each query's place in the flattened bundles."""

    def __init__(self, bundles: list[Bucket], places: Tensor) -> None:
        self.bundles, self.places = bundles, places
        self.most_queries = max(bundle.queries.shape[1] for bundle in bundles)
        self.queries = _Gather([bundle.queries for bundle in bundles])

    @cached_property
    def keys(self) -> "_Gather":
        return _Gather([bundle.keys for bundle in self.bundles])

    @cached_property
    def keys_and_values(self) -> "_Gather":
        """They alternate in one tensor."""
        return _Gather([2 * bundle.keys + odd for bundle in self.bundles for odd in (0, 1)])


Plan = AttentionPlan | PaddedPlan


class _Gather:
    """Every bundle's tokens in one pass, so that the backward pass also scatters only once."""

    def __init__(self, places: list[Tensor]) -> None:
        self._shapes, self._sizes = [own.shape for own in places], [own.numel() for own in places]
        self._places = torch.cat([own.flatten() for own in places])

    def __call__(self, tokens: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """For each bundle, [segments, tokens, ...]."""
        if tokens.requires_grad:  # converted first, so that gradients are added up in `dtype`
            tokens = tokens.to(dtype)
        gathered = tokens.index_select(0, self._places).to(dtype)
        parts = gathered.split(self._sizes) if len(self._sizes) > 1 else [gathered]
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]


class PackedAttention:
    """A plan with its masks, made once for all the layers that use it.

    `bias` maps key positions less query positions, [..., queries, keys], to [..., heads, queries,
    keys]. With a `window`, a query sees that many keys, itself included.
    """

    def __init__(
        self,
        plan: Plan,
        dtype: torch.dtype,
        *,
        causal: bool,
        window: int | None = None,
        bias: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._plan = plan.padded if isinstance(plan, AttentionPlan) else plan
        self._masks = []
        # A CPU's half-precision attention is several times slower than its float32 one.
        self._dtype = dtype = torch.float32 if self._plan.places.is_cpu else dtype
        for bundle in self._plan.bundles:
            key_positions = torch.arange(bundle.keys.shape[1], device=bundle.keys.device)
            offsets = key_positions - bundle.positions[:, :, None]
            # Padding queries are at position 0, so they too see a key and stay finite.
            visible = (
                offsets <= 0
                if causal
                else key_positions <= bundle.last_key_positions[:, None, None]
            )
            if window is not None:
                visible &= offsets > -window
            scores = 0.0 if bias is None else bias(offsets)
            self._masks.append(
                torch.where(visible[:, None], scores, -torch.inf).to(dtype).contiguous()
            )

    @sdpa_kernel(_BACKENDS)
    def __call__(self, queries: Tensor, keys_values: Tensor, scale: float) -> Tensor:
        """[queries, heads, width] and [keys, 2, key heads, width] to [queries, heads × width]."""
        gathered = [
            x.transpose(1, 2)
            for x in self._plan.keys_and_values(keys_values.flatten(0, 1), self._dtype)
        ]
        group = queries.shape[1] // keys_values.shape[2]
        if group > 1 and not queries.is_cpu:  # the fused kernel that takes a mask has no groups
            gathered = [x.repeat_interleave(group, dim=1) for x in gathered]
        outputs = [
            F.scaled_dot_product_attention(
                own.transpose(1, 2),
                keys,
                values,
                mask,
                scale=scale,
                enable_gqa=keys.shape[1] != own.shape[2],
            ).transpose(1, 2)
            for own, keys, values, mask in zip(
                self._plan.queries(queries, self._dtype),
                gathered[::2],
                gathered[1::2],
                self._masks,
                strict=True,
            )
        ]
        return self._unpadded(outputs).flatten(1).to(queries.dtype)

    def pad_source(self, source: Tensor) -> list[Tensor]:
        """What `over_source` attends to, gathered once for all layers."""
        return self._plan.keys(source, self._dtype)

    def over_source(self, queries: Tensor, padded_source: list[Tensor], scale: float) -> Tensor:
        """Attention whose keys and values are the source's states themselves, in every head.

        Queries and the result are [queries, heads, hidden].
        """
        outputs = []
        for own, source, mask in zip(
            self._plan.queries(queries, self._dtype), padded_source, self._masks, strict=True
        ):
            scores = torch.baddbmm(mask[:, 0], own.flatten(1, 2), source.mT, alpha=scale)
            outputs.append((scores.softmax(dim=2) @ source).view_as(own))
        return self._unpadded(outputs)

    def _unpadded(self, outputs: list[Tensor]) -> Tensor:
        flat = [output.flatten(0, 1) for output in outputs]
        padded = flat[0] if len(flat) == 1 else torch.cat(flat)
        return padded.index_select(0, self._plan.places)


def _bundle_similar(segments: list[Segment], device: torch.device) -> Iterator[list[Segment]]:
    """Start a new bundle whenever padding the present one would cost more than that."""
    bundle_cost = _CPU_BUNDLE_COST if device.type == "cpu" else _GPU_BUNDLE_COST
    members: list[Segment] = []
    most_queries = cost = 0
    for segment in sorted(segments, key=lambda segment: len(segment.keys)):
        queries, keys = len(segment.queries), len(segment.keys)
        own_cost = keys * (queries + _KEY_COST)
        padded_cost = (len(members) + 1) * keys * (max(most_queries, queries) + _KEY_COST)
        if members and padded_cost > cost + own_cost + bundle_cost:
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
