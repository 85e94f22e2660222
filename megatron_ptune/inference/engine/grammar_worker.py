"""Runs llguidance, as a script in a process of its own.

A short schema can overflow llguidance's stack, or take any amount of time or memory, when it is
compiled or at any token. So the work is done in a fork, under limits. When the fork dies, this
process says why and forks again, with the vocabulary already built.
"""

import json
import os
import re
import resource
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

MAX_SECONDS = 0.5
SECONDS_PER_TOKEN = 0.05
MAX_MEGABYTES = 768
_STACK_BYTES = 8 * 2**20
_MAX_FORCED, _MAX_SPELLINGS = 9, 24

Job = tuple[int, tuple[str, ...] | None, list[int]]
"""An answer's number, its grammar if it is new here, and the tokens that it has gained."""

Reply = tuple[bytes, bool, list[int]] | str
"""The allowed tokens as bits, whether the answer may end, and forced tokens; or what is wrong."""

# Forced text is otherwise split as our tokenizer splits a text's start, and not its middle.
_OPTIONS = '%llguidance {"no_forcing": true}'
# With free white space, a small model can write line ends for ever.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_DEAD_END = "NoExtension"  # how its error starts when no token may follow
_SPECIAL = b"\xff"  # llguidance's mark of a token that no text matches


class _Vocabulary:
    """The tokens as llguidance takes them, with an end token of its own: ours differ by task."""

    bos_token_id = None

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.tokens = [x or b"%b<%d>" % (_SPECIAL, id_) for id_, x in enumerate([*pieces, b""])]
        self.eos_token_id = len(pieces)

    def __call__(self, text: bytes) -> list[int]:
        """Only forced text is tokenised, and none is forced."""
        return []


def _lark(key: str, source: str, tail: str, frame: str) -> str:
    """Returns the grammar in Lark."""
    answer = _answer_rules(key, source, tail) if source else ""
    return f"{_OPTIONS}\n{frame or 'start: answer'}\n{answer}\n"


def _answer_rules(key: str, source: str, tail: str) -> str:
    """They allow a first space, which tokenizers join to a word."""
    from llguidance import regex_to_lark  # the parent imports this file too, and must not load it

    after = json.dumps(tail) if tail else ""
    if key == "json_schema":
        schema = json.dumps(json.loads(source) | {"x-guidance": JSON_LAYOUT})
        return f'answer: " "? body {after}\nbody: %json {schema}'
    whole = f'ALL: (" " BODY | (BODY & ~/ (?s:.*)/)) {after}'
    return f"answer: ALL\n{whole}\nBODY: /{regex_to_lark(source, use_ascii='d')}/"


def _follow_answers(connection: Connection, vocabulary: Any) -> None:
    """Replies to each job of each batch. An answer that a batch does not keep is forgotten."""
    from llguidance import LLMatcher, LLParserLimits

    # Its own limits on the parser refuse an object of 500 optional properties.
    limits = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000)

    @lru_cache(maxsize=32)
    def first_matcher(*grammar: str) -> LLMatcher:
        return LLMatcher(vocabulary, _lark(*grammar), log_level=0, limits=limits)

    answers: dict[int, tuple[LLMatcher, float]] = {}  # with the seconds that each has in hand
    while True:
        jobs, kept = connection.recv()
        answers = {number: answer for number, answer in answers.items() if number in kept}
        for number, grammar, tokens in jobs:
            in_hand = answers[number][1] if grammar is None else MAX_SECONDS
            _limit_time(in_hand + SECONDS_PER_TOKEN * len(tokens))
            matcher = answers[number][0] if grammar is None else first_matcher(*grammar).deep_copy()
            matcher.consume_tokens(tokens)
            reply, left = _next_tokens(matcher, vocabulary), _limit_time(0)
            in_hand = min(MAX_SECONDS, left) if grammar is None else MAX_SECONDS
            answers[number] = matcher, max(in_hand, SECONDS_PER_TOKEN)
            connection.send(reply)


def _next_tokens(matcher: Any, vocabulary: Any) -> Reply:
    bits, problem = matcher.compute_bitmask(), matcher.get_error()
    if problem and not problem.startswith(_DEAD_END):
        return _summary(problem)
    return bits, matcher.is_accepting(), _forced_tokens(matcher, bits, vocabulary)


def _forced_tokens(matcher: Any, bits: bytes, vocabulary: Any) -> list[int]:
    """Returns the longest tokens that spell the start of any forced text.

    llguidance's own search follows such a text to its end, which can fail a grammar that works.
    """
    forced: list[int] = []
    while len(forced) < _MAX_FORCED and (token := _longest_spelling(bits, vocabulary)) is not None:
        matcher = matcher if forced else matcher.deep_copy()
        matcher.consume_token(token)
        forced.append(token)
        bits = matcher.compute_bitmask()
    return forced


def _longest_spelling(bits: bytes, vocabulary: Any) -> int | None:
    """Returns the longest allowed token, if all the others are starts of it."""
    allowed, pieces = int.from_bytes(bits, "little"), {}
    if not 0 < allowed.bit_count() <= _MAX_SPELLINGS or allowed >> vocabulary.eos_token:
        return None
    while allowed:
        id_ = allowed.bit_length() - 1
        pieces[id_], allowed = vocabulary.decode_bytes([id_]), allowed ^ (1 << id_)
    longest = max(pieces, key=lambda id_: len(pieces[id_]))
    return longest if all(map(pieces[longest].startswith, pieces.values())) else None


def _summary(problem: str) -> str:
    """Returns llguidance's message without its state, and the lines of our grammar it quotes."""
    cause = re.split(r"\n *\d+ \||\n<state>", problem)[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): ", "", cause).split())[:300]


def _limit_time(seconds: float) -> float:
    """Sets the processor time after which the process ends, and returns what was left before.

    So a busy machine refuses nothing more. The far longer limit by the clock is for a deadlock.
    """
    signal.setitimer(signal.ITIMER_REAL, seconds and seconds + 30)
    return signal.setitimer(signal.ITIMER_PROF, seconds)[0]


def _limit(kind: int, most: int) -> None:
    soft, hard = resource.getrlimit(kind)
    if sys.platform == "linux" and (soft == resource.RLIM_INFINITY or most < soft):
        resource.setrlimit(kind, (most, hard))


def _main(control: Connection) -> None:
    """Forks for each connection that comes, and sends the fork's exit code when it has ended."""
    from llguidance import LLTokenizer, TokenizerWrapper

    vocabulary = LLTokenizer(TokenizerWrapper(_Vocabulary(control.recv())))
    for timer in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(timer, signal.SIG_DFL)  # which ends the process, even inside Rust
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_STACK, _STACK_BYTES)
    _limit(resource.RLIMIT_DATA, MAX_MEGABYTES * 2**20)
    while True:
        with Connection(recv_handle(control)) as connection:
            if os.fork() == 0:
                os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # its last words are for no log
                _follow_answers(connection, vocabulary)
        control.send(os.waitstatus_to_exitcode(os.wait()[1]))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the parent has gone
        _main(Connection(sys.stdin.fileno()))
