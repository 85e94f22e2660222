"""Norms with frozen weights, in float32, in PyTorch alone."""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class NormWeights(NamedTuple):
    """A layer norm's or an RMS norm's frozen weights."""

    weight: Tensor
    bias: Tensor | None
    """A layer norm has one, and an RMS norm has none."""
    epsilon: float


def normalize(hidden: Tensor, norm: NormWeights) -> Tensor:
    """Returns the norm of hidden states, in float32."""
    hidden, (weight, bias, epsilon) = hidden.float(), norm
    if bias is not None:
        return F.layer_norm(hidden, weight.shape, weight, bias, epsilon)
    if not hidden.is_cpu:
        return F.rms_norm(hidden, weight.shape, weight, epsilon)
    if hidden.requires_grad:
        return _RmsNorm.apply(hidden, weight, epsilon)
    return (hidden * _inverse_rms(hidden, epsilon)).mul_(weight)


def add_norm(
    hidden: Tensor, branch: Tensor | None, norm: NormWeights, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns the sum of the states and a branch, in float32, and its norm in `dtype`."""
    total = hidden if branch is None else hidden + branch
    return total, normalize(total, norm).to(dtype)


def _inverse_rms(hidden: Tensor, epsilon: float) -> Tensor:
    squares = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_()
    return squares.div_(_scalar(hidden.shape[-1])).add_(_scalar(epsilon)).rsqrt_()


@cache
def _scalar(number: float) -> Tensor:
    """Converting a number for an operator takes longer than a decoded token's arithmetic."""
    return torch.tensor(number, dtype=torch.float32, device="cpu")


class _RmsNorm(torch.autograd.Function):
    """An RMS norm without the needless passes that PyTorch's own makes on a CPU."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _inverse_rms(hidden, epsilon)
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        hidden, weight, scale = ctx.saved_tensors
        gradient = gradient * weight
        # The norm ignores its input's length, so the gradient's part along the input drops out.
        along = torch.linalg.vecdot(gradient, hidden).unsqueeze(-1) * scale.square() / len(weight)
        return gradient.addcmul_(hidden, along, value=-1).mul_(scale), None, None
