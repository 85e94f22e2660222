"""The answers that one row has drawn in a step."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from megatron_ptune.config.specs.generation_result import Generation
from megatron_ptune.data.rows import Continuation
from megatron_ptune.inference.engine.requests import Request

_CHOICES_JUDGED = 32


@dataclass(frozen=True)
class Group:
    """The distinct answers that are to be judged, and how often each was drawn."""

    answers: list[Generation]
    draws: list[int]

    @classmethod
    def of_samples(cls, samples: Sequence[Generation]) -> Self:
        distinct = {tuple(sample.tokens): sample for sample in samples}
        draws = Counter(tuple(sample.tokens) for sample in samples)
        return cls(list(distinct.values()), list(draws.values()))

    @classmethod
    def of_choices(cls, request: Request, scored: Generation, size: int) -> Self:
        """Returns draws from one pass over all choices, with the likeliest others beside them."""
        probabilities = scored.probabilities or {}
        choices, ends = list(probabilities), np.cumsum(list(probabilities.values()))
        # NumPy keeps a bit generator's raw stream stable across versions.
        points = np.random.PCG64(request.params.seed).random_raw(size) / 2**64
        draws = Counter(choices[place] for place in ends[:-1].searchsorted(points, side="right"))
        ranked = sorted(choices, key=lambda choice: -probabilities[choice])
        judged = [x for rank, x in enumerate(ranked) if rank < _CHOICES_JUDGED or draws[x]]
        answers = [
            replace(scored, text=x, tokens=request.input.choices[x].tolist()) for x in judged
        ]
        return cls(answers, [draws[choice] for choice in judged])

    def continuations(self, rewards: Sequence[float]) -> tuple[Continuation, ...]:
        """Returns the drawn answers. A choice that is better than all of them takes one's place.

        Otherwise a right choice that has become unlikely is never drawn, and never recovers.
        """
        draws, best = list(self.draws), int(np.argmax(rewards))
        if all(reward < rewards[best] for reward, n in zip(rewards, draws, strict=True) if n):
            draws[int(np.argmax(draws))] -= 1
            draws[best] += 1
        return tuple(
            Continuation(np.array(answer.tokens, np.int32), reward, count)
            for answer, reward, count in zip(self.answers, rewards, draws, strict=True)
            if count
        )
