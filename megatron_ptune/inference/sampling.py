"""From a step's logits to each row's next token."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ptune.config.inference import InferenceConfig


@dataclass(frozen=True)
class SamplingState:
    """One row's part in a step."""

    seen: Sequence[int]
    forbidden: Collection[int]
    generator: torch.Generator | None
    """The row's own, so that its text does not depend on the other rows. None when greedy."""


def next_tokens(logits: Tensor, draws: Sequence[SamplingState], options: InferenceConfig) -> Tensor:
    """`logits`, [rows, vocabulary], is overwritten."""
    penalty = options.repetition_penalty
    for row, draw in zip(logits, draws, strict=True):
        if penalty != 1 and draw.seen:
            scores = row[list(draw.seen)]
            row[list(draw.seen)] = torch.where(scores < 0, scores * penalty, scores / penalty)
        if draw.forbidden:
            row[[id_ for id_ in draw.forbidden if id_ < len(row)]] = -torch.inf
    if not options.samples:
        return logits.argmax(dim=1)
    # An exponential race samples exactly, and rounding in the logits rarely changes its winner.
    times = torch.empty_like(logits)
    for row, draw in zip(times, draws, strict=True):
        row.uniform_(generator=draw.generator)
    times.log_().neg_()
    return (filtered_probabilities(logits, options) / times).argmax(dim=1)


def filtered_probabilities(logits: Tensor, options: InferenceConfig) -> Tensor:
    """Temperature, top-k and top-p, in that order. The result need not add up to one."""
    logits = (logits - logits.amax(dim=1, keepdim=True)) / (options.temperature or 1.0)
    if 0 < options.top_k < logits.shape[1]:
        logits[logits < logits.topk(options.top_k).values[:, -1:]] = -torch.inf
    probabilities = logits.softmax(dim=1)
    if 0 < options.top_p < 1:
        ranked, ids = probabilities.sort(descending=True, stable=True)
        ranked[ranked.cumsum(dim=1) - ranked >= options.top_p] = 0
        probabilities.scatter_(1, ids, ranked)
    return probabilities
