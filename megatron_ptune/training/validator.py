"""Scoring every validation row exactly once, overall and by task; and the test rows at the end."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.records import BadRowError
from megatron_ptune.data.row_storage import Example
from megatron_ptune.inference.engine.requests import RequestBuilder
from megatron_ptune.inference.evaluation.baselines import BaselineComparison, standing
from megatron_ptune.inference.evaluation.scoring import (
    Scored,
    grouped,
    mean_loss,
    score_examples,
    turns_of,
)
from megatron_ptune.inference.evaluation.summaries import Scorer
from megatron_ptune.inference.evaluation.teacher_scores import (
    Distilled,
    distilled_by_task,
    losses_beside_no_prompt,
)
from megatron_ptune.inference.predict.predictor import Predictor
from megatron_ptune.model.prompts.parts import Parts, local_parts
from megatron_ptune.model.prompts.prompted_stage import PromptedStage
from megatron_ptune.tasks.answers import few_answers
from megatron_ptune.tasks.objective import OBJECTIVES, row_encoder_for
from megatron_ptune.training.plan.run_plan import RunData, RunPlan
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.spreading import spread

logger = get_logger(__name__)

_Callback = Callable[[], None]

_TEST_ROWS_COMPARED = 2000
_ROWS_CHECKED = 32


@dataclass(frozen=True)
class Comparison:
    """Some rows of one task, without virtual tokens and with its prompt."""

    before: dict[str, Any]
    after: dict[str, Any]
    wrong: list[Scored]
    """The turns that the prompt gets wrong."""
    standing: BaselineComparison | None
    """The tuned score beside its baselines. None for a task that has no answers."""


@dataclass(frozen=True)
class FinalScores:
    """How the finished prompts do."""

    test: dict[str, Any] | None
    """What `ptune evaluate` reports."""
    on_validation: dict[str, Comparison]
    on_test: dict[str, Comparison]
    distilled: dict[str, Distilled]
    """The distilled tasks' scores on the test rows, or else on some validation rows."""

    @property
    def standings(self) -> list[BaselineComparison]:
        comparisons = [*self.on_validation.values(), *self.on_test.values()]
        return [x.standing for x in comparisons if x.standing is not None]


