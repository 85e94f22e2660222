"""Where a microbatch's recurrences start, and which of their states are kept."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.kernels.recurrence.plan import RecurrencePlan, Span
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.model.batching.state_cache import StateCache

ZERO_STATE = ~0
"""The origin of a row that has no deep prompt."""


@dataclass(frozen=True)
class RecurrentRun:
    """The recurrences of a run of tokens, and the cache's slots that they read and write.

    The plan is given a state of zeros, then the deep prompts', and then the resumed ones.
    """

    plan: RecurrencePlan
    prompts: int
    cache: StateCache | None
    resumed_slots: Tensor
    kept_slots: Tensor

    @property
    def num_tokens(self) -> int:
        return self.plan.num_tokens


@dataclass(frozen=True)
class RecurrentStep:
    """One decoding token of each sequence, with its slots of the cache as `mix_step` takes them."""

    cache: StateCache
    sources: Tensor
    targets: Tensor

    @property
    def num_tokens(self) -> int:
        return len(self.sources)


AnyRecurrentRun = RecurrentRun | RecurrentStep


class RecurrentRunBuilder:
    """Builds a `RecurrentRun`. Origins are as in `Span`."""

    def __init__(self, conv_history: int, prompts: int, cache: StateCache | None) -> None:
        self._conv_history, self._prompts, self._cache = conv_history, prompts, cache
        self._spans: list[Span] = []
        self._resumed: list[int] = []
        self._kept_tokens: dict[int, int] = {}

    def resume(self, slot: int) -> int:
        """The origin for a slot of the cache, which this very run may be about to write."""
        if slot in self._kept_tokens:
            return self._kept_tokens[slot]
        place = 1 + self._prompts + len(self._resumed)
        self._resumed.append(slot)
        return ~place

    def add(self, tokens: range, origin: int) -> None:
        if tokens:
            self._spans.append(Span(tokens, origin))

    def keep(self, token: int, slot: int) -> None:
        self._kept_tokens[slot] = token

    def finish(self, device: torch.device) -> RecurrentRun:
        kept = self._kept_tokens
        plan = RecurrencePlan(self._spans, list(kept.values()), self._conv_history, device)
        slots = (to_device(np.array(x, np.int64), device) for x in (self._resumed, list(kept)))
        return RecurrentRun(plan, self._prompts, self._cache, *slots)
