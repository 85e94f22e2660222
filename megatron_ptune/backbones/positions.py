"""Learned and rotary positions, and T5's bias by distance."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from megatron_ptune.backbones.layers import Norm
from megatron_ptune.specs.architecture import (
    Architecture,
    LearnedPositions,
    RelativePositions,
    RotaryPositions,
)


class PositionTable(nn.Module):
    def __init__(self, architecture: Architecture, learned: LearnedPositions) -> None:
        super().__init__()
        hidden, self._first = architecture.hidden_size, learned.first
        self.table = nn.Embedding(learned.first + architecture.max_positions, hidden)
        self.token_types = (
            nn.Embedding(learned.token_types, hidden) if learned.token_types else None
        )
        self.norm = Norm(architecture) if learned.token_types else None

    def forward(self, states: Tensor, positions: Tensor) -> Tensor:
        states = states + self.table(positions + self._first)
        if self.token_types is None or self.norm is None:
            return states
        return self.norm(states + self.token_types.weight[0])


def rotary_frequencies(rotary: RotaryPositions, head_size: int) -> Tensor:
    width = int(head_size * rotary.share)
    frequencies = 1.0 / rotary.theta ** (torch.arange(0, width, 2, device="cpu") / width)
    if rotary.wavelengths is None:
        return frequencies / rotary.factor
    fast, slow = (2 * math.pi / wavelength for wavelength in rotary.wavelengths)
    kept = ((frequencies - slow) / (fast - slow)).clamp(0, 1)
    return torch.lerp(frequencies / rotary.factor, frequencies, kept)


class Rotation:
    """Turns each pair of a head's features, one from each half, by its token's position."""

    def __init__(self, frequencies: Tensor, positions: Tensor) -> None:
        angles = positions[:, None, None] * frequencies
        self._cos = angles.cos().repeat(1, 1, 2)
        self._sin = torch.cat([-angles.sin(), angles.sin()], dim=-1)

    def __call__(self, heads: Tensor) -> Tensor:
        width = self._cos.shape[-1]
        if width < heads.shape[-1]:
            return torch.cat([self(heads[..., :width]), heads[..., width:]], dim=-1)
        swapped = heads.roll(width // 2, dims=-1)
        return torch.addcmul(heads * self._cos, swapped, self._sin)


class DistanceBias(nn.Module):
    """A score for each head and bucket of distance: exact when near, logarithmic when far."""

    split_dims: ClassVar = {"weight": 0}

    def __init__(self, relative: RelativePositions, heads: int, *, causal: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(heads, relative.buckets))
        self._reach = relative.max_distance
        self._causal = causal

    def forward(self, offsets: Tensor, factor: int = 1) -> Tensor:
        """Key less query positions, [rows, queries, keys], to [rows, heads, queries, keys]."""
        span = torch.arange(-self._reach, self._reach + 1, device=offsets.device)
        by_offset = factor * self.weight[:, self._buckets(span)]
        return by_offset[:, offsets.clamp(-self._reach, self._reach) + self._reach].transpose(0, 1)

    def _buckets(self, offsets: Tensor) -> Tensor:
        buckets = self.weight.shape[1] if self._causal else self.weight.shape[1] // 2
        distances = (-offsets).clamp(min=0) if self._causal else offsets.abs()
        exact = buckets // 2
        share = torch.log(distances.clamp(min=exact) / exact) / math.log(self._reach / exact)
        far = (exact + (share * (buckets - exact)).long()).clamp(max=buckets - 1)
        own_side = torch.where(distances < exact, distances, far)
        return own_side if self._causal else own_side + buckets * (offsets > 0)
