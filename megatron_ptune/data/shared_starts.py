"""Families of rows: those whose common start is long enough that they should meet in a batch.

A run's order of rows follows from them, so a change to these rules would change a resumed run.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from megatron_ptune.data.examples import NO_TOKEN, Examples, Numbers
from megatron_ptune.data.rows import Row
from megatron_ptune.utils.prefixes import common_length, sorted_by_start
from megatron_ptune.utils.spreading import spread

_MIN_TOKENS = 16
_MIN_SHARE = 1 / 2
_ROWS_COMPARED = 256


class Family(NamedTuple):
    """Some rows, and the tokens that they all start with beyond those of their task."""

    rows: list[int]
    shared: int


def batch_families(rows: Sequence[Row]) -> list[Family]:
    """Returns a batch's rows by family. Most rows are alone in theirs."""
    families = []
    for task in dict.fromkeys(row.task for row in rows):
        numbers = np.array([number for number, row in enumerate(rows) if row.task == task])
        ids = [rows[number].decoder_ids for number in numbers]
        order, shared = map(np.array, sorted_by_start(ids))
        lengths, start = np.array([len(ids[place]) for place in order]), common_length(ids)
        for places in np.split(np.arange(len(ids)), _breaks(lengths, shared, start)):
            length = min(shared[places[1:]], default=start) - start
            families.append(Family(numbers[order[places]].tolist(), int(length)))
    return sorted(families)


def family_labels(examples: Examples, tasks: Iterable[str], size: int) -> Numbers | None:
    """Returns a number for each row, which is the same within a family; None if there is none.

    A family of more than `size` rows is divided further where some of them share still more.
    """
    labels, unused = np.arange(len(examples)), count(len(examples))
    lengths = examples.column("decoder_tokens").astype(np.int64)
    inputs = lengths - examples.column("answer_tokens")
    for task in tasks:
        (numbers,) = examples.is_of(task).nonzero()
        if len(numbers) < 2:
            continue
        sample = numbers[spread(range(len(numbers)), _ROWS_COMPARED)]
        start = common_length(list(examples.where(sample).decoder_block(0, lengths[sample].min())))
        numbers = numbers[lengths[numbers] >= start + _MIN_TOKENS]
        order, shared = _sorted_by_start(examples.where(numbers), start)
        numbers = numbers[order]
        # Several answers to one input teach much the same, so they are better spread out.
        shared[shared >= np.maximum(inputs[numbers], np.roll(inputs[numbers], 1))] = start
        for places in _nested_families(lengths[numbers], shared, start, size):
            labels[numbers[places]] = next(unused)
    return labels if (labels >= len(examples)).any() else None


def _nested_families(lengths: Numbers, shared: Numbers, start: int, size: int) -> Iterator[slice]:
    """Yields families among sorted rows. One that lies within another comes after it."""
    pending = [(slice(0, len(lengths)), start)]
    while pending:
        among, start = pending.pop()
        breaks = among.start + _breaks(lengths[among], shared[among], start)
        bounds = np.concatenate([[among.start], breaks, [among.stop]])
        for number in np.flatnonzero(np.diff(bounds) > 1):
            first, end = bounds[number : number + 2].tolist()
            yield slice(first, end)
            if end - first > size:
                pending.append((slice(first, end), int(shared[first + 1 : end].min())))


def _breaks(lengths: Numbers, shared: Numbers, start: int) -> Numbers:
    """Returns the sorted rows that have little beyond `start` in common with the one before."""
    own = np.minimum(lengths[1:], lengths[:-1]) - start
    return 1 + np.flatnonzero(shared[1:] - start < np.maximum(_MIN_TOKENS, _MIN_SHARE * own))


def _sorted_by_start(examples: Examples, start: int) -> tuple[Numbers, Numbers]:
    """Returns what `sorted_by_start` does, for rows that agree before `start`.

    It is a radix sort, which reads a row only as far as another has the same tokens.
    """
    order, shared = np.arange(len(examples)), np.full(len(examples), start)
    is_tied = order > 0  # with the row before
    while is_tied.any():
        (places,) = (is_tied | np.roll(is_tied, -1)).nonzero()
        block = examples.where(order[places]).decoder_block(start, _MIN_TOKENS)
        ties = np.cumsum(~is_tied[places], dtype=np.int32)
        keys = np.column_stack([ties, block]).astype(">i4")
        by_key = keys.view(f"S{keys.itemsize * keys.shape[1]}")[:, 0].argsort(kind="stable")
        order[places], block, later = order[places][by_key], block[by_key], places[1:]
        agree = (block[1:] == block[:-1]) & (block[1:] != NO_TOKEN) & is_tied[later, None]
        shared[later] += np.logical_and.accumulate(agree, axis=1).sum(axis=1)
        is_tied[later] = agree.all(axis=1)
        start += _MIN_TOKENS
    return order, shared
