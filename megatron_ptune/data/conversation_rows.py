"""Rows that a chat template renders one by one, with the loss on the assistant's turns."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from megatron_ptune.data.conversation_source import Conversation, ConversationSource
from megatron_ptune.data.records import BadRowError, Record, TooLongError, to_json
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.rows import Row, TokenizedInput
from megatron_ptune.data.template_filling import FilledTemplate
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.specs.task_spec import TaskSpec
from megatron_ptune.tokenization.chat_template import may_start_with_bos
from megatron_ptune.tokenization.chat_turns import ChatRenderer, Span
from megatron_ptune.tokenization.jinja_client import RunawayTemplateError, TemplateError
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.errors import UserError, counted

_CHARACTERS_BEFORE_A_CHOICE = 200


class ConversationEncoder(RowEncoder):
    def __init__(self, task: TaskSpec, tokenizer: Tokenizer, architecture: Architecture) -> None:
        super().__init__(task, tokenizer, architecture)
        template = task.template
        source, options = template.chat_template or "", template.chat_template_kwargs or {}
        try:
            self._chat = ChatRenderer(source, options, tokenizer)
        except TemplateError as error:
            raise UserError(
                f"For the task {task.name!r}, the chat template {error}. Give the task a "
                "chat_template of its own, or write the turns out in a prompt_template."
            ) from None
        self._source = ConversationSource(template, tokenizer)
        self._answer_lead, self.answer_tail = self._chat.head, self._chat.tail
        self.answer_head = tokenizer.without_special(self._chat.head).strip()
        self.boundaries = replace(self.boundaries, answer_closing=())
        self._virtual = [~k for k in range(template.virtual_tokens if task.depth else 0)]
        self._may_follow_bos = task.depth == "input" and may_start_with_bos(source)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(self._chat.end_tokens)

    def inputs(self, record: Record) -> dict[str, Any]:
        if self.task.template.messages_field is None:
            return super().inputs(record)
        return self._source.fields(record)

    def identity(self, inputs: dict[str, Any], row: Row) -> list[str]:
        return [to_json(self._source.question(Record("", inputs)).messages)]

    def is_answered(self, record: Record) -> bool:
        return self._source.is_answered(record)

    def answers(self, record: Record) -> list[str]:
        """The last turn as the model is to write it, with any reasoning and tool calls."""
        if given := self._source.answers(record):
            return given
        conversation = self._source.answered(record)
        text, [(start, _)] = self._rendered(conversation, conversation.learned_turns[-1:])
        reply = self.tokenizer.without_special(text[start:].removesuffix(self.answer_tail))
        return [reply.strip().removeprefix(self.answer_head).strip()]

    def encode(self, record: Record) -> Row:
        def length(conversation: Conversation) -> int:
            text, _ = self._rendered(conversation, conversation.learned_turns[-1:])
            return len(self.tokenizer.encode(text))

        whole = self._source.answered(record)
        conversation = self._fitted(whole, self._source.shorter(record, whole), length)
        turns = conversation.learned_turns
        turns = turns[-1:] if self.task.template.assistant_turns == "last" else turns
        text, spans = self._rendered(conversation, turns)
        ids, ends = self.tokenizer.encode_with_ends(text)
        shift = len(self._virtual)
        targets = [
            (shift + bisect_right(ends, start), shift + bisect_left(ends, stop) + 1)
            for start, stop in spans
        ]
        everything = [(len(self._text_prefix) + 1, shift + len(ids))]
        return Row(
            task=self.task.name,
            origin=record.origin,
            source=None,
            text=self._array(self._with_prompt(ids)),
            target_spans=tuple(targets if self.task.template.answer_only_loss else everything),
            answer_start=targets[-1][0],
            truncated=conversation is not whole,
        )

    def encode_input(self, record: Record, room: int = 0) -> TokenizedInput:
        whole = self._source.question(record)
        ending = self._prompt(whole)[-_CHARACTERS_BEFORE_A_CHOICE:]
        filled = FilledTemplate(last_text=ending, last_ids=self.tokenizer.encode(ending))
        choices = {x: self._array(self._encode_answer(x, filled)) for x in self.task.choices}
        needed = max(map(len, choices.values()), default=1)
        conversation = self._fitted(
            whole,
            self._source.shorter(record, whole),
            lambda x: len(self.tokenizer.encode(self._prompt(x))) + needed,
            spare=0 if choices else max(0, min(room, self._max_length // 2) - needed),
        )
        ids = self.tokenizer.encode(self._prompt(conversation))
        return TokenizedInput(
            source=None,
            text=self._array(self._with_prompt(ids)),
            choices=choices,
            truncated=conversation is not whole,
        )

    def _fitted(
        self,
        whole: Conversation,
        shorter: Sequence[Callable[[], Conversation]],
        length: Callable[[Conversation], int],
        spare: int = 0,
    ) -> Conversation:
        """The longest that fits, if possible with `spare` tokens left."""
        room = self._max_length - len(self._virtual)
        if length(whole) + spare <= room:
            return whole
        number = bisect_left(shorter, True, key=lambda make: length(make()) + spare <= room)
        fitted = shorter[min(number, len(shorter) - 1)]() if shorter else whole
        if (excess := length(fitted) - room) > 0:
            raise TooLongError(
                f"is {counted(excess, 'token')} longer than model.data.max_seq_length "
                f"{self._max_length}, with all that can be cut left out. Shorten it, or raise the "
                "limit."
            )
        return fitted

    def _rendered(self, conversation: Conversation, turns: list[int]) -> tuple[str, list[Span]]:
        with self._as_the_rows_fault():
            text, spans = self._chat.render(conversation.messages, conversation.options, turns)
        for turn, (start, stop) in zip(turns, spans, strict=True):
            for call in conversation.messages[turn].get("tool_calls", ()):
                if call["function"]["name"] not in text[start:stop]:
                    raise BadRowError(
                        "has a tool call, which the backbone's chat template leaves out. Take a "
                        "backbone that knows tools, or give the task a chat_template that does."
                    )
        return text, spans

    def _prompt(self, conversation: Conversation) -> str:
        with self._as_the_rows_fault():
            return self._chat.prompt(conversation.messages, conversation.options)

    def _with_prompt(self, ids: list[int]) -> list[int]:
        start = self._may_follow_bos and ids[0] == self.tokenizer.special.bos
        return [*ids[:start], *self._virtual, *ids[start:]]

    @contextmanager
    def _as_the_rows_fault(self) -> Iterator[None]:
        try:
            yield
        except RunawayTemplateError as error:  # it would on every row like this one
            raise UserError(f"The chat template of {self.task.name!r} {error}.") from None
        except TemplateError as error:
            raise BadRowError(f"the chat template {error}. Change the row's turns.") from None
