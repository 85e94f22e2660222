"""Gated DeltaNet's work between its two projections, in PyTorch alone."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.config.specs.architecture import DeltaNetSpec
from megatron_ptune.kernels.activation import activate
from megatron_ptune.kernels.norm import NormWeights, normalize
from megatron_ptune.kernels.recurrence.delta_rule import (
    DecayWeights,
    DeltaInputs,
    DeltaRule,
    by_value_head,
)
from megatron_ptune.kernels.recurrence.plan import RecurrencePlan


class States(NamedTuple):
    """One layer's recurrent states, for some sequences."""

    matrices: Tensor
    """[count, value heads, key size, value size]"""
    histories: Tensor
    """The convolution's last inputs: [count, kernel size - 1, key heads, channels of each]."""


class MixerWeights(NamedTuple):
    """One rank's sizes and frozen weights."""

    spec: DeltaNetSpec
    convolution: Tensor
    """[kernel size, key heads, channels of each]"""
    decay: DecayWeights
    output_norm: NormWeights


def mix_run(
    projected: Tensor, weights: MixerWeights, given: States, plan: RecurrencePlan, rule: DeltaRule
) -> tuple[Tensor, States | None]:
    """The outputs of a run of tokens, and any states that its plan keeps."""
    channels, gates, strengths, decays = _split(projected, weights.spec)
    table = torch.cat([channels, given.histories.flatten(0, 1)])
    convolved = channels * weights.convolution[-1]
    for earlier, weight in zip(plan.windows[:-1], weights.convolution[:-1], strict=True):
        convolved = convolved.addcmul(table.index_select(0, earlier), weight)
    inputs = DeltaInputs(*_heads(convolved, weights.spec), strengths, decays)
    outputs, matrices = rule(inputs, weights.decay, given.matrices, plan)
    kept = States(matrices, table[plan.kept_histories]) if len(matrices) else None
    return _gated(outputs, gates, weights.output_norm).to(projected.dtype), kept


def mix_step(
    projected: Tensor, weights: MixerWeights, held: States, sources: Tensor, targets: Tensor
) -> Tensor:
    """The outputs of one token of each sequence, whose states are `held` at the slots `sources`.

    A target is its source, which is then updated, or else slot 0, which stays zero.
    """
    channels, gates, strengths, decays = _split(projected, weights.spec)
    matrices, histories = (x.index_select(0, sources) for x in held)
    window = torch.cat([histories, channels[:, None]], dim=1)
    convolved = (window * weights.convolution).sum(dim=1)
    inputs = DeltaInputs(*_heads(convolved, weights.spec), strengths, decays)
    heads = (x[:, :, None] for x in by_value_head(inputs, weights.decay))
    queries, keys, values, strengths, log_decays = heads
    matrices *= log_decays.exp()
    matrices.addcmul_(keys.mT, strengths * (values - keys @ matrices))
    for states, updated in zip(held, (matrices, window[:, 1:]), strict=True):
        states.index_copy_(0, targets, updated)[0].zero_()
    return _gated(queries @ matrices, gates, weights.output_norm).to(projected.dtype)


def by_key_head(channels: Tensor, spec: DeltaNetSpec) -> Tensor:
    """[n, channels] to [n, key heads, channels of each], which TP can divide."""
    keys = spec.key_heads * spec.key_size
    parts = channels.tensor_split([keys, 2 * keys], dim=1)
    return torch.cat([x.unflatten(1, (spec.key_heads, -1)) for x in parts], dim=2)


def _split(projected: Tensor, spec: DeltaNetSpec) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The convolution's channels, the output's gates, and each head's strength and decay."""
    sizes = [spec.channels, spec.value_heads * spec.value_size, spec.value_heads, spec.value_heads]
    channels, gates, strengths, decays = projected.float().split(sizes, dim=1)
    return by_key_head(channels, spec), gates, strengths, decays


def _heads(convolved: Tensor, spec: DeltaNetSpec) -> tuple[Tensor, Tensor]:
    """Each key head's query and key, and its values."""
    active = activate(convolved, spec.activation, False, torch.float32)
    both, values = active.split([2 * spec.key_size, active.shape[2] - 2 * spec.key_size], dim=2)
    return both.unflatten(2, (2, -1)), values.unflatten(2, (-1, spec.value_size))


def _gated(outputs: Tensor, gates: Tensor, norm: NormWeights) -> Tensor:
    return normalize(outputs, norm).flatten(1) * F.silu(gates)
