"""Matmuls in FP8, with frozen weights that are quantised once and kept in one byte each."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.kernels.linear import FrozenMatrix
from megatron_ptune.kernels.trial import outcome, require_agreement
from megatron_ptune.utils.errors import UserError

# Gradients need range more than they need precision.
_FORWARD, _BACKWARD = torch.float8_e4m3fn, torch.float8_e5m2
_MULTIPLE = 16  # of both sizes of a weight, for cuBLAS
_TOLERANCE = 0.15  # twice FP8's rounding


class Fp8Matrix(FrozenMatrix):
    """Each tensor is scaled by its own maximum, so there is no history to checkpoint."""

    def __init__(self, weight: Tensor) -> None:
        outputs, self._inputs = weight.shape
        padded = F.pad(weight, (0, -self._inputs % _MULTIPLE, 0, -outputs % _MULTIPLE))
        quantized, self._scale = _quantize(padded, _FORWARD)
        super().__init__(quantized)
        self.outputs = outputs

    def backward(self, gradient: Tensor) -> Tensor:
        # cuBLAS reads FP8 in one order only. Keeping the transpose would double the memory.
        return self._product(gradient, _BACKWARD, self._weight.T.contiguous(), self._inputs)

    def dense(self) -> Tensor:
        return self._weight[: self.outputs, : self._inputs].float() * self._scale

    def _matmul(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        outputs = self._product(inputs, _FORWARD, weight, self.outputs)
        return outputs if bias is None else outputs + bias

    def _product(self, rows: Tensor, kind: torch.dtype, weight: Tensor, width: int) -> Tensor:
        if not len(rows):
            return rows.new_empty(0, width)
        if spare := weight.shape[1] - rows.shape[1]:
            rows = F.pad(rows, (0, spare))
        quantized, scale = _quantize(rows.contiguous(), kind)
        product = torch._scaled_mm(quantized, weight.T, scale, self._scale, out_dtype=rows.dtype)
        return product[:, :width].contiguous()


def _quantize(values: Tensor, kind: torch.dtype) -> tuple[Tensor, Tensor]:
    """Values that fill the format's range, and the factor that restores them."""
    largest = torch.linalg.vector_norm(values, torch.inf, dtype=torch.float32)
    scale = (largest / torch.finfo(kind).max).clamp(min=torch.finfo(torch.float32).tiny)
    return (values.float() / scale).to(kind), scale


def check_fp8(device: torch.device, dtype: torch.dtype) -> None:
    """There is no falling back, since the weights might not fit without FP8."""
    drawn = torch.randn(96, 64, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    weight, inputs = drawn.split([91, 5])
    try:
        found, expected = (outcome(kind(weight), inputs / 64) for kind in (Fp8Matrix, FrozenMatrix))
        require_agreement("FP8", found, expected, _TOLERANCE)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"model.fp8 does not work on this {device.type} ({cause}). A GPU needs compute "
            "capability 8.9 or more, as an L40 or H100 has. Turn it off."
        ) from None
