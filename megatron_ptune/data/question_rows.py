"""Rows that need no answer. One without any ends where a teacher, or the task, will go on."""

from dataclasses import replace
from typing import Any, ClassVar

from megatron_ptune.data.conversation_rows import ConversationEncoder
from megatron_ptune.data.conversation_source import PROMPT
from megatron_ptune.data.conversations import is_turn_list
from megatron_ptune.data.nested_cells import unfolded
from megatron_ptune.data.records import BadRowError, Record
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.rows import Row

TEACHER_PROMPT = "teacher_prompt"
"""The task's option, and the field by which a row gives its teacher another text."""

QUOTATION = "teacher_quotes"
"""A row's field with text that the teacher is made to answer with. It is no label."""

REWARD_FUNCTION = "reward_function"

ANSWER_TOKENS = 128
"""The most that is written for such a row, unless the task or its given answers say otherwise."""


class QuestionEncoder(RowEncoder):
    """The encoder of rows whose answer is optional."""

    ignored_options: ClassVar[tuple[str, ...]] = (
        REWARD_FUNCTION,
        "reward_timeout",
        "answers_per_row",
    )

    @property
    def signature(self) -> str:
        return f"{super().signature} {self.task.tokens_to_generate}"

    def answers(self, record: Record) -> list[str]:
        return super().answers(record) if self.is_answered(record) else []

    def encode(self, record: Record) -> Row:
        row = super().encode(record) if self.is_answered(record) else self._question(record)
        refuse_speech(row, self.task.objective)
        return row

    def _question(self, record: Record) -> Row:
        given = self.encode_input(record, self.task.tokens_to_generate or ANSWER_TOKENS)
        return Row(
            task=self.task.name,
            origin=record.origin,
            encoder_ids=given.encoder_ids,
            decoder_ids=given.decoder_ids,
            answer_start=len(given.decoder_ids),
            truncated=given.truncated,
            attachments=given.attachments,
        )


class ChatQuestionEncoder(QuestionEncoder, ConversationEncoder):
    """The encoder of conversations whose last answer is optional."""

    def learned_records(self, record: Record) -> list[Record]:
        return super().learned_records(record) if self.is_answered(record) else [record]


class TaughtEncoder(QuestionEncoder):
    """The encoder of a distilled task's rows, which may have fields for the teacher."""

    ignored_options = (TEACHER_PROMPT, "questions")

    def inputs(self, record: Record) -> dict[str, Any]:
        return super().inputs(record) | _for_the_teacher(record)

    def unseen_text(self, record: Record) -> str:
        return "\0".join(_for_the_teacher(record).values())


class ChatTaughtEncoder(TaughtEncoder, ChatQuestionEncoder):
    """The encoder of a distilled task's conversations."""

    asks_as_a_teacher = True


class _InputEncoder(QuestionEncoder):
    def is_answered(self, record: Record) -> bool:
        return False

    def learned_records(self, record: Record) -> list[Record]:
        return [record]


class _ChatInputEncoder(_InputEncoder, ChatQuestionEncoder):
    def learned_records(self, record: Record) -> list[Record]:
        """An earlier run may have found the turns in another field, such as `chosen`."""
        name = self.task.template.messages_field
        if name is None or record.has(name) or record.has(PROMPT):
            return [record]
        found = (x for x in map(unfolded, record.fields.values()) if is_turn_list(x))
        turns = max(found, key=len, default=None)
        return [record if turns is None else replace(record, fields={**record.fields, name: turns})]

    def inputs(self, record: Record) -> dict[str, Any]:
        if (name := self.task.template.messages_field) is None:
            return super().inputs(record)
        return self._source.question(record).as_fields(name)


def input_encoder(encoder: RowEncoder) -> RowEncoder:
    """Returns an encoder of the task's inputs alone, for rows whose answers are of any kind."""
    task = encoder.task
    if task.template.messages_field is not None:
        task = replace(task, template=replace(task.template, answer_field=None))
    kind = _ChatInputEncoder if isinstance(encoder, ConversationEncoder) else _InputEncoder
    return kind(task, encoder.tokenizer, encoder.architecture)


def refuse_speech(row: Row, objective: str) -> None:
    """Raises BadRowError for speech, which the untuned backbone cannot hear."""
    if row.attachments:
        raise BadRowError(f"has speech, which is not for {objective}. Give it as text.")


def _for_the_teacher(record: Record) -> dict[str, str]:
    return {name: record.text(name) for name in (TEACHER_PROMPT, QUOTATION) if record.has(name)}
