"""A conversation's text as its chat template renders it, and where the assistant's turns are in it.

A turn starts where the prompt that asks for it would stop, and ends with the next end token. A
template may render a turn otherwise once later ones follow, so places are found by counting end
tokens and not characters.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from megatron_ptune.tokenization.jinja_client import (
    TemplateError,
    render_template,
)
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.prefixes import common_start

Message = dict[str, Any]
Options = Mapping[str, Any]
Span = tuple[int, int]

_CHARACTERS_CHECKED = 20
_STAND_IN = "standin8c41"
_QUESTION = {"role": "user", "content": "Why?"}
_REPLY = {"role": "assistant", "content": _STAND_IN}
_CALL = {"id": "123456789", "type": "function", "function": {"name": _STAND_IN, "arguments": {}}}
_PART_OF_A_WORD = re.compile(r"[^\s>]+\Z")


def template_context(
    messages: Sequence[Message], options: Options, asks: bool = False
) -> dict[str, Any]:
    ours = {"messages": messages, "add_generation_prompt": asks}
    return {"tools": None, "documents": None, **options, **ours}


class ChatRenderer:
    """Its texts are for `tokenizer.encode`: only the template's own special tokens work in them.

    Every method raises TemplateError.
    """

    def __init__(self, source: str, options: Options, tokenizer: Tokenizer) -> None:
        self._source, self._options, self._tokenizer = source, options, tokenizer
        eos = tokenizer.special.eos
        self.end_tokens = {self._end_of_reply([]), self._end_of_reply([_QUESTION])}
        self.end_tokens.update([] if eos is None else [eos])
        self._add_end_of_calls()
        self._end = re.compile("|".join(tokenizer.alias(id_) for id_ in self.end_tokens))
        text, [(start, end)] = self.render([_QUESTION, _REPLY], {}, [1])
        self.head, _, self.tail = text[start:end].partition(_STAND_IN)
        """What the model writes before and after a plain reply."""

    def prompt(self, messages: Sequence[Message], options: Options) -> str:
        """That asks for the assistant's next turn."""
        return self._text(messages, options, asks=True)

    def render(
        self, messages: Sequence[Message], options: Options, turns: Iterable[int]
    ) -> tuple[str, list[Span]]:
        """The text up to the end of the last message, and the spans of some assistant's turns."""
        text, last = self._text(messages, options), len(messages) - 1
        if messages[0]["role"] == "system":
            system = messages[0]["content"].strip()
            if system not in text and system in (prompt := self.prompt(messages[:last], options)):
                # Mistral 0.3 puts it in the user's turn only if that is the very last.
                text = prompt + text[self._span(text, messages[:last], options)[0] :]
        spans = [self._span(text, messages[:turn], options) for turn in turns]
        start, stop = spans[-1]
        ending = messages[-1]["content"].strip()[-_CHARACTERS_CHECKED:]
        if ending not in text[start:stop] and ending in self._tokenizer.without_special(
            text[stop:]
        ):
            raise TemplateError("writes an end token before the assistant's turn is over")
        return text[:stop], spans

    def _text(self, messages: Sequence[Message], options: Options, asks: bool = False) -> str:
        messages, options = _shielded([messages, options], self._tokenizer)
        context = template_context(messages, {**self._options, **options}, asks)
        text = render_template(self._source, context)
        return self._tokenizer.unshield(self._tokenizer.trust(text))

    def _span(self, text: str, history: Sequence[Message], options: Options) -> Span:
        """Of the turn that follows `history`."""
        prompt = self.prompt(history, options)
        *earlier, asked = self._end.split(prompt)
        ends = list(self._end.finditer(text))
        if len(ends) <= len(earlier):
            raise TemplateError("does not end each of the assistant's turns with a special token")
        origin = ends[len(earlier) - 1].end() if earlier else 0
        turn, stop = text[origin : ends[len(earlier)].start()], ends[len(earlier)].end()
        if turn.startswith(asked):
            return origin + len(asked), stop
        header = prompt.removeprefix(common_start(prompt, self._text(history, options)))
        return origin + _reply_start(turn, asked.removesuffix(header), header), stop

    def _end_of_reply(self, later: list[Message]) -> int:
        _, found, rest = self._text([_QUESTION, _REPLY, *later], {}).rpartition(_STAND_IN)
        if not found:
            raise TemplateError("changes or leaves out the assistant's text")
        if not (special := self._tokenizer.special_in(rest)):
            raise TemplateError("does not end the assistant's turn with a special token")
        return special[0]

    def _add_end_of_calls(self) -> None:
        """Llama 3 has another end token for a turn that calls a tool."""
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        with suppress(TemplateError):  # it may know no tools
            _, found, rest = self._text([_QUESTION, call], {}).rpartition(_STAND_IN)
            if found and self.end_tokens.isdisjoint(special := self._tokenizer.special_in(rest)):
                self.end_tokens.update(special[-1:])


def _reply_start(turn: str, question: str, header: str) -> int:
    """Where the question has lost its start, or the assistant's header its end."""
    dropped = bisect_left(range(len(question)), True, key=lambda n: question[n:] in turn)
    start = turn.index(question[dropped:]) + len(question) - dropped
    shared = common_start(header, turn[start:])
    return start + len(shared if shared == header else _PART_OF_A_WORD.sub("", shared))


def _shielded(value: Any, tokenizer: Tokenizer) -> Any:
    if isinstance(value, Mapping):
        return {_shielded(key, tokenizer): _shielded(x, tokenizer) for key, x in value.items()}
    if isinstance(value, list):
        return [_shielded(item, tokenizer) for item in value]
    return tokenizer.shield(value) if isinstance(value, str) else value
