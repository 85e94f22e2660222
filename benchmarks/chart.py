"""The speed-ups as a bar chart."""

from collections.abc import Mapping
from html import escape
from pathlib import Path

_WIDTH, _LABELS, _ROW, _TOP = 760, 290, 30, 44
_SERIES = (("#1f6feb", "as installed"), ("#a5c8ff", "with PEFT's matrix routine"))


def write_chart(path: Path, leads: Mapping[str, tuple[float, float]]) -> None:
    unit = (_WIDTH - _LABELS - 60) / max(map(max, leads.values()))
    height = _TOP + _ROW * len(leads) + 24
    shapes = [f'<rect width="{_WIDTH}" height="{height}" fill="white"/>']

    def text(x: float, y: float, content: str, anchor: str = "start") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(content)}</text>')

    def bar(x: float, y: float, width: float, colour: str) -> None:
        shapes.append(f'<rect x="{x}" y="{y}" width="{width:.0f}" height="12" fill="{colour}"/>')

    text(_LABELS - 8, 24, "Training speed as a multiple of PEFT's, float32", "end")
    for number, (colour, name) in enumerate(_SERIES):
        bar(_LABELS + 120 * number, 14, 12, colour)
        text(_LABELS + 120 * number + 18, 24, name)
    for row, (case, values) in enumerate(leads.items()):
        top = _TOP + _ROW * row
        text(_LABELS - 8, top + 16, case, "end")
        for number, ((colour, _), value) in enumerate(zip(_SERIES, values, strict=True)):
            bar(_LABELS, top + 12 * number, unit * value, colour)
            text(_LABELS + unit * value + 4, top + 12 * number + 10, f"{value:.1f}×")
    peer = _LABELS + unit
    shapes.append(f'<path d="M{peer:.0f} {_TOP - 4}V{height - 22}" stroke="#444"/>')
    text(peer, height - 8, "PEFT", "middle")
    size = f'width="{_WIDTH}" height="{height}" font-family="sans-serif" font-size="11"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"]
    path.write_text("\n".join(lines), encoding="utf-8")
