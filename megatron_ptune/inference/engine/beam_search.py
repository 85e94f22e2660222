"""Beam search, as transformers does it: a request that decodes several answers and keeps one."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from megatron_ptune.data.tokenization.detokenizer import Detokenizer
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.inference.engine.answer_text import AnswerText
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.inference.engine.sampling import SamplingState
from megatron_ptune.inference.engine.sequences import DecodeSequence
from megatron_ptune.inference.engine.step_output import ScoredToken, StepOutput


class _Beam(NamedTuple):
    score: float
    """The sum of its tokens' log-probabilities, after any penalties."""
    tokens: tuple[ScoredToken, ...]

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]


class BeamSequence(DecodeSequence):
    """A request with a branch of the KV cache for each beam. Its answer comes whole, at its end."""

    def __init__(
        self, request_id: Hashable, request: Request, tokenizer: Tokenizer, device: torch.device
    ) -> None:
        super().__init__(request_id, request, tokenizer, None, device)
        self._tokenizer, self.branches = tokenizer, request.params.beams
        self.restart()

    def restart(self) -> None:
        self._beams, self._finished = [_Beam(0.0, ())], list[_Beam]()
        self.parents = [0] * self.branches

    @property
    def step_ids(self) -> list[int]:
        return [beam.tokens[-1].id for beam in self._beams]

    @property
    def scores(self) -> list[float]:
        return [beam.score for beam in self._beams]

    @property
    def candidates(self) -> int:
        """How many continuations a step needs, for enough to be left when some of them end."""
        return self.branches * max(2, 1 + len(self.request.params.stop_tokens))

    def beam_states(self) -> list[SamplingState]:
        return [self.sampling_state(beam.ids) for beam in self._beams]

    def advance(self, drawn: Sequence[ScoredToken]) -> Iterator[StepOutput]:
        """Takes the best continuations, in order, and yields the answer if the search is over."""
        beams, parents = [], []
        for rank, token in enumerate(drawn):
            beam = _Beam(token.beam_score, (*self._beams[token.beam].tokens, token))
            if self._ends(beam):
                if rank < self.branches:
                    self._finished.append(beam)
            else:
                beams.append(beam)
                parents.append(token.beam)
        self._finished = sorted(self._finished, key=self._merit, reverse=True)[: self.branches]
        if not beams or self._is_decided(beams[0]):
            yield from super().advance(self._finished[0].tokens)
            return
        missing = self.branches - len(beams)  # a vocabulary can be smaller than the search is wide
        self._beams = [*beams, *[beams[0]._replace(score=-math.inf)] * missing][: self.branches]
        self.parents = [*parents, *[parents[0]] * missing][: self.branches]

    def _merit(self, beam: _Beam) -> float:
        return float(beam.score / len(beam.tokens) ** self.request.params.length_penalty)

    def _is_decided(self, best_open: _Beam) -> bool:
        if len(self._finished) < self.branches:
            return False
        stops_early = self.request.params.early_stopping
        return stops_early or self._merit(best_open) <= self._merit(self._finished[-1])

    def _ends(self, beam: _Beam) -> bool:
        params = self.request.params
        if beam.tokens[-1].id in params.stop_tokens or len(beam.tokens) >= params.max_tokens:
            return True
        if not params.stop_strings:
            return False
        text = AnswerText(self.request, Detokenizer(self._tokenizer, self._seen))
        for id_ in beam.ids:
            text.add(id_)
        return text.has_stopped
