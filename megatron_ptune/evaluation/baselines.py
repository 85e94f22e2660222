"""A tuned score beside what it has to beat: the majority answer, and the untuned backbone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from megatron_ptune.evaluation.custom_metric import CUSTOM
from megatron_ptune.evaluation.intervals import Estimate, estimate, gain, score_of
from megatron_ptune.evaluation.scoring import Scored
from megatron_ptune.evaluation.summaries import Scorer
from megatron_ptune.objectives.objective import OBJECTIVES
from megatron_ptune.specs.task_spec import TaskSpec
from megatron_ptune.utils.errors import counted

_WORDS_IN_A_LABEL = 3
_ANSWER_SHOWN = 40


@dataclass(frozen=True)
class Baseline:
    name: str
    score: float
    gain: Estimate
    """Of the tuned prompt over it."""


@dataclass(frozen=True)
class Standing:
    """Of one task, on some rows of one split."""

    task: str
    split: str
    rows: int
    metric: str
    tuned: Estimate
    baselines: list[Baseline]

    @property
    def verdict(self) -> str:
        unbeaten = [x.name for x in self.baselines if x.gain.value <= 0]
        unclear = [x.name for x in self.baselines if x.gain.low <= 0]
        if len(unbeaten) > 1:
            return "Tuning beat neither."
        if unbeaten:
            return f"Tuning did not beat {unbeaten[0]}."
        return f"The gain over {' and '.join(unclear)} could be chance." if unclear else ""

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"verdict": self.verdict}

    def __str__(self) -> str:
        against = " and ".join(
            f"{shown(self.metric, x.score)} for {x.name}" for x in self.baselines
        )
        return (
            f"{self.task}: {self.metric} {with_interval(self.metric, self.tuned)} on "
            f"{counted(self.rows, f'{self.split} row')}{against and ', against '}{against}. "
            f"{self.verdict}"
        ).rstrip()


def standing(
    scorer: Scorer, split: str, tuned: Sequence[Scored], untuned: Sequence[Scored], *, is_held: bool
) -> Standing:
    """`untuned` is the same rows, or none. With `is_held`, it chose among the labels."""
    task = scorer.tasks[tuned[0].example.row.task]
    metric, others = main_metric(scorer, task, tuned), {}
    if metric != "mrr":
        # That of these very rows: the training rows' could make a weaker baseline.
        ((answer, _),) = Counter(one.example.answer or "" for one in tuned).most_common(1)
        quoted = repr(answer if len(answer) <= _ANSWER_SHOWN else f"{answer[:_ANSWER_SHOWN]}…")
        others[f"the majority answer ({quoted})"] = [replace(x, prediction=answer) for x in tuned]
    if untuned:
        others[f"the untuned model{' held to the choices' if is_held else ''}"] = list(untuned)
    ours, baselines = scorer.measure(metric, tuned), []
    for name, scored in others.items():
        theirs = scorer.measure(metric, scored)
        baselines.append(Baseline(name, score_of(theirs), gain(ours, theirs, len(tuned))))
    return Standing(task.name, split, len(tuned), metric, estimate(ours, len(tuned)), baselines)


def main_metric(scorer: Scorer, task: TaskSpec, scored: Sequence[Scored]) -> str:
    """The task's own, or else the one that suits its answers."""
    answers, template = [one.example.answer or "" for one in scored], task.template
    metric = task.validation_metric
    is_possible = metric in OBJECTIVES[task.objective].metrics_of(task)
    if scorer.custom is not None:
        return CUSTOM
    if metric is not None and is_possible and scorer.measure(metric, scored)(slice(1)):
        return metric
    if template.answer_format == "json":
        return "label_f1" if answers[0].startswith("[") else "accuracy"
    is_short = all(len(answer.split()) <= _WORDS_IN_A_LABEL for answer in answers)
    are_labels = task.choices or is_short or len(set(answers)) <= len(answers) // 2
    return "accuracy" if are_labels or template.answer_pattern else "token_f1"


def shown(metric: str, value: float, sign: str = "") -> str:
    return f"{value:{sign}.1%}" if metric.endswith("accuracy") else f"{value:{sign}.3f}"


def with_interval(metric: str, score: Estimate, sign: str = "") -> str:
    value, low, high = (shown(metric, x, sign) for x in (score.value, score.low, score.high))
    return f"{value} (95% interval {low} to {high})"
