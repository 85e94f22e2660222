"""Attention over a packed run of tokens.

A segment names some queries and the keys that they may see, by their places in the run. Segments
may name the same keys, which is how rows attend to a prefix that is computed once. Rows are
padded only here, and only to the longest of a bucket of similar segments.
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
ScoreBias = Callable[[Tensor], Tensor]
"""From key less query positions, [rows, queries, keys], to [rows, heads, queries, keys]."""

# Costs in query-key pairs: gathering a key is worth this many queries, and a bucket this many.
_KEY_COST = 32
_CPU_BUCKET_COST = 4096
_GPU_BUCKET_COST = 2**20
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


def bucket_arrays(segments: Sequence[Segment]) -> dict[str, Indices]:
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
        buckets, place = [], 0
        places = np.empty(sum(len(segment.queries) for segment in self.segments), np.int64)
        for members in _group_by_size(self.segments, self.device):
            arrays = bucket_arrays(members)
            tensors = {name: to_device(array, self.device) for name, array in arrays.items()}
            buckets.append(Bucket(**tensors))
            for segment in members:
                places[segment.queries] = place + np.arange(len(segment.queries))
                place += arrays["queries"].shape[1]
        return PaddedPlan(buckets, to_device(places, self.device))

    @cached_property
    def most_queries(self) -> int:
        return max(len(segment.queries) for segment in self.segments)


class PaddedPlan:
    """A plan as tensors alone. `places` has each query's place in the flattened buckets."""

    def __init__(self, buckets: list[Bucket], places: Tensor) -> None:
        self.buckets, self.places = buckets, places
        self.most_queries = max(bucket.queries.shape[1] for bucket in buckets)
        self.gather_queries = _Gather([bucket.queries for bucket in buckets])

    @property
    def padded(self) -> "PaddedPlan":
        return self

    @cached_property
    def gather_keys(self) -> "_Gather":
        return _Gather([bucket.keys for bucket in self.buckets])

    @cached_property
    def gather_keys_values(self) -> "_Gather":
        """Keys and values alternate, both in its input and in its result."""
        return _Gather([2 * bucket.keys + odd for bucket in self.buckets for odd in (0, 1)])

    def unpad(self, outputs: list[Tensor]) -> Tensor:
        """From [segments, queries, ...] for each bucket, to the real queries in order."""
        flat = [output.flatten(0, 1) for output in outputs]
        joined = flat[0] if len(flat) == 1 else torch.cat(flat)
        return joined.index_select(0, self.places)


AnyAttentionPlan = AttentionPlan | PaddedPlan
"""Segments on the host, as packing makes them, or buckets on the device, as a graph needs them."""


class _Gather:
    """Every bucket's tokens in one pass, so that the backward pass also scatters only once."""

    def __init__(self, indices: list[Tensor]) -> None:
        self._shapes = [index.shape for index in indices]
        self._sizes = [index.numel() for index in indices]
        self._indices = torch.cat([index.flatten() for index in indices])

    def __call__(self, tokens: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """For each bucket, [segments, tokens, ...]."""
        if tokens.requires_grad:  # converted first, so that gradients are added up in `dtype`
            tokens = tokens.to(dtype)
        gathered = tokens.index_select(0, self._indices).to(dtype)
        parts = gathered.split(self._sizes) if len(self._sizes) > 1 else [gathered]
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]


class PaddedAttention:
    """A plan with its masks, made once for all the layers that use it."""

    def __init__(
        self,
        plan: AnyAttentionPlan,
        dtype: torch.dtype,
        *,
        causal: bool,
        window: int | None = None,
        bias: ScoreBias | None = None,
    ) -> None:
        self._plan = plan.padded
        # A CPU's half-precision attention is several times slower than its float32 one.
        self._dtype = torch.float32 if self._plan.places.is_cpu else dtype
        self._masks = [
            build_mask(bucket, self._dtype, causal=causal, window=window, bias=bias)
            for bucket in self._plan.buckets
        ]

    @sdpa_kernel(_BACKENDS)
    def __call__(self, queries: Tensor, keys_values: Tensor, scale: float) -> Tensor:
        """[queries, heads, size] and [keys, 2, key heads, size] to [queries, heads × size]."""
        gathered = self._plan.gather_keys_values(keys_values.flatten(0, 1), self._dtype)
        gathered = [part.transpose(1, 2) for part in gathered]
        group = queries.shape[1] // keys_values.shape[2]
        if group > 1 and not queries.is_cpu:  # the fused kernel that takes a mask has no groups
            gathered = [part.repeat_interleave(group, dim=1) for part in gathered]
        padded_queries = self._plan.gather_queries(queries, self._dtype)
        buckets = zip(padded_queries, gathered[::2], gathered[1::2], self._masks, strict=True)
        outputs = []
        for bucket_queries, keys, values, mask in buckets:
            by_head = bucket_queries.transpose(1, 2)
            is_grouped = keys.shape[1] != by_head.shape[1]
            output = F.scaled_dot_product_attention(
                by_head, keys, values, mask, scale=scale, enable_gqa=is_grouped
            )
            outputs.append(output.transpose(1, 2))
        return self._plan.unpad(outputs).flatten(1).to(queries.dtype)


def build_mask(
    bucket: Bucket,
    dtype: torch.dtype,
    *,
    causal: bool,
    window: int | None = None,
    bias: ScoreBias | None = None,
) -> Tensor:
    """What is added to the scores. With a `window`, a query sees that many keys, its own too."""
    key_positions = torch.arange(bucket.keys.shape[1], device=bucket.keys.device)
    offsets = key_positions - bucket.positions[:, :, None]
    # Padding queries are at position 0, so they too see a key and stay finite.
    visible = offsets <= 0 if causal else key_positions <= bucket.last_key_positions[:, None, None]
    if window is not None:
        visible &= offsets > -window
    scores = 0.0 if bias is None else bias(offsets)
    return torch.where(visible[:, None], scores, -torch.inf).to(dtype).contiguous()


def _group_by_size(segments: list[Segment], device: torch.device) -> Iterator[list[Segment]]:
    """Start a new bucket whenever padding the present one would cost more than that."""
    bucket_cost = _CPU_BUCKET_COST if device.type == "cpu" else _GPU_BUCKET_COST
    members: list[Segment] = []
    most_queries = cost = 0
    for segment in sorted(segments, key=lambda segment: len(segment.keys)):
        queries, keys = len(segment.queries), len(segment.keys)
        segment_cost = keys * (queries + _KEY_COST)
        padded_cost = (len(members) + 1) * keys * (max(most_queries, queries) + _KEY_COST)
        if members and padded_cost > cost + segment_cost + bucket_cost:
            yield members
            members, most_queries, cost = [], 0, 0
        members.append(segment)
        most_queries = max(most_queries, queries)
        cost += segment_cost
    yield members


def _pad(rows: list[Indices]) -> Indices:
    padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
