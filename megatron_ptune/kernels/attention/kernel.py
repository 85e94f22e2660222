"""What an attention kernel provides, and its place in autograd.

Queries are [tokens, heads, head size]. Keys and values are [tokens, 2, key heads, head size].
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

HIDDEN_SCORE = -1e30
"""Finite, so that a query with no key in one part has a log-sum-exp that merges to nothing."""


@dataclass(frozen=True)
class Masking:
    """What a key's distance from its query does to its score."""

    causal: bool
    window: int | None = None
    """A query sees the keys that are fewer positions away than this."""
    bias: Tensor | None = None
    """[heads, 2 × max_distance + 1], by key less query position. Farther keys take its ends."""
    softcap: float | None = None
    """The cap that comes before all of that: `softcap × tanh(score / softcap)`."""

    @property
    def max_distance(self) -> int:
        return 0 if self.bias is None else self.bias.shape[1] // 2


class AttentionOutput(NamedTuple):
    """What a forward pass leaves for the backward one: no scores, and no copy of a shared key."""

    queries: Tensor
    keys_values: Tensor
    outputs: Tensor
    log_sums: Tensor
    """The log-sum-exp of each query's scores, [tokens, heads], in float32."""


Attend = Callable[[Tensor, Tensor, float, Tensor | None], Tensor]
"""From queries, keys and values, the scores' scale and any sinks, to [tokens, heads × head size].

A head's sink is the frozen score of one more key, which every query sees and whose value is zero.
"""


class AttentionKernel(ABC):
    """Attention for one plan and one masking, made once for all the layers that use them."""

    def __call__(
        self, queries: Tensor, keys_values: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        """Returns the outputs, [tokens, heads × head size]."""
        return _Attend.apply(queries, keys_values, scale, sinks, self).flatten(1)

    @abstractmethod
    def forward(self, queries: Tensor, keys_values: Tensor, scale: float) -> AttentionOutput: ...

    @abstractmethod
    def backward(
        self, gradient: Tensor, attended: AttentionOutput, scale: float
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the queries, and of the keys and values."""


def add_sinks(outputs: Tensor, log_sums: Tensor, sinks: Tensor) -> None:
    """Merges the sinks into both, in place. Any kernel's backward pass is exact with the result."""
    outputs.mul_((log_sums - sinks).sigmoid_()[:, :, None])
    log_sums.copy_(torch.logaddexp(log_sums, sinks))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys_values: Tensor,
        scale: float,
        sinks: Tensor | None,
        kernel: AttentionKernel,
    ) -> Tensor:
        attended = kernel.forward(queries, keys_values, scale)
        if sinks is not None:
            add_sinks(attended.outputs, attended.log_sums, sinks)
        ctx.save_for_backward(*attended)
        ctx.scale, ctx.kernel = scale, kernel
        return attended.outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.kernel.backward(gradient, AttentionOutput(*ctx.saved_tensors), ctx.scale)
        return *gradients, None, None, None
