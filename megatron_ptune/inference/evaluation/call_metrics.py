"""Scores of tool calls. The order of a turn's calls, and of their arguments, does not count."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from megatron_ptune.inference.evaluation.json_metrics import canonical_json
from megatron_ptune.inference.evaluation.measures import Measure, Rows

CALL_ACCURACY = "call_accuracy"

Call = dict[str, Any]


class TurnCalls(NamedTuple):
    """The calls that were due in a turn, and those that the model made, each `in_order`."""

    due: Sequence[Call]
    made: Sequence[Call] = ()
    has_invalid: bool = False

    @property
    def was_tried(self) -> bool:
        return bool(self.made) or self.has_invalid

    @property
    def fault(self) -> str | None:
        """The first thing that is wrong, if any."""
        if self.was_tried != bool(self.due):
            return "no call was due" if self.was_tried else "no call"
        if self.has_invalid:
            return "invalid call"
        if _names(self.made) != _names(self.due):
            return "wrong function" if len(self.made) == len(self.due) else "wrong number of calls"
        is_same = list(map(_compared, self.made)) == list(map(_compared, self.due))
        return None if is_same else "wrong arguments"


def in_order(calls: Iterable[Call]) -> list[Call]:
    """Return a turn's calls in the order in which they are compared."""
    return sorted(calls, key=_compared)


def call_metrics(turns: Sequence[TurnCalls]) -> Measure:
    """Return the share of turns whose calls are right, and of those that pass each step to it."""
    columns = {  # whether each turn passes, and whether it counts
        CALL_ACCURACY: [(x.fault is None, True) for x in turns],
        "call_decision_accuracy": [(x.was_tried == bool(x.due), True) for x in turns],
        "function_accuracy": [(_names(x.made) == _names(x.due), bool(x.due)) for x in turns],
        "argument_accuracy": [(x.fault is None, bool(x.due)) for x in turns],
        "valid_calls": [(not x.has_invalid, x.was_tried) for x in turns],
    }
    tables = {name: np.array(column, bool).reshape(-1, 2) for name, column in columns.items()}

    def measure(rows: Rows) -> dict[str, float]:
        counted = {name: table[rows][table[rows][:, 1], 0] for name, table in tables.items()}
        return {name: float(passes.mean()) for name, passes in counted.items() if len(passes)}

    return measure


def _names(calls: Sequence[Call]) -> list[str]:
    return [call["function"]["name"] for call in calls]


def _compared(call: Call) -> tuple[str, str]:
    return call["function"]["name"], canonical_json(json.dumps(call["function"]["arguments"]))
