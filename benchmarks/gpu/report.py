"""The timings' results as Markdown: a table for each kind that has a figure, and what is left."""

from collections.abc import Sequence

from benchmarks.gpu.grid import (
    ATTENTION,
    BESIDE_LORA,
    BESIDE_PEFT,
    COMPILED,
    DECODING,
    INT8,
    NF4,
    OURS,
    PEFT,
    TORCH,
    TRAINING,
    TRITON,
)
from benchmarks.gpu.targets import (
    BANDWIDTH_TARGETS,
    BUSY_TARGET,
    SHARE_OF_PEAK_TARGETS,
    SPEEDUP_TARGETS,
    TOKEN_RATE_TARGETS,
)
from benchmarks.markdown import NOT_MEASURED, Json, grid, ratio

Sides = dict[str, Json]
"""The cases that differ only in their side."""

_CASE_COLUMNS = ["Backbone", "Tokens × batch"]
_TRAINERS = (OURS, PEFT, COMPILED)
_WEIGHTS = {OURS: "bf16", INT8: "int8", NF4: "NF4"}
_KERNELS = {TORCH: "PyTorch", TRITON: "Triton"}
_LABELS = ("backbone", "head_size", "tokens", "batch", "shared")


def timings_report(results: Json) -> str:
    """Returns the tables, and then whatever is not in them, with the reason."""
    notices = dict.fromkeys(x for case in results["cases"] for x in case.get("notices", []))
    remarks = [f"- Not installed: {package}" for package in results["absent"]]
    remarks += [*(f"- Notice: {notice}" for notice in notices), *_gaps(results["cases"])]
    return "\n\n".join(filter(None, [timings_tables(results), "\n".join(remarks)]))


def timings_tables(results: Json) -> str:
    """Returns the tables of what has been measured."""
    peak, bandwidth, parts = results["matrix_peak_flops"], results["bytes_per_second"], []
    if rows := measured_rows(results, BESIDE_PEFT):
        parts += ["A prompt beside PEFT's:", _times(rows), _usage(rows, peak)]
    if rows := measured_rows(results, BESIDE_LORA):
        parts += ["An adapter beside PEFT's LoRA:", _times(rows), _usage(rows, peak)]
    if rows := measured_rows(results, TRAINING):
        parts += ["Training:", _training(rows)]
    if rows := measured_rows(results, DECODING):
        parts += ["Decoding:", _decoding(rows, bandwidth)]
    if rows := measured_rows(results, ATTENTION):
        parts += ["Attention:", _attention(rows)]
    if peak is not None:
        parts.append(
            f"The fastest matmul made {peak / 1e12:.3g} TFLOP/s, and a copy read and wrote "
            f"{bandwidth / 1e12:.3g} TB/s."
        )
    return "\n\n".join(parts)


def measured_rows(results: Json, kind: str) -> list[Sides]:
    """Those in which some side has figures."""
    rows: dict[tuple[object, ...], Sides] = {}
    for case in results["cases"]:
        if case["kind"] == kind and "not_measured" not in case:
            rows.setdefault(tuple(map(case.get, _LABELS)), {})[case["side"]] = case
    return list(rows.values())


def speedup(row: Sides, side: str, peer: str, digits: int = 1) -> float | None:
    if side not in row or peer not in row:
        return None
    return ratio(row[peer]["step_ms"], row[side]["step_ms"], digits)


def _filled_grid(columns: Sequence[str], lines: Sequence[Sequence[object]]) -> str:
    """Returns a table without the columns that have no figure."""
    kept = [n for n in range(len(columns)) if {line[n] for line in lines} - {"", NOT_MEASURED}]
    return grid([columns[n] for n in kept], ([line[n] for n in kept] for line in lines))


def _labels(row: Sides) -> Json:
    return next(iter(row.values()))


def _case_cells(case: Json) -> list[str]:
    return [case["backbone"], f"{case['tokens']:,} × {case['batch']}"]


def _figure(row: Sides, side: str, key: str, form: str) -> str:
    return _optional(row.get(side, {}).get(key), form) or NOT_MEASURED


