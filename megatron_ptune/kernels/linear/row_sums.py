"""An int8 weight on a CPU, which multiplies a few tokens straight from its codes, in float32.

A token's product is a weighted sum of the rows of the weight's transpose. That is what PyTorch's
quantised embedding bag computes, so the weight is held as a table for it.
"""

from functools import lru_cache

import torch
from torch import Tensor

from megatron_ptune.kernels.linear.quantized import QuantizedMatrix, QuantizedRows

_MAX_TOKENS = 8  # more are faster by the expanded weight
_ZERO = 128
# A table's row ends with the bytes of a scale and an offset. These give the signed code.
_ROW_END = torch.tensor([1.0, -_ZERO], device="cpu").view(torch.uint8)


class RowTable:
    """An int8 weight's transpose as an embedding bag's table, and its outputs' scales."""

    def __init__(self, rows: QuantizedRows) -> None:
        unsigned = rows.codes.T.view(torch.uint8) ^ _ZERO
        self.table = torch.cat([unsigned, _ROW_END.expand(len(unsigned), -1)], dim=1)
        self.scales = rows.scales[:, 0]

    @property
    def codes(self) -> Tensor:
        return self.table[:, : len(self.scales)].T

    def expanded(self, dtype: torch.dtype) -> Tensor:
        return self.codes.T.to(dtype).sub_(_ZERO).mul_(self.scales).T


class RowSumMatrix(QuantizedMatrix[RowTable]):
    """An int8 weight that is expanded only for a matmul of many tokens."""

    def _matmul(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        tokens, width = inputs.shape
        if not 0 < tokens <= _MAX_TOKENS:
            return super()._matmul(inputs, weight, bias)
        rows, starts = _bags(tokens, width, torch.get_num_threads())
        sums = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default(
            self.rows.table, rows, starts, per_sample_weights=inputs.detach().float().reshape(-1)
        )
        products = sums.view(tokens, -1, self.outputs).sum(dim=1).mul_(self.rows.scales)
        return (products if bias is None else products.add_(bias)).to(self.dtype)


@lru_cache(maxsize=256)
def _bags(tokens: int, width: int, threads: int) -> tuple[Tensor, Tensor]:
    """Returns every token's rows, and where each bag starts. A thread takes a whole bag."""
    starts = torch.arange(tokens)[:, None] * width + torch.arange(threads) * width // threads
    return torch.arange(width).repeat(tokens), starts.flatten()
