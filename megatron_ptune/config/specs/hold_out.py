"""The rule by which a share of a task's rows was held out."""

from typing import NamedTuple


class HoldOut(NamedTuple):
    """It tells of any later row whether it was held out, and holds nothing of a row's own."""

    seed: int
    share: float
    below: int
    """A row is held out if the key that the seed makes of its input is lower."""
