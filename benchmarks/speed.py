"""One case's float32 step, ours and PEFT's in alternation, on the same model, rows and threads."""

from collections.abc import Sequence
from multiprocessing.pool import Pool
from statistics import median

import torch

from benchmarks.cases import Case
from benchmarks.contenders import Contender, InPeerProcess, Ours, drop_peers, losses_agree
from benchmarks.limit import needed_flops, peak_flops
from benchmarks.markdown import Json
from megatron_ptune.data.rows import Row


def compare_speed(case: Case, steps: int, pool: Pool, *, compiled: bool) -> Json:
    """Returns the median times of our step, and of PEFT's as an expert sets it up.

    The expert's has batches sorted by length, the head on the answers alone, and `torch.compile`.
    A plain PEFT gives the losses that all must agree with.
    """
    ours = Ours(case)
    plan, prompt = ours.plan, ours.prompt_for_peer()
    plain = InPeerProcess(pool, case.backbone, prompt)
    peft = InPeerProcess(pool, case.backbone, prompt, compiled=compiled, answers_only=True)
    checked: dict[str, Contender] = {"ours": ours}
    if ours.kernels.matmul != "torch":
        checked["ours_same_matmul"] = Ours(case, "model.matmul=torch")

    def check(name: str, loss: float, expected: float) -> None:
        if not losses_agree(loss, expected, torch.float32):
            raise SystemExit(f"{case}: the loss of {name} is {loss}, and PEFT's is {expected}.")

    batches = [plan.data.batch(step * case.batch) for step in range(steps + 1)]
    sorted_batches = _length_sorted(plan.data.training.rows, case.batch, steps)
    peak = peak_flops(prompt.device)
    for step, rows in enumerate(batches):
        expected = plain.timed_step(rows)
        for name, contender in checked.items():
            check(name, contender.timed_step(rows), expected)
        if step == 0:  # which warms up, and is not timed
            check("the expert's set-up", peft.timed_step(rows), expected)
        else:
            peft.timed_step(sorted_batches[step - 1])
    pool.apply(drop_peers)
    peak = max(peak, peak_flops(prompt.device))

    sides = {"ours": ours, "ours_same_matmul": ours, "peft": peft} | checked
    rates = [
        needed_flops(plan.backbone.architecture, rows, deep=case.deep) / seconds
        for rows, seconds in zip(batches[1:], ours.seconds[1:], strict=True)
    ]
    return {
        **case.labels(),
        "deep": case.deep,
        "steps": steps,
        "matmul": ours.kernels.matmul,
        **{f"{name}_seconds": round(side.median_seconds, 5) for name, side in sides.items()},
        "share_of_peak": round(median(rates) / peak, 2),
    }


def _length_sorted(rows: Sequence[Row], size: int, count: int) -> list[Sequence[Row]]:
    """Batches from evenly spaced places in the whole set, sorted by length."""
    ordered = sorted(rows, key=len)
    starts = (max(0, len(rows) - size) * (2 * n + 1) // (2 * count) for n in range(count))
    return [ordered[start : start + size] for start in starts]
