"""The table and the chart of `make bench`'s training speed."""

from collections.abc import Sequence
from statistics import geometric_mean

from benchmarks.chart import draw_chart
from benchmarks.markdown import (
    CASE_COLUMNS,
    Json,
    case_cells,
    grid,
    read,
    source_line,
    span,
)


def _seconds(case: Json, side: str) -> str:
    """With at least two significant digits, which a GPU's step needs."""
    seconds = case[f"{side}_seconds"]
    return f"{seconds:.2f}" if seconds >= 0.1 else f"{seconds:#.2g}"


def speedup(case: Json, ours: str = "ours") -> float:
    """The ratio of the two times as they are printed."""
    return float(_seconds(case, "peft")) / float(_seconds(case, ours))


def _virtual_tokens(case: Json) -> str:
    return f"{case['virtual_tokens']}{' deep' if case['deep'] else ''}"


def _label(case: Json) -> str:
    backbone, data = case_cells(case)
    return f"{backbone} ({data}, {_virtual_tokens(case)} virtual)"


def speed_report(cases: Sequence[Json]) -> str:
    """Returns the table of step times and their mean."""
    has_other_matmul = any(case["matmul"] != "torch" for case in cases)
    sides = {"ours": "Ours, s"}
    if has_other_matmul:
        sides["ours_same_matmul"] = "Ours with PEFT's matmul, s"

    rows = []
    for case in cases:
        row = [*case_cells(case), _virtual_tokens(case), _seconds(case, "peft")]
        row += [f"{_seconds(case, side)} ({speedup(case, side):.1f}×)" for side in sides]
        rows.append([*row, f"{case['share_of_peak']:.0%}"])
    columns = [*CASE_COLUMNS, "Virtual tokens", "PEFT, s", *sides.values(), "Share of peak"]
    return grid(columns, rows) + _mean_paragraph(cases)


def _mean_paragraph(cases: Sequence[Json]) -> str:
    counted = [case for case in cases if case["in_mean"]]
    if len(counted) < 2:
        return ""

    def mean(ours: str) -> str:
        return f"{geometric_mean(speedup(case, ours) for case in counted):.2f}×"

    return (
        f"\n\nIn the geometric mean of the first {len(counted)} cases, we have "
        f"**{mean('ours_same_matmul')}** PEFT's speed with the same matmul, and\n"
        f"{mean('ours')} with our default one."
    )


def speed() -> str:
    return f"{speed_report(read('speed')['cases'])}\n\n{source_line('speed')}"


def speed_headline() -> tuple[str, str]:
    """The README's row on speed. It leaves out our matmul's gain, which depends on the CPU."""
    speedups: dict[str, list[float]] = {}
    for case in read("speed")["cases"]:
        speedups.setdefault(case["backbone"], []).append(speedup(case, "ours_same_matmul"))
    spans = [f"{span(values, '.1f')}× on {name}" for name, values in speedups.items()]
    return "Training speed of prompts, two CPU cores, the same matmul", ", ".join(spans)


def speed_chart(cases: Sequence[Json]) -> str:
    sides = ["ours"]
    if any(case["matmul"] != "torch" for case in cases):
        sides.append("ours_same_matmul")
    return draw_chart({_label(case): [speedup(case, side) for side in sides] for case in cases})
