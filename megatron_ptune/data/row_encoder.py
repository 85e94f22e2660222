"""From a record to a row: the filled template gets its special tokens, and is cut to length."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple

import numpy as np

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.template_syntax import (
    Field,
    Marker,
    Part,
    Text,
    field_names,
    present_parts,
    with_texts,
)
from megatron_ptune.data.answer_tokens import AnswerTokenizer
from megatron_ptune.data.answers import gives_answer, read_answers
from megatron_ptune.data.bad_answers import check_answer_is_good
from megatron_ptune.data.boundary_tokens import boundary_tokens
from megatron_ptune.data.records import BadRowError, Record, TooLongError, attachment_types
from megatron_ptune.data.replies.reading import Reply
from megatron_ptune.data.rows import EXTERNAL, Row, TokenIds, TokenizedInput
from megatron_ptune.data.template_filling import FilledTemplate, TemplateFiller
from megatron_ptune.data.tokenization.reasoning import CLOSING
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.cache import source_digest
from megatron_ptune.utils.errors import counted


class AskedTurn(NamedTuple):
    """One of a conversation's turns that are scored."""

    number: int
    record: Record
    """The conversation up to it."""
    reply: Reply
    has_tools: bool


class RowEncoder:
    """The encoder of one task's records, for a backbone that writes the answer."""

    answer_head = ""
    """Text that the model writes before every answer, and that is no part of it."""
    ignored_options: ClassVar[tuple[str, ...]] = ()
    """The objective's options that decide no token. A change to any other tokenises anew."""

    def __init__(self, task: TaskSpec, tokenizer: Tokenizer, architecture: Architecture) -> None:
        template = task.template
        self.task, self.tokenizer, self.architecture = task, tokenizer, architecture
        self._has_encoder, self._vocab_size = architecture.has_encoder, architecture.vocab_size
        self._max_length = task.row_format.max_seq_length
        self._split_at_markers = task.row_format.split_at_markers
        parts = [
            part
            for part in with_texts(self._template_parts(), tokenizer.trust)
            if task.depth == "input" or not isinstance(part, Marker)
        ]
        parts, self._answer_lead, self.answer_tail = _split_at(template.answer_field or "", parts)
        self._filler = TemplateFiller(
            parts,
            template.virtual_token_splits,
            tokenizer,
            splits_at_markers=self._split_at_markers,
            max_length=self._max_length,
        )
        self.input_fields = field_names(parts)
        self.required_fields = field_names(present_parts(parts, lambda _: False))
        self.input_parts = parts
        """The template before its answer, as trusted text."""
        ending = parts[-1].text if parts and isinstance(parts[-1], Text) else ""
        self._answers = AnswerTokenizer(tokenizer, ending)

        self.boundaries = boundary_tokens(task.row_format, tokenizer, architecture)
        if template.is_chat:  # the chat format has its own BOS, and usually ends the turn itself
            closing = () if self._special_ids_in_tail else self.boundaries.answer_closing
            self.boundaries = replace(self.boundaries, opening=(), answer_closing=closing)
        # A deep prompt stands before everything, BOS and the decoder's start included.
        prefix = [~k for k in range(template.virtual_tokens)]
        self._input_prefix = prefix if task.depth == "layers" else []
        self._text_prefix = prefix if task.depth in ("layers", "decoder") else []

    @property
    def signature(self) -> str:
        """A text that is the same only for encoders that give the same rows."""
        task = self.task
        limits = task.row_format, self._vocab_size
        code = [(kind.__name__, source_digest(kind.__module__)) for kind in type(self).__mro__[:-1]]
        tokens = self.boundaries, self.tokenizer.digest
        options = sorted(x for x in task.options.items() if x[0] not in self.ignored_options)
        method = task.depth, task.has_adapter
        return repr((task.name, task.template, method, options, limits, tokens, code))

    @property
    def fields(self) -> list[str]:
        answer_field = self.task.template.answer_field
        return self.input_fields if answer_field is None else [*self.input_fields, answer_field]

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end an answer: EOS, and any special one after it in the template."""
        ends = (self.tokenizer.special.eos, *self.boundaries.answer_closing)
        return frozenset(id_ for id_ in ends if id_ is not None) | self._special_ids_in_tail

    @cached_property
    def answer_head_ids(self) -> list[int]:
        """Returns the tokens that open every answer, less the space of its first word."""
        return self.tokenizer.encode(self._answer_lead.rstrip(" "))

    def inputs(self, record: Record) -> dict[str, Any]:
        """Returns all the fields that a record's input is made of."""
        names = field_names(present_parts(self.input_parts, record.has))
        texts = {name: record.text(name) for name in names}
        return texts | attachment_types(filter(record.is_attachment, names))

    def identity(self, inputs: dict[str, Any], row: Row) -> list[str]:
        """Returns what rows that ask the same thing have in common, whatever the backbone."""
        typed = (str(x) for name, x in sorted(inputs.items()) if f"{name}_type" not in inputs)
        return [*typed, *(attachment.digest for attachment in row.attachments)]

    def unseen_text(self, record: Record) -> str:
        """Returns any text that changes the row's loss without being among its tokens."""
        return ""

    def is_answered(self, record: Record) -> bool:
        return gives_answer(record, self.task.template.answer_field, self.task.template)

    def answers(self, record: Record) -> list[str]:
        """Returns all of a record's right answers."""
        template = self.task.template
        return [] if template.answer_field is None else read_answers(record, template)

    def answer(self, record: Record) -> str | None:
        """Returns the answer to learn."""
        return next(iter(self.answers(record)), None)

    def asked_turns(self, record: Record) -> list[AskedTurn]:
        """Returns the turns to score, if the record is a conversation of free replies."""
        return []

    def learned_records(self, record: Record) -> list[Record]:
        """Returns a record for each row that this one gives. Raises BadRowError."""
        check_answer_is_good(record, self.task.template, self.fields)
        return [record]

    def encode(self, record: Record) -> Row:
        filled, answer_text = self._fill(record), self.answer(record)
        if CLOSING in (answer_text or "") and self._follows_a_thought:
            raise BadRowError(
                "its answer has reasoning, which would follow the template's own empty block. "
                "Give the rows as conversations, with the task's messages_field."
            )
        answer = [] if answer_text is None else self._encode_answer(answer_text, filled)
        source = None
        if self._has_encoder:
            source, truncated = self._fit(filled, self.boundaries.encoder_closing)
            lead = self._decoder_opening
            if len(lead) + len(answer) > self._max_length:
                raise TooLongError(
                    f"its answer has {len(answer)} tokens, too many for model.data.max_seq_length "
                    f"{self._max_length}. Shorten it, or raise the limit."
                )
        else:
            closing = self.boundaries.answer_closing if answer_text is None else ()
            lead, truncated = self._fit(filled, closing, needed=len(answer))

        text, first_target = lead + answer, len(lead)
        if self._has_encoder or not self.task.template.answer_only_loss:
            # A deep prompt's positions have no state to predict from.
            first_target = len(self._text_prefix) + 1
        if max(text[first_target:], default=-1) < 0:
            raise BadRowError("has no token to learn. Give it more text.")
        return Row(
            task=self.task.name,
            origin=record.origin,
            encoder_ids=None if source is None else self._array(source),
            decoder_ids=self._array(text),
            target_spans=((first_target, len(text)),),
            answer_start=len(lead),
            truncated=truncated,
            attachments=tuple(filled.attachments),
        )

    def encode_input(self, record: Record, room: int = 0) -> TokenizedInput:
        """Returns a record's tokens up to its answer, cut if they can be to leave `room`."""
        filled = self._fill(record)
        choices = {x: self._array(self._encode_answer(x, filled)) for x in self.task.choices}
        source = None
        if self._has_encoder:
            source, truncated = self._fit(filled, self.boundaries.encoder_closing)
            text = self._decoder_opening
        else:
            needed = max(map(len, choices.values()), default=1)
            wanted = needed if choices else min(room, self._max_length // 2)
            text, truncated = self._fit(filled, (), needed, wanted)
        return TokenizedInput(
            encoder_ids=None if source is None else self._array(source),
            decoder_ids=self._array(text),
            choices=choices,
            truncated=truncated,
            attachments=tuple(filled.attachments),
        )

    def encode_ids(self, ids: Sequence[int]) -> TokenizedInput:
        """Returns an input that is tokens already, with nothing added to them."""
        if len(ids) + (not self._has_encoder) > self._max_length:
            raise TooLongError(
                f"has {counted(len(ids), 'token')}, too many for model.data.max_seq_length "
                f"{self._max_length}. Shorten it, or raise the limit."
            )
        if not self._has_encoder:
            return TokenizedInput(encoder_ids=None, decoder_ids=self._array(list(ids)))
        return TokenizedInput(
            encoder_ids=self._array(list(ids)), decoder_ids=self._array(self._decoder_opening)
        )

    @property
    def _follows_a_thought(self) -> bool:
        return CLOSING in (self.task.template.chat_format or "").rpartition("{user")[2]

    @property
    def _decoder_opening(self) -> list[int]:
        return [*self._text_prefix, *self.boundaries.decoder_opening]

    @property
    def _special_ids_in_tail(self) -> set[int]:
        ids = self.tokenizer.encode(self.answer_tail)
        return set(ids) & set(self.tokenizer.special_ids.values())

    def _template_parts(self) -> list[Part]:
        return self.task.template.parts

    def _fill(self, record: Record) -> FilledTemplate:
        return self._filler.fill(record, self.task.template.truncate_field)

    def _opening(self, filled: FilledTemplate) -> tuple[int, ...]:
        """Returns the tokens that open a row, which are none if the template has its own BOS."""
        first_real = next((id_ for id_ in filled.ids if id_ >= 0), None)
        return () if (first_real,) == self.boundaries.opening else self.boundaries.opening

    def _encode_answer(self, answer: str, filled: FilledTemplate) -> list[int]:
        answer += self.answer_tail
        if self._has_encoder:
            ids = self.tokenizer.encode(answer)
        else:
            ids = self._answers.encode(self._answer_lead + answer, filled)
        return _closed(ids, self.boundaries.answer_closing)

    def _fit(
        self, filled: FilledTemplate, closing: tuple[int, ...], needed: int = 0, wanted: int = 0
    ) -> tuple[list[int], bool]:
        """The input with its special tokens, and whether its truncate field had to be cut.

        After it there is room for `needed` more tokens, and if possible for `wanted`.
        """
        opening, opens_at = self._opening(filled), 0
        if self.task.row_format.bos_after_prompt:
            opens_at = len(list(takewhile(lambda id_: EXTERNAL < id_ < 0, filled.ids)))
        ids = _closed([*filled.ids[:opens_at], *opening, *filled.ids[opens_at:]], closing)
        if not ids:
            raise BadRowError("has no text before its answer. Fill in its other fields.")
        ids = self._input_prefix + ids
        excess = len(ids) + needed - self._max_length
        if excess > 0 and excess > len(filled.tracked):
            name = self.task.template.truncate_field
            fix = f"Cutting all of {name!r} is not enough" if name else "Set a truncate_field"
            raise TooLongError(
                f"is {counted(excess, 'token')} longer than model.data.max_seq_length "
                f"{self._max_length}. {fix}; or shorten the row, or raise the limit."
            )
        excess = max(0, excess, len(ids) + wanted - self._max_length)
        if not excess:
            return ids, False
        shift = len(self._input_prefix) + len(opening)
        cut = {shift + index for _, index in heapq.nlargest(excess, filled.tracked)}
        return [id_ for index, id_ in enumerate(ids) if index not in cut], bool(cut)

    def _array(self, ids: list[int]) -> TokenIds:
        if max(ids) >= self._vocab_size:
            raise BadRowError(
                f"has the token id {max(ids)}, but the backbone knows only {self._vocab_size} "
                "tokens. Set model.tokenizer to the one that it was trained with."
            )
        return np.array(ids, np.int32)


def _split_at(answer_field: str, parts: list[Part]) -> tuple[list[Part], str, str]:
    """The parts before the answer, the spaces that lead into it, and the text after it."""
    if Field(answer_field) not in parts:
        return parts, "", ""
    index = parts.index(Field(answer_field))
    before, lead = parts[:index], ""
    tail = "".join(part.text for part in parts[index + 1 :] if isinstance(part, Text))
    last = before[-1] if before else None
    if isinstance(last, Text):
        # A space belongs to the word after it, so the input must not end with one.
        stripped = last.text.rstrip(" ")
        before[-1], lead = Text(stripped), last.text[len(stripped) :]
    return before, lead, tail


def _closed(ids: list[int], closing: tuple[int, ...]) -> list[int]:
    """Add the closing tokens, unless the template has already written them."""
    return ids if tuple(ids[len(ids) - len(closing) :]) == closing else [*ids, *closing]
