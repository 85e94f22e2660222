"""The GPU tests, and then our bf16 step beside PEFT's on random backbones. It needs no network.

It writes gpu_check.json, in $OUT if that is set and otherwise in build/. To put the figures in the
docs, copy it to benchmarks/results/ and run `make tables`.
"""

import argparse
import os
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.cases import gpu_name
from benchmarks.gpu.grid import FULL, OURS, TINY, Grid
from benchmarks.gpu.pytest_run import run_pytest_in_parts
from benchmarks.gpu.results_file import ResultsFile
from benchmarks.gpu.turns import Turns
from benchmarks.gpu_tables import check_report
from benchmarks.markdown import ROOT, Json
from benchmarks.recording import provenance

_SECONDS = 440  # which leaves the rest of eight minutes for starting and ending
_SHARE_FOR_TESTS = 0.45
_MOST_PARTS = 8
_TESTS = [
    "tests/distributed/test_bf16.py",
    "tests/gpu",
    "tests/kernels/fused",
    "tests/kernels/test_fp8.py",
    "tests/backbones/test_fused_choice.py",
    "tests/backbones/test_graph_runner.py",
    *("-m", ""),
]


def has_failed(results: Json) -> bool:
    """Running out of time for a measurement is no failure, and neither is an error of PEFT's."""
    tests = results["tests"]
    if tests is not None and tests["outcome"] != "passed":
        return True
    return any(case[OURS].get("failed") for case in results["cases"])


def parse_options() -> tuple[argparse.Namespace, Grid]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--backbones", nargs="+", help=f"by default {', '.join(FULL.backbones)}")
    add("--seconds", type=float, default=_SECONDS, help="what is not done by then is left out")
    add("--no-tests", action="store_true", help="only measure")
    add("--tiny", action="store_true", help="try the whole of it out on a CPU, on tiny backbones")
    options = parser.parse_args()
    grid = TINY if options.tiny else FULL
    if options.backbones:
        if not set(options.backbones) <= set(grid.backbones):
            parser.error(f"--backbones takes {', '.join(grid.backbones)}")
        backbones = {name: x for name, x in grid.backbones.items() if name in options.backbones}
        turns = tuple((name, side) for name, side in grid.turns if name in backbones)
        grid = replace(grid, backbones=backbones, turns=turns)
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("no GPU is visible")
    return options, grid


def main() -> None:
    options, grid = parse_options()
    device, gpu = ("cpu", "") if options.tiny else ("cuda:0", gpu_name())
    flags = " ".join(sys.argv[1:])
    command = f'make gpu-check ARGS="{flags}"' if flags else "make gpu-check"
    path = Path(os.environ.get("OUT") or ROOT / "build") / "gpu_check.json"
    results = ResultsFile(path, provenance(command, gpu), grid)
    print(f"Writing {path}", file=sys.stderr)
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Turns(grid, device, results, Path(scratch), options.seconds)) as turns,
    ):
        if not options.no_tests:
            limit = _SHARE_FOR_TESTS * options.seconds
            parts = min(_MOST_PARTS, len(os.sched_getaffinity(0)))
            arguments = ["tests/gpu"] if options.tiny else _TESTS
            results.set_tests(run_pytest_in_parts([*arguments, "--gpus=1"], limit, parts))
        turns.run()
    print(check_report(results.content))
    sys.exit(int(has_failed(results.content)))


if __name__ == "__main__":
    main()
