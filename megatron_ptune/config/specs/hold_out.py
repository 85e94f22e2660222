"""The rule by which a share of a task's rows was held out."""

from typing import NamedTuple


class HoldOut(NamedTuple):
    """It tells of any later row whether it was held out, and holds nothing of a row's own."""

    task: str
    """The name that the task had, which is part of a row's key."""
    seed: int
    share: float
    below: int | None = None
    """A row is held out if its key is lower. None where an earlier release did not store that."""
    trained_files: tuple[str, ...] = ()
    """Files that had been trained on before the rule was made, and so make no validation rows."""
