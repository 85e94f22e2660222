"""Matmuls in FP8, with frozen weights that are quantised once and kept in one byte each."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.kernels.agreement import outcome, require_agreement
from megatron_ptune.kernels.linear.frozen import FrozenMatrix
from megatron_ptune.utils.errors import UserError

# Gradients need range more than they need precision.
_FORWARD, _BACKWARD = torch.float8_e4m3fn, torch.float8_e5m2
_MULTIPLE = 16  # of both sizes of a weight, for cuBLAS
_TOLERANCE = 0.15  # twice FP8's rounding
SMALLEST_SCALE = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Fp8Kernels:
    """The functions around an FP8 matmul. Those of `PLAIN_FP8` define what each does."""

    quantize_rows: Callable[[Tensor, torch.dtype, int], tuple[Tensor, Tensor]]
    transpose: Callable[[Tensor], Tensor]


def _quantize_rows(rows: Tensor, kind: torch.dtype, padded: int) -> tuple[Tensor, Tensor]:
    """Codes that fill the format's range in each row, padded to that width, and their scales."""
    largest = torch.linalg.vector_norm(rows, torch.inf, dim=1, keepdim=True, dtype=torch.float32)
    scales = (largest * (1 / torch.finfo(kind).max)).clamp(min=SMALLEST_SCALE)
    scaled = rows * scales.reciprocal()
    if spare := padded - rows.shape[1]:
        scaled = F.pad(scaled, (0, spare))
    return scaled.to(kind).contiguous(), scales


PLAIN_FP8 = Fp8Kernels(_quantize_rows, lambda codes: codes.T.contiguous())


class Fp8Matrix(FrozenMatrix):
    """A weight in FP8. Each token's inputs, or gradient, are scaled by their own maximum.

    So there is no history to checkpoint, and neither padding nor another row changes a result.
    The weight has one scale, which serves both passes.
    """

    def __init__(self, weight: Tensor) -> None:
        outputs, self._inputs = weight.shape
        padded = F.pad(weight, (0, -self._inputs % _MULTIPLE, 0, -outputs % _MULTIPLE))
        codes, scale = _quantize_rows(padded.reshape(1, -1), _FORWARD, padded.numel())
        super().__init__(codes.view(padded.shape))
        self.outputs, self._kernels = outputs, PLAIN_FP8
        # Beside a scale for each row, PyTorch wants one for each column.
        self._scales = scale.repeat(1, max(padded.shape))

    def through(self, kernels: Fp8Kernels) -> Self:
        """The same weight, multiplied with those kernels."""
        other = copy(self)
        other._kernels = kernels
        return other

    def backward(self, gradient: Tensor) -> Tensor:
        # cuBLAS reads FP8 in one order only. Keeping the transpose would double the memory.
        transposed = self._kernels.transpose(self._weight)
        return self._product(gradient, _BACKWARD, transposed, self._inputs)

    def dense(self) -> Tensor:
        return self._weight[: self.outputs, : self._inputs].float() * self._scales[0, 0]

    def _matmul(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        outputs = self._product(inputs, _FORWARD, weight, self.outputs)
        return outputs if bias is None else outputs + bias

    def _product(self, rows: Tensor, kind: torch.dtype, weight: Tensor, width: int) -> Tensor:
        if not len(rows):
            return rows.new_empty(0, width)
        codes, scales = self._kernels.quantize_rows(rows, kind, weight.shape[1])
        product = _scaled_product(codes, weight.T, scales, self._scales[:, : len(weight)])
        return product[:, :width].to(rows.dtype).contiguous()


def _scaled_product(left: Tensor, right: Tensor, by_row: Tensor, by_column: Tensor) -> Tensor:
    """The product in bfloat16, the only dtype that every GPU's kernel for such scales gives."""
    if left.device.type != "cpu":
        return torch._scaled_mm(left, right, by_row, by_column, out_dtype=torch.bfloat16)
    one = by_row.new_ones(())  # a CPU's kernel takes one scale for each factor
    product = torch._scaled_mm(left, right, one, one, out_dtype=torch.float32)
    return product.mul_(by_row).mul_(by_column).bfloat16()


def check_fp8(device: torch.device, dtype: torch.dtype) -> None:
    """Raises UserError unless FP8 works here. There is no fallback: the weights might not fit."""
    drawn = torch.randn(96, 64, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    weight, inputs = drawn.split([91, 5])
    try:
        found, expected = (outcome(kind(weight), inputs / 64) for kind in (Fp8Matrix, FrozenMatrix))
        require_agreement("FP8", found, expected, _TOLERANCE)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"model.fp8 does not work on this {device.type} ({cause}). A GPU needs compute "
            "capability 8.9 or more, as an L40 or H100 has. Set model.fp8=false."
        ) from None
