"""Matmuls with a frozen weight: no weight gradient, so no input is kept for one."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.kernels.timing import is_faster


class FrozenMatrix:
    """A weight, [outputs, inputs], multiplied by PyTorch's default routine."""

    def __init__(self, weight: Tensor) -> None:
        self.outputs = len(weight)
        self._weight = weight

    def __call__(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        if torch.is_grad_enabled() and inputs.requires_grad:
            return _FrozenMatmul.apply(inputs, bias, self)
        return self._matmul(inputs, self._weight, bias)

    def backward(self, gradient: Tensor) -> Tensor:
        return self._matmul(gradient, self._transposed, None)

    def dense(self) -> Tensor:
        return self._weight.to_dense()

    @cached_property
    def _transposed(self) -> Tensor:
        return self._weight.T

    def _matmul(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(inputs, weight, bias)


class OneDnnMatrix(FrozenMatrix):
    """A weight multiplied by oneDNN, which on some CPUs is twice as fast as the default."""

    def _matmul(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


class PackedMatrix(OneDnnMatrix):
    """A weight rearranged for oneDNN once, not in every matmul. Training holds it twice."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, None))

    @cached_property
    def _transposed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.dense().T.contiguous(), None)


MATRICES = {"torch": FrozenMatrix, "onednn": OneDnnMatrix, "onednn-packed": PackedMatrix}


class _FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, matrix: FrozenMatrix) -> Tensor:
        ctx.matrix = matrix
        return matrix(inputs, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.matrix.backward(gradient), None, None


def works(kind: type[FrozenMatrix], device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this kind of matrix can multiply that dtype on the device, in both passes."""
    if kind is not FrozenMatrix and device.type != "cpu":
        return False
    square = torch.ones(2, 2, dtype=dtype, device=device)
    try:
        matrix = kind(square)
        matrix.backward(matrix(square))
    except (RuntimeError, AttributeError):
        return False
    return True


def onednn_is_faster(dtype: torch.dtype) -> bool:
    """Whether oneDNN beats PyTorch's default in one forward and one backward matmul."""
    inputs, weight = torch.ones(256, 768, dtype=dtype), torch.ones(1536, 768, dtype=dtype)
    onednn, default = OneDnnMatrix(weight), FrozenMatrix(weight)
    return is_faster(
        lambda: onednn.backward(onednn(inputs)), lambda: default.backward(default(inputs))
    )
