"""Matmuls of 8-bit integers on a CPU, in both passes. Each token has a scale of its own."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.kernels.linear import FrozenMatrix
from megatron_ptune.kernels.quantized import QuantizedRows

# Without VNNI, two products are added in 16 bits, which leaves a weight 7. All CPUs get the same.
_LARGEST_WEIGHT, _LARGEST_INPUT, _ZERO = 63, 127, 128


class IntegerMatrix(FrozenMatrix):
    """Training holds its codes twice, since oneDNN packs them for one direction."""

    def __init__(self, rows: QuantizedRows, dtype: torch.dtype) -> None:
        step = 127 / _LARGEST_WEIGHT
        codes = (rows.codes / step).round_().to(torch.int8)
        codes = F.pad(codes, (0, rows.width - codes.shape[1]))
        super().__init__(torch.ops.onednn.qlinear_prepack(codes, None))
        self.outputs, self._scales, self._dtype = len(codes), step * rows.scales[:, 0], dtype

    def backward(self, gradient: Tensor) -> Tensor:
        ones = torch.ones(len(self._weight))
        return _product(gradient * self._scales, self._transposed, ones, None).to(self._dtype)

    def dense(self) -> Tensor:
        return (self._weight.to_dense() * self._scales).T.to(self._dtype)

    @cached_property
    def _transposed(self) -> Tensor:
        return torch.ops.onednn.qlinear_prepack(self._weight.to_dense().contiguous(), None)

    def _matmul(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _product(inputs.float(), weight, self._scales, bias).to(self._dtype)


def has_integer_products(device: torch.device) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


def _product(rows: Tensor, packed: Tensor, column_scales: Tensor, bias: Tensor | None) -> Tensor:
    if not len(rows):
        return rows.new_empty(0, len(column_scales))
    largest = torch.maximum(rows.amax(dim=1, keepdim=True), -rows.amin(dim=1, keepdim=True))
    scales = largest.div_(_LARGEST_INPUT).clamp_(min=1e-30)
    # The cast cuts the fraction off, so the half makes it round.
    codes = (rows / scales).add_(_ZERO + 0.5).to(torch.uint8)
    zeros = torch.zeros(len(column_scales), dtype=torch.int64)
    product = torch.ops.onednn.qlinear_pointwise(
        codes, 1.0, _ZERO, packed, column_scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
    if bias is None:
        return product.mul_(scales)
    return torch.addcmul(bias, product, scales, out=product)
