"""Training steps, ours or PEFT's, on one random backbone that is loaded once."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks.contenders import Contender, Ours, Peft
from benchmarks.gpu.grid import BESIDE_LORA, COMPILED, PEFT, Grid, RowSize, Turn
from benchmarks.gpu.meters import busy_seconds, peak_bytes, release_memory
from benchmarks.gpu.random_inputs import VIRTUAL_TOKENS, RandomBackbone, random_case
from benchmarks.gpu.sketch import sketch
from benchmarks.gpu.subject import Subject
from benchmarks.limit import needed_flops
from benchmarks.markdown import Json
from benchmarks.peer import avoid_cudnn_attention
from megatron_ptune.data.rows import Row
from megatron_ptune.training.auto.method_choice import method_overrides

_PROFILED_STEPS = 2


class TrainingSteps(Subject):
    def __init__(self, grid: Grid, turn: Turn, device: str, scratch: Path) -> None:
        super().__init__(grid, turn, device, scratch)
        backbone, overrides = self._random_backbone(), self._overrides()
        sizes = [size for size in turn.sizes if isinstance(size, RowSize)]
        self._is_lora = turn.kind == BESIDE_LORA
        overrides += method_overrides("lora") if self._is_lora else []
        virtual = self._virtual_tokens = 0 if self._is_lora else VIRTUAL_TOKENS
        cases = {size: random_case(backbone, size, grid.steps, virtual) for size in sizes}
        self._plans = {size: case.plan(*overrides) for size, case in cases.items()}
        self._batches = {
            size: [plan.data.batch(step * size.batch) for step in range(grid.steps)]
            for size, plan in self._plans.items()
        }
        self._seconds: dict[RowSize, list[float]] = {}
        self._contender: Contender
        if turn.side in (PEFT, COMPILED):
            self._contender = self._peer(backbone)
        else:
            self._contender = Ours(cases[max(sizes, key=lambda x: x.tokens)], *overrides)
        with torch.no_grad():  # so that both sides have the same gradient: a prompt's, or a B's
            first = self._contender.parameters[0]
            first.copy_(backbone.prompt()[: len(first)])
        release_memory()

    def busy_share(self, size: RowSize) -> float:
        """The profiler slows the host, so the steps' length is that from when they were timed."""
        batches = self._batches[size][:_PROFILED_STEPS]
        self._use_microbatches_of(size)
        self._run(batches)  # in case that other rows have pushed these rows' graphs out
        busy = busy_seconds(self._device, partial(self._run, batches))
        return round(busy / sum(self._seconds[size][:_PROFILED_STEPS]), 3)

    def _measure(self, size: RowSize) -> Json:
        contender, plan, batches = self._contender, self._plans[size], self._batches[size]
        self._use_microbatches_of(size)
        # On the same rows, so that no timed step has a graph to record or a shape to compile.
        losses = self._run(batches)
        warm_up = sum(contender.seconds)
        if isinstance(contender, Ours):
            self._run(batches)  # a larger graph may have pushed the first ones out
        peak = peak_bytes(self._device, partial(self._run, batches))
        seconds = self._seconds[size] = list(contender.seconds)
        gradient = contender.gradient_direction(1 if self._is_lora else 0)
        if not gradient.isfinite().all():
            raise ArithmeticError("the gradient is zero or not finite")

        # The virtual tokens are computed once for all rows, so they do not count.
        tokens = [sum(len(row) - self._virtual_tokens for row in rows) for rows in batches]
        figures: Json = {
            "step_ms": round(1000 * median(seconds), 2),
            "steps_ms": [round(1000 * x, 2) for x in seconds],
            "tokens_per_second": _median_rate(tokens, seconds),
            "warm_up_seconds": round(warm_up, 1),
            "peak_gb": round(peak / 1e9, 2),
            "mean_row_tokens": round(mean(len(row) for rows in batches for row in rows), 1),
            "loss": round(mean(losses), 4),
        }
        if self._turn.has_peer:
            flops = [needed_flops(plan.backbone.architecture, rows) for rows in batches]
            figures["needed_flops_per_second"] = _median_rate(flops, seconds)
            figures["gradient"] = sketch(gradient)
        return figures

    def _peer(self, backbone: RandomBackbone) -> Peft:
        avoid_cudnn_attention()
        model, compiled = backbone.model(), self._turn.side == COMPILED
        if self._is_lora:
            return Peft(model, None, autocast=True, compiled=compiled, answers_only=True)
        return Peft(model, backbone.prompt(), compiled=compiled)

    def _use_microbatches_of(self, size: RowSize) -> None:
        if isinstance(self._contender, Ours):
            self._contender.micro_rows = self._plans[size].loop.batch.micro_size

    def _run(self, batches: Sequence[Sequence[Row]]) -> list[float]:
        contender, losses = self._contender, []
        contender.seconds.clear()
        for rows, next_rows in zip(batches, [*batches[1:], batches[0]], strict=True):
            if isinstance(contender, Ours):
                contender.next_rows = next_rows
            losses.append(contender.timed_step(rows))
        return losses


def _median_rate(amounts: Sequence[int], seconds: Sequence[float]) -> int:
    return round(median(amount / time for amount, time in zip(amounts, seconds, strict=True)))
