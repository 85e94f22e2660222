"""Cross-attention that applies its weights to the few queries, not to the many source tokens.

q·(Kx) is (Kᵀq)·x, and a weighted mean of Vx is V times that mean of x. So every head attends to the
encoder's output itself, and no keys or values are made.
"""

import torch
from torch import Tensor

from megatron_ptune.kernels.attention.kernel import Masking
from megatron_ptune.kernels.attention.plan import AttentionPlan
from megatron_ptune.kernels.attention.tiles import Tile, batch_by_size


class FoldedAttention:
    """In float32, for rows that share no keys. The padded `source` is made once, for all layers."""

    def __init__(self, plan: AttentionPlan, source: Tensor) -> None:
        assert not plan.shared
        batches = batch_by_size(plan.own, plan.device)
        self._tiles = [Tile(batch, plan, Masking(causal=False)) for batch in batches]
        self._masks = [tile.mask() for tile in self._tiles]
        self._sources = self._gather(source, [tile.keys.indices for tile in self._tiles])
        # Padding has the highest slot, and so comes last.
        slots = torch.cat([tile.slots.indices for tile in self._tiles])
        self._places = slots.argsort()[: plan.num_queries]

    def __call__(self, queries: Tensor, key_value_weights: Tensor, scale: float) -> Tensor:
        """[queries, heads, head size] to [queries, heads × head size].

        The weights are [2, heads, head size, hidden size], and their projection has no bias.
        """
        key_weights, value_weights = key_value_weights
        wide_queries = torch.bmm(queries.transpose(0, 1), key_weights).transpose(0, 1)
        means = self._attend_to_source(wide_queries, scale)
        outputs = torch.bmm(means.transpose(0, 1), value_weights.mT)
        return outputs.transpose(0, 1).flatten(1)

    def _attend_to_source(self, wide_queries: Tensor, scale: float) -> Tensor:
        """Both the queries and the result are [queries, heads, hidden size]."""
        by_tile = self._gather(wide_queries, [tile.queries.indices for tile in self._tiles])
        means = []
        for queries, source, mask in zip(by_tile, self._sources, self._masks, strict=True):
            scores = scale * (queries.flatten(1, 2) @ source.mT)
            if mask is not None:
                scores = scores + mask[:, 0]
            means.append((scores.softmax(dim=2) @ source).view(-1, *wide_queries.shape[1:]))
        return torch.cat(means).index_select(0, self._places)

    def _gather(self, tokens: Tensor, indices: list[Tensor]) -> list[Tensor]:
        """For each tile, [segments, tokens, ...]. In one pass, so that backward too takes one."""
        parts = tokens.index_select(0, torch.cat(indices)).split([len(x) for x in indices])
        tiles = zip(parts, self._tiles, strict=True)
        return [part.unflatten(0, (tile.shape[0], -1)) for part, tile in tiles]
