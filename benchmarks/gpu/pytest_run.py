"""Running the tests within a time limit, and saying how they went."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.markdown import ROOT, Json

_SECONDS_TO_SUM_UP = 10
_LINES_KEPT = 200


def run_pytest_in_parts(arguments: Sequence[str], seconds: float, parts: int) -> Json:
    """Side by side, since most of the tests' time goes to compiling kernels on one core."""
    commands = [[*arguments, f"--part={number}/{parts}"] for number in range(parts)]
    with ThreadPoolExecutor(parts) as pool:
        runs = list(pool.map(partial(run_pytest, seconds=seconds), commands))
    return {
        "command": f"pytest {shlex.join(arguments)}",
        "outcome": next((run["outcome"] for run in runs if run["outcome"] != "passed"), "passed"),
        "summary": "; ".join(run["summary"] for run in runs),
        "failures": [line for run in runs for line in run["failures"]],
        "output": [line for run in runs for line in run["output"]],
    }


def run_pytest(arguments: Sequence[str], seconds: float) -> Json:
    command = [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=short", "--color=no", *arguments]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            _stop(process)
        lines = Path(log.name).read_text(encoding="utf-8", errors="replace").splitlines()
    print(*lines, sep="\n", file=sys.stderr)
    return {
        "outcome": outcome,
        "summary": lines[-1] if lines else "",
        "failures": [line for line in lines if line.startswith(("FAILED", "ERROR"))],
        "output": [] if outcome == "passed" else lines[-_LINES_KEPT:],
    }


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupted, pytest still sums up. Ranks that a test has left would hold the GPU."""
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_SUM_UP)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
