"""The prompts that ask for an assistant's turns, and the rows that teach them.

A row is the prompt for its last turn, followed by that turn, so a task is asked as it was trained.
An earlier turn can be learned from the same row only if the row starts with its prompt too.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

from megatron_ptune.data.tokenization.chat_template import takes_rows_as_given
from megatron_ptune.data.tokenization.chat_turns import REPLY, Chat, ChatRenderer, Span
from megatron_ptune.data.tokenization.jinja_client import TemplateError
from megatron_ptune.data.tokenization.omissions import (
    REASONING,
    OmissionError,
    Omissions,
    Piece,
    outline_of,
)
from megatron_ptune.data.tokenization.reasoning import CLOSING, OPENING, as_block, thought_of
from megatron_ptune.data.tokenization.template_forms import QUESTION, STAND_IN, Message, Options
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_CHARACTERS_CHECKED = 20
_HEADER_CHARACTERS = 3
_OPEN_BLOCK = re.compile(r"[<\[][\w:|]*(think|thought|reason)[\w|]*[>\]]\s*\Z", re.I)


@dataclass(frozen=True)
class WrittenRow:
    """A conversation's tokens, and the spans of them that are learned."""

    ids: list[int]
    spans: dict[int, Span]
    """The tokens of some turns, by their numbers."""
    reply: str
    """The last turn, as it follows its prompt."""
    asked_otherwise: set[int] = field(default_factory=set)
    """The turns that need a row of their own, to follow their prompt or to keep their reasoning."""


class ChatWriter:
    """The writer of a task's conversations. Every method raises TemplateError.

    If the task `is_tuned`, its prompts stop before anything that no answered turn starts with.
    """

    def __init__(self, source: str, options: Options, tokenizer: Tokenizer, is_tuned: bool) -> None:
        self.renderer = renderer = ChatRenderer(source, options, tokenizer)
        self.omissions = Omissions(
            source, lambda x, y, asks: renderer.text(renderer.chat(x, y), asks)
        )
        self._tokenizer, self._options = tokenizer, options
        self._opening, self._closing = tokenizer.trust(OPENING), tokenizer.trust(CLOSING)
        opening, closing = re.escape(self._opening), re.escape(self._closing)
        self._empty_block = re.compile(rf"\A\s*({opening}\s*)?{closing}\s*")
        self.unasked = self._unanswered_ending() if is_tuned else ""
        """The end of the template's own prompt that is left to the model."""
        self.head, _, self.tail = self.row([QUESTION, REPLY], {}, [], 0).reply.partition(STAND_IN)
        """What the model writes before and after a plain reply."""

    def prompt(self, messages: Sequence[Message], options: Options) -> str:
        """Returns the text that asks for the assistant's next turn."""
        prompt = self._prompt(self.renderer.chat(messages, options))
        self._check(messages, options, prompt)
        return prompt

    def row(
        self, messages: Sequence[Message], options: Options, turns: list[int], room: int
    ) -> WrittenRow:
        """Returns the row that ends with the last message, with the spans of `turns`.

        Each takes a rendering, so a row of more tokens than there is `room` for goes without.
        """
        chat, last = self.renderer.chat(messages, options), len(messages) - 1
        prompt, rendered = self._prompt(chat.before(last)), self.renderer.text(chat)
        start, stop = self._last_span(rendered, chat, prompt)
        if thought_of(messages[last]).reasoning:
            self._check_takes_reasoning(prompt, rendered[:start])
        omitted = self.omissions.of(outline_of(messages, {**self._options, **options}))
        lacks_reasoning = Piece(REASONING, last) in omitted
        reply = self._reply(prompt, rendered[start:stop], messages[last], lacks_reasoning)
        text = prompt + reply
        self._check(messages, options, text)

        ids, ends = self._tokenizer.encode_with_ends(text)
        if not self._keeps_tokens(prompt, ids, ends):
            ids, ends = self._tokenizer.encode_with_ends(prompt)
            later_ids, later_ends = self._tokenizer.encode_with_ends(reply)
            ids, ends = ids + later_ids, ends + [len(prompt) + end for end in later_ends]
        spans, asked_otherwise = {last: (bisect_right(ends, len(prompt)), len(ids))}, set()
        for turn in sorted(set(turns) - {last}) if len(ids) <= room else ():
            asked = self._prompt(chat.before(turn))
            spans[turn] = _in_tokens(self.renderer.span(text, chat.before(turn), asked), ends)
            follows_prompt = text.startswith(asked) and self._keeps_tokens(asked, ids, ends)
            if not follows_prompt or Piece(REASONING, turn) in omitted:
                asked_otherwise.add(turn)
        return WrittenRow(ids, spans, reply, asked_otherwise)

    def rendered_reply(self, messages: Sequence[Message], options: Options) -> str:
        """Returns the last turn just as the template renders it, with its end token."""
        chat = self.renderer.chat(messages, options)
        text = self.renderer.text(chat)
        return text[slice(*self._last_span(text, chat, self._prompt(chat.before(-1))))]

    def _prompt(self, history: Chat) -> str:
        return self.renderer.text(history, asks=True).removesuffix(self.unasked)

    def _check(self, messages: Sequence[Message], options: Options, text: str) -> None:
        self.omissions.check(messages, {**self._options, **options}, text)

    def _unanswered_ending(self) -> str:
        """An open block of reasoning, or white space that joins the answer's first token."""
        chat, encode = self.renderer.chat([QUESTION, REPLY], {}), self._tokenizer.encode
        prompt, answered = self.renderer.text(chat.before(1), asks=True), self.renderer.text(chat)

        def starts_the_row(text: str) -> bool:
            ids = encode(text)
            return encode(answered)[: len(ids)] == ids

        if starts_the_row(prompt):
            return ""
        block = _OPEN_BLOCK.search(self._tokenizer.untrust(prompt))
        shorter = prompt.removesuffix(self._tokenizer.trust(block[0])) if block else prompt
        kept = next(filter(starts_the_row, [shorter, shorter.rstrip()]), shorter)
        return prompt[len(kept) :]

    def _last_span(self, text: str, chat: Chat, prompt: str) -> Span:
        start, stop = self.renderer.span(text, chat.before(-1), prompt)
        ending = str(chat.messages[-1]["content"]).strip()[-_CHARACTERS_CHECKED:]
        later = self._tokenizer.without_special(text[stop:])
        if ending not in text[start:stop] and ending in later:
            raise TemplateError("writes an end token before the assistant's turn is over")
        return start, stop

    def _check_takes_reasoning(self, prompt: str, before_reply: str) -> None:
        """A prompt for a direct answer closes a block, or has an ending of its own."""
        ending = prompt.rstrip()
        goes_on = before_reply.rstrip().endswith(ending[-_HEADER_CHARACTERS:])
        if ending.endswith(self._closing) or not (goes_on or ending.endswith(self._opening)):
            fix = "Take it out, or switch it on in chat_template_kwargs (enable_thinking)"
            raise OmissionError("reasoning in an answer", None, fix)

    def _reply(self, prompt: str, rendered: str, turn: Message, lacks_reasoning: bool) -> str:
        """The rendered turn with its reasoning, going on from any block that ends the prompt."""
        ending = prompt.rstrip()
        if ending.endswith(self._closing):
            return self._empty_block.sub("", rendered)
        if lacks_reasoning:
            rendered = self._block(turn) + self._empty_block.sub("", rendered).lstrip()
        if not ending.endswith(self._opening):
            return rendered
        if self._closing not in rendered:
            return f"\n{self._closing}\n\n{rendered}"
        if rendered.startswith(self._opening):
            return rendered.removeprefix(self._opening).removeprefix(prompt[len(ending) :])
        return rendered

    def _block(self, turn: Message) -> str:
        """The turn's reasoning between its tags, spaced as the turn has it."""
        thought = thought_of(turn)
        block = as_block(thought.reasoning)
        if thought.is_inline and turn["content"].lstrip().startswith(OPENING):
            block = turn["content"].removesuffix(thought.answer.lstrip()).lstrip()
        return block.replace(OPENING, self._opening, 1).replace(CLOSING, self._closing, 1)

    def _keeps_tokens(self, prompt: str, ids: list[int], ends: list[int]) -> bool:
        """Whether a text that starts with `prompt` also starts with its tokens."""
        alone = self._tokenizer.encode(self._tokenizer.from_last_special(prompt))
        count = bisect_right(ends, len(prompt))
        return ids[count - len(alone) : count] == alone


