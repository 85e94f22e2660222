"""Doing without a long text: the KL divergence from the same backbone, which reads that text."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.inference import SAME_ANSWERS
from megatron_ptune.config.section import Name, Section, SettingError, Size
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.specs.task_spec import RowFormat, TaskSpec
from megatron_ptune.config.specs.template import FIRST_MARKER
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.question_rows import (
    TEACHER_PROMPT,
    ChatTaughtEncoder,
    TaughtEncoder,
)
from megatron_ptune.data.row_storage import CUT_TEXT, NO_PROMPT
from megatron_ptune.data.rows import Row
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.tasks.distillation.teacher_inputs import TeacherInputs
from megatron_ptune.tasks.objective import OBJECTIVES, FirstPass, RowScore
from megatron_ptune.tasks.objectives.generation import GenerationObjective, as_generation
from megatron_ptune.utils.errors import counted
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.prefixes import common_length
from megatron_ptune.utils.text_files import TextFile, is_valid_unicode

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_ptune.tasks.outputs import Outputs

logger = get_logger(__name__)

_FILE = "teacher_prompt_file"
_MAX_CHARACTERS = 2_000_000
_MAX_QUESTIONS = 1_000_000
_COMPRESSION = 8
_MIN_TOKENS, _MAX_TOKENS = 20, 2000
_SHORT_PROMPT = 40


class DistillationOptions(Section):
    """The teacher's text, and how many questions to write about it if there are no rows."""

    teacher_prompt: str | None = None
    teacher_prompt_file: Name | None = None
    questions: Size | None = None