def _optional(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def _times(rows: Sequence[Sides]) -> str:
    lines = []
    for row in rows:
        case = _labels(row)
        ours, peft, compiled = (_figure(row, side, "step_ms", "{:.1f}") for side in _TRAINERS)
        target = SPEEDUP_TARGETS.get((case["kind"], case["backbone"], case["tokens"]))
        ratios = speedup(row, OURS, PEFT), speedup(row, OURS, COMPILED), target
        over_peft, over_compiled, wanted = (_optional(x, "{:.1f}×") for x in ratios)
        lines.append([*_case_cells(case), ours, peft, over_peft, wanted, compiled, over_compiled])
    columns = ["Ours, ms", "PEFT, ms", "Speed-up", "Target", "PEFT compiled, ms", "Speed-up"]
    return _filled_grid([*_CASE_COLUMNS, *columns], lines)


def _usage(rows: Sequence[Sides], peak_flops: float) -> str:
    lines = []
    for row in rows:
        case, share = _labels(row), NOT_MEASURED
        if OURS in row:
            share = f"{row[OURS]['needed_flops_per_second'] / peak_flops:.0%}"
        target = SHARE_OF_PEAK_TARGETS.get((case["kind"], case["backbone"], case["tokens"]))
        line = [*_case_cells(case), share, _optional(target, "{:.0%}")]
        line += [_figure(row, side, "busy_share", "{:.0%}") for side in (OURS, PEFT)]
        lines.append(line + [_figure(row, side, "peak_gb", "{:.1f}") for side in _TRAINERS])
    columns = ["Share of peak", "Target", f"GPU busy (target {BUSY_TARGET:.0%})", "Busy with PEFT"]
    columns += ["Ours, GB", "PEFT, GB", "PEFT compiled, GB"]
    return _filled_grid([*_CASE_COLUMNS, *columns], lines)


def _training(rows: Sequence[Sides]) -> str:
    lines = []
    for row in rows:
        for side, case in row.items():
            target = TOKEN_RATE_TARGETS.get((case["backbone"], side, case["tokens"]))
            line = [*_case_cells(case), _WEIGHTS[side], f"{case['step_ms']:.1f}"]
            line += [f"{case['tokens_per_second']:,}", _optional(target, "{:,}")]
            lines.append([*line, f"{case['peak_gb']:.1f}"])
    return _filled_grid([*_CASE_COLUMNS, "Weights", "Step, ms", "Tokens/s", "Target", "GB"], lines)


def _decoding(rows: Sequence[Sides], bandwidth: float) -> str:
    lines = []
    for row in rows:
        for side, case in row.items():
            share = case["bytes_per_step"] / bandwidth / (case["step_ms"] / 1000)
            target = BANDWIDTH_TARGETS.get((case["backbone"], side, case["tokens"], case["batch"]))
            over_bf16 = None if side == OURS else speedup(row, side, OURS, digits=2)
            line = [*_case_cells(case), _WEIGHTS[side], f"{case['step_ms']:.2f}"]
            line += [f"{case['tokens_per_second']:,.0f}", f"{share:.0%}"]
            lines.append([*line, _optional(target, "{:.0%}"), _optional(over_bf16, "{:.2f}×")])
    columns = ["Weights", "Step, ms", "Tokens/s", "Share of bandwidth", "Target", "Against bf16"]
    return _filled_grid(["Backbone", "Input tokens × batch", *columns], lines)


def _attention(rows: Sequence[Sides]) -> str:
    lines = []
    for row in rows:
        case = _labels(row)
        line = [case["head_size"], f"{case['tokens']:,} × {case['batch']}", f"{case['shared']:,}"]
        for key in ("forward_ms", "step_ms"):
            line += [_figure(row, kernel, key, "{:.2f}") for kernel in _KERNELS]
        lines.append([*line, _optional(speedup(row, TRITON, TORCH, digits=2), "{:.2f}×")])
    columns = ["Head size", "Keys × rows", "Shared keys", "PyTorch forward, ms", "Triton"]
    columns += ["PyTorch forward and backward, ms", "Triton", "Triton's speed-up"]
    return _filled_grid(columns, lines)


def _gaps(cases: Sequence[Json]) -> list[str]:
    sizes: dict[tuple[str, str], list[str]] = {}
    for case in cases:
        what = ", ".join(filter(None, [case["kind"], case["backbone"], case["side"]]))
        size = f"{case['tokens']:,} × {case['batch']}"
        if case["kind"] == ATTENTION:
            size += f" with {case['shared']:,} shared at head size {case['head_size']}"
        for key, gap in (("not_measured", what), ("busy_not_measured", f"{what}, GPU busy")):
            if key in case:
                sizes.setdefault((gap, case[key]), []).append(size)
    return [
        f"- Not measured: {what} ({', '.join(x)}): `{reason}`"
        for (what, reason), x in sizes.items()
    ]
