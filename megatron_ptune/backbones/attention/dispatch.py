"""Which kernel computes a layer's attention."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from megatron_ptune.backbones.positions import RelativeBias
from megatron_ptune.batching.microbatch import AnyAttentionPlan
from megatron_ptune.kernels.attention.decode_plan import MixedPlan
from megatron_ptune.kernels.attention.folded import FoldedAttention
from megatron_ptune.kernels.attention.kernel import Attend, Masking
from megatron_ptune.kernels.attention.paged import PagedAttention
from megatron_ptune.kernels.attention.plan import AttentionPlan
from megatron_ptune.kernels.attention.tiled import TiledAttention
from megatron_ptune.kernels.attention.work_lists import Blocking, FlashKernel, WorkLists
from megatron_ptune.kernels.budgets import most_queries_to_fold
from megatron_ptune.specs.architecture import AttentionSpec


@dataclass(frozen=True)
class _Pattern:
    """All that decides a mask."""

    plan: AnyAttentionPlan
    causal: bool
    window: int | None
    bias_factor: float | None
    softcap: float | None


class KernelDispatcher:
    """Serves one microbatch. Layers that attend alike get the same kernel, and so share masks."""

    def __init__(
        self, dtype: torch.dtype, relative_bias: RelativeBias | None, flash: FlashKernel | None
    ) -> None:
        self._dtype, self._relative_bias, self._flash = dtype, relative_bias, flash
        self._kernels: dict[_Pattern, Attend] = {}
        self._folded: dict[AttentionPlan, FoldedAttention] = {}

    def kernel(self, spec: AttentionSpec, plan: AnyAttentionPlan) -> Attend:
        pattern = _Pattern(plan, spec.causal, spec.window, spec.relative_bias_factor, spec.softcap)
        if pattern not in self._kernels:
            self._kernels[pattern] = self._build(spec, plan)
        return self._kernels[pattern]

    def folded_kernel(
        self, spec: AttentionSpec, plan: AnyAttentionPlan, source: Tensor
    ) -> FoldedAttention | None:
        """None where folding would not pay."""
        if self._flash is not None or self._dtype != torch.float32:
            return None
        assert isinstance(plan, AttentionPlan)
        if plan.shared or max(len(row.queries) for row in plan.own) > most_queries_to_fold(spec):
            return None
        if plan not in self._folded:
            self._folded[plan] = FoldedAttention(plan, source)
        return self._folded[plan]

    def _build(self, spec: AttentionSpec, plan: AnyAttentionPlan) -> Attend:
        if isinstance(plan, MixedPlan):
            kernels = self.kernel(spec, plan.decode), self.kernel(spec, plan.prefill)
            return partial(_attend_in_two, *kernels, len(plan.decode.rows))
        bias = None
        if spec.relative_bias_factor is not None:
            assert self._relative_bias is not None
            bias = self._relative_bias.by_offset(spec.relative_bias_factor)
        masking = Masking(spec.causal, spec.window, bias, spec.softcap)
        if self._flash is not None:
            if not isinstance(plan, WorkLists):
                plan = WorkLists.of(plan, Blocking.of(spec, self._dtype))
            return self._flash(plan, masking)
        assert not isinstance(plan, WorkLists)
        if isinstance(plan, AttentionPlan):
            return TiledAttention(plan, masking)
        if plan.device.type == "cpu" and self._dtype == torch.float32:
            return PagedAttention(plan, masking, spec)
        return TiledAttention(plan.as_segments(), masking)


def _attend_in_two(
    first: Attend, rest: Attend, count: int, queries: Tensor, keys_values: Tensor, scale: float
) -> Tensor:
    parts = first(queries[:count], keys_values, scale), rest(queries[count:], keys_values, scale)
    return torch.cat(parts)
