"""Our training step beside PEFT's, in alternation, on the same model, rows and threads."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Sequence
from functools import partial
from multiprocessing.pool import Pool
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import scaling
from benchmarks.cases import GPT2, SMOL, T5, Case, case_parser, chosen_cases, gpu_name, print_row
from benchmarks.chart import write_chart
from benchmarks.contenders import Contender, InPeerProcess, Ours, Peft
from benchmarks.limit import has_fast_bf16, needed_flops, peak_flops
from benchmarks.recording import record
from megatron_ptune.data.rows import Row

LOSS_TOLERANCE = 1e-4
BF16_LOSS_TOLERANCE = 0.02
COLUMNS = (
    "Case",
    "Ours, s",
    "PEFT, s",
    "Speed-up",
    "Same routine",
    "Both bf16",
    "PEFT at its best",
    "Share of peak",
    "bf16 error, ours / PEFT's",
)


def standard_cases(data: Path) -> list[Case]:
    clinc, e2e, squad = (data / name for name in ("clinc-domain", "e2e", "squad"))
    return [
        Case(GPT2, clinc),
        Case(GPT2, clinc, virtual_tokens=100),
        Case(GPT2, e2e),
        Case(GPT2, squad, batch=8),
        Case(T5, clinc),
        Case(T5, e2e),
        Case(T5, squad, batch=8),
        Case(SMOL, clinc),
    ]


def compare(case: Case, options: argparse.Namespace, pool: Pool) -> dict[str, Any]:
    """Prints the case's row, and returns its figures."""
    ours = same_routine = Ours(case)
    plan, prompt = ours.plan, ours.prompt.detach()
    peer = partial(InPeerProcess, pool, case.backbone, prompt)
    peft = peer()
    if ours.kernels.matmul != "torch":
        same_routine = Ours(case, "model.matmul=torch")
    errors: dict[Contender, list[float]] = {}
    if has_fast_bf16(prompt.device):
        ours_best = Ours(case, "trainer.precision=bf16")
        peft_best = peer(dtype=torch.bfloat16, compiled=options.compile)
        errors = {ours_best: [], peer(autocast=True): []}
    else:
        ours_best, peft_best = ours, peer(compiled=options.compile)

    sorted_batches = _length_sorted(plan.data.training.rows, case.batch, options.steps)
    rates, peaks = [], []
    for step, sorted_rows in enumerate([sorted_batches[-1], *sorted_batches]):
        rows = plan.data.batch(step * case.batch)
        expected, direction = peft.timed_step(rows)
        for contender in dict.fromkeys((ours, same_routine)):
            loss, _ = contender.timed_step(rows)
            if not abs(loss / expected - 1) < LOSS_TOLERANCE:
                raise SystemExit(f"{case}: our loss is {loss}, and PEFT's is {expected}.")
        rates.append(needed_flops(plan.backbone.architecture, rows) / ours.seconds[-1])
        peaks.append(peak_flops(prompt.device))
        for half, so_far in errors.items():
            so_far.append(float((half.timed_step(rows)[1] - direction).norm()))
        peft_best.timed_step(sorted_rows)

    def speedup(faster: Contender, other: Contender) -> float:
        return other.median_seconds / faster.median_seconds

    share_of_peak = median(rates[1:]) / median(peaks)
    print_row(
        case,
        f"{ours.median_seconds:.2f} ({ours.kernels.matmul})",
        f"{peft.median_seconds:.2f}",
        f"{speedup(ours, peft):.1f}×",
        f"{speedup(same_routine, peft):.1f}×",
        f"{speedup(*errors):.1f}×" if errors else "no bf16",
        f"{speedup(ours_best, peft_best):.1f}×",
        f"{share_of_peak:.0%} of {median(peaks) / 1e9:.0f} GFLOP/s",
        " / ".join(f"{median(so_far):.1%}" for so_far in errors.values()),
    )
    return case.labels() | {
        "matmul": ours.kernels.matmul,
        "ours_seconds": round(ours.median_seconds, 3),
        "ours_same_matmul_seconds": round(same_routine.median_seconds, 3),
        "peft_seconds": round(peft.median_seconds, 3),
        "peft_sorted_seconds": round(peft_best.median_seconds, 3),
        "share_of_peak": round(share_of_peak, 2),
    }


def compare_in_bf16(case: Case, steps: int) -> None:
    """Two copies of the backbone, where `compare` holds five: a 7B one fits a single GPU."""
    ours = Ours(case, "trainer.precision=bf16")
    plan = ours.plan
    peft = Peft(case.backbone, ours.prompt.detach(), torch.bfloat16)
    for step in range(steps + 1):
        loss, expected = (x.timed_step(plan.data.batch(step * case.batch))[0] for x in (ours, peft))
        if not abs(loss / expected - 1) < BF16_LOSS_TOLERANCE:
            raise SystemExit(f"{case}: our loss is {loss}, and PEFT's is {expected}.")
    seconds = ours.median_seconds, peft.median_seconds
    leads = seconds[1] / seconds[0], sum(peft.seconds) / sum(ours.seconds)
    print_row(case, *(f"{1000 * x:.1f}" for x in seconds), *(f"{x:.1f}×" for x in leads))


def _length_sorted(rows: Sequence[Row], size: int, count: int) -> list[Sequence[Row]]:
    """Batches from evenly spaced places in the whole set, sorted by length."""
    ordered = sorted(rows, key=len)
    starts = (max(0, len(rows) - size) * (2 * n + 1) // (2 * count) for n in range(count))
    return [ordered[start : start + size] for start in starts]


def report_speed(cases: Sequence[Case], options: argparse.Namespace) -> list[dict[str, Any]]:
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    results, speedups = [], {}
    for case in cases:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            figures = compare(case, options, pool)
        results.append(figures)
        ours = figures["ours_seconds"], figures["ours_same_matmul_seconds"]
        speedups[str(case)] = [figures["peft_seconds"] / seconds for seconds in ours]
    if options.chart:
        write_chart(options.chart, speedups)
    return results


def main() -> None:
    parser = case_parser(__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--compile", action="store_true", help="PEFT's best uses torch.compile")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--only", choices=["speed", "memory", "ranks", "bf16"])
    options = parser.parse_args()
    if options.record and (options.only == "bf16" or options.compile):
        parser.error("--record has no results file for --only bf16 or --compile")
    is_standard, results = options.backbone is None, {}
    with tempfile.TemporaryDirectory() as scratch:
        cases = chosen_cases(options, standard_cases(options.data), Path(scratch))
        if options.only in (None, "speed"):
            results["speed"] = report_speed(cases, options)
        if options.only == "bf16":
            print_row("Case", "Ours, ms", "PEFT, ms", "Speed-up", "With first steps and recording")
            for case in cases:
                compare_in_bf16(case, options.steps)
        if options.only in (None, "memory"):
            results["memory"] = scaling.report_memory(cases[3 if is_standard else 0], cases[0])
        if options.only in (None, "ranks"):
            split = [cases[2], cases[5]] if is_standard else cases
            results["ranks"] = scaling.report_ranks(split, Path(scratch))
    if options.record:
        for name, figures in results.items():
            record(name, f'make bench DATA=FOLDER ARGS="--only {name}"', figures, gpu_name())


if __name__ == "__main__":
    main()
