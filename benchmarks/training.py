"""Our training step beside PEFT's, in alternation, on the same model, rows and threads."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Sequence
from functools import partial
from multiprocessing.pool import Pool
from operator import truediv
from pathlib import Path
from statistics import median

import torch

from benchmarks import scaling
from benchmarks.cases import GPT2, SMOL, T5, Case, case_parser, chosen_cases, print_row
from benchmarks.chart import write_chart
from benchmarks.contenders import Contender, InPeerProcess, Ours, Peft
from benchmarks.limit import has_fast_bf16, needed_flops, peak_flops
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


def race(case: Case, options: argparse.Namespace, pool: Pool) -> tuple[float, float]:
    """Prints the case's row. Returns the speed-up, and that with PEFT's own matrix routine."""
    plan, train_step = case.train_step()
    ours = same_routine = Ours(train_step)
    prompt = ours.prompt.detach()
    peer = partial(InPeerProcess, pool, case.backbone, prompt)
    peft = peer()
    if plan.config.model.matmul != "torch":
        same_routine = Ours(case.train_step("model.matmul=torch")[1])
    errors: dict[Contender, list[float]] = {}
    if has_fast_bf16(prompt.device):
        ours_best = Ours(case.train_step("trainer.precision=bf16")[1])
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
        for half, own_errors in errors.items():
            own_errors.append(float((half.timed_step(rows)[1] - direction).norm()))
        peft_best.timed_step(sorted_rows)

    def lead(own: Contender, other: Contender) -> float:
        """Step by step, because a shared machine's speed drifts."""
        return median(map(truediv, other.seconds[1:], own.seconds[1:]))

    leads = lead(ours, peft), lead(same_routine, peft)
    print_row(
        case,
        f"{ours.median_seconds:.2f} ({plan.config.model.matmul})",
        f"{peft.median_seconds:.2f}",
        *(f"{x:.1f}×" for x in leads),
        f"{lead(*errors):.1f}×" if errors else "no bf16",
        f"{peft_best.median_seconds / ours_best.median_seconds:.1f}×",
        f"{median(rates[1:]) / median(peaks):.0%} of {median(peaks) / 1e9:.0f} GFLOP/s",
        " / ".join(f"{median(own):.1%}" for own in errors.values()),
    )
    return leads


def race_in_bf16(case: Case, steps: int) -> None:
    """Two copies of the backbone, where `race` holds five: a 7B one fits a single GPU."""
    plan, train_step = case.train_step("trainer.precision=bf16")
    ours = Ours(train_step)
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


def main() -> None:
    parser = case_parser(__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--compile", action="store_true", help="PEFT's best uses torch.compile")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--only", choices=["speed", "memory", "ranks", "bf16"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cases = chosen_cases(options, standard_cases(options.data), Path(scratch))
        if options.only in (None, "speed"):
            print_row(*COLUMNS)
            print_row(*["---"] * len(COLUMNS))
            leads = {}
            for case in cases:
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    leads[str(case)] = race(case, options, pool)
            if options.chart:
                write_chart(options.chart, leads)
        if options.only == "bf16":
            print_row("Case", "Ours, ms", "PEFT, ms", "Speed-up", "With first steps and recording")
            for case in cases:
                race_in_bf16(case, options.steps)
        is_standard = options.backbone is None
        if options.only in (None, "memory"):
            scaling.report_memory(cases[3 if is_standard else 0], cases[0])
        if options.only in (None, "ranks"):
            scaling.report_ranks([cases[2], cases[5]] if is_standard else cases, Path(scratch))


if __name__ == "__main__":
    main()
