"""The results of `make gpu-check`, written after each change so that a cut-off run leaves them."""

import json
from pathlib import Path

import numpy as np
import torch

from benchmarks.contenders import losses_agree
from benchmarks.gpu.grid import COMPILED, OURS, PEFT, Grid, RowSize
from benchmarks.markdown import Json
from megatron_ptune.utils.atomic import write_atomically

# With random weights any loss is near that of a uniform guess, so the gradient is the real check.
_LEAST_COSINE = 0.9


class ResultsFile:
    def __init__(self, path: Path, source: Json, grid: Grid) -> None:
        self.path = path
        self.content: Json = source | {
            "tests": None,
            "steps": grid.steps,
            "matrix_peak_flops": None,
            "cases": grid.cases(),
        }
        self._gradients: dict[tuple[str, RowSize, str], list[float]] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def set_tests(self, outcome: Json) -> None:
        self.content["tests"] = outcome
        self._write()

    def add_matrix_peak(self, flops: float) -> None:
        so_far = self.content["matrix_peak_flops"] or 0
        self.content["matrix_peak_flops"] = max(so_far, round(flops))
        self._write()

    def set_figures(
        self, backbone: str, size: RowSize, side: str, figures: Json, gradient: list[float]
    ) -> None:
        self._case(backbone, size)[side] = figures
        self._gradients[backbone, size, side] = gradient
        for other in (OURS, COMPILED):
            self._check_against_peft(backbone, size, other)
        self._write()

    def update(self, backbone: str, size: RowSize, side: str, **figures: object) -> None:
        self._case(backbone, size)[side].update(figures)
        self._write()

    def _check_against_peft(self, backbone: str, size: RowSize, side: str) -> None:
        """The time of a step that computes something else is no measurement."""
        gradient, expected = (self._gradients.get((backbone, size, x)) for x in (side, PEFT))
        if gradient is None or expected is None:
            return
        case, cosine = self._case(backbone, size), float(np.dot(gradient, expected))
        case[side]["gradient_cosine"] = round(cosine, 4)
        has_same_loss = losses_agree(case[side]["loss"], case[PEFT]["loss"], torch.bfloat16)
        if not (has_same_loss and cosine >= _LEAST_COSINE):
            case[side].update(not_measured="its loss or gradient is not PEFT's", failed=True)

    def _case(self, backbone: str, size: RowSize) -> Json:
        cases = {(x["backbone"], x["tokens"]): x for x in self.content["cases"]}
        return cases[backbone, size.tokens]

    def _write(self) -> None:
        write_atomically(self.path, f"{json.dumps(self.content, indent=1)}\n".encode())
