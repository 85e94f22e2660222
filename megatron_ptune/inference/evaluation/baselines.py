"""A tuned score beside what it has to beat: the majority answer, and the untuned backbone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from megatron_ptune.config.specs.label_sets import are_labels
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.inference.evaluation.call_metrics import CALL_ACCURACY, TurnCalls, call_metrics
from megatron_ptune.inference.evaluation.custom_metric import CUSTOM
from megatron_ptune.inference.evaluation.feedback_scores import feedback_measure
from megatron_ptune.inference.evaluation.intervals import Estimate, estimate, gain, score_of
from megatron_ptune.inference.evaluation.measures import EVERY_ROW, Measure
from megatron_ptune.inference.evaluation.scoring import Scored, count_truncated, turns_of
from megatron_ptune.inference.evaluation.summaries import Scorer
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.utils.errors import counted

_WORDS_IN_A_LABEL = 3
_ANSWERS_TRIED = 3
_ANSWER_SHOWN = 40
_ROWS_TO_RESAMPLE = 30


@dataclass(frozen=True)
class Baseline:
    """A score that a tuned prompt has to beat."""

    name: str
    score: float
    gain: Estimate
    """The tuned prompt's gain over it."""


@dataclass(frozen=True)
class BaselineComparison:
    """One task's tuned score beside its baselines, on some rows of one split."""

    task: str
    split: str
    rows: int
    metric: str
    tuned: Estimate
    baselines: list[Baseline]
    seen: int = 0
    """How many of the rows have the input of a training row."""
    truncated: int = 0
    """How many were cut to fit."""
    turns: int | None = None
    """How many of the rows' turns were scored, if not one of each."""

    @property
    def extent(self) -> str:
        return counted_turns(self.turns, self.rows, f"{self.split} row")

    @property
    def verdict(self) -> str:
        """The sentences that should make a reader doubt the score, if any."""
        sentences = [self._against_baselines()]
        if self.seen:
            sentences.append(f"{self.seen:,} of these rows are in the training data too.")
        if self.truncated:
            sentences.append(f"{self.truncated:,} of these rows were cut to fit max_seq_length.")
        is_resampled = self.metric not in ("accuracy", CALL_ACCURACY)
        if is_resampled and self.rows < _ROWS_TO_RESAMPLE:
            sentences.append("On so few rows, the interval is too narrow.")
        return " ".join(filter(None, sentences))

    def _against_baselines(self) -> str:
        unbeaten = [x.name for x in self.baselines if x.gain.value <= 0]
        unclear = [x.name for x in self.baselines if x.gain.low <= 0]
        if len(unbeaten) == len(self.baselines) == 2:
            return "Tuning beat neither."
        if unbeaten:
            return f"Tuning did not beat {' or '.join(unbeaten)}."
        return f"The gain over {' and '.join(unclear)} could be chance." if unclear else ""

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"verdict": self.verdict}

    def __str__(self) -> str:
        against = " and ".join(
            f"{shown(self.metric, x.score)} for {x.name}" for x in self.baselines
        )
        return (
            f"{self.task}: {self.metric} {with_interval(self.metric, self.tuned)} on "
            f"{self.extent}{against and ', against '}{against}. "
            f"{self.verdict}"
        ).rstrip()


def standing(
    scorer: Scorer,
    split: str,
    tuned: Sequence[Scored],
    untuned: Sequence[Scored],
    parent: Sequence[Scored],
    *,
    is_held: bool,
    seen: int,
) -> BaselineComparison:
    """Return a task's tuned score beside the majority answer, the untuned backbone and its parent.

    Those two have the same rows, or none. With `is_held`, the backbone chose among the labels.
    """
    task = scorer.tasks[tuned[0].example.row.task]
    metric = main_metric(scorer, task, tuned)
    turns = turns_of(tuned, metric)
    others = {} if metric == "mrr" else dict([_majority(scorer, metric, turns)])
    if untuned:
        name = "the untuned model held to the choices" if is_held else "the untuned model"
        others[name] = scorer.measure(metric, turns_of(untuned, metric))
    if parent:
        others["the parent"] = scorer.measure(metric, turns_of(parent, metric))
    ours, count = scorer.measure(metric, turns), len(turns)
    return BaselineComparison(
        task.name,
        split,
        len(tuned),
        metric,
        estimate(ours, count),
        [Baseline(name, score_of(x), gain(ours, x, count)) for name, x in others.items()],
        seen,
        count_truncated(tuned),
        turns=None if count == len(tuned) else count,
    )


