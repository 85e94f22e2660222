"""The table and the chart of `make bench`'s training speed."""

from collections.abc import Sequence
from statistics import geometric_mean

from benchmarks.chart import draw_chart
from benchmarks.markdown import (
    CASE_COLUMNS,
    NOT_MEASURED,
    Json,
    case_cells,
    grid,
    read,
    source_line,
    span,
)

_OTHER_PEERS = {"peft_sorted": "PEFT sorted", "peft_compiled": "PEFT compiled"}


def _seconds(case: Json, side: str) -> str:
    """With at least two significant digits, which a GPU's step needs."""
    seconds = case[f"{side}_seconds"]
    return f"{seconds:.2f}" if seconds >= 0.1 else f"{seconds:#.2g}"


def speedup(case: Json, ours: str = "ours", peer: str = "peft") -> float:
    """The ratio of the two times as they are printed."""
    return float(_seconds(case, peer)) / float(_seconds(case, ours))


def _peer_cells(case: Json, peer: str) -> list[str]:
    if f"{peer}_seconds" not in case:
        return [NOT_MEASURED, ""]
    return [_seconds(case, peer), f"{speedup(case, peer=peer):.1f}×"]


def _virtual_tokens(case: Json) -> str:
    return f"{case['virtual_tokens']}{' deep' if case['deep'] else ''}"


def speed_report(cases: Sequence[Json]) -> str:
    """A side that no case has gets no columns."""
    has_other_matmul = any(case["matmul"] != "torch" for case in cases)
    peers = [peer for peer in _OTHER_PEERS if any(f"{peer}_seconds" in case for case in cases)]
    columns = [*CASE_COLUMNS, "Virtual tokens", "Ours, s", "PEFT, s", "Speed-up"]
    if has_other_matmul:
        columns += ["Ours with PEFT's matmul, s", "Speed-up"]
    for peer in peers:
        columns += [f"{_OTHER_PEERS[peer]}, s", "Speed-up"]

    rows = []
    for case in cases:
        row = [*case_cells(case), _virtual_tokens(case), _seconds(case, "ours")]
        row += _peer_cells(case, "peft")
        if has_other_matmul:
            row += [_seconds(case, "ours_same_matmul"), f"{speedup(case, 'ours_same_matmul'):.1f}×"]
        for peer in peers:
            row += _peer_cells(case, peer)
        rows.append([*row, f"{case['share_of_peak']:.0%}"])
    return grid([*columns, "Share of peak"], rows) + _mean_paragraph(cases)


def _mean_paragraph(cases: Sequence[Json]) -> str:
    speedups = [speedup(case, "ours_same_matmul") for case in cases if case["in_mean"]]
    if len(speedups) < 2:
        return ""
    return (
        f"\n\nThe geometric mean of the first {len(speedups)} cases is "
        f"**{geometric_mean(speedups):.2f}×** PEFT's speed, with the same matmul on both sides."
    )


def speed() -> str:
    return f"{speed_report(read('speed')['cases'])}\n\n{source_line('speed')}"


def speed_headline() -> tuple[str, str]:
    speedups: dict[str, list[float]] = {}
    for case in read("speed")["cases"]:
        speedups.setdefault(case["backbone"], []).append(speedup(case))
    spans = [f"{span(values, '.1f')}× on {name}" for name, values in speedups.items()]
    return "Training speed, two CPU cores", ", ".join(spans)


def speed_chart(cases: Sequence[Json]) -> str:
    sides = ["ours"]
    if any(case["matmul"] != "torch" for case in cases):
        sides.append("ours_same_matmul")
    speedups = {}
    for case in cases:
        label = ", ".join([*case_cells(case), f"{_virtual_tokens(case)} virtual"])
        speedups[label] = [speedup(case, side) for side in sides]
    return draw_chart(speedups)