class DistillationObjective(GenerationObjective):
    """Teaches a prompt to give the distributions that the backbone gives after a long text."""

    options = DistillationOptions
    row_encoder = TaughtEncoder
    conversation_encoder = ChatTaughtEncoder
    learns_answers = False
    prompt_replaces = "the teacher's text"
    run_keys = ("exp_manager.archive_teacher_prompt", "model.split_seed")
    private_option = TEACHER_PROMPT
    virtual_tokens = 0
    init_method = "teacher"
    takes_large_vectors = False  # they would lose what the teacher's text starts them with
    written_rows_key = "questions"
    baselines = (NO_PROMPT, CUT_TEXT)

    def complete(self, task: TaskConfig) -> TaskConfig:
        """Return the task with a file's text in place of its name. A stored task may have none."""
        if not task.answer_only_loss:
            raise SettingError("answer_only_loss", "is always true in distillation. Leave it out")
        if (task.options["questions"] or 0) > _MAX_QUESTIONS:
            raise SettingError("questions", f"is more than {_MAX_QUESTIONS:,}. Lower it")
        text, path = task.options[TEACHER_PROMPT], task.options[_FILE]
        if text is not None and path is not None:
            raise SettingError(TEACHER_PROMPT, f"distillation needs either it or {_FILE}")
        text = text if path is None else _set_apart(read_teacher_text(path), task)
        if text is not None:
            _check_text(text, TEACHER_PROMPT if path is None else _FILE)
        return super().complete(task.with_values({TEACHER_PROMPT: text, _FILE: None}))

    def check_config(self, task: TaskConfig) -> None:
        if task.options[TEACHER_PROMPT] is None:
            raise SettingError(TEACHER_PROMPT, f"distillation needs either it or {_FILE}")

    def resumed_options(self, task: TaskRequest, earlier: TaskSpec) -> Mapping[str, Any]:
        """Keep the run's text, if reading its file has since only added a last line break."""
        text = earlier.options.get(TEACHER_PROMPT)
        if text is None or task.options[TEACHER_PROMPT] != f"{text}\n":
            return task.options
        return {**task.options, TEACHER_PROMPT: text}

    def for_export(self, task: TaskSpec) -> TaskSpec:
        """Return the task as an ordinary one that generates, without its teacher's text."""
        return as_generation(task)

    def prompt_length(self, task: TaskRequest, tokenizer: Tokenizer, row_format: RowFormat) -> int:
        tokens = len(tokenizer.encode(task.options[TEACHER_PROMPT]))
        wanted = max(min(_MIN_TOKENS, tokens), math.ceil(tokens / _COMPRESSION))
        return max(1, min(wanted, _MAX_TOKENS, row_format.max_seq_length // 4))

    def starting_ids(
        self, task: TaskSpec, rows: Examples, tokenizer: Tokenizer, architecture: Architecture
    ) -> tuple[int, ...]:
        """Return the teacher's text, after the row's opening tokens if the prompt comes first."""
        inputs, example = TeacherInputs(task, tokenizer, architecture), rows[0]
        row = example.row
        ids = tokenizer.encode(inputs.text)
        if (row.decoder_ids if row.encoder_ids is None else row.encoder_ids)[0] >= 0:
            return tuple(ids)
        records = (inputs.record(example, text=text, is_answered=False) for text in ("a", "the"))
        probes = [
            x.decoder_ids if x.encoder_ids is None else x.encoder_ids
            for x in map(inputs.encoder.encode_input, records)
        ]
        return (*probes[0][: common_length(probes)].tolist(), *ids)

    def rate_factor(self, task: TaskSpec) -> float:
        """Lower the rate for a long prompt, whose start from the text large steps would spoil."""
        return math.sqrt(_SHORT_PROMPT / max(_SHORT_PROMPT, task.template.virtual_tokens))

    def check_rows(
        self, task: TaskSpec, rows: Examples, tokenizer: Tokenizer, architecture: Architecture
    ) -> None:
        """Raise UserError unless the longest row fits beside the teacher's text."""
        if not rows:
            return
        inputs = TeacherInputs(task, tokenizer, architecture)
        inputs.encode(rows[int(rows.lengths().argmax())])
        _warn_if_run_together(task, inputs.text)
        name = task.template.answer_field
        is_written = rows[0].record.has(TEACHER_PROMPT)  # a document's questions never have one
        if name is not None and rows.awaits_answer().all() and not is_written:
            logger.warning(f"No row of {task.name!r} has {name!r}, so the teacher writes them all.")

    def added_targets(self, task: TaskSpec, rows: Examples) -> NDArray[np.int64]:
        return rows.awaits_answer().astype(np.int64) * (task.tokens_to_generate or 0)

    def added_tokens(self, task: TaskSpec, rows: Examples) -> int:
        """Count the answers that the teacher is to write, less a deep prompt's positions."""
        deep = task.template.virtual_tokens * (task.depth == "layers")
        return super().added_tokens(task, rows) - len(rows) * deep

    def target_settings(self, task: TaskSpec) -> dict[str, Any]:
        decoding = task.decoding.model_dump(mode="json", exclude=SAME_ANSWERS)
        settings = {f"model.inference.{key}": value for key, value in decoding.items()}
        settings["model.decoder_seq_length"] = task.decoder_seq_length
        settings["model.data.max_seq_length"] = task.row_format.max_seq_length
        return {f"the teacher's {key}": value for key, value in settings.items()}

    def preview(
        self, task: TaskSpec, rows: Examples, tokenizer: Tokenizer, architecture: Architecture
    ) -> list[str | Row]:
        inputs = TeacherInputs(task, tokenizer, architecture)
        heading = f"\nThe teacher's text has {inputs.own_tokens:,} tokens. It reads:"
        shown: list[str | Row] = [heading, inputs.encode(rows[0])]
        if unanswered := int(rows.awaits_answer().sum()):
            limit = task.tokens_to_generate
            shown.append(f"It writes {counted(unanswered, 'answer')}, of at most {limit} tokens.")
        return shown

    def loss(self, outputs: "Outputs", first_pass: FirstPass) -> "Tensor":
        return outputs.divergences(_teacher_states(outputs.rows)).sum()

    def score(self, outputs: "Outputs") -> list[RowScore]:
        ends = np.cumsum([row.num_targets for row in outputs.rows])[:-1]
        by_token = outputs.score_divergences(_teacher_states(outputs.rows))
        divergences, agree = (np.split(x, ends) for x in by_token)
        return [
            RowScore(float(row.sum(dtype=np.float64)), len(row), agreed=int(agreed.sum()))
            for row, agreed in zip(divergences, agree, strict=True)
        ]


def read_teacher_text(path: str) -> str:
    """Return a file's text, but no more of a long one than is needed to refuse it."""
    with TextFile(path) as file:
        return file.read(_MAX_CHARACTERS + 1)


def _teacher_states(rows: Sequence[Row]) -> NDArray[np.uint8]:
    states = [row.teacher_states for row in rows if row.teacher_states is not None]
    assert len(states) == len(rows)
    return np.concatenate(states)


def _set_apart(text: str, task: TaskConfig) -> str:
    """Return a file's text, with a last line break if it would run into the template's next word.

    Editors differ in whether they write one.
    """
    after = (task.prompt_template or "").rpartition(FIRST_MARKER)[2]
    runs_together = text[-1:].strip() and re.match(r"[\w{]", after)
    return f"{text}\n" if runs_together else text


def _warn_if_run_together(task: TaskSpec, text: str) -> None:
    """Warn if the text runs into the template, as when an editor drops a last line break."""
    after = (task.template.prompt_template or "").partition(FIRST_MARKER)[2]
    if after[:1].strip() and text[-1].strip():
        logger.warning(
            f"The teacher of {task.name!r} reads {text[-20:] + after[:20]!r}, with nothing between "
            "its text and the template. End the text with a line break, unless you mean that."
        )


def _check_text(text: str, key: str) -> None:
    if not text.strip():
        raise SettingError(key, "is empty. Give the text that the prompt is to stand for")
    if len(text) > _MAX_CHARACTERS:
        raise SettingError(key, f"has more than {_MAX_CHARACTERS:,} characters. Split it up")
    if "\0" in text or text.startswith("%PDF-") or not is_valid_unicode(text):
        raise SettingError(key, "is not plain text. Save it as text, in UTF-8")


OBJECTIVES.register("distillation", DistillationObjective())
