"""Both sides in bfloat16: their speed, and how far their gradients are from float32's."""

from collections.abc import Sequence
from statistics import median

import torch

from benchmarks.cases import Case, print_row
from benchmarks.contenders import Contender, Ours, Peft, losses_agree
from benchmarks.markdown import Json, ratio


def report_speed(cases: Sequence[Case], steps: int) -> None:
    """It holds only two copies of the backbone, so that a 7B one fits a single GPU."""
    columns = ("Case", "Ours, ms", "PEFT, ms", "Speed-up", "With first steps and recording")
    print_row(*columns)
    print_row(*["---"] * len(columns))
    for case in cases:
        ours = Ours(case, "trainer.precision=bf16")
        peft = Peft(case.backbone, ours.prompt_for_peer(), torch.bfloat16)
        for step in range(steps + 1):
            rows = ours.plan.data.batch(step * case.batch)
            loss, expected = ours.timed_step(rows), peft.timed_step(rows)
            if not losses_agree(loss, expected, torch.bfloat16):
                raise SystemExit(f"{case}: our loss is {loss}, and PEFT's is {expected}.")
        our_ms, peft_ms = 1000 * ours.median_seconds, 1000 * peft.median_seconds
        speedup, overall = ratio(peft_ms, our_ms, digits=1), sum(peft.seconds) / sum(ours.seconds)
        print_row(case, f"{our_ms:.1f}", f"{peft_ms:.1f}", f"{speedup:.1f}×", f"{overall:.1f}×")


def report_errors(cases: Sequence[Case], steps: int) -> list[Json]:
    """The distance of the prompt's normalised gradient from PEFT's in float32."""
    print_row("Case", "Our gradient's error", "PEFT's")
    print_row(*["---"] * 3)
    results = []
    for case in cases:
        ours = Ours(case, "trainer.precision=bf16")
        exact = Peft(case.backbone, ours.prompt_for_peer())
        peft = Peft(case.backbone, ours.prompt_for_peer(), autocast=True)
        errors: dict[Contender, list[float]] = {ours: [], peft: []}
        for step in range(steps):
            rows = ours.plan.data.batch(step * case.batch)
            exact.timed_step(rows)
            for side, so_far in errors.items():
                side.timed_step(rows)
                so_far.append(
                    float((side.gradient_direction() - exact.gradient_direction()).norm())
                )
        our_error, peft_error = (round(median(so_far), 3) for so_far in errors.values())
        print_row(case, f"{our_error:.1%}", f"{peft_error:.1%}")
        results.append(case.labels() | {"ours_error": our_error, "peft_error": peft_error})
    return results
