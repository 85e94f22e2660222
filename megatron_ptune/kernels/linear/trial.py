"""Trying a faster form of a quantised weight beside its plain form, before a run."""

from functools import partial

import torch
from torch import Tensor

from megatron_ptune.kernels.agreement import outcome, require_agreement
from megatron_ptune.kernels.linear.frozen import FrozenMatrix
from megatron_ptune.kernels.linear.grouped import GroupedMatrix

# For each expert. Kernels change with the number of rows, and these reach every one.
_ROW_COUNTS = 1, 3, 17, 33, 65, 193


class ProductTrial:
    """A trial whose methods raise if a product or its gradient is wrong, or does not compile."""

    def __init__(self, width: int, device: torch.device, dtype: torch.dtype) -> None:
        self._width, self._device, self._dtype = width, device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def matrix(self, fast: FrozenMatrix, plain: FrozenMatrix, bias: Tensor | None) -> None:
        for count in _ROW_COUNTS:
            inputs = self._inputs(count)
            found, expected = (outcome(partial(x, bias=bias), inputs) for x in (fast, plain))
            require_agreement("a quantised product", found, expected)

    def experts(self, fast: GroupedMatrix, plain: GroupedMatrix, experts: int) -> None:
        for count in (1, *(experts * rows for rows in _ROW_COUNTS)):
            inputs = self._inputs(count)
            chosen = torch.randint(experts, (count,), generator=self._generator)
            ends = chosen.bincount(minlength=experts).cumsum(0).to(self._device, torch.int32)
            found, expected = (outcome(partial(x, ends=ends), inputs) for x in (fast, plain))
            require_agreement("a product of quantised experts", found, expected)

    def _inputs(self, count: int) -> Tensor:
        drawn = torch.randn(count, self._width, generator=self._generator)
        return drawn.to(self._device, self._dtype)
