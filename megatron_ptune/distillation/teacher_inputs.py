"""What the teacher reads for each of a task's rows."""

import re
from dataclasses import replace

from megatron_ptune.config.task import TURN_KEYS
from megatron_ptune.data.conversation_source import ConversationSource
from megatron_ptune.data.question_rows import TEACHER_PROMPT
from megatron_ptune.data.records import BadRowError, Record, TooLongError
from megatron_ptune.data.row_storage import Example
from megatron_ptune.data.rows import TokenizedInput
from megatron_ptune.objectives.objective import row_encoder_for
from megatron_ptune.specs.architecture import Architecture, RelativePositions
from megatron_ptune.specs.task_spec import TaskSpec
from megatron_ptune.specs.template import FIRST_MARKER, Template
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.errors import UserError

_MESSAGES = "messages"
_FIELD = f"{{{TEACHER_PROMPT}}}"


class TeacherInputs:
    """Its text is a field of each record, and so can never become a special token."""

    def __init__(self, task: TaskSpec, tokenizer: Tokenizer, architecture: Architecture) -> None:
        self.text: str = task.options[TEACHER_PROMPT]
        self._student, self._tokenizer = task, tokenizer
        limit = task.row_format.max_seq_length + len(tokenizer.encode(self.text))
        if not isinstance(architecture.positions, RelativePositions):
            limit = architecture.max_positions
        self.task = replace(
            task,
            template=_teachers_template(task.template),
            options={},
            row_format=replace(task.row_format, max_seq_length=limit),
            depth=None,
        )
        self.encoder = row_encoder_for(self.task, tokenizer, architecture)

    def text_for(self, record: Record) -> str:
        return record.text(TEACHER_PROMPT) if record.has(TEACHER_PROMPT) else self.text

    def record(self, example: Example, *, is_answered: bool, text: str | None = None) -> Record:
        """With the example's own answer, or without it."""
        field = self._student.template.answer_field
        given = example.with_answer(field) if is_answered else example.record
        return self.instructed(given, text or self.text_for(given), is_answered=is_answered)

    def instructed(self, record: Record, text: str, *, is_answered: bool = False) -> Record:
        template = self._student.template
        if template.chat_template is None:
            return replace(record, fields={**record.fields, TEACHER_PROMPT: text})
        source = ConversationSource(template, self._tokenizer)
        conversation = source.answered(record) if is_answered else source.question(record)
        return Record(record.origin, conversation.with_instructions(text).as_fields(_MESSAGES))

    def encode_input(self, record: Record) -> TokenizedInput:
        return self.encoder.encode_input(record)

    def refusal(self, example: Example, problem: BadRowError) -> UserError:
        origin = example.row.origin
        if not isinstance(problem, TooLongError):
            return UserError(f"{origin}, as the teacher reads it: {problem}")
        tokens = len(self._tokenizer.encode(self.text_for(example.record)))
        return UserError(
            f"{origin} does not fit the backbone's {self.task.row_format.max_seq_length:,} "
            f"positions beside the teacher's text of {tokens:,} tokens. Shorten the text, or give "
            f"each row the part that it needs in a field {TEACHER_PROMPT!r}. With no training "
            "rows at all, they are written for parts of the text."
        )


def _teachers_template(template: Template) -> Template:
    if template.chat_template is not None:
        return Template(
            messages_field=_MESSAGES,
            chat_template=template.chat_template,
            chat_template_kwargs=template.chat_template_kwargs,
            assistant_turns=template.assistant_turns,
        )
    texts = {key: getattr(template, key) for key in ("prompt_template", *TURN_KEYS)}
    has_system_slot = re.search(r"\{system[.}]", template.chat_format or "")
    if has_system_slot and template.before_system == FIRST_MARKER:
        system = "\n\n".join(filter(None, [_FIELD, template.system]))
        texts |= {"before_system": None, "system": system}
    texts = {key: text and text.replace(FIRST_MARKER, _FIELD) for key, text in texts.items()}
    return replace(template, virtual_token_splits=(), **texts)
