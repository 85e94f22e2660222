"""`ptune compare`: archives scored on the same rows, each against the first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from megatron_ptune.inference.evaluation.baselines import counted_turns, main_metric, with_interval
from megatron_ptune.inference.evaluation.custom_metric import CUSTOM
from megatron_ptune.inference.evaluation.feedback_scores import feedback_metric
from megatron_ptune.inference.evaluation.intervals import Estimate, estimate, gain, row_gains
from megatron_ptune.inference.evaluation.scoring import Scored, count_truncated, mean_loss, turns_of
from megatron_ptune.inference.evaluation.summaries import Scorer
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.tasks.objectives.reward import reward_name
from megatron_ptune.utils.errors import UserError, counted

_CHARACTERS_SHOWN = 60


@dataclass(frozen=True)
class Contender:
    """An archive with its scored rows."""

    name: str
    scorer: Scorer
    scored: Sequence[Scored]


@dataclass(frozen=True)
class ChangedRow:
    """A row for which an archive predicts otherwise than the first one."""

    row: str
    answer: str | None
    before: str | None
    after: str | None
    gain: float


@dataclass(frozen=True)
class Result:
    """One archive's scores on one task."""

    archive: str
    loss: float
    score: Estimate
    gain: Estimate | None
    """The gain over the first archive, which itself has none."""
    changed: list[ChangedRow]
    truncated: int
    """How many rows were cut to fit."""


@dataclass(frozen=True)
class TaskComparison:
    """The results of all archives on one task."""

    task: str
    rows: int
    metric: str
    results: list[Result]
    turns: int | None = None
    """How many of the rows' turns were scored, if not one of each."""

    def lines(self, rows_shown: int) -> Iterator[str]:
        yield f"{self.task}: {self.metric} on {counted_turns(self.turns, self.rows)}"
        for result in self.results:
            cut = f", with {counted(result.truncated, 'row')} cut" if result.truncated else ""
            yield f"  {result.archive}: {with_interval(self.metric, result.score)}{cut}"
        for result in self.results:
            if result.gain is None:
                continue
            changed, difference = result.changed, with_interval(self.metric, result.gain, "+")
            doubt = ", which could be chance" if result.gain.low <= 0 <= result.gain.high else ""
            yield f"\n{result.archive} against {self.results[0].archive}: {difference}{doubt}"
            better, worse = sum(x.gain > 0 for x in changed), sum(x.gain < 0 for x in changed)
            many = counted(len(changed), "row" if self.turns is None else "turn")
            yield f"{many} changed: {better:,} better, {worse:,} worse"
            for row in changed[:rows_shown]:
                texts = (
                    repr((x or "")[:_CHARACTERS_SHOWN]) for x in (row.before, row.after, row.answer)
                )
                yield "  {}: {} -> {}; the answer is {}".format(row.row, *texts)
            if len(changed) > rows_shown:
                yield f"  ... and {len(changed) - rows_shown:,} more, which --json lists."


def compare_tasks(contenders: Sequence[Contender]) -> list[TaskComparison]:
    """Return a comparison for each of the first archive's tasks, by that task's metric."""
    first, comparisons = contenders[0], []
    for task in dict.fromkeys(one.example.row.task for one in first.scored):
        numbers = [n for n, one in enumerate(first.scored) if one.example.row.task == task]
        is_custom = first.scorer.custom is not None
        metric = None if is_custom else _shared_feedback_metric(contenders, numbers)
        if metric is None:  # some rows may have no answers, and only the others can be compared
            numbers = [n for n in numbers if first.scored[n].example.answers] or numbers
        parts = [replace(x, scored=[x.scored[n] for n in numbers]) for x in contenders]
        if metric is None:
            metric = main_metric(first.scorer, first.scorer.tasks[task], parts[0].scored)
            for part in parts:
                _check_measurable(part, metric)
        turns = _common_turns(parts, metric)
        pairs = zip(parts, turns, strict=True)
        results = [_result(*pair, turns[0], first.scorer, metric) for pair in pairs]
        count = None if len(turns[0]) == len(numbers) else len(turns[0])
        comparisons.append(TaskComparison(task, len(numbers), metric, results, count))
    return comparisons


def _shared_feedback_metric(contenders: Sequence[Contender], numbers: list[int]) -> str | None:
    """Return the score of feedback that means the same for all, on these rows of one task."""
    metric = feedback_metric([x.scored[n] for x in contenders for n in numbers])
    tasks = (x.scorer.tasks[x.scored[numbers[0]].example.row.task] for x in contenders)
    return None if metric == "reward" and len({*map(reward_name, tasks)}) > 1 else metric


def _common_turns(contenders: Sequence[Contender], metric: str) -> list[list[Scored]]:
    """Return each one's turns that all have answered. Some may learn only a row's last turn."""
    turns = [turns_of(x.scored, metric) for x in contenders]
    common = set.intersection(*({x.example.row.origin for x in each} for each in turns))
    return [[x for x in each if x.example.row.origin in common] for each in turns]


def _result(
    contender: Contender, turns: list[Scored], before: list[Scored], scorer: Scorer, metric: str
) -> Result:
    """`before` and `scorer` are the first archive's."""
    ours, theirs = contender.scorer.measure(metric, turns), scorer.measure(metric, before)
    changed = [
        ChangedRow(new.example.row.origin, new.example.answer, _written(old), _written(new), x)
        for old, new, x in zip(before, turns, row_gains(ours, theirs, len(turns)), strict=True)
        if _has_changed(old, new)
    ]
    changed.sort(key=lambda row: -abs(row.gain))
    score = estimate(ours, len(turns))
    difference = None if turns is before else gain(ours, theirs, len(turns))
    loss, truncated = mean_loss(contender.scored), count_truncated(contender.scored)
    return Result(contender.name, loss, score, difference, changed, truncated)


def _has_changed(old: Scored, new: Scored) -> bool:
    """Return whether the prediction changed, other than in how it spells the right label."""
    are_right = all(one.prediction in one.example.answers for one in (old, new))
    return _written(old) != _written(new) and not are_right


def _written(scored: Scored) -> str | None:
    return scored.sample if scored.prediction is None else scored.prediction


def _check_measurable(contender: Contender, metric: str) -> None:
    has_turns = bool(turns_of(contender.scored, metric))
    for one in contender.scored:
        objective = OBJECTIVES[contender.scorer.tasks[one.example.row.task].objective]
        if one.prediction is None or metric not in (*objective.metrics, CUSTOM) or not has_turns:
            raise UserError(
                f"{contender.name} gives no {metric} for {one.example.row.origin}. Compare tasks "
                "that answer the same question, or their losses with `ptune evaluate`."
            )
