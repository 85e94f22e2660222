"""A weight in 4 bits or FP8 on a CPU, which a few tokens multiply a block of rows at a time.

A block is multiplied while it is still in the cache, so only the codes are read from memory.
"""

from functools import cached_property
from operator import itemgetter

import torch
from torch import Tensor

from megatron_ptune.kernels.linear.published import GroupedRows
from megatron_ptune.kernels.linear.quantized import QuantizedMatrix, QuantizedRows

_MAX_TOKENS = 128  # more are as fast by the whole weight
_BLOCK_VALUES = 1 << 21


class BlockwiseMatrix(QuantizedMatrix[QuantizedRows | GroupedRows]):
    """A quantised weight that is expanded whole only for a matmul of many tokens."""

    def _matmul(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if len(inputs) > _MAX_TOKENS or len(self._blocks) == 1:
            return super()._matmul(inputs, weight, bias)
        products = [
            self._routine(rows.expanded(self.dtype))(inputs, None if bias is None else bias[span])
            for span, rows in self._blocks
        ]
        return torch.cat(products, dim=1)

    @cached_property
    def _blocks(self) -> list[tuple[slice, QuantizedRows | GroupedRows]]:
        height = max(1, _BLOCK_VALUES // self.rows.width)
        spans = (slice(start, start + height) for start in range(0, self.outputs, height))
        return [(span, self.rows.chosen(itemgetter(span))) for span in spans]
