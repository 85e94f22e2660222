"""95% intervals of a score, and of the difference between two scores on the same rows.

They say how much a score depends on which rows were drawn, and nothing of another training seed.
Each of a conversation's turns counts as a row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from megatron_ptune.inference.evaluation.measures import EVERY_ROW, Measure, Rows

_Z = 1.959964
_RESAMPLES = 1000
_SHARES = frozenset({"accuracy", "call_accuracy"})


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


def score_of(measure: Measure, rows: Rows = EVERY_ROW) -> float:
    """Return a measure's main score on some rows."""
    return float(next(iter(measure(rows).values())))


def estimate(measure: Measure, rows: int) -> Estimate:
    """Return a measure's main score with its interval."""
    if _SHARES.isdisjoint(measure(EVERY_ROW)):
        return _bootstrap(lambda drawn: score_of(measure, drawn), rows)
    # Wilson's, since a bootstrap is sure of a score of 0 or 1 on any number of rows.
    share, weight = score_of(measure), _Z**2 / rows
    centre = (share + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return Estimate(share, max(0.0, centre - radius), min(1.0, centre + radius))


def gain(after: Measure, before: Measure, rows: int) -> Estimate:
    """Return the paired difference between two measures' main scores, with its interval."""
    if _SHARES.isdisjoint(after(EVERY_ROW)):
        return _bootstrap(lambda drawn: score_of(after, drawn) - score_of(before, drawn), rows)
    # Agresti and Min's for paired shares: half a row is added to each of the four outcomes.
    changes = row_gains(after, before, rows)
    won, lost, total = changes.count(1) + 0.5, changes.count(-1) + 0.5, rows + 2
    centre = (won - lost) / total
    radius = _Z * math.sqrt(won + lost - (won - lost) ** 2 / total) / total
    return Estimate(sum(changes) / rows, max(-1.0, centre - radius), min(1.0, centre + radius))


def row_gains(after: Measure, before: Measure, rows: int) -> list[float]:
    """Return the difference between two measures' main scores on each row alone."""
    alone = (slice(number, number + 1) for number in range(rows))
    return [score_of(after, row) - score_of(before, row) for row in alone]


def _bootstrap(score: Callable[[Rows], float], rows: int) -> Estimate:
    generator = np.random.default_rng(0)
    scores = [score(generator.integers(rows, size=rows)) for _ in range(_RESAMPLES)]
    low, high = np.quantile(scores, [0.025, 0.975]).tolist()
    return Estimate(score(EVERY_ROW), low, high)
