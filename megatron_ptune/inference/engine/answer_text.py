"""An answer's text as it is written: where it stops, and how much of it is certain."""

from itertools import chain, repeat
from typing import Protocol

from megatron_ptune.data.replies.reading import Reply, read_reply
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.utils.prefixes import start_of_any

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LONGEST_TAG = 128


class TextDecoder(Protocol):
    """Turns an answer's tokens into text, as they come."""

    def add(self, token: int) -> None: ...

    @property
    def text(self) -> str: ...


class AnswerText:
    """The text of one answer, with its stop strings and what has been streamed of it."""

    def __init__(self, request: Request, decoder: TextDecoder) -> None:
        self._request, self._params, self._decoder = request, request.params, decoder
        self._tokens = 0
        self._protected = 0
        """The characters of the first `min_tokens`, within which no stop string counts."""
        self._streamed = 0, 0
        """How many characters of the text, and of the reasoning."""
        self._streamed_calls: list[int] = []
        """How many characters of each call's arguments."""
        self._stop: int | None = None
        self._reasoning_end: int | None = None
        self._form = form = request.input.reply
        self._marks = {token.id: mark for mark, token in form.marks.items()} if form else {}
        self._marked_places: list[tuple[int, str]] = []
        """Where the special tokens of the reply's form stand, which the decoder leaves out."""

    @property
    def has_stopped(self) -> bool:
        return self._stop is not None

    @property
    def reasoning_tokens(self) -> int:
        """How many tokens it has up to the end of its reasoning, if it has any."""
        return self._reasoning_end or self._tokens

    def add(self, token: int) -> None:
        self._decoder.add(token)
        self._tokens += 1
        if self._form is not None and self._reasoning_end is None:
            latest = self._decoder.text[-_LONGEST_TAG:] + self._marks.get(token, "")
            self._reasoning_end = self._tokens if self._form.reasoning.closing in latest else None
        if token in self._marks:
            self._marked_places.append((len(self._decoder.text), self._marks[token]))
        if not self._params.stop_strings:
            return
        text, stops = self._decoder.text, self._params.stop_strings
        if self._tokens <= self._params.min_tokens:
            self._protected = len(text.rstrip(_INCOMPLETE))
            return
        starts = [text.find(stop, max(0, self._protected - len(stop) + 1)) for stop in stops]
        self._stop = min((start for start in starts if start >= 0), default=None)

    def whole(self, *, has_ended: bool) -> Reply:
        """Returns the finished answer. `has_ended` says that an end token came."""
        text = self._decoder.text[: self._stop]
        reply = self._read(text.removesuffix(self._request.tail) if has_ended else text, True)
        return self._trimmed(reply)

    def news(self, whole: Reply | None = None) -> Reply:
        """Returns the text, reasoning and calls that have become certain since the last call.

        The pieces add up to those of the `whole` answer, but a cut-off call is not text too.
        """
        reply, (text, reasoning) = whole or self._certain(), self._streamed
        if whole is not None and len(whole.call_texts) > len(whole.calls):
            reply = reply._replace(text=self._certain().text)
        self._streamed = max(text, len(reply.text)), max(reasoning, len(reply.reasoning))
        sent = chain(self._streamed_calls, repeat(0))
        calls = tuple(x._replace(arguments=x.arguments[next(sent) :]) for x in reply.call_texts)
        self._streamed_calls = [len(x.arguments) for x in reply.call_texts]
        return reply._replace(
            text=reply.text[text:], reasoning=reply.reasoning[reasoning:], call_texts=calls
        )

    def _certain(self) -> Reply:
        text, request = self._decoder.text.rstrip(_INCOMPLETE), self._request
        text = text[: start_of_any(text, [*self._params.stop_strings, request.tail])]
        reply = self._read(text, False)
        is_head = request.head and request.head.startswith(reply.text.strip())
        return reply._replace(text="") if is_head else self._trimmed(reply)

    def _read(self, text: str, is_whole: bool) -> Reply:
        if self._form is None:
            return Reply(text)
        for place, mark in reversed(self._marked_places):
            text = text[:place] + mark + text[place:] if place <= len(text) else text
        return read_reply(text, self._form, is_whole=is_whole)

    def _trimmed(self, reply: Reply) -> Reply:
        """An answer under a schema or a regex keeps its own white space."""
        head, grammar = self._request.head, self._params.grammar
        if self._request.task is None or (grammar and grammar.source and not head):
            return reply
        text = reply.text.lstrip().removeprefix(head).lstrip()
        start = reply.text_start + len(reply.text) - len(text)
        return reply._replace(text=text.rstrip(), text_start=start)
