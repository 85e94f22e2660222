"""Scores with default settings, beside PEFT's prompt tuning and LoRA at their best rates.

Every run's result is stored as it ends, and a stored one is not run again without --rerun.
"""

import argparse
import json
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock

from benchmarks.markdown import RESULTS, Json, read
from benchmarks.recording import measured_commit
from benchmarks.score_cells import (
    ADAPTER,
    CELLS,
    GPT2,
    PEFT_LORA,
    PEFT_PROMPT,
    PREFIX,
    PROMPT,
    RATES,
    SEEDS,
    T5,
    Cell,
    Run,
    best_rate,
    reaches,
    scores_by_rate,
    shorter_runs,
)
from benchmarks.score_runs import score, step_seconds
from benchmarks.score_tables import adapter_scores
from megatron_ptune.parallel.environment import usable_cores
from megatron_ptune.utils.atomic import write_atomically

_LOCK = Path(tempfile.gettempdir(), "ptune-quality.lock")
_FIRST_LORA_RATE = 0.003
_PROMPT_RATES = {T5: (0.3, 1.5, 5.0), GPT2: (0.1, 0.3, 1.0)}


def runs_of(cell: Cell) -> Iterator[Run]:
    """Yields a cell's runs. Each must be stored before the next is asked for."""
    while (rate := best_rate(read("quality"), cell, PEFT_LORA)) is None:
        yield Run(cell, PEFT_LORA, rate=_next_rate(cell))
    for seed in SEEDS[: cell.seeds]:
        yield from (Run(cell, PEFT_LORA, seed, rate), Run(cell, ADAPTER, seed))
    for run in shorter_runs(cell):
        yield run
        if reaches(read("quality"), run, Run(cell, PEFT_LORA, rate=rate)):
            break
    if cell.has_prompts:
        yield Run(cell, PREFIX)
    if cell.has_prompts and cell.has_classes:
        yield Run(cell, PROMPT)
        yield from (Run(cell, PEFT_PROMPT, rate=x) for x in _PROMPT_RATES[cell.backbone])


def _next_rate(cell: Cell) -> float:
    """Returns the next of LoRA's rates, on the side of the best where none has been tried."""
    scores = scores_by_rate(read("quality"), cell, PEFT_LORA)
    if not scores:
        return _FIRST_LORA_RATE
    best = max(scores, key=lambda rate: cell.merit(scores[rate]))
    place = RATES.index(best) + (-1 if best == min(scores) else 1)
    if place not in range(len(RATES)):
        raise RuntimeError(f"{cell}: LoRA does best at {best}, where the list of rates ends")
    return RATES[place]


def complete(cell: Cell, options: argparse.Namespace) -> None:
    """Runs and stores what a cell lacks."""
    torch.set_num_threads(max(1, usable_cores() // options.jobs))
    if cell.timing_name not in read("quality"):
        _store(cell.timing_name, step_seconds(cell, options.data))
    for run in runs_of(cell):
        if str(run) not in read("quality"):
            _store(str(run), {"score": round(score(run, options.data), 4)})


def _store(name: str, figures: Json) -> None:
    print(f"{name}: {figures}", flush=True)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    with FileLock(_LOCK):
        _write(read("quality") | {name: figures | {"on": device, "commit": measured_commit()}})


def _write(results: Json) -> None:
    lines = (f" {json.dumps(name)}: {json.dumps(run)}" for name, run in sorted(results.items()))
    write_atomically(RESULTS / "quality.json", ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="it holds clinc-domain, banking77, e2e and squad")
    add("--only", nargs="+", default=[], help="a cell's backbone, data set or number of steps")
    add("--rerun", choices=[PROMPT, PREFIX, ADAPTER, PEFT_PROMPT, PEFT_LORA], help="a method")
    add("--jobs", type=int, default=1, help="cells at once")
    options = parser.parse_args()
    cells = [cell for cell in CELLS if set(options.only) <= set(str(cell).split())]
    stale = tuple(f"{cell} {options.rerun} " for cell in cells)
    if options.rerun in (ADAPTER, PEFT_LORA):
        stale += tuple(cell.timing_name for cell in cells)
    _write({name: run for name, run in read("quality").items() if not name.startswith(stale)})
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(complete, options=options), cells))
    print(adapter_scores())


if __name__ == "__main__":
    main()
