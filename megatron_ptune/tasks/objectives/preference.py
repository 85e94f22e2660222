"""Learning from preferences: DPO for pairs of answers, and KTO for single marked ones.

DPO and KTO are TRL's. They act on log-ratios: an answer's log-probability less that at the start.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.section import Name, NonNegative, Positive, Section, SettingError
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.template import Template
from megatron_ptune.config.specs.template_syntax import field_names
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.preference_rows import (
    LABEL_FIELD,
    REJECTED_FIELD,
    ChatPreferenceEncoder,
    PreferenceEncoder,
)
from megatron_ptune.data.row_storage import NO_ANSWER
from megatron_ptune.data.rows import Row
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.tasks.objective import OBJECTIVES, FirstPass, Forward, RowScore
from megatron_ptune.tasks.objectives.feedback import (
    CAUTIOUS_RATE_SHARE,
    FeedbackObjective,
    continuation_logprobs,
    continuation_tokens,
)
from megatron_ptune.utils.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_ptune.tasks.outputs import Outputs

_WEIGHTS = ("undesirable_weight", "desirable_weight")


class PreferenceOptions(Section):
    """The field that judges a row's answer, and the loss's settings under TRL's names."""

    rejected_field: Name | None = None
    label_field: Name | None = None
    beta: Positive = 0.1
    desirable_weight: Positive = 1.0
    undesirable_weight: Positive = 1.0
    sft_weight: NonNegative | None = None


class PreferenceObjective(FeedbackObjective):
    """Makes good answers likelier than they were at the start, beside bad ones."""

    options = PreferenceOptions
    row_encoder = PreferenceEncoder
    conversation_encoder = ChatPreferenceEncoder

    def complete(self, task: TaskConfig) -> TaskConfig:
        rejected, label = task.options[REJECTED_FIELD], task.options[LABEL_FIELD]
        if (rejected is None) == (label is None):
            raise SettingError(
                REJECTED_FIELD, f"give it for pairs, or else {LABEL_FIELD} for marked answers"
            )
        if task.answer_field is None and (rejected or task.messages_field is None):
            raise SettingError("answer_field", "is missing. Name the field of the (chosen) answer")
        if (rejected or label) in (task.answer_field, *field_names(Template.of(task).parts)):
            key = REJECTED_FIELD if rejected else LABEL_FIELD
            raise SettingError(key, "is a field that the task reads. Name another")
        if rejected and (keys := PreferenceOptions(**task.options).changed(*_WEIGHTS)):
            raise SettingError(keys[0], f"needs a {LABEL_FIELD}. Leave it out")
        return super().complete(task)

    def rate_share(self, task: TaskSpec) -> float:
        """Without the supervised term, a large step can move an answer beyond recall."""
        return super().rate_share(task) if _sft_weight(task) else CAUTIOUS_RATE_SHARE

    def check_rows(
        self, task: TaskSpec, rows: Examples, tokenizer: Tokenizer, architecture: Architecture
    ) -> None:
        pairs = (row.continuations for row in rows.rows)
        if (
            rows
            and task.options[REJECTED_FIELD]
            and all(np.array_equal(x.ids, y.ids) for x, y in pairs)
        ):
            raise UserError(
                f"Every pair of {task.name!r} has the same answer twice. Check their fields."
            )

    def added_targets(self, task: TaskSpec, rows: Examples) -> NDArray[np.int64]:
        return rows.column("other_answer_tokens").astype(np.int64)

    def preview(
        self, task: TaskSpec, rows: Examples, tokenizer: Tokenizer, architecture: Architecture
    ) -> list[str | Row]:
        if task.options[LABEL_FIELD] is None:
            row = rows[0].row
            return [
                "\nThe first row's rejected answer:",
                row.answered_with(row.continuations[1].ids),
            ]
        bad = int((rows.column("answer_hash") == NO_ANSWER).sum())
        return [f"\nOf these answers, {len(rows) - bad:,} are learned and {bad:,} are avoided."]

    def first_pass(self, rows: Mapping[int, Row], forward: Forward) -> FirstPass:
        """Return KTO's estimate of its task's KL divergence from the start, for each marked row."""
        marked = {index: (row, row.mismatched) for index, row in rows.items() if row.mismatched}
        if not marked:
            return {}
        crossed = [replace(row, continuations=(other,)) for row, other in marked.values()]
        logprobs, ratios = forward(_logprobs, crossed), defaultdict(list)
        for number, row in enumerate(crossed):
            ratios[row.task].append(logprobs[number][0] - row.continuations[0].reference)
        divergences = {task: max(0.0, fmean(x)) for task, x in ratios.items()}
        return {index: divergences[rows[index].task] for index in marked}

    def loss(self, outputs: "Outputs", first_pass: FirstPass) -> "Tensor":
        return _losses(outputs, continuation_logprobs(outputs), first_pass).sum()

    def divisor(self, rows: Iterable[Row]) -> int:
        return len(list(rows))

    def score(self, outputs: "Outputs") -> list[RowScore]:
        """Return each row's loss, with no KL divergence, so that other rows have no say in it."""
        by_row = _logprobs(outputs)
        logprobs = outputs.to_device(np.concatenate(by_row, dtype=np.float32))
        losses = _losses(outputs, logprobs, {}).tolist()
        return [RowScore(x, 1, logprobs=y) for x, y in zip(losses, by_row, strict=True)]

    def own_scores(self, task: TaskSpec) -> tuple[str, ...]:
        return (
            "reward_accuracy",
            "margin",
            *["pair_accuracy"] * bool(task.options[REJECTED_FIELD]),
        )


