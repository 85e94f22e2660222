"""What a continued task does worse than its parent did."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_ptune.inference.evaluation.baselines import with_interval
from megatron_ptune.inference.evaluation.intervals import Estimate, gain, row_gains
from megatron_ptune.inference.evaluation.scoring import Scored, turns_of
from megatron_ptune.inference.evaluation.summaries import Scorer
from megatron_ptune.utils.errors import counted, first_few


@dataclass(frozen=True)
class Regressions:
    """A task's turns beside its parent's."""

    metric: str
    gain: Estimate
    better: int
    worse: list[tuple[Scored, Scored]]
    """Ours and the parent's, the greatest loss first."""
    labels: dict[str, int]
    """For each choice that has fewer right rows than before, how many fewer."""

    @property
    def summary(self) -> str:
        difference = with_interval(self.metric, self.gain, "+")
        labels = first_few([f"{label!r} ({-lost:+})" for label, lost in self.labels.items()])
        return (
            f"Against the parent: {difference}, with {counted(self.better, 'answer')} better and "
            f"{len(self.worse):,} worse.{labels and f' Fewer are right for {labels}.'}"
        )


def regressions(
    scorer: Scorer, metric: str, tuned: Sequence[Scored], parent: Sequence[Scored]
) -> Regressions:
    """Returns how a task's rows have changed since the parent answered the same ones."""
    ours, theirs = turns_of(tuned, metric), turns_of(parent, metric)
    after, before = scorer.measure(metric, ours), scorer.measure(metric, theirs)
    gains = row_gains(after, before, len(ours))
    worse = sorted((n for n, x in enumerate(gains) if x < 0), key=gains.__getitem__)
    lost = _right_labels(theirs) - _right_labels(ours)
    return Regressions(
        metric,
        gain(after, before, len(ours)),
        sum(x > 0 for x in gains),
        [(ours[number], theirs[number]) for number in worse],
        dict(lost.most_common()),
    )


def _right_labels(turns: Sequence[Scored]) -> Counter[str]:
    rights = (x for x in turns if x.probabilities and x.prediction in x.example.answers)
    return Counter(x.prediction or "" for x in rights)
