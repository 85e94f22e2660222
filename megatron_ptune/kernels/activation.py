"""The MLP's activation, in PyTorch alone."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.config.specs.architecture import Activation

_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
_QUICK_SCALE = 1.702


def _gelu_tanh(inputs: Tensor) -> Tensor:
    if not inputs.is_cpu or inputs.dtype != torch.float32:
        return F.gelu(inputs, approximate="tanh")
    # (1 + tanh(u)) / 2 is sigmoid(2u), and the CPU's sigmoid is several times faster.
    gate = (inputs * inputs).mul_(_GELU_SCALE * _GELU_CUBIC).add_(_GELU_SCALE)
    return gate.mul_(inputs).sigmoid_().mul_(inputs)


def _relu_squared_backward(
    gradient: Tensor, inputs: Tensor, grad_input: Tensor | None = None
) -> Tensor:
    return torch.mul(gradient, 2 * F.relu(inputs), out=grad_input)


def _quick_gelu_backward(
    gradient: Tensor, inputs: Tensor, grad_input: Tensor | None = None
) -> Tensor:
    slope = torch.ops.aten.silu_backward(torch.ones_like(inputs), _QUICK_SCALE * inputs)
    return torch.mul(gradient, slope, out=grad_input)


# Each function, and its gradient from (output's gradient, inputs, grad_input=where to put it).
_ACTIVATIONS: dict[Activation, tuple[Callable[[Tensor], Tensor], Callable[..., Tensor]]] = {
    "gelu": (F.gelu, torch.ops.aten.gelu_backward),
    "gelu_tanh": (_gelu_tanh, partial(torch.ops.aten.gelu_backward, approximate="tanh")),
    "quick_gelu": (lambda x: (_QUICK_SCALE * x).sigmoid_().mul_(x), _quick_gelu_backward),
    "relu": (F.relu, partial(torch.ops.aten.threshold_backward, threshold=0)),
    "relu_squared": (lambda inputs: F.relu(inputs).square_(), _relu_squared_backward),
    "silu": (F.silu, torch.ops.aten.silu_backward),
}


def activate(inputs: Tensor, activation: Activation, gated: bool, dtype: torch.dtype) -> Tensor:
    """Returns the MLP's activation in `dtype`.

    With `gated`, the first half of each token's units is activated and multiplies the second.
    """
    if inputs.requires_grad:
        return _Activate.apply(inputs, activation, gated, dtype)
    function, inputs = _ACTIVATIONS[activation][0], inputs.to(dtype)
    if not gated:
        return function(inputs)
    gate, linear = inputs.chunk(2, dim=1)
    return function(gate).mul_(linear)


class _Activate(torch.autograd.Function):
    """Keeps only its input, and writes both halves of a gated gradient into one tensor."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, activation: Activation, gated: bool, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.activation, ctx.gated = activation, gated
        return activate(inputs.detach(), activation, gated, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        inputs = ctx.saved_tensors[0].to(gradient.dtype)
        function, derivative = _ACTIVATIONS[ctx.activation]
        if not ctx.gated:
            return derivative(gradient, inputs), None, None, None
        result = torch.empty_like(inputs)
        gate, linear = inputs.chunk(2, dim=1)
        gate_gradient, linear_gradient = result.chunk(2, dim=1)
        torch.mul(gradient, function(gate), out=linear_gradient)
        derivative(gradient * linear, gate, grad_input=gate_gradient)
        return result, None, None, None
