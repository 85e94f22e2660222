"""Rows that a chat template renders one by one, with the loss on the assistant's turns."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.conversation_source import Conversation, ConversationSource
from megatron_ptune.data.long_texts import overflow_at
from megatron_ptune.data.records import BadRowError, Record, TooLongError, to_json
from megatron_ptune.data.replies.forms import ReplyForm
from megatron_ptune.data.replies.reply_probes import ReplyForms
from megatron_ptune.data.row_encoder import AskedTurn, RowEncoder
from megatron_ptune.data.rows import Row, TokenizedInput
from megatron_ptune.data.template_filling import FilledTemplate
from megatron_ptune.data.tokenization.chat_template import may_start_with_bos
from megatron_ptune.data.tokenization.chat_turns import Span
from megatron_ptune.data.tokenization.chat_writer import WrittenRow, chat_writer
from megatron_ptune.data.tokenization.jinja_client import RunawayTemplateError, TemplateError
from megatron_ptune.data.tokenization.omissions import OmissionError
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.errors import UserError, counted
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_CHARACTERS_BEFORE_A_CHOICE = 200


class _Fitted(NamedTuple):
    """A record's conversation, and the row of as much of it as fits."""

    record: Record
    whole: Conversation
    kept: Conversation
    row: WrittenRow


class _EarlierTurn(Record):
    """A conversation up to a turn that its own row cannot teach."""


