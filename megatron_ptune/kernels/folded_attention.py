"""Cross-attention that applies its weights to the few queries, not to the many source tokens.

q·(Kx) is (Kᵀq)·x, and a weighted mean of Vx is V times that mean of x. So every head attends to the
encoder's output itself, and no keys or values are made.
"""

import torch
from torch import Tensor

from megatron_ptune.kernels.padded_attention import AnyAttentionPlan, build_mask


class FoldedAttention:
    """In float32. The masks and the padded `source` are made once, for all layers."""

    def __init__(self, plan: AnyAttentionPlan, source: Tensor) -> None:
        self._plan = plan.padded
        buckets = self._plan.buckets
        self._masks = [build_mask(bucket, torch.float32, causal=False) for bucket in buckets]
        self._sources = self._plan.gather_keys(source, torch.float32)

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
        by_bucket = self._plan.gather_queries(wide_queries, torch.float32)
        means = []
        for queries, source, mask in zip(by_bucket, self._sources, self._masks, strict=True):
            scores = torch.baddbmm(mask[:, 0], queries.flatten(1, 2), source.mT, alpha=scale)
            means.append((scores.softmax(dim=2) @ source).view_as(queries))
        return self._plan.unpad(means)
