"""Transformer Engine's linears and norms, through megatron-core, for frozen weights."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.kernels.linear import FrozenMatrix
from megatron_ptune.parallel.megatron_core import TransformerConfig, megatron_config, te_layers
from megatron_ptune.utils.errors import UserError

_FP8_MULTIPLE = 16


def check_transformer_engine(device: torch.device, *, fp8: bool) -> None:
    if not te_layers.HAVE_TE:
        raise UserError(
            "model.transformer_engine and model.fp8 need Transformer Engine. Use NVIDIA's PyTorch "
            "container or install the `transformer-engine` extra, or turn them off."
        )
    if device.type != "cuda":
        raise UserError(
            "Transformer Engine needs a GPU. Turn model.transformer_engine and fp8 off."
        )
    if fp8:
        is_available, reason = te_layers.te.pytorch.is_fp8_available(return_reason=True)
        if not is_available:
            raise UserError(f"model.fp8: {reason} Turn it off.")


class TEMatrix(FrozenMatrix):
    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        self._linear = te_layers.TELinear(
            *reversed(weight.shape),
            parallel_mode="duplicated",  # the weight is this rank's slice already
            config=_config(weight.dtype),
            init_method=None,
            bias=False,
            skip_bias_add=False,
            skip_weight_param_allocation=False,
        ).requires_grad_(False)
        self._linear.weight.data = weight

    def __call__(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs, _ = self._linear(inputs)
        return outputs if bias is None else outputs + bias


class Fp8Matrix(TEMatrix):
    """Each tensor is scaled by its own maximum, so there is no history to checkpoint."""

    def __call__(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        if any(size % _FP8_MULTIPLE for size in self._weight.shape):
            return super().__call__(inputs, bias)
        padded = F.pad(inputs, (0, 0, 0, -len(inputs) % _FP8_MULTIPLE))
        recipe = te_layers.te.common.recipe.Float8CurrentScaling()
        with te_layers.te.pytorch.autocast(recipe=recipe):
            return super().__call__(padded, bias)[: len(inputs)]


def te_norm(weight: Tensor, bias: Tensor | None, epsilon: float) -> Callable[[Tensor], Tensor]:
    kind = "RMSNorm" if bias is None else "LayerNorm"
    config = replace(_config(weight.dtype), normalization=kind)
    norm = te_layers.TENorm(config, len(weight), epsilon).requires_grad_(False)
    norm.weight.data = weight
    if bias is not None:
        norm.bias.data = bias
    return lambda hidden: norm(hidden)  # not a module, or its weights would count twice


def _config(dtype: torch.dtype) -> TransformerConfig:
    # A cache made during validation, without gradients, might lack what a backward pass needs.
    return replace(
        megatron_config(dtype), use_cpu_initialization=False, disable_parameter_transpose_cache=True
    )
