"""From the QKV projection to the heads that attention takes: split, normalised and rotated."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_ptune.kernels.norm import NormWeights, normalize


class Rotation:
    """Rotates each pair of a head's features, one from each half, by its token's position."""

    def __init__(self, frequencies: Tensor, positions: Tensor, magnitude: float = 1) -> None:
        """`frequencies` is one vector, or [tokens, 1, frequencies]."""
        angles = positions[:, None, None] * frequencies
        self.width = 2 * frequencies.shape[-1]
        """How many of a head's features are rotated, from its start."""
        self.cos = angles.cos().repeat(1, 1, 2)
        self.sin = torch.cat([-angles.sin(), angles.sin()], dim=-1)
        if magnitude != 1:
            self.cos, self.sin = magnitude * self.cos, magnitude * self.sin

    def __call__(self, heads: Tensor) -> Tensor:
        if self.width < heads.shape[-1]:
            return torch.cat([self(heads[..., : self.width]), heads[..., self.width :]], dim=-1)
        swapped = heads.roll(self.width // 2, dims=-1)
        return torch.addcmul(heads * self.cos, swapped, self.sin)


class HeadNorms(NamedTuple):
    """Norms over each head, with one epsilon."""

    query: NormWeights
    key: NormWeights


def split_heads(
    projected: Tensor, key_heads: int, norms: HeadNorms | None, rotation: Rotation | None
) -> tuple[Tensor, Tensor]:
    """Splits [tokens, all heads, head size] into the queries, and the keys with the values."""
    heads = projected.shape[1] - 2 * key_heads
    if norms is None and rotation is None:
        queries, keys_values = projected.split([heads, 2 * key_heads], dim=1)
        return queries, keys_values.unflatten(1, (2, key_heads))
    placed, values = projected.split_with_sizes([heads + key_heads, key_heads], dim=1)
    if norms is not None:
        queries, keys = placed.split_with_sizes([heads, key_heads], dim=1)
        placed = torch.cat([normalize(queries, norms.query), normalize(keys, norms.key)], dim=1)
    if rotation is not None:
        placed = rotation(placed)
    queries, keys = placed.to(values.dtype).split_with_sizes([heads, key_heads], dim=1)
    return queries, torch.stack([keys, values], dim=1)
