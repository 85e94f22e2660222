"""How far a task's probabilities can be trusted, and the temperature that makes them fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.inference.evaluation.scoring import Scored

_FEWEST_ROWS = 30
_TEMPERATURES = np.geomspace(1 / 8, 8, 169)
# A prior on the temperature's logarithm. Rows that are all right would otherwise take it to zero.
_PRIOR_WIDTH = 0.5
_BINS = 10
_ROUNDING = 1e-6
_WANTED_PRECISIONS = (0.8, 0.9, 0.95, 0.98, 0.99)


class Cutoff(NamedTuple):
    """Acting only on the rows whose answer has at least some probability."""

    threshold: float
    coverage: float
    """The share of all rows that have it."""
    precision: float
    """The accuracy on those."""


class LabelScores(NamedTuple):
    """A label's precision, which is None if it is never predicted, and its recall."""

    precision: float | None
    recall: float | None
    rows: int


@dataclass(frozen=True)
class Calibration:
    """The probabilities of one task's answers on some rows, beside whether they were right."""

    error: float
    """The mean distance between confidence and accuracy, over ten bins of confidence."""
    labels: Mapping[str, LabelScores]
    cutoffs: Sequence[Cutoff]
    """For each threshold that there is, from the highest."""

    @property
    def thresholds(self) -> dict[float, Cutoff | None]:
        """For some wanted precisions, the cutoff that reaches it on the most rows."""
        widest_first = self.cutoffs[::-1]
        return {
            wanted: next((x for x in widest_first if x.precision >= wanted), None)
            for wanted in _WANTED_PRECISIONS
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "error": self.error,
            "labels": {label: x._asdict() for label, x in self.labels.items()},
            "thresholds": {str(key): x and x._asdict() for key, x in self.thresholds.items()},
        }


def calibration_of(scored: Sequence[Scored]) -> Calibration | None:
    """Returns the calibration of one task's rows, or None if they have no probabilities."""
    rows = [x for x in scored if x.probabilities]
    if not rows:
        return None
    confidences = np.array([max((x.probabilities or {}).values()) for x in rows])
    rights = np.array([x.prediction in x.example.answers for x in rows])
    bins = np.minimum(confidences * _BINS, _BINS - 1).astype(int)
    error = np.abs(np.bincount(bins, confidences - rights)).sum() / len(rows)

    order = np.argsort(-confidences)
    ranked, hits = confidences[order], rights[order].cumsum()
    # A threshold between rows that only rounding parts would promise a precision that it lacks.
    (lasts,) = np.nonzero(-np.diff(ranked, append=-np.inf) > _ROUNDING)
    covered = lasts + 1
    table = np.stack([ranked[lasts], covered / len(rows), hits[lasts] / covered], axis=1)
    return Calibration(float(error), _by_label(rows), [Cutoff(*x) for x in table.tolist()])


def fitted_temperature(scored: Sequence[Scored]) -> float:
    """Returns the temperature under which the rows' right answers are likeliest."""
    rows = [x for x in scored if set(x.probabilities or ()).intersection(x.example.answers)]
    if len(rows) < _FEWEST_ROWS:
        return 1.0
    logits = _logarithms([list((x.probabilities or {}).values()) for x in rows])
    is_right = np.array([[c in x.example.answers for c in x.probabilities or ()] for x in rows])

    def cost(temperature: float) -> float:
        likelihoods = (_softmax(logits / temperature) * is_right).sum(axis=1)
        return float((np.log(temperature) / _PRIOR_WIDTH) ** 2 / 2 - _logarithms(likelihoods).sum())

    return round(float(min(_TEMPERATURES, key=cost)), 3)


def with_temperature(scored: Scored, temperature: float) -> Scored:
    """Returns a row with the probabilities that it would have had at a temperature."""
    if not scored.probabilities:
        return scored
    shares = _softmax(_logarithms(list(scored.probabilities.values())) / temperature)
    probabilities = dict(zip(scored.probabilities, shares.tolist(), strict=True))
    return replace(scored, probabilities=probabilities)


def _by_label(rows: Sequence[Scored]) -> dict[str, LabelScores]:
    predicted = np.array([x.prediction for x in rows], object)
    rights = np.array([x.prediction in x.example.answers for x in rows])
    true = np.where(rights, predicted, np.array([x.example.answer for x in rows], object))

    def share_right(among: NDArray[np.bool_]) -> float | None:
        return float(rights[among].mean()) if among.any() else None

    return {
        x: LabelScores(share_right(predicted == x), share_right(true == x), int((true == x).sum()))
        for x in sorted({*predicted, *true})
    }


def _logarithms(values: Any) -> NDArray[np.float64]:
    return np.asarray(np.log(np.maximum(values, np.finfo(np.float64).tiny)))


def _softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
