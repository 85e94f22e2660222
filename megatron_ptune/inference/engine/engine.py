"""Continuous batching: requests come and go between steps.

Every rank of a replica makes the same calls, and so runs the same schedule. All that it has to be
told is what the last stage drew.
"""

from collections.abc import Hashable, Sequence
from typing import Protocol

from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.inference.engine.scheduler import Memory, Scheduler
from megatron_ptune.inference.engine.sequences import SequenceState
from megatron_ptune.inference.engine.step_output import StepOutput
from megatron_ptune.utils.seeds import derive_seed


class Runner(Memory, Protocol):
    """What computes the engine's steps, and holds the memory of their sequences."""

    def start(self, request_id: Hashable, request: Request, seed: int) -> SequenceState:
        """Returns a request's sequence. `seed` stands in if the request has none."""

    def execute(self, sequences: Sequence[SequenceState], limits: EngineLimits) -> list[StepOutput]:
        """Advance each by what was reserved for it. A chunk of a prefill has no output."""

    def release(self, sequence: SequenceState) -> None:
        """Give up all that a sequence holds, at its end."""

    def recover(self, sequences: Sequence[SequenceState]) -> None:
        """Forget what a step that failed on these may have left half written."""

    def shrink(self) -> None:
        """If nothing is running, give the cache's memory back, so that a smaller batch may fit."""


class Engine:
    """Answers requests with continuous batching, one step at a time."""

    def __init__(self, runner: Runner, limits: EngineLimits, entropy: int) -> None:
        """`entropy` seeds the requests that sample without a seed. A replica's ranks share it."""
        self.limits = limits
        self._runner, self.scheduler = runner, Scheduler(limits, runner)
        self._entropy, self._requests_seen = entropy, 0

    @property
    def num_unfinished(self) -> int:
        return len(self.scheduler)

    def add_request(self, request_id: Hashable, request: Request) -> None:
        if request_id in self.scheduler:
            raise ValueError(f"the request {request_id!r} is unfinished")
        seed = derive_seed(self._entropy, self._requests_seen)
        self._requests_seen += 1
        self.scheduler.add(self._runner.start(request_id, request, seed))

    def abort(self, request_id: Hashable) -> None:
        """Drop a request and free its KV cache. One that is finished or unknown is passed over."""
        if request_id in self.scheduler:
            self._runner.release(self.scheduler.remove(request_id))

    def step(self) -> list[StepOutput]:
        """Prefill the requests that join, and decode at least a token of each of the others.

        If it fails, its requests are aborted, and the waiting ones are unharmed.
        """
        try:
            batch = self.scheduler.schedule()
            outputs = self._runner.execute(batch, self.limits) if batch else []
        except BaseException:
            batch = list(self.scheduler.running.values())
            for sequence in batch:
                self.abort(sequence.request_id)
            self._runner.recover(batch)
            self._runner.shrink()
            raise
        for output in outputs:
            if output.is_last:
                sequence = self.scheduler.remove(output.request_id)
                self._runner.release(sequence)
                if output.error is not None:
                    self._runner.recover([sequence])
        return outputs
