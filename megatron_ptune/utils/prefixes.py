"""What several arrays, or two texts, start with."""

import os.path
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray


def common_length(sequences: Sequence[NDArray[Any]]) -> int:
    """Returns how many entries all the sequences start with."""
    shortest = min(map(len, sequences))
    starts = np.stack([sequence[:shortest] for sequence in sequences])
    differs = np.flatnonzero((starts != starts[0]).any(axis=0))
    return int(differs[0]) if len(differs) else shortest


def sorted_by_start(sequences: Sequence[NDArray[Any]]) -> tuple[list[int], list[int]]:
    """Returns an order in which like starts meet, and what each shares with the one before it."""
    order = sorted(range(len(sequences)), key=lambda number: sequences[number].tobytes())
    pairs = pairwise(sequences[number] for number in order)
    return order, [0, *map(common_length, pairs)][: len(order)]


def common_start(first: str, second: str) -> str:
    """Returns the text that both start with."""
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are no paths)


def start_of_any(text: str, endings: Iterable[str]) -> int:
    """Returns where the text's end may be the start of one of the endings, or else its length."""
    starts = (
        start
        for ending in endings
        for start in range(max(0, len(text) - len(ending)), len(text))
        if ending.startswith(text[start:])
    )
    return min(starts, default=len(text))
