"""How a run's finished prompts do: calibrated, on the test rows, and beside their baselines."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from megatron_ptune.config.specs.prompt import HEAD_BIAS
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.row_storage import Example
from megatron_ptune.formats.storage.archive import StoredTask
from megatron_ptune.inference.evaluation.baselines import (
    BaselineComparison,
    standing,
    standing_to_start,
)
from megatron_ptune.inference.evaluation.calibration import (
    Calibration,
    fitted_temperature,
    with_temperature,
)
from megatron_ptune.inference.evaluation.regressions import Regressions, regressions
from megatron_ptune.inference.evaluation.scoring import Scored, grouped, turns_of
from megatron_ptune.inference.evaluation.teacher_scores import Distilled, distilled_by_task
from megatron_ptune.inference.feedback.start import Start
from megatron_ptune.tasks.answers import few_answers
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.training.plan.run_plan import RunData, RunPlan
from megatron_ptune.training.validator import Validator
from megatron_ptune.utils.spreading import spread

_MOST_ROWS = 2000
_SAMPLES = 8
_NEVER_CHOSEN = -1e4


@dataclass(frozen=True)
class Comparison:
    """Some rows of one task, without virtual tokens and with its prompt."""

    before: dict[str, Any]
    after: dict[str, Any]
    wrong: list[Scored]
    """The turns that the prompt gets wrong."""
    standing: BaselineComparison | None
    """The tuned score beside its baselines. None for a task that has no answers."""
    calibration: Calibration | None = None
    regressions: Regressions | None = None
    samples: Sequence[tuple[Scored, Scored]] = ()
    """For a task that has learned from feedback, a few of its start's answers and its own."""

    @property
    def movement(self) -> str:
        """A sentence on how such a task's answers have moved since its start."""
        moves = [
            f"{name.replace('_', ' ')} {self.before[key]:.1f} to {self.after[key]:.1f}"
            for name in ("margin", "chosen_logprob", "rejected_logprob", "answer_tokens")
            if (key := f"val_{name}") in self.after
        ]
        return f"Since the start: {', '.join(moves)}."


@dataclass(frozen=True)
class FinalScores:
    """How the finished prompts do."""

    test: dict[str, Any] | None
    """What `ptune evaluate` reports."""
    on_validation: dict[str, Comparison]
    on_test: dict[str, Comparison]
    distilled: dict[str, Distilled]
    """The distilled tasks' scores on the test rows, or else on some validation rows."""

    def last_word(self, task: str) -> Comparison | None:
        """Returns a task's comparison on test rows if it can, as the others chose its prompt."""
        return self.on_test.get(task) or self.on_validation.get(task)

    @property
    def standings(self) -> list[BaselineComparison]:
        comparisons = [*self.on_validation.values(), *self.on_test.values()]
        return [x.standing for x in comparisons if x.standing is not None]


