"""Loss and metrics of scored rows: overall, by task and by file."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from megatron_ptune.data.row_storage import Example
from megatron_ptune.evaluation.metrics import METRICS, ranking_metrics
from megatron_ptune.evaluation.scoring import Scored
from megatron_ptune.objectives.objective import OBJECTIVES
from megatron_ptune.specs.task_spec import TaskSpec
from megatron_ptune.tokenization.tokenizer import Tokenizer


def full_report(scored: Sequence[Scored], tasks: Iterable[TaskSpec]) -> dict[str, Any]:
    """What `ptune evaluate` prints. Each metric is over the rows whose objective has it."""
    metrics_of = {task.name: OBJECTIVES[task.objective].metrics_of(task) for task in tasks}
    metrics = dict.fromkeys(metric for each in metrics_of.values() for metric in each)

    def summary(rows: Sequence[Scored]) -> dict[str, Any]:
        values: dict[str, Any] = {"rows": len(rows), "loss": _mean_loss(rows)}
        for metric in metrics:
            values |= _measure(
                metric, [x for x in rows if metric in metrics_of[x.example.row.task]]
            )
        return values

    overall = summary(scored)

    def by(key: Callable[[Example], str]) -> dict[str, Any]:
        groups = grouped(scored, key)
        return {
            name: summary(rows) if len(groups) > 1 else overall for name, rows in groups.items()
        }

    return overall | {"tasks": by(lambda x: x.row.task), "files": by(lambda x: x.file)}


def validation_summary(
    scored: Sequence[Scored], tasks: Mapping[str, TaskSpec], tokenizer: Tokenizer
) -> dict[str, Any]:
    """`val_loss`, `val_rows`, `val_accuracy`, and each task's `validation_metric`."""
    summary = {"val_loss": _mean_loss(scored), "val_rows": len(scored)}
    answered = [one for one in scored if one.example.answer]
    if answered:
        summary["val_accuracy"] = fmean(_is_right(one, tokenizer) for one in answered)
    metric_of = {name: validation_metric(task) for name, task in tasks.items()}
    by_metric = grouped(answered, lambda x: metric_of[x.row.task])
    for metric in sorted(by_metric.keys() - {"accuracy"}):
        values = _measure(metric, by_metric[metric])
        summary[f"val_{metric}"] = next(iter(values.values()))
        summary |= {f"val_{name}": value for name, value in values.items()}
    return summary


def validation_metric(task: TaskSpec) -> str:
    """Accuracy stands in for one that the task's answers do not allow."""
    metric, possible = task.validation_metric, OBJECTIVES[task.objective].metrics_of(task)
    return metric if metric is not None and metric in possible else "accuracy"


def grouped(scored: Sequence[Scored], key: Callable[[Example], str]) -> dict[str, list[Scored]]:
    groups = defaultdict(list)
    for one in scored:
        groups[key(one.example)].append(one)
    return groups


def _mean_loss(scored: Sequence[Scored]) -> float:
    return sum(x.score.loss for x in scored) / sum(x.score.targets for x in scored)


def _measure(metric: str, scored: Sequence[Scored]) -> dict[str, float]:
    """The metric over those rows that have a prediction; nothing if none has."""
    if metric == "mrr":
        ranks = [x.score.rank for x in scored if x.score.rank]
        return ranking_metrics(ranks) if ranks else {}
    pairs = [(x.prediction, x.example.answer or "") for x in scored if x.prediction is not None]
    return METRICS[metric](*zip(*pairs, strict=True)) if pairs else {}


def _is_right(scored: Scored, tokenizer: Tokenizer) -> bool:
    example = scored.example
    if scored.prediction is not None:
        return scored.prediction == example.answer
    # The right tokens are no right answer if the tokenizer cannot spell it.
    spelt = tokenizer.decode(example.row.text[example.row.answer_start :].tolist())
    return bool(scored.score.exact) and (example.answer or "") in spelt
