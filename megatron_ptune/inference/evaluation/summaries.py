"""Loss and metrics of scored rows: overall, by task and by file."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.template import Template
from megatron_ptune.data.row_storage import Example
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.inference.evaluation.calibration import Calibration, calibration_of
from megatron_ptune.inference.evaluation.call_metrics import CALL_ACCURACY, call_metrics
from megatron_ptune.inference.evaluation.custom_metric import CUSTOM, MetricFunction, custom_measure
from megatron_ptune.inference.evaluation.feedback_scores import (
    FEEDBACK_METRICS,
    feedback_measure,
    feedback_scores,
)
from megatron_ptune.inference.evaluation.json_metrics import canonical_json
from megatron_ptune.inference.evaluation.measures import EVERY_ROW, Measure, Texts
from megatron_ptune.inference.evaluation.metrics import METRICS, ranking_metrics
from megatron_ptune.inference.evaluation.scoring import (
    Scored,
    count_truncated,
    grouped,
    mean_loss,
    turns_of,
)
from megatron_ptune.inference.evaluation.teacher_scores import sample_answers, teacher_scores
from megatron_ptune.tasks.answers import last_match
from megatron_ptune.tasks.objective import OBJECTIVES


class Scorer:
    """Computes the metrics of these tasks' rows. Each metric is over the rows whose task has it."""

    def __init__(self, tasks: Iterable[TaskSpec], custom: MetricFunction | None = None) -> None:
        self.tasks, self.custom = {task.name: task for task in tasks}, custom

    def full_report(self, scored: Sequence[Scored]) -> dict[str, Any]:
        """Return what `ptune evaluate` prints."""

        def summary(rows: Sequence[Scored]) -> dict[str, Any]:
            values = self._scores(rows, _all_metrics)
            scores: dict[str, Any] = feedback_scores(rows)
            scores |= {name: x for each in values.values() for name, x in each.items()}
            scores |= teacher_scores(rows, partial(self._scores, metrics_of=_all_metrics))
            if truncated := count_truncated(rows):
                scores["truncated"] = truncated
            if (calibration := self.calibration(rows)) is not None:
                scores["calibration"] = calibration.as_json()
            turns = {"turns": len(turns_of(rows))} if any(x.earlier for x in rows) else {}
            return {"rows": len(rows), **turns, "loss": mean_loss(rows), **scores}

        overall = summary(scored)

        def by(key: Callable[[Example], str]) -> dict[str, Any]:
            groups = grouped(scored, key)
            return {name: summary(x) if len(groups) > 1 else overall for name, x in groups.items()}

        report = overall | {"tasks": by(lambda x: x.row.task), "files": by(lambda x: x.file)}
        return report | ({"samples": samples} if (samples := sample_answers(scored)) else {})

    def validation_summary(self, scored: Sequence[Scored], tokenizer: Tokenizer) -> dict[str, Any]:
        """Return `val_loss`, `val_rows`, `val_accuracy` and the tasks' `validation_metrics`."""
        summary = {"val_loss": mean_loss(scored), "val_rows": len(scored)}
        if truncated := count_truncated(scored):
            summary["val_truncated"] = truncated
        summary |= {f"val_{name}": value for name, value in feedback_scores(scored).items()}
        # A preference's pass does not show whether decoding would give the chosen answer.
        measured = (x for x in scored if x.prediction is not None or not x.score.logprobs)
        answered = [one for one in measured if one.example.answer]
        if answered:
            rights = [self.is_right(one, tokenizer) for one in turns_of(answered)]
            unasked = (one for one in answered if one.prediction is None)
            rights += [is_exact for one in unasked for is_exact in one.score.earlier_exact]
            summary["val_accuracy"] = fmean(rights)
        for metric, values in sorted(self._scores(answered, validation_metrics).items()):
            if values and metric != "accuracy":
                summary[f"val_{metric}"] = next(iter(values.values()))
                summary |= {f"val_{k}": x for k, x in values.items() if not isinstance(x, dict)}
        distilled = teacher_scores(scored, partial(self._scores, metrics_of=validation_metrics))
        return summary | {f"val_{name}": value for name, value in distilled.items()}

    def calibration(self, scored: Sequence[Scored]) -> Calibration | None:
        """Return the rows' calibration, if they are all of one task that picks a choice."""
        task, *others = {one.example.row.task for one in scored}
        picks = OBJECTIVES[self.tasks[task].objective].picks_one_choice
        return calibration_of(turns_of(scored)) if picks and not others else None

    def measure(self, metric: str, scored: Sequence[Scored]) -> Measure:
        """Return a metric's measure over turns that all have a prediction."""
        if metric == CALL_ACCURACY:
            return call_metrics([one.calls for one in scored if one.calls is not None])
        if metric in FEEDBACK_METRICS.values():
            return feedback_measure(scored)
        if metric == "mrr":
            return ranking_metrics([one.score.rank or 0 for one in scored])
        if metric == CUSTOM and self.custom is not None:
            predictions = [one.prediction or "" for one in scored]
            return custom_measure(self.custom, predictions, [x.example for x in scored])
        return METRICS[metric](*zip(*map(self._compared, scored), strict=True))

    def measure_guesses(self, metric: str, guesses: Texts, scored: Sequence[Scored]) -> Measure:
        """Return the measure if these were the predictions, in the form of `right_answers`."""
        if metric == CUSTOM and self.custom is not None:
            return custom_measure(self.custom, guesses, [x.example for x in scored])
        return METRICS[metric](guesses, list(map(self.right_answers, scored)))

    def right_answers(self, scored: Scored) -> list[str]:
        """Return a row's answers as they are compared. The user's own metric gets them whole."""
        if self.custom is not None:
            return list(scored.example.answers)
        return self._compared(scored)[1]

    def is_right(self, scored: Scored, tokenizer: Tokenizer) -> bool:
        if scored.prediction is not None:
            prediction, answers = self._compared(scored)
            return prediction in answers
        # The right tokens are no right answer if the tokenizer cannot spell it.
        example = scored.example
        spelt = tokenizer.decode(example.row.decoder_ids[example.row.answer_start :].tolist())
        return bool(scored.score.exact) and (example.answer or "") in spelt

    def _compared(self, scored: Scored) -> tuple[str, list[str]]:
        template = self.tasks[scored.example.row.task].template
        answers = [compared_answer(answer, template) for answer in scored.example.answers]
        return compared_prediction(scored.prediction or "", template), answers

    def _scores(
        self, scored: Sequence[Scored], metrics_of: Callable[[TaskSpec], Sequence[str]]
    ) -> dict[str, dict[str, Any]]:
        """Return the scores of the rows that have a prediction, by metric."""
        custom = [CUSTOM] if self.custom else []
        metrics = {name: [*metrics_of(task), *custom] for name, task in self.tasks.items()}
        rows = defaultdict[str, list[Scored]](list)
        for one in (one for one in scored if one.prediction is not None):
            for metric in metrics[one.example.row.task]:
                rows[metric] += turns_of([one], metric)
        return {metric: self.measure(metric, each)(EVERY_ROW) for metric, each in rows.items()}


def _all_metrics(task: TaskSpec) -> tuple[str, ...]:
    return OBJECTIVES[task.objective].metrics_of(task)


def validation_metrics(task: TaskSpec) -> tuple[str, ...]:
    """Return a validation's metrics. Accuracy replaces one that the answers do not allow."""
    metric, possible = task.validation_metric, OBJECTIVES[task.objective].metrics_of(task)
    if task.template.answer_format == "json":
        return possible
    own = metric if metric is not None and metric in possible else "accuracy"
    return tuple(x for x in dict.fromkeys([own, CALL_ACCURACY]) if x == own or x in possible)


def compared_prediction(text: str, template: Template) -> str:
    """Return a prediction as it is compared. One that lacks the pattern gives no answer."""
    return _canonical(last_match(text, template) or "", template)


def compared_answer(text: str, template: Template) -> str:
    """Return an answer as it is compared. One that lacks the pattern is taken whole."""
    return _canonical(last_match(text, template) or text, template)


def _canonical(text: str, template: Template) -> str:
    return canonical_json(text) if template.answer_format == "json" else text
