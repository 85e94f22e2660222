"""Writing a row's answer: the cross-entropy of its target tokens."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import regex
from numpy.typing import NDArray

from megatron_ptune.config.section import SettingError
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.template_syntax import Text, field_names, spell_field
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.question_rows import ANSWER_TOKENS
from megatron_ptune.data.records import BadRowError, Problems
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.rows import InputSequence, Row
from megatron_ptune.tasks.objective import OBJECTIVES, FirstPass, Objective, RowScore
from megatron_ptune.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_ptune.tasks.outputs import Outputs

_TEXT_METRICS = ("accuracy", "macro_f1", "token_f1", "bleu", "rouge")
_JSON_METRICS = ("valid_json", "field_accuracy", "label_f1")


class GenerationObjective(Objective):
    """Learns to write each row's answer."""

    generates = True
    metrics = (*_TEXT_METRICS, *_JSON_METRICS, "call_accuracy")
    row_encoder = RowEncoder

    def complete(self, task: TaskConfig) -> TaskConfig:
        try:
            regex.compile(task.answer_pattern or "")
        except regex.error as error:
            raise SettingError("answer_pattern", f"is no regular expression ({error})") from None
        return task

    def check_metric_suits(self, task: TaskRequest) -> None:
        metric, template = task.validation_metric, task.template
        if metric in _JSON_METRICS and template.answer_format != "json":
            raise SettingError("validation_metric", "needs answer_format: json")
        if metric == "call_accuracy" and (task.has_choices or not template.messages_field):
            raise SettingError("validation_metric", "needs a messages_field, and no choices")

    def metrics_of(self, task: TaskSpec) -> tuple[str, ...]:
        suited: tuple[str | None, ...] = _TEXT_METRICS
        if task.template.answer_format == "json":
            suited = ("accuracy", *_JSON_METRICS, task.validation_metric)
        if task.template.messages_field is not None and not task.choices:
            suited = (*suited, "call_accuracy")
        return tuple(metric for metric in self.metrics if metric in suited)

    def answer_length(self, rows: Examples) -> int:
        usual, has_questions = super().answer_length(rows), rows.awaits_answer().any()
        return max(usual, ANSWER_TOKENS) if has_questions else usual

    def check_scorable(self, encoder: RowEncoder, examples: Examples) -> None:
        """Raise UserError for rows that do not suit the metric, or do not fit with every choice."""
        if encoder.task.validation_metric == "call_accuracy" and examples:
            _check_has_calls(encoder, examples)
        if not encoder.task.choices:
            return
        problems = Problems()
        for example in examples:
            try:
                encoder.encode_input(example.record)
            except BadRowError as problem:
                problems.add(example.row.origin, problem)
        problems.raise_if_any()

    def sequences(self, row: Row) -> list[InputSequence]:
        text, outputs = row.decoder_ids[:-1], row.target_positions
        return [InputSequence(row.task, row.encoder_ids, text, outputs, row.attachments)]

    def loss(self, outputs: "Outputs", first_pass: FirstPass) -> "Tensor":
        return outputs.token_losses(_target_tokens(outputs.rows)).sum()

    def score(self, outputs: "Outputs") -> list[RowScore]:
        losses, best = outputs.score_tokens(_target_tokens(outputs.rows))
        ends = np.cumsum([row.num_targets for row in outputs.rows])[:-1]
        return list(map(_score_row, outputs.rows, np.split(losses, ends), np.split(best, ends)))


def as_generation(task: TaskSpec) -> TaskSpec:
    """Return a task of a kindred objective as an ordinary one, which has a field for its answer."""
    template, decoding = task.template, task.decoding
    if not template.has_answer:
        taken = field_names(template.parts)
        name = next(x for n in count() if (x := "answer" + "_" * n) not in taken)
        text = template.prompt_template and template.prompt_template.rstrip(" ") + spell_field(name)
        template = replace(template, answer_field=name, prompt_template=text)
    elif not (OBJECTIVES[task.objective].learns_answers or template.is_chat) and isinstance(
        tail := template.parts[-1], Text
    ):
        # It may never write an end token after the template's last text.
        decoding = decoding.with_values({"end_strings": (*decoding.end_strings, tail.text)})
    return replace(task, objective="generation", options={}, template=template, decoding=decoding)


def _check_has_calls(encoder: RowEncoder, examples: Examples) -> None:
    turns = (turn for example in examples for turn in encoder.asked_turns(example.record))
    if not any(turn.has_tools or turn.reply.calls for turn in turns):
        raise UserError(
            f"The validation_metric of {encoder.task.name!r} is call_accuracy, but the rows to "
            "score have no tools and no calls. Add such rows, or choose another metric."
        )


def _target_tokens(rows: Sequence[Row]) -> NDArray[np.int64]:
    return np.concatenate(
        [row.decoder_ids[row.target_positions + 1] for row in rows], dtype=np.int64
    )


def _score_row(row: Row, losses: NDArray[Any], best: NDArray[Any]) -> RowScore:
    places = row.target_positions + 1

    def is_exact(start: int, stop: int) -> bool:
        """Greedy decoding gives a turn just when each of its tokens is the likeliest in place."""
        return np.array_equal(
            best[(start <= places) & (places < stop)], row.decoder_ids[start:stop]
        )

    end = len(row.decoder_ids)
    is_known = row.has_answer and (places >= row.answer_start).sum() == end - row.answer_start
    return RowScore(
        float(losses.sum(dtype=np.float64)),
        len(losses),
        exact=is_exact(row.answer_start, end) if is_known else None,
        earlier_exact=tuple(is_exact(*span) for span in row.earlier_answers),
    )


OBJECTIVES.register("generation", GenerationObjective())