def standing_to_start(
    split: str, tuned: Sequence[Scored], start: Sequence[Scored], title: str, *, seen: int
) -> BaselineComparison:
    """Return the score of a task that has learned from feedback, beside that of its start."""
    ours, theirs, count = feedback_measure(tuned), feedback_measure(start), len(tuned)
    return BaselineComparison(
        tuned[0].example.row.task,
        split,
        count,
        next(iter(ours(EVERY_ROW))),
        estimate(ours, count),
        [Baseline(title, score_of(theirs), gain(ours, theirs, count))],
        seen,
        count_truncated(tuned),
    )


def counted_turns(turns: int | None, rows: int, row: str = "row") -> str:
    """Return what a score is over, as in "5 turns of 2 rows"."""
    return ("" if turns is None else f"{counted(turns, 'turn')} of ") + counted(rows, row)


def _majority(scorer: Scorer, metric: str, scored: Sequence[Scored]) -> tuple[str, Measure]:
    """Return the best of these very rows' commonest answers. The training rows' could be weaker."""
    if metric == CALL_ACCURACY:
        return "never calling", call_metrics([TurnCalls(x.calls.due) for x in scored if x.calls])
    answers, labels = list(map(scorer.right_answers, scored)), scored[0].example.row.labels
    if labels is not None and labels.word_positions:
        tags = [right[0].split() for right in answers]
        ((tag, _),) = Counter(tag for row in tags for tag in row).most_common(1)
        guesses = {tag: [" ".join([tag] * len(row)) for row in tags]}
    else:
        commonest = Counter(x for right in answers for x in right).most_common(_ANSWERS_TRIED)
        guesses = {answer: [answer] * len(scored) for answer, _ in commonest}
    measures = {x: scorer.measure_guesses(metric, guesses[x], scored) for x in guesses}
    best = max(measures, key=lambda answer: score_of(measures[answer]))
    quoted = repr(best if len(best) <= _ANSWER_SHOWN else f"{best[:_ANSWER_SHOWN]}…")
    return f"the majority answer ({quoted})", measures[best]


def main_metric(scorer: Scorer, task: TaskSpec, scored: Sequence[Scored]) -> str:
    """Return the task's own metric, or else the one that suits its answers."""
    turns, with_tools = turns_of(scored), turns_of(scored, CALL_ACCURACY)
    answers, template = [one.example.answer or "" for one in turns], task.template
    metric, possible = task.validation_metric, OBJECTIVES[task.objective].metrics_of(task)
    if scorer.custom is not None:
        return CUSTOM
    if metric is not None and metric in possible and scorer.measure(metric, turns)(slice(1)):
        return metric
    has_calls = CALL_ACCURACY in possible and any(x.calls and x.calls.due for x in with_tools)
    if has_calls and 2 * len(with_tools) >= len(turns):
        return CALL_ACCURACY
    if template.answer_format == "json":
        return "label_f1" if answers[0].startswith("[") else "accuracy"
    is_short = all(len(answer.split()) <= _WORDS_IN_A_LABEL for answer in answers)
    is_exact = task.choices or is_short or are_labels(len(set(answers)), len(answers))
    return "accuracy" if is_exact or template.answer_pattern else "token_f1"


def shown(metric: str, value: float, sign: str = "") -> str:
    """Return a metric's value as text: accuracies as percentages, others with three decimals."""
    return f"{value:{sign}.1%}" if metric.endswith("accuracy") else f"{value:{sign}.3f}"


def with_interval(metric: str, score: Estimate, sign: str = "") -> str:
    """Return a score and its 95% interval as text."""
    value, low, high = (shown(metric, x, sign) for x in (score.value, score.low, score.high))
    return f"{value} (95% interval {low} to {high})"
