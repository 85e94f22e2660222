"""A sample that needs no seed, and that a sorted file cannot bias."""

from collections.abc import Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def spread(items: Sequence[_Item], most: int) -> list[_Item]:
    """Returns at most that many of the items, at even steps from the first."""
    count = min(most, len(items))
    return [items[number * len(items) // count] for number in range(count)]
