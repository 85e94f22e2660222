"""Rows with a chosen and a rejected answer, or with one answer that is marked as good or bad.

Each answer is encoded as an ordinary row's would be, and becomes a continuation of one input.
"""

from copy import copy
from dataclasses import replace
from typing import Any

from megatron_ptune.data.bad_answers import verdict_in
from megatron_ptune.data.conversation_rows import ConversationEncoder
from megatron_ptune.data.conversation_source import PROMPT
from megatron_ptune.data.conversations import is_turn_list, read_turns
from megatron_ptune.data.nested_cells import unfolded
from megatron_ptune.data.question_rows import refuse_speech
from megatron_ptune.data.records import BadRowError, Record, to_json
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.rows import Continuation, Row, TokenizedInput
from megatron_ptune.data.tokenization.template_forms import Message
from megatron_ptune.utils.prefixes import common_start

REJECTED_FIELD, LABEL_FIELD = "rejected_field", "label_field"


class PreferenceEncoder(RowEncoder):
    """The encoder of a preference task's rows."""

    ignored_options = ("beta", "desirable_weight", "undesirable_weight", "sft_weight")

    @property
    def fields(self) -> list[str]:
        options = self.task.options
        return [*super().fields, options[REJECTED_FIELD] or options[LABEL_FIELD]]

    def learned_records(self, record: Record) -> list[Record]:
        return [record]

    def inputs(self, record: Record) -> dict[str, Any]:
        return super().inputs(self._sides(record)[0])

    def answers(self, record: Record) -> list[str]:
        """Returns the chosen answer, or none if the row has only a bad one."""
        return super().answers(self._sides(record)[0]) if self._rewards(record)[0] else []

    def answer(self, record: Record) -> str | None:
        """Returns the text in a record's `answer_field`, be it good or bad."""
        return next(iter(super().answers(record)), None)

    def encode(self, record: Record) -> Row:
        rows = []
        for name, side in zip(self._answer_fields, self._sides(record), strict=True):
            try:
                rows.append(super().encode(side))
            except BadRowError as problem:
                message = str(problem).replace(repr(self.task.template.answer_field), repr(name))
                raise type(problem)(message) from None
        answers = (row.decoder_ids[row.answer_start :] for row in rows)
        continuations = tuple(map(Continuation, answers, self._rewards(record)))
        # The longer answer may have cut the input further.
        row = min(rows, key=lambda row: row.answer_start)
        refuse_speech(row, self.task.objective)
        for ids in (row.decoder_ids[: row.answer_start], row.encoder_ids):
            if ids is not None and ids.max() < 0:
                raise BadRowError("has no text before its answer. Fill in its other fields.")
        return replace(row.answered_with(continuations[0].ids), continuations=continuations)

    def encode_input(self, record: Record, room: int = 0) -> TokenizedInput:
        names = self._answer_fields
        has_answers = all(name is not None and record.has(name) for name in names)
        return super().encode_input(self._sides(record)[0] if has_answers else record, room)

    @property
    def _answer_fields(self) -> list[str | None]:
        """The field of each answer. A conversation may have its only one as its last turn."""
        rejected = self.task.options[REJECTED_FIELD]
        return [self.task.template.answer_field, *([rejected] if rejected else [])]

    def _rewards(self, record: Record) -> list[float]:
        if (name := self.task.options[LABEL_FIELD]) is None:
            return [1.0, 0.0]
        if (is_good := verdict_in(record.value(name))) is None:
            raise BadRowError(
                f"the field {name!r} is {to_json(record.value(name))[:40]}. Give true for a good "
                "answer, or false for a bad one."
            )
        return [float(is_good)]

    def _sides(self, record: Record) -> list[Record]:
        """Returns an ordinary record for each answer."""
        names, key = list(filter(None, self._answer_fields)), self.task.template.answer_field
        if key is None:
            return [record]
        inputs, answers = self._apart(record, names)
        return [_with_fields(record, inputs | {key: answer}) for answer in answers]

    def _apart(self, record: Record, names: list[str]) -> tuple[dict[str, Any], list[Any]]:
        """Returns any input that the answers' fields hold, and the answers without it."""
        answers, turns_key = list(map(record.value, names)), self.task.template.messages_field
        if turns_key is None:
            # A blank one is read as in any other row, even if the answers start alike.
            is_implicit = self.input_fields == [PROMPT] and PROMPT not in record.fields
            if is_implicit and len(names) == 2:
                return _texts_apart(*map(record.text, names))
            return {}, answers
        if all(is_turn_list(unfolded(answer)) for answer in answers):
            conversations = [read_turns(record, name, "assistant") for name in names]
            if any(turns[0]["role"] != "assistant" for turns in conversations):
                start = _common_turns(conversations)
                return {turns_key: start}, [turns[-1:] for turns in conversations]
            if any(len(turns) > 1 for turns in conversations):
                raise BadRowError("has an answer of several turns. Move all but one to the input.")
        return {}, answers


class ChatPreferenceEncoder(PreferenceEncoder, ConversationEncoder):
    """The encoder of a preference task's conversations."""


def _with_fields(record: Record, fields: dict[str, Any]) -> Record:
    changed = copy(record.fields) if isinstance(record.fields, dict) else dict(record.fields)
    changed.update(fields)
    return replace(record, fields=changed)


def _common_turns(conversations: list[list[Message]]) -> list[Message]:
    first, *others = conversations
    if any(turns[-1]["role"] != "assistant" or len(turns) < 2 for turns in conversations):
        raise BadRowError("has a conversation that does not end with a reply. End it with one.")
    if any(turns[:-1] != first[:-1] for turns in others):
        raise BadRowError("its conversations differ before their last turn. Cut them there.")
    return first[:-1]


def _texts_apart(chosen: str, rejected: str) -> tuple[dict[str, Any], list[Any]]:
    """Parts two texts after their common start, and between words if the script has spaces."""
    common = common_start(chosen, rejected)
    *words, _ = f"{common}.".rsplit(maxsplit=1)
    start = words[0] if words else common.strip() * (not common.isascii())
    if not start:
        raise BadRowError(
            f"has no field {PROMPT!r}, and its answers do not start with the same word. Add it."
        )
    return {PROMPT: start}, [text.partition(start)[2] for text in (chosen, rejected)]
