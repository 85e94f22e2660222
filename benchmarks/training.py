"""Our training step beside PEFT's: its speed, its memory, and its scaling over ranks."""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from benchmarks import bf16, memory, memory_estimates, scaling
from benchmarks.cases import Case, case_parser, chosen_cases, gpu_name
from benchmarks.recording import record, record_speed_case
from benchmarks.speed import compare_speed
from benchmarks.speed_tables import speed_chart, speed_report, speedup
from benchmarks.standard_cases import DEFAULT, IN_MEAN, NAMES, standard_cases

_STEPS = 10
_DEFAULT_CASES = {
    "speed": DEFAULT,
    "bf16": DEFAULT,
    "bf16-error": ("gpt2-clinc", "gpt2-e2e", "t5-clinc", "t5-e2e"),
    "memory": (),
    "memory-estimates": (),
    "ranks": ("gpt2-e2e", "t5-e2e"),
}


def report_speed(cases: Mapping[str, Case], options: argparse.Namespace) -> None:
    results = []
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for name, case in cases.items():
            figures = compare_speed(case, options.steps, pool, compiled=not options.no_compile)
            figures["in_mean"] = name in IN_MEAN
            print(f"{case}: {speedup(figures):.1f}×", file=sys.stderr)
            results.append(figures)
            if options.record:
                record_speed_case(_command("speed"), figures, gpu_name())
        pool.close()
        pool.join()  # terminated, the peers' process would leave the compiler's semaphores behind
    print(speed_report(results), flush=True)
    if options.chart:
        options.chart.write_text(speed_chart(results), encoding="utf-8")


def report(part: str, options: argparse.Namespace, scratch: Path) -> None:
    named = _cases(part, options, scratch)
    cases, figures = list(named.values()), None
    if part == "speed":
        report_speed(named, options)
    elif part == "bf16":
        bf16.report_speed(cases, options.steps)
    elif part == "bf16-error":
        figures = bf16.report_errors(cases, options.steps)
    elif part == "memory":
        figures = memory.report_memory(cases or memory.memory_cases(options.data, scratch))
    elif part == "memory-estimates":
        figures = memory_estimates.report_estimates(scratch)
    else:
        figures = scaling.report_ranks(cases, scratch)
    if options.record and figures is not None:
        record(part.replace("-", "_"), _command(part), figures, gpu_name())


def _cases(part: str, options: argparse.Namespace, scratch: Path) -> dict[str, Case]:
    if options.backbone is not None:
        return {str(case): case for case in chosen_cases(options, [], scratch)}
    names = options.cases or _DEFAULT_CASES[part]
    return standard_cases(options.data, scratch, [*names, *(IN_MEAN if "mean" in names else ())])


def _command(part: str) -> str:
    return f'make bench DATA=FOLDER ARGS="--only {part}"'


def parse_options() -> argparse.Namespace:
    parser = case_parser(__doc__)
    add = parser.add_argument
    add("--only", choices=list(_DEFAULT_CASES), help="by default: speed, memory and ranks")
    add("--cases", nargs="+", choices=["mean", *NAMES], help="time only these; mean is seven")
    add("--steps", type=int, default=_STEPS, help="timed steps, after one to warm up")
    add("--no-compile", action="store_true", help="spare PEFT a minute of compiling in each case")
    add("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()

    if options.steps < 1:
        parser.error("--steps must be 1 or more")
    if options.backbone and options.only == "memory-estimates":
        parser.error("for a backbone of your own, `ptune check` gives the estimates")
    if options.cases:
        if options.backbone or options.only not in (None, "speed", "bf16"):
            parser.error("--cases goes with --only speed or bf16, and not with --backbone")
        options.only = options.only or "speed"
    if (options.no_compile or options.chart) and options.only not in (None, "speed"):
        parser.error("--no-compile and --chart go with --only speed")
    if options.record and options.no_compile:
        parser.error("--record needs PEFT compiled")
    if options.record and options.only == "bf16":
        parser.error("--record has no results file for --only bf16")
    if options.record and options.only in (None, "speed") and options.steps < _STEPS:
        parser.error(f"--record needs {_STEPS} steps or more")
    return options


def main() -> None:
    options = parse_options()
    for part in [options.only] if options.only else ["speed", "memory", "ranks"]:
        with tempfile.TemporaryDirectory() as scratch:
            report(part, options, Path(scratch))


if __name__ == "__main__":
    main()
