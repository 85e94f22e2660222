"""Products with a frozen weight: no weight gradient, so no input is kept for one."""

from collections.abc import Callable
from timeit import repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.config.schema import MatmulChoice

Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""`(inputs, weight, bias) -> inputs @ weight.T + bias`."""


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


MATMULS: dict[str, Matmul] = {"torch": F.linear, "onednn": _onednn}

# oneDNN's operator is private, and a close race would make the choice vary from run to run.
_REQUIRED_LEAD = 1.25


def frozen_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, matmul: Matmul) -> Tensor:
    if torch.is_grad_enabled() and inputs.requires_grad:
        return _FrozenLinear.apply(inputs, weight, bias, matmul)
    return matmul(inputs, weight, bias)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, matmul: Matmul
    ) -> Tensor:
        ctx.weight, ctx.matmul = weight, matmul
        return matmul(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.matmul(gradient, ctx.weight.T, None), None, None, None


def onednn_works(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu":
        return False
    square = torch.ones(2, 2, dtype=dtype)
    try:
        _onednn(square, square.T, None)
    except (RuntimeError, AttributeError):
        return False
    return True


def fastest_matmul(device: torch.device, dtype: torch.dtype) -> MatmulChoice:
    """Decided by a short race: on some CPUs oneDNN is twice as fast as the default."""
    if not onednn_works(device, dtype):
        return "torch"
    return "onednn" if _time(_onednn, dtype) * _REQUIRED_LEAD < _time(F.linear, dtype) else "torch"


def _time(matmul: Matmul, dtype: torch.dtype) -> float:
    """The best time of a forward and a backward product."""
    inputs, weight = torch.ones(256, 768, dtype=dtype), torch.ones(1536, 768, dtype=dtype)
    return min(repeat(lambda: matmul(matmul(inputs, weight, None), weight.T, None), number=1))
