"""Binding an answer to a JSON schema or a regular expression, through llguidance.

A tokenizer joins a space to the word after it, so an answer may start with one. That is dropped.
"""

import json
import re
from collections.abc import Collection
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper, regex_to_lark
from numpy.typing import NDArray

from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.tokenization.token_bytes import token_bytes
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.errors import UserError

# Forced text is otherwise split as our tokenizer splits a text's start, and not its middle.
_OPTIONS = '%llguidance {"no_forcing": true}'
# With free white space, a small model can write line ends for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_DEAD_END = "NoExtension"  # how its error starts when no token may follow
_SPECIAL = b"\xff"  # llguidance's mark of a token that no text matches


def grammar_for(options: InferenceConfig, tail: str, tokenizer: Tokenizer) -> str | None:
    """`tail` is the text that the model writes after every answer."""
    after = json.dumps(tail) if tail else ""
    if options.json_schema is not None:
        schema = json.loads(options.json_schema) | {"x-guidance": _JSON_LAYOUT}
        key, rules = "json_schema", f'start: " "? body {after}\nbody: %json {json.dumps(schema)}'
    elif options.regex is not None:
        body = f"BODY: /{regex_to_lark(options.regex, use_ascii='d')}/"
        key = "regex"
        rules = f'start: ALL\nALL: (" " BODY | (BODY & ~/ (?s:.*)/)) {after}\n{body}'
    else:
        return None
    grammar = f"{_OPTIONS}\n{rules}\n"
    if problem := _first_matcher(grammar, tokenizer).get_error():
        raise UserError(f"{key} cannot be used: {_summary(problem)}")
    return grammar


class GrammarMatcher:
    """Follows one answer, and has its text."""

    def __init__(self, grammar: str, tokenizer: Tokenizer, stop_tokens: Collection[int]) -> None:
        self._matcher = _first_matcher(grammar, tokenizer).deep_copy()
        self._bytes = token_bytes(tokenizer)
        self._stop_tokens = [id_ for id_ in stop_tokens if id_ < len(self._bytes)]
        self._written = b""

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(self._bytes), bitorder="little").view(bool)
        allowed[self._stop_tokens] = self._matcher.is_accepting()
        return allowed

    def objection_to(self, token: int) -> str | None:
        """A forbidden token is drawn only where there is no other."""
        if token in self._stop_tokens:
            is_allowed = self._matcher.is_accepting()
        else:
            is_allowed = token < len(self._bytes) and self._matcher.validate_tokens([token]) == 1
        if is_allowed:
            return None
        problem = self._matcher.get_error()
        if problem and not problem.startswith(_DEAD_END):
            return f"the json_schema or regex is too complex: {_summary(problem)}"
        return (
            f"no token can follow {self.text[-40:]!r} under the json_schema or regex. The "
            "backbone's tokenizer may lack a character that it needs, as T5's lacks braces."
        )

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._written += self._bytes[token]

    @property
    def text(self) -> str:
        return self._written.decode(errors="replace").removeprefix(" ")


class _Vocabulary:
    """As llguidance takes it. Its end token is one of its own, since ours differ by task."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = [*token_bytes(tokenizer), b""]
        self.tokens = [piece or b"%b<%d>" % (_SPECIAL, id_) for id_, piece in enumerate(pieces)]
        self.eos_token_id = len(pieces) - 1
        self._tokenizer = tokenizer

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode())


@lru_cache(maxsize=8)
def _vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer)))


@lru_cache(maxsize=64)
def _first_matcher(grammar: str, tokenizer: Tokenizer) -> LLMatcher:
    """To copy: compiling takes far longer."""
    return LLMatcher(_vocabulary(tokenizer), grammar, log_level=0)


def _summary(problem: str) -> str:
    """Without its state, and the lines of our grammar that it quotes."""
    cause = re.split(r"\n *\d+ \||\n<state>", problem)[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): ", "", cause).split())[:300]
