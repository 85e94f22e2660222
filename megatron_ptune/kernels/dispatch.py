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
        self._tokens, self._rows = (
            self.order // chosen.shape[1],
            self.order.argsort().view_as(chosen),
        )

    def spread(self, by_token: Tensor) -> Tensor:
        """Returns each row's token."""
        return _Move.apply(by_token, self._spread, self._summed)

    def summed(self, by_row: Tensor) -> Tensor:
        """Returns the sum of each token's rows."""
        return _Move.apply(by_row, self._summed, self._spread)

    def _spread(self, by_token: Tensor) -> Tensor:
        return by_token.index_select(0, self._tokens)

    def _summed(self, by_row: Tensor) -> Tensor:
        return by_row.index_select(0, self._rows.flatten()).unflatten(0, self._rows.shape).sum(1)


class _Move(torch.autograd.Function):
    """Each move is the other's gradient. Autograd's own would add up rows with atomics."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, move: Any, transposed: Any) -> Tensor:
        ctx.transposed = transposed
        return move(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(gradient), None, None