def _sft_weight(task: TaskSpec) -> float:
    """A good choice has to beat all the others, and a row sets it against one at most."""
    given: float | None = task.options["sft_weight"]
    return float(bool(task.choices)) if given is None else given


def _logprobs(outputs: "Outputs") -> list[tuple[float, ...]]:
    """Return the log-probabilities of each row's continuations, without gradients."""
    losses, _ = outputs.score_tokens(continuation_tokens(outputs))
    ends = np.cumsum(np.concatenate(outputs.counts))[:-1]
    sums = (-float(of_one.sum(dtype=np.float64)) for of_one in np.split(losses, ends))
    return [tuple(islice(sums, len(row.continuations))) for row in outputs.rows]


def _losses(outputs: "Outputs", logprobs: "Tensor", divergences: FirstPass) -> "Tensor":
    """Return each row's loss, from its continuations' log-probabilities."""
    from torch.nn.functional import logsigmoid  # planning runs without torch

    rows, tasks = outputs.rows, [outputs.tasks[row.task] for row in outputs.rows]

    def column(values: Sequence[float]) -> "Tensor":
        return outputs.to_device(np.array(values, np.float32))

    continuations = [continuation for row in rows for continuation in row.continuations]
    ratios = logprobs - column([x.reference for x in continuations])
    counts = np.array([len(row.continuations) for row in rows])
    firsts, lasts = outputs.to_device(np.stack([counts.cumsum() - counts, counts.cumsum() - 1]))
    is_pair, are_good = column(counts.tolist()) > 1, [x.continuations[0].reward > 0 for x in rows]
    kl = column([divergences.get(index, 0.0) for index in outputs.indices])
    # An answer is held against its rival, or without one against the task's KL divergence.
    leads = ratios[firsts] - ratios[lasts].where(is_pair, kl)
    pairs = [(task.options, is_good) for task, is_good in zip(tasks, are_good, strict=True)]
    leads = leads * column([x["beta"] if is_good else -x["beta"] for x, is_good in pairs])
    weights = column([x[_WEIGHTS[is_good]] for x, is_good in pairs])
    losses = (-logsigmoid(leads)).where(is_pair, weights * (-leads).sigmoid())
    sft_weights = [
        is_good * _sft_weight(task) / len(row.continuations[0].ids)
        for row, task, is_good in zip(rows, tasks, are_good, strict=True)
    ]
    return losses - column(sft_weights) * logprobs[firsts]


OBJECTIVES.register("preference", PreferenceObjective())