class AsGivenWriter(ChatWriter):
    """The writer for a prompt that was tuned on rows just as its template rendered them.

    Such a prompt keeps those tokens, whatever its template leaves out.
    """

    _has_warned = False

    def row(
        self, messages: Sequence[Message], options: Options, turns: list[int], room: int
    ) -> WrittenRow:
        renderer, last = self.renderer, len(messages) - 1
        chat = renderer.chat(messages, options)
        text, prompt = renderer.text(chat), renderer.text(chat.before(last), asks=True)
        system = messages[0]["content"].strip() if messages[0]["role"] == "system" else ""
        if system not in text and system in prompt:
            # Mistral 0.3 puts it in the user's turn only if that is the very last.
            text = prompt + text[self._last_span(text, chat, prompt)[0] :]
        start, stop = self._last_span(text, chat, prompt.removesuffix(self.unasked))
        self._check(messages, options, text)
        ids, ends = self._tokenizer.encode_with_ends(text[:stop])
        spans = {}
        for turn in turns if len(ids) <= room else ():
            asked = renderer.text(chat.before(turn), asks=True)
            spans[turn] = _in_tokens(renderer.span(text, chat.before(turn), asked), ends)
        return WrittenRow(ids, spans, text[start:stop])

    def _check(self, messages: Sequence[Message], options: Options, text: str) -> None:
        try:
            super()._check(messages, options, text)
        except OmissionError as omission:
            if not self._has_warned:
                _warn_once(omission.what)
            self._has_warned = True


def chat_writer(source: str, options: Options, tokenizer: Tokenizer, is_tuned: bool) -> ChatWriter:
    """Returns the writer that gives a task the tokens that it is, or was, tuned with."""
    kind = AsGivenWriter if takes_rows_as_given(source) else ChatWriter
    return kind(source, options, tokenizer, is_tuned)


@cache
def _warn_once(what: str) -> None:
    """A run makes several writers for one task."""
    logger.warning(
        f"The chat template leaves out {what}, as it did when the prompt was tuned. Tune the task "
        "anew, in another folder, to have that read or refused."
    )


def _in_tokens(span: Span, ends: list[int]) -> Span:
    return bisect_right(ends, span[0]), bisect_left(ends, span[1]) + 1
