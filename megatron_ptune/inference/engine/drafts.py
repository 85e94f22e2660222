"""Guessing a sequence's next tokens, which one step then verifies together.

A guess is what followed the sequence's last few tokens before: in its own input and answer, or in
its task's earlier answers. Every guess is scored against what is then written, even one that is
not run, so drafting starts and stops by itself. Nothing here is timed, since all ranks of a replica
must draft alike.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, takewhile
from operator import mul
from typing import NamedTuple

from megatron_ptune.inference.engine.sequences import DecodeSequence

_BOUNDARY = chr(sys.maxunicode)
_LONGEST_MATCH = 6
_TOKENS_REMEMBERED = 16_384
_TRIALS_REMEMBERED = 256
_MAX_STEP_TOKENS = 128  # each has a row of logits
_MIN_CHANCE = 0.3
# The tokens that take as long to compute as a step takes besides, mostly to read the weights.
_FREE_TOKENS = {"cpu": 16, "cuda": 64}

_Kind = tuple[bool, int]
"""Whether a guess is from the sequence's own tokens, and how many before it have matched."""


class _Guess(NamedTuple):
    ids: list[int]
    kinds: list[_Kind]


class _TaskHistory:
    """A task's latest answers, and how often each kind of guess has been right for it."""

    def __init__(self) -> None:
        self.answers = ""
        self._hits, self._trials = Counter[_Kind](), Counter[_Kind]()

    def chance(self, kind: _Kind) -> float:
        """Returns the share of hits. Until there are trials, a longer match counts as likelier."""
        _, matched = kind
        return (self._hits[kind] + matched / 2) / (self._trials[kind] + matched / 2 + 1)

    def score(self, guess: _Guess, written: Iterable[int]) -> None:
        for id_, kind, wanted in zip(guess.ids, guess.kinds, written, strict=False):
            self._trials[kind] += 1
            self._hits[kind] += id_ == wanted
            if self._trials[kind] > _TRIALS_REMEMBERED:
                self._trials[kind] //= 2
                self._hits[kind] //= 2
            if id_ != wanted:
                return


class Drafter:
    """Proposes the tokens that are likely enough to be worth their place in a step.

    Tokens are held as characters, so that a search is `str.rfind`.
    """

    def __init__(self, device_type: str) -> None:
        self._free_tokens = _FREE_TOKENS[device_type]
        self._histories = defaultdict[str | None, _TaskHistory](_TaskHistory)
        self._texts: dict[DecodeSequence, str] = {}
        self._guesses: dict[DecodeSequence, list[_Guess]] = {}

    def propose(self, sequence: DecodeSequence, most: int, running: int) -> list[int]:
        """Returns up to `most` tokens, for a step of `running` sequences."""
        most = min(most, _MAX_STEP_TOKENS // max(1, running) - 1)
        if most < 1:
            return []
        history, text = self._histories[sequence.request.task], self._text(sequence)
        guesses = [_guess(text, text, most, is_own=True)]
        guesses.append(_guess(text, history.answers, most, is_own=False))
        self._guesses[sequence] = guesses
        # A right token saves one sequence's share of a step, and any token costs its own work.
        needed = _MIN_CHANCE + (1 - _MIN_CHANCE) * running / (running + self._free_tokens)
        best: list[int] = []
        most_expected = 0.0
        for guess in guesses:
            chances = [x for x in accumulate(map(history.chance, guess.kinds), mul) if x > needed]
            if sum(chances) > most_expected:
                best, most_expected = guess.ids[: len(chances)], sum(chances)
        forced = sequence.forced[:most]
        draft = best if best[: len(forced)] == forced else forced
        return list(takewhile(lambda id_: id_ not in sequence.request.params.stop_tokens, draft))

    def observe(self, sequence: DecodeSequence, written: Sequence[int]) -> None:
        """Takes note of the tokens that a step has added to a sequence."""
        for guess in self._guesses.pop(sequence, ()):
            self._histories[sequence.request.task].score(guess, written)
        if sequence in self._texts:
            self._texts[sequence] += _as_text(written)

    def release(self, sequence: DecodeSequence) -> None:
        """Keeps an answer that has ended for the task's later ones."""
        self._guesses.pop(sequence, None)
        if self._texts.pop(sequence, None) is not None:
            history = self._histories[sequence.request.task]
            answers = history.answers + _BOUNDARY + _as_text(sequence.tokens)
            history.answers = answers[-_TOKENS_REMEMBERED:]

    def forget(self, task: str | None) -> None:
        self._histories.pop(task, None)

    def _text(self, sequence: DecodeSequence) -> str:
        if sequence not in self._texts:
            given = sequence.request.input
            source = [] if given.encoder_ids is None else given.encoder_ids.tolist()
            parts = source + given.decoder_ids.tolist(), sequence.tokens
            self._texts[sequence] = _BOUNDARY.join(map(_as_text, parts))
        return self._texts[sequence]


def _guess(text: str, source: str, most: int, *, is_own: bool) -> _Guess:
    """Returns what follows the latest of the longest matches of the text's end."""
    matched, end = 0, len(source) - 1
    while matched < min(_LONGEST_MATCH, len(text)):
        # A longer match ends no later than a shorter one, so all searches make one pass.
        start = source.rfind(text[-matched - 1 :], 0, end)
        if start < 0:
            break
        matched, end = matched + 1, start + matched + 1
    ids = list(map(ord, source[end : end + most].partition(_BOUNDARY)[0])) if matched else []
    return _Guess(ids, [(is_own, min(_LONGEST_MATCH, matched + n)) for n in range(len(ids))])


def _as_text(ids: Iterable[int]) -> str:
    return "".join(chr(id_) for id_ in ids if id_ >= 0)
