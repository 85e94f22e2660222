"""Sending tokens to their experts, and summing what comes back."""

from typing import Any

import torch
from torch import Tensor


class Dispatch:
    """The order of a layer's routed rows: one for each token and each of its experts, by expert."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        """`chosen` is [tokens, experts of each]."""
        by_row, self.order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(experts, device=chosen.device)
        self.ends = torch.searchsorted(by_row, numbers, right=True, out_int32=True)
        """Where each expert's rows end."""
        self._tokens = self.order // chosen.shape[1]
        self._rows = self.order.argsort().view_as(chosen)

    def spread(self, by_token: Tensor) -> Tensor:
        """Returns each row's token."""
        return _Gather.apply(by_token, self._tokens, self._rows)

    def summed(self, by_row: Tensor) -> Tensor:
        """Returns the sum of each token's rows."""
        return _Gather.apply(by_row, self._rows, self._tokens)


class _Gather(torch.autograd.Function):
    """A gather whose gradient is another. Autograd's own would add up rows with atomics."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, indices: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _gathered(values, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _gathered(gradient, *ctx.saved_tensors), None, None


def _gathered(values: Tensor, indices: Tensor) -> Tensor:
    """The rows at these indices, or the sums of those in each line of a matrix of indices."""
    rows = values.index_select(0, indices.flatten())
    return rows if indices.ndim == 1 else rows.unflatten(0, indices.shape).sum(dim=1)
