"""Ours or PEFT on one random backbone, loaded once and measured on rows of each length."""

import logging
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import mean, median

import peft  # noqa: F401  (slow to import, which a worker does while it waits for its turn)
import torch

from benchmarks.contenders import Contender, Ours, Peft
from benchmarks.gpu.grid import COMPILED, OURS, Grid, RowSize
from benchmarks.gpu.meters import busy_seconds, peak_bytes, release_memory
from benchmarks.gpu.random_inputs import RandomBackbone, random_case
from benchmarks.limit import needed_flops, peak_flops
from benchmarks.markdown import Json
from benchmarks.peer import avoid_cudnn_attention
from megatron_ptune.data.rows import Row

_PROFILED_STEPS = 2


class _Notices(logging.Handler):
    """Those of the package, which say when a kernel has given way to the plain path."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


class Side:
    def __init__(self, grid: Grid, name: str, side: str, device: str, scratch: Path) -> None:
        self._device, folder = torch.device(device), Path(tempfile.mkdtemp(dir=scratch))
        self._notices = _Notices()
        logging.getLogger("megatron_ptune").addHandler(self._notices)
        backbone = RandomBackbone(folder, grid.backbones[name], self._device)
        overrides = [
            "trainer.precision=bf16",
            f"trainer.accelerator={'cpu' if device == 'cpu' else 'gpu'}",
            f"model.data.index_mapping_dir={folder / 'token-cache'}",
        ]
        cases = {size: random_case(backbone, size, grid.steps) for size in grid.sizes}
        self._plans = {size: case.plan(*overrides) for size, case in cases.items()}
        self._batches = {
            size: [plan.data.batch(step * size.batch) for step in range(grid.steps)]
            for size, plan in self._plans.items()
        }
        self._seconds: dict[RowSize, list[float]] = {}
        self._contender: Contender
        if side == OURS:
            self._contender = Ours(cases[grid.sizes[-1]], *overrides)
            with torch.no_grad():
                self._contender.prompt.copy_(backbone.prompt())
        else:
            avoid_cudnn_attention()
            self._contender = Peft(backbone.model(), backbone.prompt(), compiled=side == COMPILED)
        release_memory()

    def matrix_peak(self) -> float:
        return peak_flops(self._device, torch.bfloat16)

    def time(self, size: RowSize) -> tuple[Json, list[float]]:
        """The figures, and the direction of the last step's gradient."""
        contender, plan, batches = self._contender, self._plans[size], self._batches[size]
        if isinstance(contender, Ours):
            contender.micro_rows = plan.loop.batch.micro_size
        # On the same rows, so that no timed step has a graph to record or a shape to compile.
        losses = self._run(batches)
        warm_up = sum(contender.seconds)
        if isinstance(contender, Ours):
            self._run(batches)  # a larger graph may have pushed the first ones out
        peak = peak_bytes(self._device, partial(self._run, batches))
        seconds = self._seconds[size] = list(contender.seconds)
        rates = [
            needed_flops(plan.backbone.architecture, rows) / step_seconds
            for rows, step_seconds in zip(batches, seconds, strict=True)
        ]
        figures = {
            "step_ms": round(1000 * median(seconds), 2),
            "steps_ms": [round(1000 * x, 2) for x in seconds],
            "warm_up_seconds": round(warm_up, 1),
            "peak_gb": round(peak / 1e9, 2),
            "needed_flops_per_second": round(median(rates)),
            "mean_row_tokens": round(mean(len(row) for rows in batches for row in rows), 1),
            "loss": round(mean(losses), 4),
            "notices": list(self._notices.messages),
        }
        if fallbacks := [text for text in self._notices.messages if " is off, because" in text]:
            figures |= {"not_measured": fallbacks[0], "failed": True}
        return figures, contender.gradient_direction().tolist()

    def busy_share(self, size: RowSize) -> float:
        """The profiler slows the host, so the steps' length is that from when they were timed."""
        batches = self._batches[size][:_PROFILED_STEPS]
        self._run(batches)  # in case that other rows have pushed these rows' graphs out
        busy = busy_seconds(self._device, partial(self._run, batches))
        return round(busy / sum(self._seconds[size][:_PROFILED_STEPS]), 3)

    def _run(self, batches: Sequence[Sequence[Row]]) -> list[float]:
        self._contender.seconds.clear()
        return [self._contender.timed_step(rows) for rows in batches]
