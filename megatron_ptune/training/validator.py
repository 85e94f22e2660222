"""Scoring every validation row exactly once, overall and by task; and the test rows at the end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from megatron_ptune.backbones.stage import Stage
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.encoders import row_encoders
from megatron_ptune.data.examples import Example
from megatron_ptune.data.records import BadRowError
from megatron_ptune.evaluation.scoring import (
    Scored,
    full_report,
    grouped,
    mean_loss,
    measure,
    score_examples,
)
from megatron_ptune.inference.predictor import Predictor
from megatron_ptune.inference.requests import RequestMaker
from megatron_ptune.parallel.microbatches import calculator_restored
from megatron_ptune.planning.run_plan import Plan
from megatron_ptune.specs.prompt import Prompt, depths_of


@dataclass(frozen=True)
class Comparison:
    """Some validation rows of one task, without virtual tokens and with its prompt."""

    before: dict[str, Any]
    after: dict[str, Any]
    scored: list[Scored]


class Validator:
    """`between_batches` is called on all ranks together, and may raise to break off."""

    def __init__(self, plan: Plan, stage: Stage, between_batches: Callable[[], None]) -> None:
        self._plan, self._stage, self._between_batches = plan, stage, between_batches
        model = plan.config.model
        self._metrics = {t.taskname: t.validation_metric for t in model.new_templates}
        # Greedy exact match needs no decoding: it follows from the pass that gives the loss.
        self._decoded = [
            t.taskname for t in model.new_templates if t.validation_metric or t.choices
        ]

    def validate(self, prompts: Mapping[str, Prompt]) -> dict[str, Any]:
        """`val_loss`, `val_rows` and `val_<metric>`, and the same for each task under `tasks`."""
        scored = self._score(self._plan.validation, prompts, self._decoded)
        tasks = grouped(scored, lambda example: example.row.task)
        return self._summary(scored) | {"tasks": {t: self._summary(x) for t, x in tasks.items()}}

    def test(self, prompts: Mapping[str, Prompt]) -> dict[str, Any]:
        """What `ptune evaluate` reports."""
        scored = self._score(self._plan.test, prompts, list(self._metrics))
        return full_report(scored, self._plan.config.model.new_templates)

    def compare(self, prompts: Mapping[str, Prompt]) -> dict[str, Comparison]:
        plan, comparisons = self._plan, {}
        most = plan.config.exp_manager.report_rows
        for task in plan.config.model.new_templates if most else ():
            if own := plan.validation.of(task.taskname):
                count = min(most, len(own))
                sample = list(own.where(np.arange(count) * len(own) // count))
                scored = self._score(sample, prompts, [task.taskname])
                before = self._untuned(task, sample) if prompts else self._summary(scored)
                comparisons[task.taskname] = Comparison(before, self._summary(scored), scored)
        return comparisons

    def _untuned(self, task: TaskConfig, examples: list[Example]) -> dict[str, Any]:
        plan = self._plan
        if task.has_head or task.taskname in plan.frame_widths:
            return {}  # there is no answer without the trained module
        encoders = row_encoders(plan.config.model, plan.tokenizer, plan.backbone.architecture, {})
        try:
            bare = [
                replace(x, row=encoders[task.taskname].encode(x.with_answer(task.answer_field)))
                for x in examples
            ]
        except BadRowError:  # a row that has nothing but virtual tokens before its answer
            return {}
        return self._summary(self._score(bare, {}, self._decoded))

    def _score(
        self, examples: Sequence[Example], prompts: Mapping[str, Prompt], decoded: Sequence[str]
    ) -> list[Scored]:
        plan, model = self._plan, self._plan.config.model
        size, micro_rows = model.validation_global_batch_size, model.validation_micro_batch_size
        assert size is not None
        assert micro_rows is not None
        options = model.inference
        if options.seed is None:  # so that a resumed run samples what an unbroken one would
            options = options.model_copy(update={"seed": model.seed})
        with calculator_restored(self._stage.runtime.world):
            return score_examples(
                Predictor(model, self._stage, plan.tokenizer, prompts),
                examples,
                RequestMaker(model, options, plan.backbone, plan.tokenizer, depths_of(prompts)),
                options,
                batch_sizes=(size, micro_rows),
                generated_tasks=decoded,
                after_batch=lambda _: self._between_batches(),
            )

    def _summary(self, scored: Sequence[Scored]) -> dict[str, Any]:
        summary = {"val_loss": mean_loss(scored), "val_rows": len(scored)}
        if answered := [one for one in scored if one.example.answer]:
            summary["val_accuracy"] = fmean(map(self._is_right, answered))
        by_metric = grouped(answered, lambda example: self._metrics[example.row.task] or "accuracy")
        for metric in sorted(by_metric.keys() - {"accuracy"}):
            values = measure(metric, by_metric[metric])
            summary[f"val_{metric}"] = next(iter(values.values()))
            summary |= {f"val_{name}": value for name, value in values.items()}
        return summary

    def _is_right(self, scored: Scored) -> bool:
        example = scored.example
        if scored.prediction is not None:
            return scored.prediction == example.answer
        # The right tokens are no right answer if the tokenizer cannot spell it.
        spelt = self._plan.tokenizer.decode(example.row.text[example.row.answer_start :].tolist())
        return bool(scored.score.exact) and spelt.strip().startswith(example.answer or "")
