"""From a step's logits to each row's next token, for all rows at once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ptune.inference.token_rules import LogitsProcessor
from megatron_ptune.kernels.transfer import to_device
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
    allowed: NDArray[np.bool_] | None = None
    """By its grammar, for each token of the tokenizer."""


def next_tokens(logits: Tensor, states: Sequence[SamplingState]) -> Tensor:
    """`logits`, [rows, vocabulary], is overwritten."""
    _penalise(logits, states)
    for row, state in enumerate(states):
        for process in state.processors:
            seen = torch.tensor([state.seen], dtype=torch.int64, device=logits.device)
            logits[row] = process(seen, logits[row, None])[0]
    _forbid(logits, states)
    sampled = [row for row, state in enumerate(states) if not state.params.is_greedy]
    if len(sampled) == len(states):  # saves a copy of the logits
        return _sample(logits, states)
    tokens = _argmax(logits)
    if sampled:
        tokens[sampled] = _sample(logits[sampled], [states[row] for row in sampled])
    return tokens


def filtered_probabilities(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Each row's temperature, top-k and top-p, in that order. A row need not add up to one."""
    width = logits.shape[1]
    temperatures = logits.new_tensor([[x.temperature] for x in params])
    logits = (logits - logits.amax(dim=1, keepdim=True)).div_(temperatures)
    top_ks = [x.top_k if x.top_k < width else 0 for x in params]
    if any(top_ks):
        ks = torch.tensor(top_ks, device=logits.device)[:, None]
        least = logits.topk(max(top_ks)).values.gather(1, (ks - 1).clamp(min=0))
        logits.masked_fill_((logits < least) & (ks > 0), -torch.inf)
    probabilities = logits.softmax(dim=1)
    if rows := [row for row, x in enumerate(params) if 0 < x.top_p < 1]:
        top_ps = logits.new_tensor([[params[row].top_p] for row in rows])
        probabilities[rows] = _nucleus(probabilities[rows], top_ps)
    return probabilities


def _nucleus(probabilities: Tensor, top_ps: Tensor) -> Tensor:
    # The tokens below this bound add up to less than is dropped, so only the others are ranked.
    bound = (1 - top_ps) / probabilities.shape[1]
    ranked = probabilities.topk(max(1, int((probabilities >= bound).sum(dim=1).max()))).values
    kept = (ranked.cumsum(dim=1) - ranked < top_ps).sum(dim=1, keepdim=True)
    return probabilities.masked_fill_(probabilities < ranked.gather(1, (kept - 1).clamp(min=0)), 0)


def _penalise(logits: Tensor, states: Sequence[SamplingState]) -> None:
    seen = [() if x.params.repetition_penalty == 1 else x.seen for x in states]
    if not any(seen):
        return
    rows, ids = _entries(seen, logits)
    penalties = logits.new_tensor([x.params.repetition_penalty for x in states])[rows]
    scores = logits[rows, ids]
    logits[rows, ids] = torch.where(scores < 0, scores * penalties, scores / penalties)


def _forbid(logits: Tensor, states: Sequence[SamplingState]) -> None:
    width = logits.shape[1]
    forbidden = [[id_ for id_ in x.forbidden if id_ < width] for x in states]
    if any(forbidden):
        logits[_entries(forbidden, logits)] = -torch.inf
    if masks := {row: x.allowed[:width] for row, x in enumerate(states) if x.allowed is not None}:
        allowed = np.ones(logits.shape, bool)
        for row, mask in masks.items():
            allowed[row] = np.pad(mask, (0, width - len(mask)))
        logits.masked_fill_(to_device(~allowed, logits.device), -torch.inf)


def _entries(ids_by_row: Sequence[Sequence[int]], logits: Tensor) -> tuple[Tensor, Tensor]:
    rows = np.repeat(np.arange(len(ids_by_row)), list(map(len, ids_by_row)))
    ids = np.fromiter(chain.from_iterable(ids_by_row), np.int64)
    return to_device(rows, logits.device), to_device(ids, logits.device)


def _sample(logits: Tensor, states: Sequence[SamplingState]) -> Tensor:
    """An exponential race samples exactly, and rounding in the logits rarely changes its winner."""
    times = torch.empty_like(logits)
    for row, state in zip(times, states, strict=True):
        row.uniform_(generator=state.generator)
    times.log_().neg_()
    return _argmax(filtered_probabilities(logits, [x.params for x in states]).div_(times))


def _argmax(scores: Tensor) -> Tensor:
    """NumPy's is vectorised on a CPU, and PyTorch's is not."""
    return (
        torch.from_numpy(scores.numpy().argmax(axis=1)) if scores.is_cpu else scores.argmax(dim=1)
    )