class FinalScorer:
    """Scores the finished tasks. `between_batches` may raise on all ranks, to break off."""

    def __init__(
        self,
        plan: RunPlan,
        data: RunData,
        validator: Validator,
        tasks: Mapping[str, StoredTask],
        between_batches: Callable[[], None],
    ) -> None:
        self._plan, self._data, self._validator, self._finished = plan, data, validator, tasks
        self._tasks, self._scorer = dict(validator.tasks), validator.scorer
        self._prompts: dict[str, Mapping[str, Tensor]] = {}
        self.use_arrays_of(tasks)
        self._between_batches = between_batches
        self._validated: dict[str, list[Scored]] = {}
        """The tasks whose every validation row has been scored already."""

    def use_arrays_of(self, tasks: Mapping[str, StoredTask]) -> None:
        """Scores these tasks with their arrays from now on."""
        parts_of = self._validator.parts_of
        self._prompts |= {name: parts_of(x.prompt) for name, x in tasks.items() if x.arrays}

    def calibrated(self) -> dict[str, StoredTask]:
        """Returns the finished tasks, with a temperature for the choices of each that has some."""
        finished = dict(self._finished)
        for name in self._prompts:
            task, rows = self._tasks[name], self._data.validation.of(name)
            if not (rows and task.choices and OBJECTIVES[task.objective].picks_one_choice):
                continue
            scored = self._score(spread(rows, _MOST_ROWS), task)
            temperature = fitted_temperature(turns_of(scored))
            self._tasks[name] = replace(task, choice_temperature=temperature)
            spec = replace(finished[name].spec, choice_temperature=temperature)
            finished[name] = replace(finished[name], spec=spec)
            if len(scored) == len(rows) == len(turns_of(scored)):
                self._validated[name] = [with_temperature(x, temperature) for x in scored]
        return finished

    def scores(self) -> FinalScores:
        """Returns the scores on the test rows, and beside baselines."""
        tested = self._score(self._data.test, *self._tasks.values())
        tested_by_task = grouped(tested, lambda example: example.row.task)
        on_validation, on_test, distilled = {}, {}, dict[str, Distilled]()
        report_rows = self._plan.output.report_rows
        for name, task in self._tasks.items() if report_rows else ():
            if sample := spread(self._data.validation.of(name), report_rows):
                scored = spread(self._validated.get(name, []), report_rows)
                scored = scored or self._score(sample, task)
                on_validation[name] = self._compare("validation", scored)
                distilled |= distilled_by_task("validation", scored)
            if scored := spread(tested_by_task[name], max(report_rows, _MOST_ROWS)):
                on_test[name] = self._compare("test", scored)
        distilled |= distilled_by_task("test", tested)
        report = self._scorer.full_report(tested) if tested else None
        return FinalScores(report, on_validation, on_test, distilled)

    def _score(self, examples: Sequence[Example], *decoded: TaskSpec) -> list[Scored]:
        return self._validator.score(examples, self._prompts, decoded, self._between_batches)

    def _compare(self, split: str, scored: list[Scored]) -> Comparison:
        task, examples = self._tasks[scored[0].example.row.task], [x.example for x in scored]
        if OBJECTIVES[task.objective].learns_from_feedback:
            return self._compare_with_start(split, task, scored)
        validator, scorer = self._validator, self._scorer
        held, after = self._held_to_choices(task, scored), validator.summary(scored)
        untuned, before = [], after
        if self._prompts:
            bare = validator.without_prompt(held, examples)
            untuned = validator.score(bare, {}, [held], self._between_batches)
            before = validator.summary(untuned) if untuned else {}
        if any(one.prediction is None for one in scored):
            return Comparison(before, after, [], None)
        wrong = [one for one in turns_of(scored) if not scorer.is_right(one, self._plan.tokenizer)]
        seen = self._seen(split, task, len(scored))
        parent = self._by_the_parent(task, examples)
        if len(turns_of(parent)) != len(turns_of(scored)):  # it has learned other turns
            parent = []
        result = standing(
            scorer, split, scored, untuned, parent, is_held=bool(held.choices), seen=seen
        )
        changes = regressions(scorer, result.metric, scored, parent) if parent else None
        return Comparison(before, after, wrong, result, scorer.calibration(scored), changes)

    def _compare_with_start(self, split: str, task: TaskSpec, scored: list[Scored]) -> Comparison:
        validator = self._validator
        start = Start.of(task, self._plan.prompts.stored_starts.get(task.name))
        examples = [replace(x.example, row=start.row(x.example.row)) for x in scored]
        parts = {task.name: validator.parts_of(start.prompt)} if start.prompt else {}
        earlier = validator.score(examples, parts, [start.task], self._between_batches)
        seen = self._seen(split, task, len(scored))
        labelled = (x for x in scored if task.choices and x.prediction is not None)
        return Comparison(
            validator.summary(earlier),
            validator.summary(scored),
            [x for x in labelled if not self._scorer.is_right(x, self._plan.tokenizer)],
            standing_to_start(split, scored, earlier, start.title, seen=seen),
            self._scorer.calibration(scored),
            samples=spread(list(zip(earlier, scored, strict=True)), _SAMPLES),
        )

    def _seen(self, split: str, task: TaskSpec, scored: int) -> int:
        """Returns how many of a split's scored rows have the input of a training row."""
        rows = getattr(self._data, split).of(task.name)
        is_seen = np.isin(rows.column("input_hash"), self._data.training.column("input_hash"))
        return int(sum(spread(is_seen.tolist(), scored)))

    def _by_the_parent(self, task: TaskSpec, examples: list[Example]) -> list[Scored]:
        """Returns the rows as answered by the stored task that this one continues, if any."""
        parent = self._plan.prompts.stored_starts.get(task.name)
        if parent is None or (parent.spec.name, parent.spec.objective) != (
            task.name,
            task.objective,
        ):
            return []
        spec, prompt, objective = parent.spec, parent.prompt, OBJECTIVES[task.objective]
        if objective.has_head:  # a row of a new label needs a class to have a loss
            hidden_size = self._plan.backbone.architecture.hidden_size
            prompt |= objective.initial_modules(task, hidden_size, (spec, prompt))
            prompt[HEAD_BIAS][[x not in spec.choices for x in task.choices]] = _NEVER_CHOSEN
            spec = replace(spec, choices=task.choices)
        rows = self._validator.encoded_for(spec, examples, "by its parent")
        parts = {task.name: self._validator.parts_of(prompt)}
        return self._validator.score(rows, parts, [spec], self._between_batches)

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
