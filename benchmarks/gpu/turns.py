"""Giving each turn the device, in a fresh process, until a deadline.

A side is alone there, so its memory is its own and it has all of the GPU's to use.
"""

import sys
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.attention_calls import AttentionCalls
from benchmarks.gpu.carried_wheels import installed_version
from benchmarks.gpu.decoding_steps import DecodingSteps
from benchmarks.gpu.grid import (
    ATTENTION,
    BESIDE_LORA,
    BESIDE_PEFT,
    DECODING,
    TRAINING,
    Grid,
    Size,
    Turn,
)
from benchmarks.gpu.results_file import ResultsFile
from benchmarks.gpu.training_steps import TrainingSteps
from benchmarks.gpu.worker import OutOfTimeError, Worker, WorkerError

_SUBJECTS = {
    BESIDE_PEFT: TrainingSteps,
    BESIDE_LORA: TrainingSteps,
    TRAINING: TrainingSteps,
    DECODING: DecodingSteps,
    ATTENTION: AttentionCalls,
}
_MAX_OF_THE_TIME = 1 / 3
"""The largest share that one call may take, so that a hang leaves time for the others."""


def _start_worker() -> Worker:
    """It makes the slow imports while it waits for its turn."""
    return Worker(__name__, "transformers.modeling_utils", "peft")


@dataclass
class Turns:
    grid: Grid
    device: str
    results: ResultsFile
    scratch: Path
    seconds: float
    """From now, for all of them."""
    start_worker: Callable[[], Worker] = _start_worker

    def __post_init__(self) -> None:
        self._end = time.monotonic() + self.seconds
        self._next_worker = self.start_worker()

    def run(self, turns: Iterable[Turn]) -> None:
        """It passes over what the results have already."""
        for turn in turns:
            waiting = self.results.unmeasured(turn)
            if reason := self._obstacle(turn):
                self.results.leave_out(turn, waiting, reason, failed=False)
                continue
            while waiting and time.monotonic() < self._end:
                print(f"{self._end - time.monotonic():.0f} s left: {turn}", file=sys.stderr)
                worker, self._next_worker = self._next_worker, self.start_worker()
                with closing(worker):
                    waiting = self._take_turn(worker, turn, waiting)
            self._give_up(turn, waiting, OutOfTimeError())

    def close(self) -> None:
        self._next_worker.close()

    def _obstacle(self, turn: Turn) -> str | None:
        if turn.package is not None and installed_version(turn.package) is None:
            return f"{turn.package} is not installed"
        if turn.kind == ATTENTION and self.device == "cpu":
            return "these kernels need a GPU"
        return None

    def _take_turn(self, worker: Worker, turn: Turn, sizes: list[Size]) -> list[Size]:
        """Returns the sizes after one that failed, whose error may have spoilt the process."""
        try:
            arguments = self.grid, turn, self.device, self.scratch
            worker.build(_SUBJECTS[turn.kind], *arguments, deadline=self._deadline())
            self.results.add_limits(worker.call("machine_limits", deadline=self._deadline()))
        except WorkerError as error:
            self._give_up(turn, sizes, error)
            return []

        timed = []
        for size in sizes:
            try:
                figures = worker.call("time", size, deadline=self._deadline())
            except WorkerError as error:
                self._give_up(turn, [size], error)
                break
            self.results.set_figures(turn, size, figures)
            timed.append(size)

        # Last, because launches can stay slower in a process in which the profiler has run.
        if turn.has_peer:
            for size in timed:
                self._profile(worker, turn, size)
        return sizes[len(timed) + 1 :]

    def _profile(self, worker: Worker, turn: Turn, size: Size) -> None:
        try:
            share = worker.call("busy_share", size, deadline=self._deadline())
        except WorkerError as error:
            self.results.update(turn, size, busy_not_measured=str(error))
        else:
            self.results.update(turn, size, busy_share=share)

    def _give_up(self, turn: Turn, sizes: list[Size], error: WorkerError) -> None:
        failed = not isinstance(error, OutOfTimeError)
        self.results.leave_out(turn, sizes, str(error), failed=failed)

    def _deadline(self) -> float:
        return min(self._end, time.monotonic() + _MAX_OF_THE_TIME * self.seconds)
