"""The tables of training speed on a GPU: those of `make gpu-check`, and an earlier measurement."""

from collections.abc import Sequence

from benchmarks.gpu.grid import (
    BUSY_TARGET,
    COMPILED,
    FULL,
    OURS,
    PEFT,
    SHARE_OF_PEAK_TARGETS,
    SPEEDUP_TARGETS,
)
from benchmarks.markdown import (
    NOT_MEASURED,
    Json,
    grid,
    is_recorded,
    ratio,
    read,
    source_line,
    table,
)

_CHECK = "gpu_check"
_CASE_COLUMNS = ["Backbone", "Tokens × batch"]
_SIDES = {OURS: "ours", PEFT: "PEFT", COMPILED: "PEFT compiled"}
_GPU_SIDES = {"peft": "PEFT", "ours": "Ours", "ours-eager": "Ours, `cuda_graphs: false`"}


def _gpu_speedup(data: str, side: str) -> float:
    times = {case["side"]: case["step_ms"] for case in read("gpu")["cases"] if case["data"] == data}
    return ratio(times["peft"], times[side], digits=0)


def gpu() -> str:
    rows = []
    for case in read("gpu")["cases"]:
        data, side = case["data"], case["side"]
        speedup = "" if side == "peft" else f"{_gpu_speedup(data, side):.1f}×"
        step, kernels = f"{case['step_ms']:.0f}", f"{case['kernel_ms']:.0f}"
        rows.append([f"{data} × {case['batch']}", _GPU_SIDES[side], step, speedup, kernels])
    return table("gpu", ["Data × batch", "Trainer", "Step, ms", "Speed-up", "In kernels, ms"], rows)


def _case_cells(case: Json) -> list[str]:
    return [case["backbone"], f"{case['tokens']:,} × {case['batch']}"]


def _figure(case: Json, side: str, key: str) -> float | None:
    return None if "not_measured" in case[side] else case[side].get(key)


def _shown(value: float | None, form: str) -> str:
    return NOT_MEASURED if value is None else form.format(value)


def _speedup(case: Json, peer: str) -> float | None:
    ours, theirs = (_figure(case, side, "step_ms") for side in (OURS, peer))
    return None if ours is None or theirs is None else ratio(theirs, ours, digits=1)


def _times(cases: Sequence[Json]) -> str:
    rows = []
    for case in cases:
        ours, peft, compiled = (_shown(_figure(case, x, "step_ms"), "{:.1f}") for x in _SIDES)
        speedups = [_speedup(case, peer) for peer in (PEFT, COMPILED)]
        target = SPEEDUP_TARGETS.get((case["backbone"], case["tokens"]))
        over_peft, over_compiled, wanted = (
            "" if x is None else f"{x:.1f}×" for x in (*speedups, target)
        )
        rows.append([*_case_cells(case), ours, peft, over_peft, wanted, compiled, over_compiled])
    columns = ["Ours, ms", "PEFT, ms", "Speed-up", "Target", "PEFT compiled, ms", "Speed-up"]
    return grid([*_CASE_COLUMNS, *columns], rows)


def _usage(cases: Sequence[Json], peak_flops: float | None) -> str:
    rows = []
    for case in cases:
        rate = _figure(case, OURS, "needed_flops_per_second")
        share = None if rate is None or peak_flops is None else rate / peak_flops
        target = SHARE_OF_PEAK_TARGETS.get((case["backbone"], case["tokens"]))
        row = [*_case_cells(case), _shown(share, "{:.0%}"), f"{target:.0%}" if target else ""]
        row += [_shown(_figure(case, side, "busy_share"), "{:.0%}") for side in (OURS, PEFT)]
        row += [_shown(_figure(case, side, "peak_gb"), "{:.1f}") for side in _SIDES]
        rows.append(row)
    columns = ["Share of peak", "Target", f"GPU busy (target {BUSY_TARGET:.0%})", "With PEFT"]
    columns += ["Ours, GB", "PEFT, GB", "PEFT compiled, GB"]
    return grid([*_CASE_COLUMNS, *columns], rows)


def _gaps(cases: Sequence[Json]) -> list[str]:
    """A list of what was not measured, with the reasons."""
    lengths: dict[tuple[str, str], list[str]] = {}
    for case in cases:
        for side, name in _SIDES.items():
            for key, what in (("not_measured", name), ("busy_not_measured", f"{name}, GPU busy")):
                if key in case[side]:
                    gap = f"{case['backbone']}, {what}", case[side][key]
                    lengths.setdefault(gap, []).append(f"{case['tokens']:,}")
    return [
        f"- Not measured: {what}, rows of {' / '.join(tokens)} tokens: `{reason}`"
        for (what, reason), tokens in lengths.items()
    ]


def check_report(results: Json) -> str:
    cases, tests, peak = results["cases"], results["tests"], results["matrix_peak_flops"]
    facts = "The GPU tests were not run."
    if tests is not None:
        facts = f"The GPU tests: {tests['outcome']} (`{tests['summary']}`)."
    if peak is not None:
        facts += f" The fastest matmul made {peak / 1e12:.3g} TFLOP/s."
    notices = dict.fromkeys(x for case in cases for x in case[OURS].get("notices", []))
    remarks = [*(f"- Notice: {notice}" for notice in notices), *_gaps(cases)]
    parts = [_times(cases), _usage(cases, peak), facts, "\n".join(remarks)]
    return "\n\n".join(filter(None, parts))


def gpu_check() -> str:
    if is_recorded(_CHECK):
        return f"{check_report(read(_CHECK))}\n\n{source_line(_CHECK)}"
    cases = FULL.cases()
    return "\n\n".join([_times(cases), _usage(cases, None), "No GPU has run `make gpu-check` yet."])


def gpu_headline() -> tuple[str, str]:
    """From `make gpu-check`, once it has measured the 1B backbone."""
    results = read(_CHECK) if is_recorded(_CHECK) else {"cases": []}
    speedups = [(x["tokens"], _speedup(x, PEFT)) for x in results["cases"] if x["backbone"] == "1B"]
    parts = [f"{x:.1f}× on rows of {tokens:,} tokens" for tokens, x in speedups if x is not None]
    if parts:
        return f"Training speed, {results['hardware']}, 1B backbone", ", ".join(parts)
    short, long = (_gpu_speedup(data, "ours") for data in ("clinc-domain", "squad"))
    return "Training speed, H200, 1B backbone", f"{short:.1f}× on short rows, {long:.1f}× on long"
