"""Stand-in weights, with which a model of any size runs a few tokens at once and in little memory.

They are views of one pool of random numbers, and depend on their names alone. A matrix has a low
rank. A layer's experts are all alike, so that a near tie in its router changes next to nothing.
"""

import zlib
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_ptune.config.specs.sharding import Share
from megatron_ptune.kernels.joining import joined
from megatron_ptune.pretrained.transformers_model import has_stacked_experts, set_attribute

_RANK = 16
_POOL_SIZE = 1 << 21
_SPREAD = 0.2
# Gemma 4 leaves its scores unscaled, and so sharp an attention would magnify rounding.
_HEAD_GAIN = 0.3


class StandInMatrix:
    """A rank's shares of a matrix. It multiplies as a `FrozenMatrix` does."""

    def __init__(
        self, name: str, outputs: Sequence[Share], inputs: Share, device: torch.device
    ) -> None:
        up = _drawn(f"{name}.up", (sum(x.whole for x in outputs), _RANK), (_RANK, 1), device)
        parts = zip(up.split([x.whole for x in outputs]), outputs, strict=True)
        self._up = joined([part[x.span.start : x.span.stop] for part, x in parts])
        down = _drawn(f"{name}.down", (inputs.whole, _RANK), (_RANK, 1), device)
        self._down = down[inputs.span.start : inputs.span.stop]
        self._scale = (_RANK * inputs.whole) ** -0.5

    @classmethod
    def whole(cls, name: str, outputs: int, inputs: int, device: torch.device) -> "StandInMatrix":
        return cls(name, [Share.even(outputs, 0, 1)], Share.even(inputs, 0, 1), device)

    def __call__(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        return nn.functional.linear(self._scale * (inputs @ self._down), self._up, bias)


def stand_in(name: str, shape: Sequence[int], device: torch.device) -> nn.Parameter:
    """Returns the stand-in for a tensor that is not multiplied as a `StandInMatrix`."""
    if len(shape) > 1 and not name.endswith("bias"):  # each row is the one before, shifted
        values = _drawn(name, shape, [1] * len(shape), device, shape[-1] ** -0.5)
    else:
        row = _SPREAD * _drawn(name, shape[-1:], [1] * len(shape[-1:]), device)
        gain = _HEAD_GAIN if name.endswith(("q_norm.weight", "k_norm.weight")) else 1
        values = (row if name.endswith("bias") else gain * (1 + row)).expand(*shape)
    return nn.Parameter(values, requires_grad=False)


def give_stand_ins(model: nn.Module, device: torch.device) -> None:
    """Gives them to the parameters, linears and experts that are transformers' own."""
    for name, parameter in dict(model.named_parameters(remove_duplicate=False)).items():
        set_attribute(model, name, stand_in(name, parameter.shape, device))
    module: Any
    for name, module in model.named_modules():
        if type(module) is nn.Linear and module.weight is not None:
            matrix = StandInMatrix.whole(name, module.out_features, module.in_features, device)
            module.forward = partial(matrix, bias=module.bias)  # type: ignore[method-assign]
        elif has_stacked_experts(module):
            module.forward = partial(_alike_experts, name, module)


def _alike_experts(name: str, experts: Any, states: Tensor, _: Tensor, weights: Tensor) -> Tensor:
    first = "gate_up_proj" if experts.has_gate else "up_proj"

    def projected(projection: str, inputs: Tensor) -> Tensor:
        outputs = getattr(experts, projection).shape[2 if experts.is_transposed else 1]
        bias = getattr(experts, f"{projection}_bias")[0] if experts.has_bias else None
        matrix = StandInMatrix.whole(
            f"{name}.{projection}", outputs, inputs.shape[1], inputs.device
        )
        return matrix(inputs, bias)

    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    return projected("down_proj", activate(projected(first, states))) * weights.sum(1, keepdim=True)


def _drawn(
    name: str, shape: Sequence[int], strides: Sequence[int], device: torch.device, scale: float = 1
) -> Tensor:
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    pool = _pool(length // _POOL_SIZE + 2, device)
    start = zlib.crc32(name.encode()) % _POOL_SIZE
    numbers = pool[start : start + length]
    return (numbers if scale == 1 else scale * numbers).as_strided(shape, strides)


@cache
def _pool(repeats: int, device: torch.device) -> Tensor:
    numbers = torch.randn(_POOL_SIZE, generator=torch.Generator().manual_seed(0), device="cpu")
    return numbers.repeat(repeats).to(device)
