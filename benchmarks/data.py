"""How the time and memory of preparing rows grow with their number, from real `ptune` commands."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.cases import GPT2, Case, print_row
from benchmarks.recording import record
from megatron_ptune.training.plan.job import read_job
from megatron_ptune.training.plan.planner import open_job, plan_run

_POLL_SECONDS = 0.1
_BATCHES_TIMED = 200


def write_rows(sample: Path, folder: Path, count: int) -> None:
    """Different rows like the sample's: its words, shuffled into texts of its lengths."""
    lines = (sample / "training.jsonl").read_text(encoding="utf-8").splitlines()
    rows, draw = [json.loads(line) for line in lines], random.Random(0)
    field = list(rows[0])[-2]
    words = [word for row in rows for word in row[field].split()]
    with (folder / "training.jsonl").open("w", encoding="utf-8") as file:
        for row in (draw.choice(rows) for _ in range(count)):
            text = " ".join(draw.choices(words, k=len(row[field].split())))
            file.write(json.dumps(row | {field: text}) + "\n")


def by_datasets(backbone: str, folder: Path) -> float:
    """Returns the seconds of a script that tokenises the same rows with `datasets.map`."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.datasets_peer", backbone, str(folder)]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def check(config: Path) -> tuple[float, int]:
    """Seconds, and the most memory of any one process that no file backs."""
    started, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "megatron_ptune", "check", "--config", str(config)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for usage in (p.memory_info() for p in (process, *process.children())):
                    peak = max(peak, usage.rss - usage.shared)
            time.sleep(_POLL_SECONDS)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed.")
    return time.perf_counter() - started, peak


def late_batches(config: Path, rows: int, batch: int) -> tuple[float, float]:
    """Seconds for the first batch of a run that resumes in its third epoch, and for each after."""
    job = read_job(config)
    plan, times = plan_run(job, *open_job(job)), []
    for step in range(_BATCHES_TIMED):
        started = time.perf_counter()
        plan.data.batch(5 * rows // 2 + step * batch)
        times.append(time.perf_counter() - started)
    return times[0], median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with training.jsonl")
    parser.add_argument("--backbone", default=GPT2)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/")
    options = parser.parse_args()
    columns = (
        "Rows",
        "First start",
        "Second start",
        "datasets.map",
        "Cache",
        "Resuming",
        "A batch",
    )
    print_row(*columns)
    print_row(*["---"] * len(columns))
    results = []
    for count in options.rows:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            os.environ["PTUNE_CACHE"] = str(folder / "cache")
            write_rows(options.data, folder, count)
            case, config = Case(options.backbone, folder), folder / "config.json"
            config.write_text(json.dumps(case.config()))
            starts = [check(config) for _ in range(2)]
            peer = by_datasets(options.backbone, folder)
            size = sum(path.stat().st_size for path in (folder / "cache").iterdir())
            late = late_batches(config, count, case.batch)
            print_row(
                f"{count:,}",
                *(f"{seconds:.1f} s, {peak / 1e6:.0f} MB" for seconds, peak in starts),
                f"{peer:.1f} s",
                f"{size / 1e6:.0f} MB",
                *(f"{1000 * x:.1f} ms" for x in late),
            )
            results.append(
                {
                    "rows": count,
                    "start_seconds": [round(seconds, 1) for seconds, _ in starts],
                    "start_mb": [round(peak / 1e6) for _, peak in starts],
                    "datasets_seconds": round(peer, 1),
                    "cache_mb": round(size / 1e6),
                    "batch_ms": [round(1000 * seconds, 1) for seconds in late],
                }
            )
    if options.record:
        record("data", "make bench-data DATA=FOLDER", results)


if __name__ == "__main__":
    main()
