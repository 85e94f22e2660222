"""Which kernel computes a layer's attention."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from megatron_ptune.backbones.positions import RelativeBias
from megatron_ptune.kernels.flash_attention import FlashAttention, can_flash
from megatron_ptune.kernels.folded_attention import FoldedAttention
from megatron_ptune.kernels.padded_attention import (
    AnyAttentionPlan,
    AttentionPlan,
    PaddedAttention,
)
from megatron_ptune.specs.architecture import AttentionSpec

# Folding breaks even at `head_size` queries a row, but its matmuls are this much slower.
_FOLDING_HANDICAP = 2


class AttentionKernel(Protocol):
    """Attention for one plan, with its masks and indices built."""

    def __call__(self, queries: Tensor, keys_values: Tensor, scale: float) -> Tensor: ...


@dataclass(frozen=True)
class _Pattern:
    """All that decides a mask."""

    plan: AnyAttentionPlan
    causal: bool
    window: int | None
    bias_factor: float | None


class KernelDispatcher:
    """Serves one microbatch. Layers that attend alike get the same kernel, and so share masks."""

    def __init__(self, dtype: torch.dtype, relative_bias: RelativeBias | None, *, flash: bool):
        self._dtype = dtype
        self._relative_bias = relative_bias
        self._flash = flash
        self._kernels: dict[_Pattern, AttentionKernel] = {}
        self._folded: dict[AnyAttentionPlan, FoldedAttention] = {}

    def kernel(self, spec: AttentionSpec, plan: AnyAttentionPlan) -> AttentionKernel:
        pattern = _Pattern(plan, spec.causal, spec.window, spec.relative_bias_factor)
        if pattern not in self._kernels:
            self._kernels[pattern] = self._build(pattern)
        return self._kernels[pattern]

    def should_fold(self, spec: AttentionSpec, plan: AnyAttentionPlan) -> bool:
        if self._dtype != torch.float32 or spec.input_bias or spec.key_heads != spec.heads:
            return False
        return _FOLDING_HANDICAP * plan.most_queries <= spec.head_size

    def folded_kernel(self, plan: AnyAttentionPlan, source: Tensor) -> FoldedAttention:
        if plan not in self._folded:
            self._folded[plan] = FoldedAttention(plan, source)
        return self._folded[plan]

    def _build(self, pattern: _Pattern) -> AttentionKernel:
        plan, causal, window = pattern.plan, pattern.causal, pattern.window
        if pattern.bias_factor is not None:  # FlashAttention takes no bias
            assert self._relative_bias is not None
            bias = partial(self._relative_bias, factor=pattern.bias_factor)
            return PaddedAttention(plan, self._dtype, causal=causal, window=window, bias=bias)
        if self._flash and isinstance(plan, AttentionPlan) and can_flash(plan, causal=causal):
            return FlashAttention(plan, causal=causal, window=window)
        return PaddedAttention(plan, self._dtype, causal=causal, window=window)
