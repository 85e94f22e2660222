"""Trying a delta rule beside the plain one, on a backbone's heads, before a run."""

from functools import partial

import torch
from torch import Tensor

from megatron_ptune.config.specs.architecture import DeltaNetSpec
from megatron_ptune.kernels.agreement import outcome, require_agreement
from megatron_ptune.kernels.recurrence.delta_rule import (
    DecayWeights,
    DeltaInputs,
    DeltaRule,
    delta_rule,
)
from megatron_ptune.kernels.recurrence.plan import RecurrencePlan, Span

# Levels of several chunks, of several branches, and of single tokens as in decoding.
_TREE = (
    Span(range(70), ~1),
    Span(range(70, 73), 69),
    Span(range(73, 143), 69),
    Span(range(143, 148), ~0),
    Span(range(148, 149), 142),
    Span(range(149, 150), 72),
)
_KEPT, _GIVEN_STATES = (147, 149, 148), 2


class DeltaTrial:
    """A trial, at one rank's sizes, whose methods raise if a rule is wrong or does not compile."""

    def __init__(self, spec: DeltaNetSpec, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(device)

        self._plan = RecurrencePlan(_TREE, _KEPT, spec.kernel_size - 1, device)
        tokens, heads, key_heads = self._plan.num_tokens, spec.value_heads, spec.key_heads
        # So slow that a state still counts in the next chunk.
        self._decay = DecayWeights(0.3 * random(heads) - 4, random(heads))
        self._inputs = (
            *random(2, tokens, key_heads, spec.key_size),
            random(tokens, key_heads, heads // key_heads, spec.value_size),
            *random(2, tokens, heads),
            random(_GIVEN_STATES, heads, spec.key_size, spec.value_size),
        )

    def forward(self, rule: DeltaRule) -> None:
        with torch.no_grad():
            found, expected = (self._run(x, *self._inputs) for x in (rule, delta_rule))
        require_agreement("the delta rule", found, expected)

    def backward(self, rule: DeltaRule) -> None:
        found, expected = (
            outcome(partial(self._run, x), *self._inputs) for x in (rule, delta_rule)
        )
        require_agreement("the delta rule's gradient", found, expected)

    def _run(
        self, rule: DeltaRule, queries: Tensor, keys: Tensor, *rest: Tensor
    ) -> tuple[Tensor, ...]:
        values, strengths, decays, given = rest
        inputs = DeltaInputs(torch.stack([queries, keys], dim=2), values, strengths, decays)
        outputs, states = rule(inputs, self._decay, given, self._plan)
        # The last level has a kernel of its own, whose error the others' outputs would hide.
        return *outputs.tensor_split([_TREE[-2].tokens.start]), states