class Validator:
    """Scores a run's prompts with one predictor, whose KV cache takes memory only meanwhile.

    Prompts are given as this rank's parts, on its device. `between_batches` is called on all ranks
    together, and may raise to break off.
    """

    def __init__(self, plan: RunPlan, data: RunData, model: PromptedStage) -> None:
        self._model, self._backbone, self._tokenizer = model, plan.backbone, plan.tokenizer
        self._data, self._batch = data, plan.validation_batch
        self._cache_tokens = plan.kernels.kv_cache_tokens
        self._report_rows = plan.output.report_rows
        self._with_attachments = plan.prompts.external_widths.keys()
        self._tasks = {
            name: _seeded(x, plan.prompts.seed) for name, x in plan.prompts.tasks.items()
        }
        self._scorer = Scorer(self._tasks.values(), plan.metric_function)

    @property
    def calls_users_function(self) -> bool:
        return self._scorer.custom is not None

    def validate(self, prompts: Parts, between_batches: _Callback) -> dict[str, Any]:
        """Return `val_loss`, `val_rows` and `val_<metric>`, overall and under `tasks`."""
        decoded = [x for x in self._tasks.values() if self._scorer.custom or _needs_decoding(x)]
        scored = self._score(self._data.validation, prompts, decoded, between_batches)
        by_task = grouped(scored, lambda example: example.row.task)
        return self._summary(scored) | {"tasks": {t: self._summary(x) for t, x in by_task.items()}}

    def losses_beside_untuned(
        self, prompts: Parts, between_batches: _Callback
    ) -> dict[str, tuple[float, float]]:
        """Return each task's loss on a few rows with its prompt and without, where it has both."""
        losses: dict[str, tuple[float, float]] = {}
        for name, task in self._tasks.items():
            if OBJECTIVES[task.objective].baselines:  # only validation rows have them
                sample = spread(self._data.validation.of(name), _ROWS_CHECKED)
                losses |= losses_beside_no_prompt(self._score(sample, prompts, [], between_batches))
                continue
            sample = spread(self._data.training.of(name), _ROWS_CHECKED)
            if bare := self._without_prompt(task, sample):
                ours = self._score(sample, prompts, [], between_batches)
                theirs = self._score(bare, {}, [], between_batches)
                losses[name] = mean_loss(ours), mean_loss(theirs)
        return losses

    def conclude(self, final: Mapping[str, Prompt], between_batches: _Callback) -> FinalScores:
        """Return the scores of the archived prompts on the test rows, and beside baselines."""
        prompts = {name: local_parts(x, self._model.stage) for name, x in final.items()}
        tested = self._score(self._data.test, prompts, self._tasks.values(), between_batches)
        tested_by_task = grouped(tested, lambda example: example.row.task)
        on_validation, on_test, distilled = {}, {}, dict[str, Distilled]()
        compared = self._tasks if self._report_rows else {}
        for name, task in compared.items():
            if sample := spread(self._data.validation.of(name), self._report_rows):
                scored = self._score(sample, prompts, [task], between_batches)
                on_validation[name] = self._compare("validation", scored, prompts, between_batches)
                distilled |= distilled_by_task("validation", scored)
            if scored := spread(tested_by_task[name], max(self._report_rows, _TEST_ROWS_COMPARED)):
                on_test[name] = self._compare("test", scored, prompts, between_batches)
        distilled |= distilled_by_task("test", tested)
        report = self._scorer.full_report(tested) if tested else None
        return FinalScores(report, on_validation, on_test, distilled)

    def _compare(
        self, split: str, scored: list[Scored], prompts: Parts, between_batches: _Callback
    ) -> Comparison:
        task, examples = self._tasks[scored[0].example.row.task], [x.example for x in scored]
        held, after = self._held_to_choices(task, scored), self._summary(scored)
        untuned, before = [], after
        if prompts:
            untuned = self._score(self._without_prompt(held, examples), {}, [held], between_batches)
            before = self._summary(untuned) if untuned else {}
        if any(one.prediction is None for one in scored):
            return Comparison(before, after, [], None)
        wrong = [one for one in turns_of(scored) if not self._scorer.is_right(one, self._tokenizer)]
        rows = getattr(self._data, split).of(task.name)
        is_seen = np.isin(rows.column("input_hash"), self._data.training.column("input_hash"))
        seen = sum(spread(is_seen.tolist(), len(scored)))
        result = standing(
            self._scorer, split, scored, untuned, is_held=bool(held.choices), seen=seen
        )
        return Comparison(before, after, wrong, result)

    def _held_to_choices(self, task: TaskSpec, scored: list[Scored]) -> TaskSpec:
        """Return the task with its labels as choices, which an untuned model could not know."""
        if task.choices or not (OBJECTIVES[task.objective].generates and task.template.has_answer):
            return task
        if any(one.earlier or one.calls for one in scored):
            return task
        labels = few_answers((self._data.training + self._data.validation).of(task.name))
        # A conversation's labels have their reasoning, which its scored answers lack.
        is_free = task.template.messages_field and any(
            x.example.answer not in labels for x in scored
        )
        return task if is_free else replace(task, choices=tuple(labels))

    def _without_prompt(self, task: TaskSpec, examples: list[Example]) -> list[Example]:
        if OBJECTIVES[task.objective].has_head or task.name in self._with_attachments:
            return []  # there is no answer without the trained module
        if OBJECTIVES[task.objective].baselines:
            return []  # its rows bring their own baselines
        architecture, answer_field = self._backbone.architecture, task.template.answer_field
        encoder = row_encoder_for(task.untuned(), self._tokenizer, architecture)
        try:
            bare = [replace(x, row=encoder.encode(x.with_answer(answer_field))) for x in examples]
            for example in bare:
                encoder.encode_input(example.record)
        except BadRowError as problem:  # it is empty without its prompt, or too long for a choice
            logger.warning(f"{task.name!r} cannot be scored untuned: a row {problem}")
            return []
        return bare

    def _score(
        self,
        examples: Sequence[Example],
        prompts: Parts,
        decoded: Iterable[TaskSpec],
        between_batches: _Callback,
    ) -> list[Scored]:
        if not examples:
            return []

        def as_prompted(task: TaskSpec) -> TaskSpec:
            return task if task.name in prompts else task.untuned()

        builders = {
            x.name: RequestBuilder(as_prompted(x), {}, self._backbone, self._tokenizer)
            for x in decoded
        }
        predictor, tasks = self._predictor, list(self._tasks.values())
        for task in tasks:
            predictor.update_task(as_prompted(task), prompts.get(task.name))
        predictor.fit_cache()  # training may have taken more memory since the last time
        limits = EngineLimits.of(tasks[0].decoding)
        scored = score_examples(
            predictor, examples, builders, limits, self._batch, lambda _: between_batches()
        )
        # The next steps need the memory of the cache, and of these copies of the prompts.
        predictor.free_cache()
        for task in tasks:
            predictor.update_task(task.untuned(), None)
        return scored

    @cached_property
    def _predictor(self) -> Predictor:
        untuned = [task.untuned() for task in self._tasks.values()]
        return Predictor(self._model, self._tokenizer, untuned, {}, self._cache_tokens)

    def _summary(self, scored: Sequence[Scored]) -> dict[str, Any]:
        return self._scorer.validation_summary(scored, self._tokenizer)


def _needs_decoding(task: TaskSpec) -> bool:
    """Return whether its scores need decoding. Greedy exact match follows from the loss's pass."""
    is_exact = task.template.answer_format == "text" and task.template.answer_pattern is None
    follows = is_exact and OBJECTIVES[task.objective].learns_answers
    return bool(task.validation_metric or task.choices) or not follows


def _seeded(task: TaskSpec, seed: int) -> TaskSpec:
    """Return the task with a seed, so that a resumed run samples what an unbroken one would."""
    if task.decoding.seed is not None:
        return task
    return replace(task, decoding=task.decoding.with_values({"seed": seed}))
