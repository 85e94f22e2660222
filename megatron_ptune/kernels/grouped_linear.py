"""Every expert's matmul in one call, each on its own run of the rows."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ALIGNMENT_BYTES = 16


class GroupedMatrix:
    """`dense` gives the frozen weights, [experts, outputs, inputs], anew for each pass.

    `of_experts` gives only some of them, if that is cheaper.
    """

    def __init__(
        self, dense: Callable[[], Tensor], of_experts: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self.dense, self._of_experts = dense, of_experts

    def in_use(self, rows: int, ends: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and their ends. With as few rows as in decoding, most experts have none."""
        if self._of_experts is None or rows >= len(ends):
            return self.dense(), ends
        experts = ends.diff(prepend=ends.new_zeros(1)).nonzero()[:, 0]
        return self._of_experts(experts), ends[experts]

    def __call__(self, inputs: Tensor, ends: Tensor) -> Tensor:
        """`ends` has the row at which each expert's end, in int32."""
        return _GroupedMatmul.apply(inputs, ends, self)


class _GroupedMatmul(torch.autograd.Function):
    """Autograd's own would keep quantised weights expanded until the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, ends: Tensor, matrix: GroupedMatrix) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(ends)
        weights, ends = matrix.in_use(len(inputs), ends)
        product = F.grouped_mm(_aligned(inputs, 1), _aligned(weights, 2).mT, offs=ends)
        return product[:, : weights.shape[1]]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weights, ends = ctx.matrix.in_use(len(gradient), *ctx.saved_tensors)
        product = F.grouped_mm(_aligned(gradient, 1), _aligned(weights, 2), offs=ends)
        return product[:, : weights.shape[2]], None, None


def _aligned(values: Tensor, dims: int) -> Tensor:
    """Its last dimensions are padded as the kernel needs, which published sizes seldom call for."""
    multiple = _ALIGNMENT_BYTES // values.itemsize
    padding = [x for size in values.shape[::-1][:dims] for x in (0, -size % multiple)]
    return (F.pad(values, padding) if any(padding) else values).contiguous()
