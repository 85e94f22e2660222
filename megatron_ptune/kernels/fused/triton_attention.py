"""Variable-length attention that reads its keys in place, by index: launching its programs."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from megatron_ptune.kernels.attention.blocks import BlockConfig
from megatron_ptune.kernels.attention.decode_lists import list_decode_work
from megatron_ptune.kernels.attention.gpu_kernel import AttentionPattern, GpuKernel, Metadata
from megatron_ptune.kernels.attention.kernel import AttentionOutput
from megatron_ptune.kernels.attention.plan import AttentionPlan, DecodePlan
from megatron_ptune.kernels.attention.work_items import ITEM_SIZE
from megatron_ptune.kernels.attention.work_lists import list_work
from megatron_ptune.kernels.fused import attention_programs as programs
from megatron_ptune.kernels.fused.attention_blocks import Shape
from megatron_ptune.kernels.fused.attention_merge import merge_parts

_SMALLEST_MATMUL = 16


class TritonAttention(GpuKernel):
    """FlashAttention's algorithm for any plan, mask and precision.

    Shared keys go first, and each row's own then carry on from that result.
    """

    name = "Triton attention"
    takes_any_plan = True

    @staticmethod
    def metadata(
        plan: AttentionPlan | DecodePlan,
        pattern: AttentionPattern,
        num_queries: int,
        with_gradient: bool,
    ) -> Metadata:
        if isinstance(plan, DecodePlan):
            return list_decode_work(plan, pattern, num_queries)
        return list_work(plan, pattern, num_queries, with_gradient)

    def forward(self, queries: Tensor, keys_values: Tensor, scale: float) -> AttentionOutput:
        queries, keys_values = _with_dense_tokens(queries), _with_dense_tokens(keys_values)
        if "parts" in self.tensors:
            return self._decode(queries, keys_values, scale)
        outputs = queries.new_empty(queries.shape)
        log_sums = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        attended = AttentionOutput(queries, keys_values, outputs, log_sums)
        for items in ("shared_items", "own_items"):
            self._launch(programs.attend, items, attended, scale, self.tensors["queries"], outputs)
        return attended

    def backward(
        self, gradient: Tensor, attended: AttentionOutput, scale: float
    ) -> tuple[Tensor, Tensor]:
        queries, keys_values, outputs, log_sums = attended
        gradient, means = gradient.contiguous(), torch.empty_like(log_sums)
        by_query = queries.new_empty(queries.shape)
        for items in ("shared_items", "own_items"):
            tensors = outputs, gradient, means, by_query
            self._launch(programs.query_gradient, items, attended, scale, *tensors)
        # Many programs add to a shared key's gradient, so it is summed in float32.
        by_key = keys_values.new_zeros(keys_values.shape, dtype=torch.float32)
        self._launch(programs.key_gradient, "key_items", attended, scale, gradient, means, by_key)
        return by_query, by_key

    def _decode(self, queries: Tensor, keys_values: Tensor, scale: float) -> AttentionOutput:
        tensors = self.tensors
        parts = queries.new_empty(len(tensors["parts"]), *queries.shape[1:], dtype=torch.float32)
        partial = AttentionOutput(queries, keys_values, parts, parts.new_empty(parts.shape[:2]))
        self._launch(programs.attend, "items", partial, scale, tensors["parts"], parts)
        merged = merge_parts(
            parts, partial.log_sums, tensors["first_parts"], tensors["part_counts"], queries.dtype
        )
        return AttentionOutput(queries, keys_values, *merged)

    def _launch(
        self, program: Any, items: str, attended: AttentionOutput, scale: float, *tensors: Tensor
    ) -> None:
        (queries, keys_values, _, log_sums), pattern = attended, self.pattern
        grid = len(self.tensors[items]) // ITEM_SIZE, pattern.key_heads
        if not grid[0]:
            return
        block = getattr(BlockConfig.of(pattern), program.fn.__name__)
        shape = Shape(
            heads=pattern.heads,
            key_heads=pattern.key_heads,
            group=pattern.group,
            head_size=pattern.head_size,
            scale=scale,
            causal=pattern.causal,
            window=pattern.window or 0,
            softcap=pattern.softcap or 0.0,
            max_distance=pattern.masking(self.bias).max_distance,
            block_queries=block.query_heads,
            block_keys=block.keys,
            run_heads=math.gcd(block.query_heads, pattern.group),
            has_runs="parts" not in self.tensors,
            block_features=max(_SMALLEST_MATMUL, triton.next_power_of_2(pattern.head_size)),
        )
        lists = (self.tensors[name] for name in (items, "queries", "positions", "keys"))
        inputs = queries, queries.stride(0), keys_values, keys_values.stride(0), self.bias, log_sums
        options = {"num_warps": block.warps, "num_stages": block.stages}
        program[grid](*lists, *inputs, *tensors, shape, **options)


def _with_dense_tokens(tensor: Tensor) -> Tensor:
    """Tokens may lie apart, as in a slice of the QKV projection."""
    return tensor if tensor[:1].is_contiguous() else tensor.contiguous()
