"""A step on two ranks, beside one on a single rank."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.cases import Case, print_row

_RANK_STEPS = 6
_LAYOUTS = {
    "TP=2": "model.tensor_model_parallel_size=2",
    "PP=2": "model.pipeline_model_parallel_size=2",
    "DP=2": "model.data_parallel_size=2",
}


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
