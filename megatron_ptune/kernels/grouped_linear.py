"""Every expert's matmul in one call, each on its own run of the rows."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ALIGNMENT_BYTES = 16


class GroupedMatrix:
    """`dense` gives the frozen weights, [experts, outputs, inputs], anew for each pass."""

    def __init__(self, dense: Callable[[], Tensor]) -> None:
        self.dense = dense

    def __call__(self, inputs: Tensor, ends: Tensor) -> Tensor:
        """`ends` has the row at which each expert's end, in int32."""
        return _GroupedMatmul.apply(inputs, ends, self)


class _GroupedMatmul(torch.autograd.Function):
    """Autograd's own would keep quantised weights expanded until the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, ends: Tensor, matrix: GroupedMatrix) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(ends)
        weights = matrix.dense()
        product = F.grouped_mm(_aligned(inputs, 1), _aligned(weights, 2).mT, offs=ends)
        return product[:, : weights.shape[1]]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weights, (ends,) = ctx.matrix.dense(), ctx.saved_tensors
        product = F.grouped_mm(_aligned(gradient, 1), _aligned(weights, 2), offs=ends)
        return product[:, : weights.shape[2]], None, None


def _aligned(values: Tensor, dims: int) -> Tensor:
    """Its last dimensions are padded as the kernel needs, which published sizes seldom call for."""
    multiple = _ALIGNMENT_BYTES // values.itemsize
    padding = [x for size in values.shape[::-1][:dims] for x in (0, -size % multiple)]
    return (F.pad(values, padding) if any(padding) else values).contiguous()
