"""A metric that is the user's own function. A config or a call names it, and never an archive."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial

from megatron_ptune.data.row_storage import Example
from megatron_ptune.inference.evaluation.measures import Measure, Texts, means
from megatron_ptune.utils.errors import UserError

MetricFunction = Callable[..., float]
"""A function of a `prediction` and an `answer`, and optionally their `row`. Higher is better."""

CUSTOM = "custom"


def sees_rows(function: MetricFunction | None) -> bool:
    """Return whether a function has a parameter named `row`."""
    with suppress(TypeError, ValueError):  # a built-in one may have no signature
        return function is not None and "row" in inspect.signature(function).parameters
    return False


def custom_measure(
    function: MetricFunction, predictions: Texts, examples: Sequence[Example]
) -> Measure:
    """Return the mean of the user's function, with each row's best answer."""
    scores, takes_row = [], sees_rows(function)
    for prediction, example in zip(predictions, examples, strict=True):
        bound = partial(function, row=deepcopy(example.fields)) if takes_row else function
        scores.append(max(_called(bound, prediction, answer) for answer in example.answers))
    return means({CUSTOM: scores})


def _called(function: MetricFunction, prediction: str, answer: str) -> float:
    try:
        if not math.isfinite(value := function(prediction, answer)):
            raise ValueError(f"it gave {value}")
    except (Exception, SystemExit) as error:
        raise UserError(
            f"The metric function fails on the prediction {prediction[:80]!r} and the answer "
            f"{answer[:80]!r} ({error!r}). Make it give a number for any two texts."
        ) from error
    return float(value)
