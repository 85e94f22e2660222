"""A reply's log-probabilities: the tokens that spell its text, in OpenAI's two forms."""

import codecs
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megatron_ptune.data.tokenization.token_bytes import token_bytes
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.inference.engine.step_output import ScoredToken
from megatron_ptune.server.openai_responses import (
    ChatLogprobs,
    ChatTokenLogprob,
    CompletionLogprobs,
    TokenLogprob,
)

_IMPOSSIBLE = -9999.0  # OpenAI's, since JSON has no infinity
_TO_FIRST_LETTER = re.compile(r"\s*\S?")


class SpelledToken(NamedTuple):
    """A scored token, with its part of a text."""

    scored: ScoredToken
    piece: bytes
    """Those of its bytes that are in the text: none for an end token, or within a stop string."""
    offset: int
    """The character of the text that has the first of them."""


class TextTokens:
    """Aligns an answer's tokens with its text.

    The text leaves out a stop string, and a task's also its reasoning, its calls, its head, its
    tail and outer spaces.
    """

    def __init__(self) -> None:
        self.skipped = 0
        """About how many characters come before the text."""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._written, self._decoded = bytearray(), list[str]()
        self._bounds = [0]
        """The byte at which each decoded character starts, and that at which the last one ends."""
        self._waiting = deque[tuple[ScoredToken, int, int]]()
        self._start: int | None = None
        self._taken = 0

    def add(self, token: ScoredToken, piece: bytes) -> None:
        self._waiting.append((token, len(self._written), len(self._written) + len(piece)))
        for byte in piece:
            self._written.append(byte)
            self._decode(bytes([byte]))

    def take(self, text: str, *, is_whole: bool) -> tuple[str, list[SpelledToken]]:
        """Returns the next part of the text so far, and the tokens that spell just that part."""
        if is_whole:
            self._decode(b"")
        elif not text.strip():  # too little to tell where it starts
            return "", []
        start = self._start = self._find(text) if self._start is None else self._start
        first, last = (self._bounds[min(x, len(self._decoded))] for x in (start, start + len(text)))
        count = len(self._waiting) if is_whole else self._count_complete(last)
        tokens, end = [], self._taken
        for token, lower, upper in (self._waiting.popleft() for _ in range(count)):
            piece = bytes(self._written[max(lower, first) : min(upper, last)])
            offset, end = (
                min(max(self._character(x) - start, 0), len(text)) for x in (lower, upper)
            )
            tokens.append(SpelledToken(token, piece, offset))
        news, self._taken = text[self._taken : None if is_whole else end], end
        return news, tokens

    def _decode(self, byte: bytes) -> None:
        """Decode one byte, or with none the end. It may both break off a character and be one."""
        if characters := self._decoder.decode(byte, final=not byte):
            end = len(self._written) - len(self._decoder.getstate()[0])
            self._decoded += characters
            self._bounds += range(end - len(characters) + 1, end + 1)

    def _find(self, text: str) -> int:
        """Returns the character at which the text starts."""
        decoded, least = "".join(self._decoded), self.skipped
        return max(least, decoded.find(_TO_FIRST_LETTER.findall(text)[0], least))

    def _character(self, byte: int) -> int:
        return bisect_right(self._bounds, byte) - 1

    def _count_complete(self, last: int) -> int:
        """Counts the waiting tokens, up to the last that ends with a character and by that byte."""
        ends = enumerate((upper for _, _, upper in self._waiting), 1)
        complete = (n for n, x in ends if x <= last and self._bounds[self._character(x)] == x)
        return max(complete, default=0)


class TokenSpeller:
    """Spells tokens as text and bytes, for the log-probabilities of a reply."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes = dict(enumerate(token_bytes(tokenizer)))
        self._names = {id_: name.encode() for name, id_ in tokenizer.special_ids.items()}
        self.decode = tokenizer.decode

    def piece(self, id_: int) -> bytes:
        """Returns what the token adds to an answer's text. A special one adds nothing."""
        return self._bytes.get(id_, b"")

    def prompt_pieces(self, ids: Sequence[int], prompt: str) -> list[bytes]:
        """Returns each token's part of the prompt. A BOS or a space that was added has none.

        If the tokenizer has changed the text, as by normalising it, they spell what the model read.
        """
        given, pieces, position = prompt.encode(), [], 0
        for id_ in ids:
            forms = self._named(id_), self.piece(id_).removeprefix(b" ")
            pieces.append(next((x for x in forms if given.startswith(x, position)), forms[0]))
            position += len(pieces[-1])
        return pieces if b"".join(pieces) == given else list(map(self._named, ids))

    def for_completion(
        self, tokens: Sequence[SpelledToken], top: int, *, starts_prompt: bool
    ) -> CompletionLogprobs:
        """Returns a completion's log-probabilities. A prompt's first token has none."""
        logprobs = CompletionLogprobs(
            tokens=[_as_text(token.piece) for token in tokens],
            token_logprobs=[max(token.scored.logprob, _IMPOSSIBLE) for token in tokens],
            top_logprobs=[self._by_text(token, top) for token in tokens],
            text_offset=[token.offset for token in tokens],
        )
        if starts_prompt:
            logprobs.token_logprobs[0] = logprobs.top_logprobs[0] = None
        return logprobs

    def for_chat(self, tokens: Sequence[SpelledToken], top: int) -> ChatLogprobs:
        content = []
        for token in tokens:
            own = _entry(token.piece, token.scored.logprob)
            likeliest = [_entry(*pair) for pair in self._likeliest(token, top)]
            content.append(ChatTokenLogprob(**own, top_logprobs=likeliest))
        return ChatLogprobs(content=content)

    def _by_text(self, token: SpelledToken, top: int) -> dict[str, float]:
        """Returns the likeliest tokens and this one. Of two spelled alike, the likelier stands."""
        by_text: dict[str, float] = {}
        for piece, logprob in [*self._likeliest(token, top), (token.piece, token.scored.logprob)]:
            by_text.setdefault(_as_text(piece), max(logprob, _IMPOSSIBLE))
        return by_text

    def _likeliest(self, token: SpelledToken, top: int) -> Iterator[tuple[bytes, float]]:
        """Yields the likeliest tokens, with this one spelled as it is in the text."""
        for id_, logprob in token.scored.likeliest[:top]:
            yield token.piece if id_ == token.scored.id else self._named(id_), logprob

    def _named(self, id_: int) -> bytes:
        return self._names.get(id_) or self.piece(id_)


def _entry(piece: bytes, logprob: float) -> TokenLogprob:
    return TokenLogprob(token=_as_text(piece), logprob=max(logprob, _IMPOSSIBLE), bytes=list(piece))


def _as_text(piece: bytes) -> str:
    """Returns the bytes as text, or part of a character as OpenAI writes it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
