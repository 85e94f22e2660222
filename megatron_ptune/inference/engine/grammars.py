"""Binding an answer to a JSON schema or a regular expression. docs/inference.md states the limits.

llguidance does the work in another process, so whatever a grammar does to it ends only the answers
under that grammar.
"""

import os
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.config.specs.sampling_params import Grammar
from megatron_ptune.data.tokenization.token_bytes import token_bytes
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.inference.engine.grammar_process import GrammarAnswer, GrammarProcess
from megatron_ptune.inference.engine.grammar_worker import Reply
from megatron_ptune.inference.engine.step_output import ScoredToken
from megatron_ptune.utils.errors import PtuneError, UserError

_MAX_CHARACTERS = {"json_schema": 500_000, "regex": 60_000}

_checks_apart = ContextVar("checks_apart", default=False)


def grammar_for(options: InferenceConfig, tail: str, tokenizer: Tokenizer) -> Grammar | None:
    """Returns the options' grammar, once it is known to compile."""
    for key, most in _MAX_CHARACTERS.items():
        if (source := getattr(options, key)) is None:
            continue
        if len(source) > most:
            raise UserError(
                f"{key} cannot be used: it has {len(source):,} characters, and the limit is "
                f"{most:,}. Shorten it."
            )
        grammar = Grammar(key, source, tail)
        _check(grammar, tokenizer)
        return grammar
    return None


def framed(answer: Grammar | None, frame: str, tail: str, tokenizer: Tokenizer) -> Grammar:
    """Returns the grammar of a whole reply, once it is known to compile."""
    grammar = (answer or Grammar("tools", "", tail))._replace(frame=frame)
    _check(grammar, tokenizer)
    return grammar


def check_grammars_apart(tokenizer: Tokenizer) -> None:
    """Give this thread a worker of its own, so that no step of the engine waits for a check."""
    _checks_apart.set(True)
    _process(tokenizer).start()


class GrammarMatcher:
    """Has one answer's text. On the rank that judges, it also follows the answer's grammar."""

    def __init__(
        self, grammar: Grammar, tokenizer: Tokenizer, stop_tokens: Collection[int]
    ) -> None:
        self.answer = GrammarAnswer(grammar)
        self._bytes = token_bytes(tokenizer)
        self._stop_tokens = [id_ for id_ in stop_tokens if id_ < len(self._bytes)]
        self._written = b""
        self.allowed: NDArray[np.bool_] | None = None
        self._forced: list[int] = []
        self._failure: PtuneError | None = None

    def take(self, reply: Reply | PtuneError) -> None:
        if isinstance(reply, PtuneError):
            self._failure = reply
        elif isinstance(reply, str):
            key = self.answer.grammar.key
            self._failure = UserError(f"the {key} is too complex: {reply}")
        else:
            bits, (may_end, self._forced) = np.frombuffer(reply[0], np.uint8), reply[1:]
            self.allowed = np.unpackbits(bits, count=len(self._bytes), bitorder="little").view(bool)
            self.allowed[self._stop_tokens] = may_end

    def judge(self, token: ScoredToken) -> ScoredToken:
        """Moves past a drawn token, and returns it with any objection, or with what must follow.

        A forbidden token is drawn only for want of any.
        """
        if self._failure is not None:
            return token._replace(objection=self._failure)
        if self.allowed is None or token.id >= len(self.allowed) or not self.allowed[token.id]:
            text = _as_text(b"".join(self._bytes[id_] for id_ in self.answer.tokens))
            objection = UserError(
                f"no token can follow {text[-40:]!r} under the {self.answer.grammar.key}. The "
                "backbone's tokenizer may lack a character that it needs, as T5's lacks braces."
            )
            return token._replace(objection=objection)
        self.answer.tokens.append(token.id)
        return token._replace(forced=self._forced[1:]) if self._forced[:1] == [token.id] else token

    def add(self, token: int) -> None:
        self._written += self._bytes[token]

    @property
    def text(self) -> str:
        return _as_text(self._written)


def update_masks(
    matchers: Sequence[GrammarMatcher], running: Sequence[GrammarMatcher], tokenizer: Tokenizer
) -> None:
    """Work out the tokens that each answer may go on with.

    The worker forgets all answers but the `running` ones.
    """
    if not matchers:
        return
    replies: Sequence[Reply | PtuneError]
    asked, kept = ([matcher.answer for matcher in some] for some in (matchers, running))
    try:
        replies = _process(tokenizer).next_tokens(asked, kept)
    except PtuneError as error:  # answers without a grammar can still go on
        replies = [error] * len(matchers)
    for matcher, reply in zip(matchers, replies, strict=True):
        matcher.take(reply)


def _as_text(written: bytes) -> str:
    """Returns an answer less a first space, which a tokenizer joins to the next word."""
    return written.decode(errors="replace").removeprefix(" ")


@lru_cache(maxsize=64)
def _check(grammar: Grammar, tokenizer: Tokenizer) -> None:
    (reply,) = _process(tokenizer).next_tokens([GrammarAnswer(grammar)])
    if isinstance(reply, str):
        raise UserError(f"{grammar.key} cannot be used: {reply}")


def _process(tokenizer: Tokenizer) -> GrammarProcess:
    return _kept_process(tokenizer, os.getpid(), _checks_apart.get())


@lru_cache(maxsize=4)
def _kept_process(tokenizer: Tokenizer, owner: int, is_apart: bool) -> GrammarProcess:
    """Returns a lasting worker. `owner` keeps a forked process from using its parent's."""
    return GrammarProcess(token_bytes(tokenizer))
