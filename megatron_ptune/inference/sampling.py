"""From a step's logits to each row's next token."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ptune.inference.token_rules import LogitsProcessor
from megatron_ptune.specs.sampling_params import SamplingParams


@dataclass(frozen=True)
class SamplingState:
    """One row's part in a step."""

    params: SamplingParams
    seen: Sequence[int]
    forbidden: Collection[int]
    generator: torch.Generator | None
    """The row's own, so that its text does not depend on the other rows. None when greedy."""
    processors: Sequence[LogitsProcessor] = ()


def next_tokens(logits: Tensor, states: Sequence[SamplingState]) -> Tensor:
    """`logits`, [rows, vocabulary], is overwritten."""
    rows_by_filter = defaultdict(list)
    for index, (row, state) in enumerate(zip(logits, states, strict=True)):
        _penalise(row, state)
        params = state.params
        if not params.is_greedy:
            rows_by_filter[params.temperature, params.top_k, params.top_p].append(index)
    if list(map(len, rows_by_filter.values())) == [len(states)]:  # saves a copy of the logits
        return _sample(logits, states)
    tokens = logits.argmax(dim=1)
    for rows in rows_by_filter.values():
        tokens[rows] = _sample(logits[rows], [states[index] for index in rows])
    return tokens


def filtered_probabilities(logits: Tensor, params: SamplingParams) -> Tensor:
    """Temperature, top-k and top-p, in that order. The result need not add up to one."""
    logits = (logits - logits.amax(dim=1, keepdim=True)) / params.temperature
    if 0 < params.top_k < logits.shape[1]:
        logits[logits < logits.topk(params.top_k).values[:, -1:]] = -torch.inf
    probabilities = logits.softmax(dim=1)
    if 0 < params.top_p < 1:
        ranked, ids = probabilities.sort(descending=True, stable=True)
        ranked[ranked.cumsum(dim=1) - ranked >= params.top_p] = 0
        probabilities.scatter_(1, ids, ranked)
    return probabilities


def _penalise(logits: Tensor, state: SamplingState) -> None:
    penalty = state.params.repetition_penalty
    if penalty != 1 and state.seen:
        scores = logits[list(state.seen)]
        logits[list(state.seen)] = torch.where(scores < 0, scores * penalty, scores / penalty)
    for process in state.processors:
        seen = torch.tensor([state.seen], dtype=torch.int64, device=logits.device)
        logits.copy_(process(seen, logits[None])[0])
    if state.forbidden:
        logits[[id_ for id_ in state.forbidden if id_ < len(logits)]] = -torch.inf


def _sample(logits: Tensor, states: Sequence[SamplingState]) -> Tensor:
    """An exponential race samples exactly, and rounding in the logits rarely changes its winner."""
    times = torch.empty_like(logits)
    for row, state in zip(times, states, strict=True):
        row.uniform_(generator=state.generator)
    times.log_().neg_()
    return (filtered_probabilities(logits, states[0].params) / times).argmax(dim=1)
