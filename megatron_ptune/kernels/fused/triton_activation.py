"""The MLP's activation with its gate, in one pass each way."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_ptune.config.specs.architecture import Activation

_BLOCK = 1024
_ROOT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
_GELU_SCALE = tl.constexpr(2 * math.sqrt(2 / math.pi))
_GELU_CUBIC = tl.constexpr(0.044715)
_QUICK_SCALE = tl.constexpr(1.702)


def activate(inputs: Tensor, activation: Activation, gated: bool, dtype: torch.dtype) -> Tensor:
    """The fused form of `kernels.activation.activate`."""
    return _Activate.apply(inputs.contiguous(), activation, gated, dtype)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, activation: Activation, gated: bool, dtype: torch.dtype
    ) -> Tensor:
        width = inputs.shape[1] // (1 + gated)
        outputs = inputs.new_empty(len(inputs), width, dtype=dtype)
        ctx.grid = len(inputs), triton.cdiv(width, _BLOCK)
        ctx.constants = activation, gated, width, _BLOCK
        _forward[ctx.grid](inputs, outputs, *ctx.constants)
        ctx.save_for_backward(inputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (inputs,) = ctx.saved_tensors
        input_gradient = torch.empty_like(inputs)
        _backward[ctx.grid](inputs, gradient.contiguous(), input_gradient, *ctx.constants)
        return input_gradient, None, None, None


@triton.jit
def _forward(
    inputs: tl.tensor,
    outputs: tl.tensor,
    activation: tl.constexpr,
    gated: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    input_places, output_places, live = _places(gated, width, block)
    y, _ = value_and_slope(tl.load(inputs + input_places, live, 0.0).to(tl.float32), activation)
    if gated:
        y *= tl.load(inputs + input_places + width, live, 0.0).to(tl.float32)
    tl.store(outputs + output_places, y, live)


@triton.jit
def _backward(
    inputs: tl.tensor,
    gradient: tl.tensor,
    input_gradient: tl.tensor,
    activation: tl.constexpr,
    gated: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    input_places, output_places, live = _places(gated, width, block)
    x = tl.load(inputs + input_places, live, 0.0).to(tl.float32)
    y, slope = value_and_slope(x, activation)
    g = tl.load(gradient + output_places, live, 0.0).to(tl.float32)
    if gated:
        tl.store(input_gradient + input_places + width, g * y, live)
        g *= tl.load(inputs + input_places + width, live, 0.0).to(tl.float32)
    tl.store(input_gradient + input_places, g * slope, live)


@triton.jit
def _places(
    gated: tl.constexpr, width: tl.constexpr, block: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    return row * width * (1 + gated) + columns, row * width + columns, columns < width


@triton.jit
def value_and_slope(x: tl.tensor, activation: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each activation is x times a gate, whose own slope gives the product's."""
    if activation == "silu":
        gate = tl.sigmoid(x)
        gate_slope = gate * (1 - gate)
    elif activation == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * _ROOT_HALF)
        gate_slope = tl.exp(-0.5 * x * x) * _NORMAL_PEAK
    elif activation == "gelu_tanh":
        gate = tl.sigmoid(x * _GELU_SCALE * (1 + x * x * _GELU_CUBIC))
        gate_slope = gate * (1 - gate) * _GELU_SCALE * (1 + 3 * x * x * _GELU_CUBIC)
    elif activation == "quick_gelu":
        gate = tl.sigmoid(x * _QUICK_SCALE)
        gate_slope = gate * (1 - gate) * _QUICK_SCALE
    elif activation == "relu":
        gate = (x > 0).to(tl.float32)
        gate_slope = tl.zeros_like(x)
    else:
        tl.static_assert(activation == "relu_squared")
        gate = tl.maximum(x, 0.0)
        gate_slope = (x > 0).to(tl.float32)
    return x * gate, gate + x * gate_slope
