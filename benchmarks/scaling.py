"""Memory, growth with the batch, and ranks. Each figure comes from a process of its own."""

import ctypes
import json
import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.cases import Case, print_row
from benchmarks.contenders import Contender, Ours, Peft

_STEPS = 3
_RANK_STEPS = 6
_LAYOUTS = {
    "TP=2": "model.tensor_model_parallel_size=2",
    "PP=2": "model.pipeline_model_parallel_size=2",
    "DP=2": "model.data_parallel_size=2",
}


def report_memory(large: Case, small: Case) -> list[dict[str, Any]]:
    print()
    print_row("Case", "Peak above the weights, MB", "Step, s")
    print_row(*["---"] * 3)
    tenfold = replace(small, batch=10 * small.batch)
    results: dict[Case, dict[str, Any]] = {}
    for case, side in ((large, "PEFT"), (large, "ours"), (small, "ours"), (tenfold, "ours")):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak, seconds = pool.apply(_measure_memory, (case, side))
        print_row(f"{case}: {side}", f"{peak / 1e6:,.0f}", f"{seconds:.2f}")
        results.setdefault(case, case.labels())[f"{side.lower()}_mb"] = round(peak / 1e6)
    return list(results.values())


def _measure_memory(case: Case, side: str) -> tuple[int, float]:
    """The whole batch is one microbatch. A second copy of the weights counts as memory used."""
    contender: Contender
    if side == "ours":
        contender = Ours(case, f"model.micro_batch_size={case.batch}")
        plan = contender.plan
    else:
        plan = case.plan()
        prompt = torch.ones(case.virtual_tokens, plan.backbone.architecture.hidden_size)
        contender = Peft(case.backbone, prompt.cuda() if torch.cuda.is_available() else prompt)
    on_gpu = contender.prompt.is_cuda
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # or what loading left spare would hide the steps' use
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before = torch.cuda.memory_allocated() if on_gpu else _process_bytes("RssAnon")
    for step in range(_STEPS):
        contender.timed_step(plan.data.batch(step * case.batch))
    if on_gpu:
        return torch.cuda.max_memory_allocated() - before, contender.median_seconds
    # Weights that are mapped from their file become resident when first read, and are not counted.
    return _process_bytes("VmHWM") - _process_bytes("RssFile") - before, contender.median_seconds


def _process_bytes(key: str) -> int:
    (kilobytes,) = re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def report_ranks(cases: Sequence[Case], scratch: Path) -> list[dict[str, Any]]:
    print()
    print_row("Case", "One process on one core, s", *_LAYOUTS)
    print_row(*["---"] * (2 + len(_LAYOUTS)))
    results = []
    for case in cases:
        alone = _step_seconds(case, scratch)
        split = {
            n: _step_seconds(case, scratch, "trainer.devices=2", x) for n, x in _LAYOUTS.items()
        }
        print_row(case, f"{alone:.2f}", *(f"{s:.2f} ({alone / s:.1f}×)" for s in split.values()))
        results.append(case.labels() | {"seconds": {"1 rank": alone, **split}})
    return results


def _step_seconds(case: Case, scratch: Path, *overrides: str) -> float:
    """From a real `ptune train`, whose ranks get one core each."""
    config, folder = scratch / "config.json", scratch / "run"
    config.write_text(json.dumps(case.config()))
    command = [
        sys.executable,
        "-m",
        "megatron_ptune",
        "train",
        "--restart",
        "--config",
        str(config),
    ]
    command += [f"exp_manager.explicit_log_dir={folder}", f"trainer.max_steps={_RANK_STEPS}"]
    cores = sorted(os.sched_getaffinity(0))[: 2 if overrides else 1]
    result = subprocess.run(
        [*command, *overrides],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise SystemExit(result.stderr)
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return round(float(median(json.loads(line)["step_seconds"] for line in lines[1:])), 3)
