"""What the teacher reads for each of a task's rows."""

import re
from dataclasses import replace

from megatron_ptune.config.specs.architecture import Architecture, RelativePositions
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.template import FIRST_MARKER, Template
from megatron_ptune.config.task import TURN_KEYS
from megatron_ptune.data.conversation_source import ConversationSource
from megatron_ptune.data.question_rows import TEACHER_PROMPT
from megatron_ptune.data.records import BadRowError, Record, TooLongError
from megatron_ptune.data.row_storage import Example
from megatron_ptune.data.rows import Row
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.tasks.objective import row_encoder_for
from megatron_ptune.utils.errors import UserError

_MESSAGES = "messages"
_FIELD = f"{{{TEACHER_PROMPT}}}"


class TeacherInputs:
    """Makes a task's rows as its teacher reads them.

    The teacher's text is a field of each record, and so can never become a special token.
    """

    def __init__(self, task: TaskSpec, tokenizer: Tokenizer, architecture: Architecture) -> None:
        if task.options[TEACHER_PROMPT] is None:
            raise UserError(
                f"The archive does not hold the teacher's text of {task.name!r}, and no readable, "
                "unchanged teacher-*.txt beside it does. Name the run's folder, or copy that file "
                "from there to the archive's folder."
            )
        self.text: str = task.options[TEACHER_PROMPT]
        self._student, self._tokenizer = task, tokenizer
        self.own_tokens = len(tokenizer.encode(self.text))
        limit = task.row_format.max_seq_length + self.own_tokens
        if not isinstance(architecture.positions, RelativePositions):
            limit = architecture.max_positions
        self.task = replace(
            task.untuned(),
            template=_teachers_template(task.template),
            options={},
            tokens_to_generate=1,  # so that no input is cut for the answer's sake
            row_format=replace(task.row_format, max_seq_length=limit),
        )
        self.encoder = row_encoder_for(self.task, tokenizer, architecture)

    def text_for(self, record: Record) -> str:
        return record.text(TEACHER_PROMPT) if record.has(TEACHER_PROMPT) else self.text

    def record(self, example: Example, *, is_answered: bool, text: str | None = None) -> Record:
        """Return the teacher's record for an example, with or without the example's answer."""
        field = self._student.template.answer_field
        given = example.with_answer(field) if is_answered else example.record
        return self.instructed(given, text or self.text_for(given), is_answered=is_answered)

    def instructed(self, record: Record, text: str, *, is_answered: bool = False) -> Record:
        template = self._student.template
        if template.messages_field is None:
            return replace(record, fields={**record.fields, TEACHER_PROMPT: text})
        source = ConversationSource(template, self._tokenizer)
        conversation = source.answered(record) if is_answered else source.question(record)
        return Record(record.origin, conversation.with_instructions(text).as_fields(_MESSAGES))

    def encode(self, example: Example) -> Row:
        """Return the teacher's row. Raises UserError if it is cut more than the student's."""
        try:
            row = self.encoder.encode(self.record(example, is_answered=bool(example.answers)))
        except TooLongError:
            raise self._too_long(example) from None
        except BadRowError as problem:
            raise UserError(f"{example.row.origin}, as the teacher reads it: {problem}") from None
        if row.truncated and self._student.row_format.max_seq_length > self._room(example):
            raise self._too_long(example)
        return row

    def text_tokens(self, record: Record) -> int:
        text = self.text_for(record)
        return self.own_tokens if text is self.text else len(self._tokenizer.encode(text))

    def _room(self, example: Example) -> int:
        """The longest row of the student's that the teacher can read too."""
        saved = self.text_tokens(example.record) - self._student.virtual_tokens
        return self.task.row_format.max_seq_length - saved

    def _too_long(self, example: Example) -> UserError:
        template, room = self._student.template, self._room(example)
        can_cut = template.truncate_field or template.messages_field
        is_worth_it = self._student.virtual_tokens < room < self._student.row_format.max_seq_length
        cut = f" To cut rows for both, set model.data.max_seq_length={room}."
        return UserError(
            f"{example.row.origin} does not fit the backbone's "
            f"{self.task.row_format.max_seq_length:,} positions beside the teacher's text of "
            f"{self.text_tokens(example.record):,} tokens. Shorten either, or give each row the "
            f"part that it needs in a field {TEACHER_PROMPT!r}. With no training rows at all, they "
            f"are written for parts of the text.{cut if can_cut and is_worth_it else ''}"
        )


def _teachers_template(template: Template) -> Template:
    if template.messages_field is not None:
        return Template(
            messages_field=_MESSAGES,
            chat_template=template.chat_template,
            chat_template_kwargs=template.chat_template_kwargs,
            assistant_turns=template.assistant_turns,
        )
    texts = {key: getattr(template, key) for key in ("prompt_template", *TURN_KEYS)}
    has_system_slot = re.search(r"\{system[.}]", template.chat_format or "")
    if (has_system_slot or template.chat_template) and template.before_system == FIRST_MARKER:
        system = "\n\n".join(filter(None, [_FIELD, template.system]))
        texts |= {"before_system": None, "system": system}
    texts = {key: text and text.replace(FIRST_MARKER, _FIELD) for key, text in texts.items()}
    return replace(template, virtual_token_splits=(), **texts)
