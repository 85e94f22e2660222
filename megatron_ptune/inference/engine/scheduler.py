"""Which sequences take part in the next step: first come, first served."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Protocol

from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.inference.engine.sequences import SequenceState


class Memory(Protocol):
    """The cache, as the scheduler sees it."""

    def reserve(self, sequence: SequenceState, budget: int) -> int:
        """Make room for a sequence's next step. Returns its tokens, or 0 if there is no room.

        They are within the `budget` if its input can be taken in chunks.
        """

    def free(self, sequence: SequenceState) -> None:
        """Free a sequence's memory. If it goes on, it is computed again from its start."""


class Scheduler:
    """The queue and the running batch. The newest sequence is the first to be pre-empted."""

    def __init__(self, limits: EngineLimits, memory: Memory) -> None:
        self._limits, self._memory = limits, memory
        self.waiting = OrderedDict[Hashable, SequenceState]()
        self.running: dict[Hashable, SequenceState] = {}
        self.preemptions = 0

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def __contains__(self, request_id: Hashable) -> bool:
        return request_id in self.waiting or request_id in self.running

    def add(self, sequence: SequenceState) -> None:
        self.waiting[sequence.request_id] = sequence

    def remove(self, request_id: Hashable) -> SequenceState:
        queue = self.waiting if request_id in self.waiting else self.running
        return queue.pop(request_id)

    def schedule(self) -> list[SequenceState]:
        """Returns the running sequences, with as many waiting ones as there is room for."""
        budget, preemptions = self._limits.max_step_tokens, self.preemptions
        for sequence in list(self.running.values()):
            budget -= self._continue(sequence, max(1, budget))
        if self.preemptions == preemptions:
            self._admit(budget)
        return list(self.running.values())

    def _continue(self, sequence: SequenceState, budget: int) -> int:
        """Reserve its next step, pre-empting the newest sequences, and at last itself."""
        while sequence.request_id in self.running:
            if tokens := self._memory.reserve(sequence, budget):
                return tokens
            request_id, newest = self.running.popitem()
            self._memory.free(newest)
            self.add(newest)
            self.waiting.move_to_end(request_id, last=False)
            self.preemptions += 1
        return 0

    def _admit(self, budget: int) -> None:
        places = self._limits.max_sequences - sum(x.branches for x in self.running.values())
        while self.waiting and budget > 0:
            request_id, sequence = next(iter(self.waiting.items()))
            places -= sequence.branches
            if places < 0 and self.running:
                return
            tokens = self._memory.reserve(sequence, budget)
            if not tokens:
                return
            self.running[request_id] = self.waiting.pop(request_id)
            budget -= tokens
