"""Giving each backbone and side its turn on the device, in a fresh process, until a deadline.

A side is alone there, so its memory is its own and it has all of the GPU's to use.
"""

import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.grid import Grid, RowSize
from benchmarks.gpu.results_file import ResultsFile
from benchmarks.gpu.side import Side
from benchmarks.gpu.worker import OutOfTimeError, Worker, WorkerError

_MOST_OF_THE_TIME = 1 / 3
"""The largest share that one call may take, so that a hang leaves time for the others."""


@dataclass
class Turns:
    grid: Grid
    device: str
    results: ResultsFile
    scratch: Path
    seconds: float
    """From now, for all of them."""
    start_worker: Callable[[], Worker] = Worker

    def __post_init__(self) -> None:
        self._end = time.monotonic() + self.seconds
        self._next_worker = self.start_worker()

    def run(self) -> None:
        for backbone, side in self.grid.turns:
            waiting = list(self.grid.sizes)
            while waiting and time.monotonic() < self._end:
                print(f"{backbone}, {side}", file=sys.stderr)
                worker, self._next_worker = self._next_worker, self.start_worker()
                with closing(worker):
                    waiting = self._take_turn(worker, backbone, side, waiting)
            self._give_up(backbone, waiting, side, OutOfTimeError())

    def close(self) -> None:
        self._next_worker.close()

    def _take_turn(
        self, worker: Worker, backbone: str, side: str, sizes: list[RowSize]
    ) -> list[RowSize]:
        """Returns the sizes after one that failed, whose error may have spoilt the process."""
        try:
            arguments = self.grid, backbone, side, self.device, self.scratch
            worker.build(Side, *arguments, deadline=self._deadline())
            self.results.add_matrix_peak(worker.call("matrix_peak", deadline=self._deadline()))
        except WorkerError as error:
            self._give_up(backbone, sizes, side, error)
            return []

        timed = []
        for size in sizes:
            try:
                figures, gradient = worker.call("time", size, deadline=self._deadline())
            except WorkerError as error:
                self._give_up(backbone, [size], side, error)
                break
            self.results.set_figures(backbone, size, side, figures, gradient)
            timed.append(size)

        # Last, because launches can stay slower in a process in which the profiler has run.
        for size in timed:
            try:
                share = worker.call("busy_share", size, deadline=self._deadline())
            except WorkerError as error:
                self.results.update(backbone, size, side, busy_not_measured=str(error))
            else:
                self.results.update(backbone, size, side, busy_share=share)
        return sizes[len(timed) + 1 :]

    def _give_up(self, backbone: str, sizes: list[RowSize], side: str, error: WorkerError) -> None:
        failed = not isinstance(error, OutOfTimeError)
        for size in sizes:
            self.results.update(backbone, size, side, not_measured=str(error), failed=failed)

    def _deadline(self) -> float:
        return min(self._end, time.monotonic() + _MOST_OF_THE_TIME * self.seconds)
