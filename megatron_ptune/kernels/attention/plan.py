"""Who attends to whom, in a microbatch and in a step of decoding.

Keys that several rows start with are attended once, by all those rows' queries together. Each row
attends to the rest of its keys alone, and the two results merge exactly by their log-sum-exps.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ptune.utils.prefixes import common_length

Indices = NDArray[np.int64]

# A shorter prefix is cheaper to read for each sequence than to attend apart and merge.
SHORTEST_SHARED = 64


@dataclass(frozen=True)
class Segment:
    """Some queries, and consecutive keys of their row, by their places in the run or the cache."""

    queries: Indices
    positions: Indices
    """Each query's position, counted from the first of these keys."""
    keys: Indices
    global_keys: int = 0
    """How many of the first keys no window hides. They come before all of the queries."""

    def cut(self, start: int, end: int | None = None) -> "Segment":
        """The same queries, with a range of the keys."""
        global_keys = max(0, self.global_keys - start)
        return Segment(self.queries, self.positions - start, self.keys[start:end], global_keys)


class AttentionPlan:
    """The segments of a microbatch, divided into shared keys and each row's own.

    It is made from segments that have every query once, each with its row's keys from the first.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.device = device
        self.segments = [segment for segment in segments if len(segment.queries)]
        self.num_queries = sum(len(segment.queries) for segment in segments)
        self.own: list[Segment] = []
        """Every query is in one of these."""
        self.shared: list[Segment] = []
        """The keys that come before their queries' own."""
        by_first_key = defaultdict(list)
        for segment in self.segments:
            by_first_key[int(segment.keys[0])].append(segment)
        for group in by_first_key.values():
            self._add_group(group)

    @property
    def padding_key(self) -> Indices:
        """What a graph's padding attends to. The KV cache's spare slot has no settled value."""
        return self.segments[0].keys[:1]

    def _add_group(self, group: list[Segment]) -> None:
        if len(group) == 1:
            self.own += group
            return
        length = common_length([segment.keys for segment in group])
        # Those that end with the common keys, as the prefix itself does, have nothing to merge.
        within = [segment for segment in group if len(segment.keys) == length]
        beyond = [segment for segment in group if len(segment.keys) > length]
        if within:
            self.own.append(_joined(within, length))
        for shared, members in _branches(beyond, length):
            self.shared.append(_joined(members, shared))
            self.own += (segment.cut(shared) for segment in members)


class SharedKeys(NamedTuple):
    """Some queries, and the length of the prefix of slots that they all have."""

    queries: Indices
    length: int


@dataclass(frozen=True, eq=False)
class DecodePlan:
    """The slots of the KV cache that each decoding query attends to.

    Query i sees the first `lengths[i]` slots of `table[lines[i]]`, and is the last of them.
    """

    table: Indices
    device_table: Tensor
    lines: Indices
    lengths: Indices
    global_keys: Indices
    """How many of each one's first keys no window hides."""

    @property
    def device(self) -> torch.device:
        return self.device_table.device

    @property
    def num_queries(self) -> int:
        return len(self.lines)

    @property
    def is_one_sequence(self) -> bool:
        return not np.ptp(self.lines)

    @cached_property
    def shared(self) -> list[SharedKeys]:
        """The long prefixes that queries share.

        Sequences that have one slot in common have all the earlier ones in common too.
        """
        (long,) = np.nonzero(self.lengths > SHORTEST_SHARED)
        if len(long) < 2:
            return []
        marks = self.table[self.lines[long], SHORTEST_SHARED - 1]
        values, counts = np.unique(marks, return_counts=True)
        groups = (long[marks == value] for value in values[counts > 1])
        return [SharedKeys(queries, self._common_length(queries)) for queries in groups]

    @cached_property
    def shared_lengths(self) -> Indices:
        lengths = np.zeros_like(self.lengths)
        for queries, length in self.shared:
            lengths[queries] = length
        return lengths

    def as_segments(self) -> AttentionPlan:
        """The same plan as segments, for a kernel that has no paged form."""
        segments = []
        for queries in np.split(np.arange(self.num_queries), 1 + np.diff(self.lines).nonzero()[0]):
            lengths, first = self.lengths[queries], queries[0]
            keys = self.table[self.lines[first], : lengths.max()]
            segments.append(Segment(queries, lengths - 1, keys, self.global_keys[first]))
        return AttentionPlan(segments, self.device)

    def _common_length(self, queries: Indices) -> int:
        lines = self.lines[queries]

        def differ(position: int) -> bool:
            return bool(np.ptp(self.table[lines, position]))

        return bisect_left(range(self.lengths[queries].min() - 1), True, key=differ)


def _branches(segments: list[Segment], length: int) -> Iterator[tuple[int, list[Segment]]]:
    """Yields segments with how many keys they share, which for all of them is at least `length`.

    Those that branch off later share all their earlier keys, if that saves more than it costs to
    read the first ones again.
    """
    by_branch, rest = defaultdict(list), []
    for segment in segments:
        by_branch[segment.keys[: max(length, segment.positions[0])].tobytes()].append(segment)
    for members in by_branch.values():
        shared = min(members[0].positions[0], *(len(x.keys) - 1 for x in members))
        if (len(members) - 1) * (shared - length) > length + SHORTEST_SHARED:
            yield int(shared), members
        else:
            rest += members
    if rest:
        yield length, rest


def _joined(segments: list[Segment], num_keys: int) -> Segment:
    return Segment(
        np.concatenate([segment.queries for segment in segments]),
        np.concatenate([segment.positions for segment in segments]),
        segments[0].keys[:num_keys],
        segments[0].global_keys,
    )
