"""The gated delta rule, a chunk at a time, in float32 and in PyTorch alone.

For each token, a head's state S of [key size, value size] becomes

    S = decay × S;  S += key ⊗ strength × (value - key S)

and the output is `query S`. Within a chunk those corrections are one triangular system.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.kernels.recurrence.plan import ChunkPlan, RecurrencePlan

LENGTH_EPSILON = 1e-6


class DeltaInputs(NamedTuple):
    """What the delta rule reads of each token."""

    queries_keys: Tensor
    """[tokens, key heads, 2, key size], of any length."""
    values: Tensor
    """[tokens, key heads, value heads of each, value size]"""
    strengths: Tensor
    """[tokens, value heads], before their sigmoid."""
    decays: Tensor
    """[tokens, value heads]. A decay is exp(-rate × softplus(this + bias))."""


class DecayWeights(NamedTuple):
    """The frozen weights that turn a token's `decays` into its decay."""

    log_rate: Tensor
    bias: Tensor


DeltaRule = Callable[[DeltaInputs, DecayWeights, Tensor, RecurrencePlan], tuple[Tensor, Tensor]]


def delta_rule(
    inputs: DeltaInputs, decay: DecayWeights, given: Tensor, plan: RecurrencePlan
) -> tuple[Tensor, Tensor]:
    """The outputs, and the plan's kept states. States are [count, heads, key size, value size]."""
    return _in_chunks(by_value_head(inputs, decay), given, plan.in_chunks)


def by_value_head(inputs: DeltaInputs, decay: DecayWeights) -> tuple[Tensor, ...]:
    """The queries, keys, values, strengths and the decays' logarithms, as the rule has them.

    Each is [tokens, value heads, size], and the last two have the size 1.
    """
    both, values = inputs.queries_keys, inputs.values
    both = both * (both.square().sum(dim=3, keepdim=True) + LENGTH_EPSILON).rsqrt()
    queries, keys = both.repeat_interleave(values.shape[2], 1).unbind(2)
    queries = queries.shape[2] ** -0.5 * queries
    strengths = inputs.strengths.sigmoid()[:, :, None]
    log_decays = (-decay.log_rate.exp() * F.softplus(inputs.decays + decay.bias))[:, :, None]
    return queries, keys, values.flatten(1, 2), strengths, log_decays


class DeltaRules(NamedTuple):
    """The routines of the delta rule that a run uses, with gradients and without."""

    with_gradients: DeltaRule = delta_rule
    without_gradients: DeltaRule = delta_rule

    @property
    def current(self) -> DeltaRule:
        return self.with_gradients if torch.is_grad_enabled() else self.without_gradients


def _in_chunks(heads: Sequence[Tensor], given: Tensor, plan: ChunkPlan) -> tuple[Tensor, Tensor]:
    queries, keys, values, strengths, log_decays = (_by_chunk(x, plan) for x in heads)
    totals = log_decays.cumsum(dim=2)
    is_later = torch.ones(2 * totals.shape[2:3], dtype=torch.bool, device=totals.device).triu(1)
    between = (totals - totals.mT).masked_fill(is_later, -torch.inf).exp()
    since_start, until_end = totals.exp(), (totals[:, :, -1:] - totals).exp()

    # A chunk's corrections are `written - erased @ state`, whatever state it starts from.
    overlaps = strengths * (keys @ keys.mT) * between
    wanted = strengths * torch.cat([values, since_start * keys], dim=3)
    solved = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
    written, erased = solved.split([values.shape[3], keys.shape[3]], dim=3)
    within = (queries @ keys.mT) * between
    parts = written, erased, within, since_start * queries, until_end * keys, since_start[:, :, -1:]

    sizes = list(map(len, plan.origins))
    outputs, states = [], [given]
    for origins, *wave in zip(plan.origins, *(x.split(sizes) for x in parts), strict=True):
        output, state = _advance(states[-1].index_select(0, origins), *wave)
        outputs.append(output)
        states.append(state)
    by_token = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, plan.places)
    if not len(plan.kept_chunks):
        return by_token, given[:0]
    return by_token, torch.cat(states[1:]).index_select(0, plan.kept_chunks)


def _advance(
    state: Tensor,
    written: Tensor,
    erased: Tensor,
    within: Tensor,
    queries: Tensor,
    keys: Tensor,
    decay: Tensor,
) -> tuple[Tensor, Tensor]:
    corrections = written - erased @ state
    return queries @ state + within @ corrections, (keys.mT @ corrections).addcmul(decay, state)


def _by_chunk(tokens: Tensor, plan: ChunkPlan) -> Tensor:
    """[chunks, heads, width, size]. Padding is zero, and so leaves the state as it is."""
    members = F.pad(tokens, (0, 0, 0, 0, 0, 1)).index_select(0, plan.members.flatten())
    return members.unflatten(0, plan.members.shape).transpose(1, 2)
