"""From a step's logits to its tokens: one for most sequences, more along a draft that is right."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.inference.engine.beam_search import BeamSequence
from megatron_ptune.inference.engine.grammars import GrammarMatcher, update_masks
from megatron_ptune.inference.engine.logprobs import read_tokens, scored
from megatron_ptune.inference.engine.sampling import apply_rules, next_tokens
from megatron_ptune.inference.engine.sequences import DecodeSequence
from megatron_ptune.inference.engine.step_output import ScoredToken
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.model.runtime import Runtime


class _Place(NamedTuple):
    """Where a token is drawn: after that many of a sequence's draft, from that row of logits."""

    sequence: DecodeSequence
    drafted: int
    row: int


class TokenDrawer:
    """Draws one step's tokens on the last stage, the same on all its TP ranks.

    `matchers` are those of the whole step, which a pipeline may have in several microbatches.
    """

    def __init__(
        self, runtime: Runtime, tokenizer: Tokenizer, matchers: Sequence[GrammarMatcher]
    ) -> None:
        self._world, self._race_times = runtime.world, runtime.kernels.race_times
        self._tokenizer, self._matchers = tokenizer, matchers

    def draw(self, rows: Mapping[DecodeSequence, int], logits: Tensor) -> list[list[ScoredToken]]:
        """Returns each sequence's tokens, given how many rows of `logits` each has in turn.

        A draft's place is drawn as if the tokens before it had been accepted. One that moves a seed
        or a grammar on waits for those, so that both act just as they do without a draft.
        """
        drawn: dict[DecodeSequence, list[ScoredToken]] = {sequence: [] for sequence in rows}
        firsts = dict(zip(rows, accumulate(rows.values(), initial=0), strict=False))
        for search in [x for x in rows if isinstance(x, BeamSequence)]:
            drawn[search] = self._continuations(search, logits, firsts.pop(search))
        going = list(firsts)
        while going:
            places = [_Place(x, n, firsts[x] + n) for x in going for n in _next_places(x, drawn[x])]
            for (sequence, number, _), token in zip(
                places, self._next(places, logits), strict=True
            ):
                so_far = drawn[sequence]
                if number == len(so_far) and sequence.follows_draft(so_far):
                    so_far.append(token)
            going = [sequence for sequence in going if sequence.follows_draft(drawn[sequence])]
        return list(drawn.values())

    def _next(self, places: Sequence[_Place], logits: Tensor) -> list[ScoredToken]:
        """Returns a token for each. One from logits that are not finite has a NaN logprob."""
        sequences = [place.sequence for place in places]
        matchers = [sequence.matcher for sequence in sequences if sequence.matcher]
        if self._world.holds_results:  # at first while the GPU still runs the layers
            update_masks(matchers, self._matchers, self._tokenizer)
        if len(places) < len(logits):
            logits = logits[to_device(np.array([place.row for place in places]), logits.device)]
        params = [sequence.request.params for sequence in sequences]
        unpenalised = logits.log_softmax(dim=1) if any(x.logprobs for x in params) else None
        zero_or_nan = 0 * logits.amax(dim=1)
        states = [x.sampling_state(x.draft[:number]) for x, number, _ in places]
        chosen = next_tokens(logits, states, self._race_times)
        self._world.tensor.broadcast_(chosen)  # a GPU's sums vary, and ranks must not part
        if unpenalised is None:
            tokens = read_tokens(chosen, zero_or_nan)
        else:
            tokens = scored(unpenalised, chosen, max(x.top_logprobs for x in params))
        tokens = [x._replace(row=place.row) for x, place in zip(tokens, places, strict=True)]
        if not matchers:
            return tokens
        if self._world.holds_results:  # one rank judges, since a limit on time could part them
            pairs = zip(sequences, tokens, strict=True)
            tokens = [x.matcher.judge(token) if x.matcher else token for x, token in pairs]
        return self._world.tensor.broadcast_object(tokens)

    def _continuations(self, search: BeamSequence, logits: Tensor, first: int) -> list[ScoredToken]:
        """Returns the best tokens after any of the beams, the best first."""
        so_far = to_device(np.array(search.scores, np.float32), logits.device)
        unpenalised = logits[first : first + len(so_far)].log_softmax(dim=1)
        scores = unpenalised.clone()
        apply_rules(scores, search.beam_states())
        best = scores.add_(so_far[:, None]).flatten().topk(min(search.candidates, scores.numel()))
        beams, ids = best.indices // scores.shape[1], best.indices % scores.shape[1]
        likeliest = unpenalised.topk(min(search.request.params.top_logprobs, scores.shape[1]))
        own = unpenalised[beams, ids]
        tokens = read_tokens(ids, own, likeliest.indices[beams], likeliest.values[beams])
        origins = torch.stack([beams, best.values], dim=1).tolist()
        tokens = [
            token._replace(row=first + int(beam), beam=int(beam), beam_score=score)
            for token, (beam, score) in zip(tokens, origins, strict=True)
        ]
        return self._world.tensor.broadcast_object(tokens)


def _next_places(sequence: DecodeSequence, drawn: Sequence[ScoredToken]) -> range:
    is_stateless = sequence.request.params.is_greedy and sequence.matcher is None
    return range(len(drawn), 1 + (len(sequence.draft) if is_stateless else len(drawn)))
