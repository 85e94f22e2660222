"""Continuous batching: requests come and go between steps.

Every rank of a replica makes the same calls, and so runs the same schedule. All that it has to be
told is what the last stage drew.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from megatron_ptune.inference.requests import Request
from megatron_ptune.inference.scheduler import Scheduler
from megatron_ptune.inference.sequences import SequenceState
from megatron_ptune.specs.engine_limits import EngineLimits
from megatron_ptune.specs.generation_result import Generation
from megatron_ptune.utils.seeds import derive_seed


class Runner(Protocol):
    def start(self, request_id: Hashable, request: Request, seed: int) -> SequenceState:
        """`seed` stands in if the request has none."""

    def execute(self, sequences: Sequence[SequenceState], limits: EngineLimits) -> None:
        """Advance each by one step. One that is done then has its `result`."""

    def release(self, sequence: SequenceState) -> None: ...


@dataclass(frozen=True)
class StepOutput:
    request_id: Hashable
    token: int | None
    """The new one, if the answer is written a token at a time."""
    result: Generation | None
    """The whole answer, in the request's last step."""


class Engine:
    def __init__(self, runner: Runner, limits: EngineLimits, entropy: int) -> None:
        """`entropy` seeds the requests that sample without a seed. A replica's ranks share it."""
        self.limits = limits
        self._runner, self._scheduler = runner, Scheduler(limits)
        self._entropy, self._requests_seen = entropy, 0

    @property
    def num_unfinished(self) -> int:
        return len(self._scheduler)

    def add_request(self, request_id: Hashable, request: Request) -> None:
        if request_id in self._scheduler:
            raise ValueError(f"the request {request_id!r} is unfinished")
        seed = derive_seed(self._entropy, self._requests_seen)
        self._requests_seen += 1
        self._scheduler.add(self._runner.start(request_id, request, seed))

    def abort(self, request_id: Hashable) -> None:
        """Drop a request and free its KV cache. One that is finished or unknown is passed over."""
        if request_id in self._scheduler:
            self._runner.release(self._scheduler.remove(request_id))

    def step(self) -> list[StepOutput]:
        """Prefill the requests that join, and decode one token of each of the others.

        If it fails, its requests are aborted, and the waiting ones are unharmed.
        """
        batch = self._scheduler.schedule()
        if not batch:
            return []
        try:
            self._runner.execute(batch, self.limits)
        except BaseException:
            for sequence in batch:
                self.abort(sequence.request_id)
            raise
        for sequence in batch:
            if sequence.result is not None:
                self._runner.release(self._scheduler.remove(sequence.request_id))
        return [StepOutput(x.request_id, x.last_token, x.result) for x in batch]
