"""Scoring every validation row exactly once, overall and by task; and the test rows at the end."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megatron_ptune.data.records import BadRowError
from megatron_ptune.data.row_storage import Example
from megatron_ptune.evaluation.scoring import Scored, score_examples
from megatron_ptune.evaluation.summaries import full_report, grouped, validation_summary
from megatron_ptune.inference.predictor import Predictor
from megatron_ptune.inference.requests import RequestBuilder
from megatron_ptune.objectives.objective import OBJECTIVES, row_encoder_for
from megatron_ptune.planning.run_plan import RunPlan
from megatron_ptune.prompts.prompted_stage import PromptedStage
from megatron_ptune.specs.engine_limits import EngineLimits
from megatron_ptune.specs.prompt import Prompt
from megatron_ptune.specs.task_spec import TaskSpec

_Prompts = Mapping[str, Prompt]
_Callback = Callable[[], None]


@dataclass(frozen=True)
class Comparison:
    """Some validation rows of one task, without virtual tokens and with its prompt."""

    before: dict[str, Any]
    after: dict[str, Any]
    scored: list[Scored]


class Validator:
    """`between_batches` is called on all ranks together, and may raise to break off."""

    def __init__(self, plan: RunPlan, model: PromptedStage) -> None:
        self._model, self._backbone, self._tokenizer = model, plan.backbone, plan.tokenizer
        self._data, self._batch = plan.data, plan.validation_batch
        self._report_rows = plan.output.report_rows
        self._with_attachments = plan.prompts.external_widths.keys()
        self._tasks = {
            name: _seeded(x, plan.prompts.seed) for name, x in plan.prompts.tasks.items()
        }
        # Greedy exact match needs no decoding: it follows from the pass that gives the loss.
        self._decoded = [x.name for x in self._tasks.values() if x.validation_metric or x.choices]

    def validate(self, prompts: _Prompts, between_batches: _Callback) -> dict[str, Any]:
        """`val_loss`, `val_rows` and `val_<metric>`, and the same for each task under `tasks`."""
        scored = self._score(self._data.validation, prompts, self._decoded, between_batches)
        by_task = grouped(scored, lambda example: example.row.task)
        return self._summary(scored) | {"tasks": {t: self._summary(x) for t, x in by_task.items()}}

    def test(self, prompts: _Prompts, between_batches: _Callback) -> dict[str, Any]:
        """What `ptune evaluate` reports."""
        scored = self._score(self._data.test, prompts, self._tasks, between_batches)
        return full_report(scored, self._tasks.values())

    def compare(self, prompts: _Prompts, between_batches: _Callback) -> dict[str, Comparison]:
        comparisons = {}
        for name, task in self._tasks.items():
            rows = self._data.validation.of(name)
            count = min(self._report_rows, len(rows))
            if not count:
                continue
            sample = list(rows.where(np.arange(count) * len(rows) // count))
            scored = self._score(sample, prompts, [name], between_batches)
            after = self._summary(scored)
            before = self._untuned(task, sample, between_batches) if prompts else after
            comparisons[name] = Comparison(before, after, scored)
        return comparisons

    def _untuned(
        self, task: TaskSpec, examples: list[Example], between_batches: _Callback
    ) -> dict[str, Any]:
        if OBJECTIVES[task.objective].has_head or task.name in self._with_attachments:
            return {}  # there is no answer without the trained module
        architecture, answer_field = self._backbone.architecture, task.template.answer_field
        encoder = row_encoder_for(replace(task, depth=None), self._tokenizer, architecture)
        try:
            bare = [replace(x, row=encoder.encode(x.with_answer(answer_field))) for x in examples]
        except BadRowError:  # a row that has nothing but virtual tokens before its answer
            return {}
        return self._summary(self._score(bare, {}, self._decoded, between_batches))

    def _score(
        self,
        examples: Sequence[Example],
        prompts: _Prompts,
        decoded: Iterable[str],
        between_batches: _Callback,
    ) -> list[Scored]:
        tasks = {n: x if n in prompts else replace(x, depth=None) for n, x in self._tasks.items()}
        builders = {
            n: RequestBuilder(tasks[n], {}, self._backbone, self._tokenizer) for n in decoded
        }
        limits = EngineLimits.of(next(iter(tasks.values())).decoding)
        predictor = Predictor(self._model, self._tokenizer, tasks.values(), prompts)
        return score_examples(
            predictor, examples, builders, limits, self._batch, lambda _: between_batches()
        )

    def _summary(self, scored: Sequence[Scored]) -> dict[str, Any]:
        return validation_summary(scored, self._tasks, self._tokenizer)


def _seeded(task: TaskSpec, seed: int) -> TaskSpec:
    """So that a resumed run samples what an unbroken one would."""
    if task.decoding.seed is not None:
        return task
    return replace(task, decoding=task.decoding.with_values({"seed": seed}))
