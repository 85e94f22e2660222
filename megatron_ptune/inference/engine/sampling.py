"""From a step's logits to each sequence's next token, for the whole batch at once."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ptune.config.specs.sampling_params import SamplingParams
from megatron_ptune.kernels.race import RaceTimes, race_times
from megatron_ptune.kernels.transfer import to_device

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class SamplingState:
    """What one sequence's next token depends on, besides its logits."""

    params: SamplingParams
    seen: Sequence[int]
    forbidden: Collection[int]
    generator: torch.Generator | None
    """The sequence's own, so that its text does not depend on the batch. None when greedy."""
    processors: Sequence[LogitsProcessor] = ()
    allowed: NDArray[np.bool_] | None = None
    """By its grammar, for each token of the tokenizer."""
    given: int = 0
    """How many of the tokens that it has `seen` are its input's."""


def logits_processors(
    params: SamplingParams, given: int, device: torch.device
) -> list[LogitsProcessor]:
    """Returns transformers' processors for the backbone's own token rules, in its order.

    `given` is the number of tokens that the sequence's decoder started with.
    """
    rules = params.token_rules
    if not rules:
        return []
    from transformers.generation import logits_process as hf  # slow to import

    builders: dict[str, Callable[..., LogitsProcessor]] = {
        "sequence_bias": hf.SequenceBiasLogitsProcessor,
        "no_repeat_ngram_size": hf.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda x: hf.NoBadWordsLogitsProcessor(x, list(params.stop_tokens)),
        "forced_bos_token_id": hf.ForcedBOSTokenLogitsProcessor,
        "forced_eos_token_id": lambda x: hf.ForcedEOSTokenLogitsProcessor(
            given + params.max_tokens, x, device
        ),
        "suppress_tokens": lambda x: hf.SuppressTokensLogitsProcessor(x, device),
        "begin_suppress_tokens": lambda x: hf.SuppressTokensAtBeginLogitsProcessor(
            x, given + (given == 1 and "forced_bos_token_id" in rules), device
        ),
    }
    return [build(rules[name]) for name, build in builders.items() if name in rules]


def next_tokens(
    logits: Tensor, states: Sequence[SamplingState], race_times: RaceTimes = race_times
) -> Tensor:
    """Returns each sequence's next token. `logits`, [sequences, vocabulary], is overwritten.

    Apart from a backbone's own token rules, nothing here waits for the device.
    """
    apply_rules(logits, states)
    sampled = [row for row, state in enumerate(states) if not state.params.is_greedy]
    if len(sampled) == len(states):  # saves a copy of the logits
        return _sample(logits, states, race_times)
    tokens = _argmax(logits)
    if sampled:
        rows = to_device(np.array(sampled), logits.device)
        tokens[rows] = _sample(logits[rows], [states[row] for row in sampled], race_times)
    return tokens


def apply_rules(logits: Tensor, states: Sequence[SamplingState]) -> None:
    """Applies each sequence's penalties, its backbone's token rules and its grammar, in place."""
    _penalise(logits, states)
    _shift(logits, states)
    for row, state in enumerate(states):
        for process in state.processors:
            seen = to_device(np.array([state.seen], np.int64), logits.device)
            logits[row] = process(seen, logits[row, None])[0]
    _forbid(logits, states)


