"""Variable-length attention that reads its keys in place, by index: launching its programs."""

from typing import Any

import torch
import triton
from torch import Tensor

from megatron_ptune.kernels.attention.kernel import Attended, AttentionKernel, Masking
from megatron_ptune.kernels.attention.work_lists import BLOCKS_PER_CHUNK, ITEM_SIZE, WorkLists
from megatron_ptune.kernels.fused import attention_programs as programs

_SMALLEST_MATMUL = 16


class FlashAttention(AttentionKernel):
    """Shared keys go first, and each row's own then carry on from that result."""

    def __init__(self, work: WorkLists, masking: Masking) -> None:
        self._work, self._masking = work, masking

    def forward(self, queries: Tensor, keys_values: Tensor, scale: float) -> Attended:
        queries, keys_values = _with_dense_tokens(queries), _with_dense_tokens(keys_values)
        outputs = queries.new_empty(queries.shape)
        log_sums = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        attended = Attended(queries, keys_values, outputs, log_sums)
        for items in (self._work.shared_items, self._work.own_items):
            self._launch(programs.attend, items, attended, scale, outputs)
        return attended

    def backward(self, gradient: Tensor, attended: Attended, scale: float) -> tuple[Tensor, Tensor]:
        queries, keys_values, outputs, log_sums = attended
        gradient, means = gradient.contiguous(), torch.empty_like(log_sums)
        query_gradient = queries.new_empty(queries.shape)
        for items in (self._work.shared_items, self._work.own_items):
            tensors = outputs, gradient, means, query_gradient
            self._launch(programs.query_gradient, items, attended, scale, *tensors)
        # Many programs add to a shared key's gradient, so it is summed in float32.
        key_gradient = keys_values.new_zeros(keys_values.shape, dtype=torch.float32)
        items = self._work.key_items
        self._launch(programs.key_gradient, items, attended, scale, gradient, means, key_gradient)
        return query_gradient, key_gradient

    def _launch(
        self, program: Any, items: Tensor, attended: Attended, scale: float, *tensors: Tensor
    ) -> None:
        if not len(items):
            return
        (queries, keys_values, _, log_sums), work, masking = attended, self._work, self._masking
        _, heads, head_size = queries.shape
        key_heads = keys_values.shape[2]
        assert heads == key_heads * work.blocking.group
        shape = programs.Shape(
            heads=heads,
            key_heads=key_heads,
            group=work.blocking.group,
            head_size=head_size,
            scale=scale,
            causal=masking.causal,
            window=masking.window or 0,
            softcap=masking.softcap or 0.0,
            reach=masking.reach,
            block=work.blocking.block,
            block_features=max(_SMALLEST_MATMUL, triton.next_power_of_2(head_size)),
            chunk=BLOCKS_PER_CHUNK * work.blocking.block,
        )
        lists = items, work.queries, work.positions, work.keys
        inputs = (
            queries,
            queries.stride(0),
            keys_values,
            keys_values.stride(0),
            masking.bias,
            log_sums,
        )
        grid = len(items) // ITEM_SIZE, key_heads
        program[grid](*lists, *inputs, *tensors, shape, num_warps=4, num_stages=2)


def _with_dense_tokens(tensor: Tensor) -> Tensor:
    """Tokens may lie apart, as in a slice of the QKV projection."""
    return tensor if tensor[:1].is_contiguous() else tensor.contiguous()
