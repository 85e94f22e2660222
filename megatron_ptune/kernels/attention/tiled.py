"""Attention in PyTorch alone, a tile at a time. It is the CPU's kernel, and a GPU's fallback."""

import torch
from torch import Tensor

from megatron_ptune.kernels.attention import dense
from megatron_ptune.kernels.attention.kernel import (
    HIDDEN_SCORE,
    AttentionKernel,
    AttentionOutput,
    Masking,
)
from megatron_ptune.kernels.attention.plan import AttentionPlan
from megatron_ptune.kernels.attention.tiles import Tile, TokenIndex, tile_plan
from megatron_ptune.kernels.budgets import KEPT_MASK_SIZE


class TiledAttention(AttentionKernel):
    """Attention over a plan's tiles, merged by their log-sum-exps.

    It works in float32: a CPU's half-precision attention is several times slower.
    """

    def __init__(self, plan: AttentionPlan, masking: Masking) -> None:
        first_tiles, later_tiles = tile_plan(plan, masking)
        self._tiles, self._merging = first_tiles + later_tiles, set(later_tiles)
        self._softcap = masking.softcap
        self._kept_masks: dict[Tile, Tensor | None] = {}
        room = KEPT_MASK_SIZE
        for tile in self._tiles:
            if tile.mask_size <= room:
                self._kept_masks[tile] = tile.mask()
                room -= tile.mask_size
        self._is_one_segment = (
            len(self._tiles) == len(plan.segments) == 1 and self._tiles[0].slots.is_consecutive
        )

    def __call__(
        self, queries: Tensor, keys_values: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        if torch.is_grad_enabled() or sinks is not None or not self._is_one_segment:
            return super().__call__(queries, keys_values, scale, sinks)
        # Nothing is merged or kept, which is most of the work when one answer is decoded.
        outputs, _ = dense.attend(self._operands(self._tiles[0], queries, keys_values, scale))
        return outputs[0].transpose(0, 1).flatten(1).to(queries.dtype)

    def forward(self, queries: Tensor, keys_values: Tensor, scale: float) -> AttentionOutput:
        count, heads, head_size = queries.shape
        # The last entry of each takes the results of padding.
        outputs = queries.new_zeros(count + 1, heads, head_size, dtype=torch.float32)
        log_sums = outputs.new_full((count + 1, heads), HIDDEN_SCORE)
        for tile in self._tiles:
            operands = self._operands(tile, queries, keys_values, scale)
            tile_outputs, tile_sums = map(_by_token, dense.attend(operands))
            if tile in self._merging:
                sums_so_far = tile.slots.read(log_sums)
                share = (tile_sums - sums_so_far).sigmoid_()[:, :, None]
                tile_outputs = tile.slots.read(outputs).lerp_(tile_outputs, share)
                tile_sums = torch.logaddexp(sums_so_far, tile_sums)
            tile.slots.write(outputs, tile_outputs)
            tile.slots.write(log_sums, tile_sums)
        return AttentionOutput(
            queries, keys_values, outputs[:count].to(queries.dtype), log_sums[:count]
        )

    def backward(
        self, gradient: Tensor, attended: AttentionOutput, scale: float
    ) -> tuple[Tensor, Tensor]:
        queries, keys_values, outputs, log_sums = attended
        # An infinite log-sum-exp gives padding no weight on any key, and so no gradient.
        log_sums = torch.cat([log_sums, torch.full_like(log_sums[:1], torch.inf)])
        query_gradient = queries.new_zeros(queries.shape, dtype=torch.float32)
        by_kind = query_gradient.new_zeros(2, len(keys_values), *keys_values.shape[2:])
        for tile in self._tiles:
            for_queries, for_keys, for_values = dense.attend_backward(
                self._operands(tile, queries, keys_values, scale),
                _gather(gradient, tile.queries, tile),
                _gather(outputs, tile.queries, tile),
                _gather(log_sums, tile.slots, tile),
            )
            tile.queries.add(query_gradient, _by_token(for_queries))
            tile.keys.add(by_kind[0], _by_token(for_keys))
            tile.keys.add(by_kind[1], _by_token(for_values))
        return query_gradient, by_kind.transpose(0, 1)

    def _operands(
        self, tile: Tile, queries: Tensor, keys_values: Tensor, scale: float
    ) -> dense.Operands:
        both = _gather(keys_values, tile.keys, tile)  # [segments, 2, tokens, heads, size]
        keys, values = both.transpose(2, 3).unbind(1)
        mask = self._kept_masks[tile] if tile in self._kept_masks else tile.mask()
        queries = _gather(queries, tile.queries, tile)
        return dense.Operands(queries, keys, values, mask, tile.is_triangle, scale, self._softcap)


def _gather(tokens: Tensor, index: TokenIndex, tile: Tile) -> Tensor:
    """[tokens, heads, ...] to [segments, heads, tokens, ...]."""
    gathered = index.read(tokens).float()
    return gathered.view(tile.shape[0], -1, *gathered.shape[1:]).transpose(1, 2)


def _by_token(by_head: Tensor) -> Tensor:
    """[segments, heads, tokens, ...] to [segments × tokens, heads, ...]."""
    return by_head.transpose(1, 2).flatten(0, 1)