def filtered_probabilities(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Returns unnormalised probabilities after temperature, top-k and top-p, in that order."""
    width = logits.shape[1]
    top_ks = [x.top_k if x.top_k < width else 0 for x in params]
    settings = np.array([[x.temperature for x in params], top_ks, [x.top_p for x in params]])
    temperatures, ks, top_ps = to_device(settings.astype(np.float32), logits.device)[:, :, None]
    logits = (logits - logits.amax(dim=1, keepdim=True)).div_(temperatures)
    if any(top_ks):
        least = logits.topk(max(top_ks)).values.gather(1, (ks - 1).clamp(min=0).long())
        logits.masked_fill_((logits < least) & (ks > 0), -torch.inf)
    probabilities = logits.softmax(dim=1)
    nucleus_rows = [row for row, x in enumerate(params) if 0 < x.top_p < 1]
    if not nucleus_rows:
        return probabilities
    most_kept = max(top_ks[row] or width for row in nucleus_rows)
    if len(nucleus_rows) == len(params):
        return _nucleus(probabilities, top_ps, most_kept)
    rows = to_device(np.array(nucleus_rows), logits.device)
    probabilities[rows] = _nucleus(probabilities[rows], top_ps[rows], most_kept)
    return probabilities


def _nucleus(probabilities: Tensor, top_ps: Tensor, most_kept: int) -> Tensor:
    """Zero all but each row's likeliest tokens. Past its first `most_kept`, a row has only ties."""
    if probabilities.is_cpu:  # a GPU sorts them all sooner than it could tell the host this count
        # The tokens below this bound add up to less than is dropped, so they need no ranking.
        bound = (1 - top_ps) / probabilities.shape[1]
        most_kept = min(most_kept, max(1, int((probabilities >= bound).sum(dim=1).max())))
    ranked = probabilities.topk(most_kept).values
    kept = (ranked.cumsum(dim=1) - ranked < top_ps).sum(dim=1, keepdim=True)
    return probabilities.masked_fill_(probabilities < ranked.gather(1, (kept - 1).clamp(min=0)), 0)


def _penalise(logits: Tensor, states: Sequence[SamplingState]) -> None:
    seen = [() if x.params.repetition_penalty == 1 else x.seen for x in states]
    if not any(seen):
        return
    rows, ids = _entries(seen, logits)
    by_row = np.array([x.params.repetition_penalty for x in states], np.float32)
    penalties, scores = to_device(by_row, logits.device)[rows], logits[rows, ids]
    logits[rows, ids] = torch.where(scores < 0, scores * penalties, scores / penalties)


def _shift(logits: Tensor, states: Sequence[SamplingState]) -> None:
    shifts = list(map(_shifts, states))
    if any(shifts):
        amounts = np.fromiter(chain.from_iterable(x.values() for x in shifts), np.float32)
        logits[_entries(shifts, logits)] += to_device(amounts, logits.device)


def _shifts(state: SamplingState) -> Mapping[int, float]:
    """Returns what the bias, and the penalties on its answer's own tokens, add to some logits."""
    params = state.params
    if not (params.frequency_penalty or params.presence_penalty):
        return params.logit_bias
    shifts = dict(params.logit_bias)
    for id_, count in Counter(state.seen[state.given :]).items():
        penalty = count * params.frequency_penalty + params.presence_penalty
        shifts[id_] = shifts.get(id_, 0.0) - penalty
    return shifts


def _forbid(logits: Tensor, states: Sequence[SamplingState]) -> None:
    width = logits.shape[1]
    forbidden = [[id_ for id_ in x.forbidden if id_ < width] for x in states]
    if any(forbidden):
        logits[_entries(forbidden, logits)] = logits.new_full((), -torch.inf)
    if masks := {row: x.allowed[:width] for row, x in enumerate(states) if x.allowed is not None}:
        allowed = np.ones(logits.shape, bool)
        for row, mask in masks.items():
            allowed[row] = np.pad(mask, (0, width - len(mask)))
        logits.masked_fill_(to_device(~allowed, logits.device), -torch.inf)


def _entries(ids_by_row: Sequence[Collection[int]], logits: Tensor) -> tuple[Tensor, ...]:
    rows = np.repeat(np.arange(len(ids_by_row)), list(map(len, ids_by_row)))
    ids = np.fromiter(chain.from_iterable(ids_by_row), np.int64)
    return to_device(np.stack([rows, ids]), logits.device).unbind()


def _sample(logits: Tensor, states: Sequence[SamplingState], race_times: RaceTimes) -> Tensor:
    """Sample by an exponential race, which is exact, and whose winner rounding rarely changes."""
    generators = [state.generator for state in states if state.generator is not None]
    times = race_times(generators, logits.shape[1], logits.device)
    return _argmax(filtered_probabilities(logits, [x.params for x in states]).div_(times))


def _argmax(scores: Tensor) -> Tensor:
    """Returns the best indices. NumPy's argmax is vectorised on a CPU, and PyTorch's is not."""
    return (
        torch.from_numpy(scores.numpy().argmax(axis=1)) if scores.is_cpu else scores.argmax(dim=1)
    )
