"""Products with a frozen weight: no weight gradient, so no input is kept for one."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.config.schema import MatmulChoice
from megatron_ptune.errors import UserError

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


def choose_matmul(asked: MatmulChoice, device: torch.device, dtype: torch.dtype) -> MatmulChoice:
    """Settle `auto` by a short race: on some CPUs oneDNN is twice as fast as the default."""
    if asked == "torch":
        return asked
    onednn_seconds = _time(_onednn, dtype) if device.type == "cpu" else None
    if onednn_seconds is None:
        if asked == "onednn":
            raise UserError(
                f"model.matmul: oneDNN cannot multiply {dtype} on this {device.type}. "
                "Set model.matmul=auto."
            )
        return "torch"
    if asked == "onednn":
        return asked
    leads = onednn_seconds * _REQUIRED_LEAD < (_time(F.linear, dtype) or 0)
    return "onednn" if leads else "torch"


def _time(matmul: Matmul, dtype: torch.dtype) -> float | None:
    """The best time of a forward and a backward product, or None if the routine cannot run."""
    inputs, weight = torch.ones(256, 768, dtype=dtype), torch.ones(1536, 768, dtype=dtype)
    times = []
    for _ in range(7):
        start = time.perf_counter()
        try:
            matmul(matmul(inputs, weight, None), weight.T, None)
        except (RuntimeError, AttributeError):
            return None
        times.append(time.perf_counter() - start)
    return min(times)
