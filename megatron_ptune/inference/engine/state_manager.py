"""Which recurrent states the running sequences have, and which cached prefixes.

A prefix can be resumed only from a state, and one is as large as a thousand tokens' keys and
values. So a *snapshot* is taken only where an input parts from an earlier one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from megatron_ptune.inference.engine.prefix_cache import Prefix
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.model.batching.state_cache import StateCache

_MAX_SNAPSHOTS = 64
_SNAPSHOTS_EXPECTED = 4  # for each running sequence


@dataclass
class SequenceStates:
    """The slots of the state cache that one sequence reads and writes."""

    slots: list[int]
    """One for each of its branches. A prefill writes the first."""
    branch: Prefix
    """The longest cached prefix, which it computes again from the last snapshot on."""
    resumed: int | None
    """The slot that its next chunk starts from; None for the prompt's own state."""
    kept: dict[int, int] = field(default_factory=dict)
    """The slots which that chunk writes, each with the length at which it does."""


class StateManager:
    """The allocator of recurrent states, for running sequences and for snapshots of prefixes."""

    def __init__(self, size: int) -> None:
        self.cache = StateCache(size)
        self._max_snapshots = min(_MAX_SNAPSHOTS, size // 2)
        self._snapshots: dict[Prefix, int] = {}
        """The least recently used first."""

    @property
    def max_branches(self) -> int:
        """The slots that no snapshot can take."""
        return self.cache.size - self._max_snapshots

    def make_room(self, sequences: int) -> None:
        """Grows once for that many running sequences, and the snapshots that they may leave."""
        self.cache.grow(sequences + min(self._max_snapshots, _SNAPSHOTS_EXPECTED * sequences))

    def admit(self, prefix: Prefix, branches: int) -> tuple[SequenceStates, int] | None:
        """Returns a new sequence's states and the position to compute from; None if full."""
        while self.cache.slots_in_use + branches > self.cache.size:
            if not self._drop_oldest():
                return None
        start = next(x for x in prefix.lineage() if x in self._snapshots or x.parent is None)
        if start in self._snapshots:
            self._snapshots[start] = self._snapshots.pop(start)
        slots = [self.cache.allocate() for _ in range(branches)]
        states = SequenceStates(slots, prefix, self._snapshots.get(start))
        return states, len(start.all_slots())

    def plan_chunk(self, states: SequenceStates, start: int, end: int) -> None:
        if states.kept:
            states.resumed = states.slots[0]
        states.kept = {states.slots[0]: end}
        branch, length = states.branch, len(states.branch.all_slots())
        if start < length <= end and branch not in self._snapshots and self._has_room():
            slot = self._snapshots[branch] = self.cache.allocate()
            states.kept[slot] = length

    def fork(self, moves: Sequence[tuple[int, int]], device: torch.device) -> None:
        """Gives each branch its parent's state. A move is the parent's slot, and then its own."""
        if changes := [(source, target) for source, target in moves if source != target]:
            self.cache.copy(*to_device(np.array(changes).T.copy(), device))

    def drop(self, prefix: Prefix) -> None:
        if prefix in self._snapshots:
            self.cache.free(self._snapshots.pop(prefix))

    def drop_task(self, task: str | None) -> None:
        for prefix in [prefix for prefix in self._snapshots if prefix.task == task]:
            self.drop(prefix)

    def _has_room(self) -> bool:
        has_room = len(self._snapshots) < self._max_snapshots and not self.cache.is_full
        return has_room or self._drop_oldest()

    def _drop_oldest(self) -> bool:
        """Drop the oldest snapshot whose prefix no sequence uses. Returns whether there was one."""
        oldest = next((prefix for prefix in self._snapshots if not prefix.users), None)
        if oldest is not None:
            self.drop(oldest)
        return oldest is not None
