"""Loss and metrics of labelled rows: overall, by task and by file."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.config.task import METRICS_OF, TaskConfig
from megatron_ptune.data.examples import Example
from megatron_ptune.evaluation.metrics import METRICS, ranking_metrics
from megatron_ptune.inference.predictor import Predictor
from megatron_ptune.inference.requests import RequestMaker
from megatron_ptune.objectives.base import RowScore


@dataclass(frozen=True)
class Scored:
    example: Example
    score: RowScore
    prediction: str | None


def score_examples(
    answerer: Predictor,
    examples: Sequence[Example],
    requests: RequestMaker,
    options: InferenceConfig,
    *,
    batch_sizes: tuple[int, int],
    generated_tasks: Collection[str],
    after_batch: Callable[[int], None],
) -> list[Scored]:
    """Each example's loss, and for `generated_tasks` its predicted answer.

    `batch_sizes` are global and micro. `after_batch` is told how many rows that batch had; each
    row is counted once for its loss and once for its prediction.
    """
    size, micro_rows = batch_sizes
    examples = list(examples)
    scores: list[RowScore] = []
    for start in range(0, len(examples), size):
        rows = [example.row for example in examples[start : start + size]]
        scores += answerer.score(rows, micro_rows)
        after_batch(len(rows))

    asked = [
        number
        for number, example in enumerate(examples)
        if example.row.has_answer and example.row.task in generated_tasks
    ]
    predictions = {}
    for number, generation in answerer.answer(
        asked, lambda n: requests.for_task(examples[n].record, examples[n].row.task), options
    ):
        predictions[number] = generation.text
        if len(predictions) % size == 0:
            after_batch(size)
    return [
        Scored(x, scores[n], predictions.get(n, scores[n].prediction))
        for n, x in enumerate(examples)
    ]


def mean_loss(scored: Sequence[Scored]) -> float:
    return sum(x.score.loss for x in scored) / sum(x.score.targets for x in scored)


def measure(metric: str, scored: Sequence[Scored]) -> dict[str, float]:
    """The metric over those rows that have a prediction; nothing if none has."""
    if metric == "mrr":
        ranks = [x.score.rank for x in scored if x.score.rank]
        return ranking_metrics(ranks) if ranks else {}
    pairs = [(x.prediction, x.example.answer or "") for x in scored if x.prediction is not None]
    return METRICS[metric](*zip(*pairs, strict=True)) if pairs else {}


def grouped(scored: Sequence[Scored], key: Callable[[Example], str]) -> dict[str, list[Scored]]:
    groups = defaultdict(list)
    for one in scored:
        groups[key(one.example)].append(one)
    return groups


def full_report(scored: Sequence[Scored], tasks: Sequence[TaskConfig]) -> dict[str, Any]:
    """Each metric is over the rows whose objective has it."""
    metrics_of = {task.taskname: METRICS_OF[task.objective] for task in tasks}

    def summary(own: Sequence[Scored]) -> dict[str, Any]:
        metrics: dict[str, float] = {}
        for metric in dict.fromkeys(metric for each in metrics_of.values() for metric in each):
            metrics |= measure(metric, [x for x in own if metric in metrics_of[x.example.row.task]])
        return {"rows": len(own), "loss": mean_loss(own), **metrics}

    overall = summary(scored)

    def by(key: Callable[[Example], str]) -> dict[str, Any]:
        groups = grouped(scored, key)
        return {name: summary(own) if len(groups) > 1 else overall for name, own in groups.items()}

    return overall | {"tasks": by(lambda x: x.row.task), "files": by(lambda x: x.file)}