class ConversationEncoder(RowEncoder):
    """The encoder of a task whose rows are rendered by a chat template."""

    asks_as_a_teacher: ClassVar[bool] = False
    """Whether its prompts are the template's own, whole, as those of an untuned backbone are."""

    def __init__(self, task: TaskSpec, tokenizer: Tokenizer, architecture: Architecture) -> None:
        super().__init__(task, tokenizer, architecture)
        template = task.template
        source, options = template.chat_template or "", template.chat_template_kwargs or {}
        is_tuned = task.is_tuned and not self.asks_as_a_teacher
        try:
            self.writer = chat_writer(source, options, tokenizer, is_tuned)
        except TemplateError as error:
            raise UserError(
                f"For the task {task.name!r}, the chat template {error}. Give the task a "
                "chat_template of its own, or write the turns out in a prompt_template."
            ) from None
        self._source = ConversationSource(template, tokenizer)
        self._replies = ReplyForms(self.writer, tokenizer)
        self._answer_lead, self.answer_tail = self.writer.head, self.writer.tail
        self.answer_head = tokenizer.without_special(self.writer.head).strip()
        self.boundaries = replace(self.boundaries, answer_closing=())
        self._virtual = [~k for k in range(task.virtual_tokens)]
        self._may_follow_bos = task.depth == "input" and may_start_with_bos(source)
        self._latest: _Fitted | None = None

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(self.writer.renderer.end_tokens)

    @cached_property
    def answer_head_ids(self) -> list[int]:
        """Returns the tokens that open every answer, split as they are when an answer follows."""
        ids, ends = self.tokenizer.encode_with_ends(f"{self._answer_lead}a")
        return ids[: bisect_right(ends, len(self._answer_lead))]

    def inputs(self, record: Record) -> dict[str, Any]:
        if self.task.template.messages_field is None:
            return super().inputs(record)
        return self._source.fields(record)

    def identity(self, inputs: dict[str, Any], row: Row) -> list[str]:
        return [to_json(self._source.asked_turns(Record("", inputs)))]

    def is_answered(self, record: Record) -> bool:
        return self._source.is_answered(record)

    def answers(self, record: Record) -> list[str]:
        """Returns the last turn as the model is to write it, with any reasoning and tool calls."""
        if given := self._source.answers(record):
            return given
        reply = self._fit_row(record).row.reply.removesuffix(self.answer_tail)
        return [
            self.tokenizer.without_special(reply).strip().removeprefix(self.answer_head).strip()
        ]

    def learned_records(self, record: Record) -> list[Record]:
        """Returns the row's record, and one for each earlier turn that needs a row of its own."""
        records = super().learned_records(record)
        here, later = self._turns_by_row(record)
        if not later:
            return records
        whole, inputs = self._fit_row(record).whole, self.inputs(record)

        def teaching(turns: set[int]) -> dict[str, Any]:
            return inputs | self._source.answered_fields(whole.learning(turns))

        fields = teaching(here)
        if self._source.answers(record):  # there may be several right ones
            name = self.task.template.answer_field or ""
            fields[name] = record.value(name)
        records = [Record(record.origin, fields)]
        while later:
            origin = f"{record.origin}, turn {max(later)}"
            here, later = self._turns_by_row(Record(origin, teaching(later)))
            records.append(_EarlierTurn(origin, teaching(here)))
        return records

    def encode(self, record: Record) -> Row:
        _, whole, kept, row = self._fit_row(record)
        shift = len(self._virtual)
        spans = {turn: (shift + start, shift + stop) for turn, (start, stop) in row.spans.items()}
        targets = learned = [spans[turn] for turn in self._learned_turns(kept)]
        if not self.task.template.answer_only_loss:
            everything = len(self._text_prefix) + 1, shift + len(row.ids)
            targets = _without(everything, [spans[turn] for turn in kept.marked_turns])
        return Row(
            task=self.task.name,
            origin=record.origin,
            encoder_ids=None,
            decoder_ids=self._array(self._with_prompt(row.ids)),
            target_spans=tuple(targets),
            answer_start=learned[-1][0],
            truncated=kept is not whole,
            is_earlier_turn=isinstance(record, _EarlierTurn),
        )

    def encode_input(self, record: Record, room: int = 0) -> TokenizedInput:
        whole = self._source.question(record)
        ending = self._prompt(whole)[-_CHARACTERS_BEFORE_A_CHOICE:]
        filled = FilledTemplate(last_text=ending, last_ids=self.tokenizer.encode(ending))
        choices = {x: self._array(self._encode_answer(x, filled)) for x in self.task.choices}
        needed = max(map(len, choices.values()), default=1)
        conversation = self._fitted(
            whole,
            self._source.shorter(record, whole, self._max_length),
            lambda x: self._prompt_length(x) + needed,
            spare=0 if choices else max(0, min(room, self._max_length // 2) - needed),
        )
        prompt = self._prompt(conversation)
        return TokenizedInput(
            encoder_ids=None,
            decoder_ids=self._array(self._with_prompt(self.tokenizer.encode(prompt))),
            choices=choices,
            truncated=conversation is not whole,
            reply=self._reply_form(prompt, conversation),
        )

    def asked_turns(self, record: Record) -> list[AskedTurn]:
        if not self._has_replies:
            return []
        whole, turns = self._source.answered(record), []
        for turn in self._learned_turns(whole):
            conversation = whole.learning([turn])
            with self._as_the_rows_fault():
                reply = self._replies.expected(conversation.messages, conversation.options)
            asked = Record(record.origin, self._source.answered_fields(conversation))
            has_tools = bool(conversation.options.get("tools"))
            turns.append(AskedTurn(turn, asked, reply, has_tools and self._scores_calls))
        return turns

    @cached_property
    def _scores_calls(self) -> bool:
        if not self._replies.reads_calls:
            logger.warning(
                f"The chat template of {self.task.name!r} writes tool calls in a form that cannot "
                "be read back, so they are scored as text, and cannot be served. To have them as "
                "calls, tune with chat_template: built-in-tools."
            )
        return self._replies.reads_calls

    @property
    def _has_replies(self) -> bool:
        return self.task.template.messages_field is not None and not self.task.choices

    def _reply_form(self, prompt: str, conversation: Conversation) -> ReplyForm | None:
        if not self._has_replies:
            return None
        options = {**(self.task.template.chat_template_kwargs or {}), **conversation.options}
        with self._as_the_rows_fault():
            form = self._replies.after(prompt, options)
        # Under a grammar, a teacher's answers are learned as they follow an empty block.
        is_direct = self.asks_as_a_teacher and form.reasons == "maybe"
        return replace(form, reasons="never") if is_direct else form

    def _fitted(
        self,
        whole: Conversation,
        shorter: Sequence[Callable[[], Conversation]],
        length: Callable[[Conversation], float],
        spare: int = 0,
    ) -> Conversation:
        """The longest that fits, if possible with `spare` tokens left."""
        room = self._max_length - len(self._virtual)
        if length(whole) + spare <= room:
            return whole
        number = bisect_left(shorter, True, key=lambda make: length(make()) + spare <= room)
        fitted = shorter[min(number, len(shorter) - 1)]() if shorter else whole
        if (excess := length(fitted) - room) > 0:
            amount = "far" if excess == math.inf else counted(int(excess), "token")
            raise TooLongError(
                f"is {amount} longer than model.data.max_seq_length {self._max_length}, with all "
                "that can be cut left out. Shorten it, or raise the limit."
            )
        return fitted

    def _learned_turns(self, conversation: Conversation) -> list[int]:
        turns = conversation.learned_turns
        return turns[-1:] if self.task.template.assistant_turns == "last" else turns

    def _turns_by_row(self, record: Record) -> tuple[set[int], set[int]]:
        """The turns that its row can teach, and those that it cannot, numbered before any cut."""
        _, whole, kept, row = self._fit_row(record)
        cut = len(whole.messages) - len(kept.messages)
        others = {cut + x for x in row.asked_otherwise.intersection(self._learned_turns(kept))}
        return set(self._learned_turns(whole)) - others, others

    def _fit_row(self, record: Record) -> _Fitted:
        """A record's turns, row and answer are asked for together, so the latest is kept."""
        fitted = self._latest
        if fitted is not None and fitted.record is record:
            return fitted
        kept = whole = self._source.answered(record)
        room = self._max_length - len(self._virtual)
        row = self._row(whole, room)
        if len(row.ids) > room:
            shorter = self._source.shorter(record, whole, self._max_length)
            kept = self._fitted(whole, shorter, lambda x: len(self._row(x, room=0).ids))
            row = self._row(kept, room)
        self._latest = fitted = _Fitted(record, whole, kept, row)
        return fitted

    def _row(self, conversation: Conversation, room: int) -> WrittenRow:
        turns = self._learned_turns(conversation)
        if not self.task.template.answer_only_loss:
            turns += conversation.marked_turns
        with self._as_the_rows_fault():
            return self.writer.row(conversation.messages, conversation.options, turns, room)

    def _prompt(self, conversation: Conversation) -> str:
        with self._as_the_rows_fault():
            return self.writer.prompt(conversation.messages, conversation.options)

    def _prompt_length(self, conversation: Conversation) -> float:
        """Returns the prompt's length in tokens, or infinity if it is too long to count."""
        prompt = self._prompt(conversation)
        if overflow_at(prompt, self._max_length, self.tokenizer):
            return math.inf
        return len(self.tokenizer.encode(prompt))

    def _with_prompt(self, ids: list[int]) -> list[int]:
        start = self._may_follow_bos and ids[0] == self.tokenizer.special.bos
        return [*ids[:start], *self._virtual, *ids[start:]]

    @contextmanager
    def _as_the_rows_fault(self) -> Iterator[None]:
        try:
            yield
        except RunawayTemplateError as error:  # it would on every row like this one
            raise UserError(f"The chat template of {self.task.name!r} {error}.") from None
        except OmissionError as error:
            raise BadRowError(
                f"has {error.what}, which the backbone's chat template leaves out{error.where}. "
                f"{error.fix}."
            ) from None
        except TemplateError as error:
            raise BadRowError(f"the chat template {error}. Change the row's turns.") from None


def _without(whole: Span, gaps: list[Span]) -> list[Span]:
    bounds = [whole[0], *(bound for gap in gaps for bound in gap), whole[1]]
    return list(zip(bounds[::2], bounds[1::2], strict=True))
