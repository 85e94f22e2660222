"""Which sequences take part in the next step: first come, first served."""

from collections.abc import Hashable

from megatron_ptune.inference.sequences import SequenceState
from megatron_ptune.specs.engine_limits import EngineLimits


class Scheduler:
    def __init__(self, limits: EngineLimits) -> None:
        self._limits = limits
        self._waiting: dict[Hashable, SequenceState] = {}
        self._running: dict[Hashable, SequenceState] = {}

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def __contains__(self, request_id: Hashable) -> bool:
        return request_id in self._waiting or request_id in self._running

    def add(self, sequence: SequenceState) -> None:
        self._waiting[sequence.request_id] = sequence

    def remove(self, request_id: Hashable) -> SequenceState:
        queue = self._waiting if request_id in self._waiting else self._running
        return queue.pop(request_id)

    def schedule(self) -> list[SequenceState]:
        """Those that are decoding, and as many waiting ones as there is room to prefill."""
        limits = self._limits
        tokens = sum(sequence.tokens_to_compute for sequence in self._running.values())
        while self._waiting and len(self._running) < limits.max_sequences:
            if tokens >= limits.max_step_tokens:
                break
            request_id = next(iter(self._waiting))
            self._running[request_id] = sequence = self._waiting.pop(request_id)
            tokens += sequence.tokens_to_compute
        return list(self._running.values())
