"""The speed-ups as a bar chart."""

from collections.abc import Mapping, Sequence
from html import escape

_WIDTH, _LABELS, _ROW, _TOP, _BAR = 760, 290, 30, 44, 12
_SERIES = (("#1f6feb", "default matmul"), ("#a5c8ff", "with PEFT's matmul"))


def draw_chart(speedups: Mapping[str, Sequence[float]]) -> str:
    """An SVG image. A case has its speed-up, and may also have that with PEFT's matmul backend."""
    series = _SERIES[: max(map(len, speedups.values()))]
    unit = (_WIDTH - _LABELS - 60) / max(map(max, speedups.values()))
    height = _TOP + _ROW * len(speedups) + 24
    shapes = [f'<rect width="{_WIDTH}" height="{height}" fill="white"/>']

    def text(x: float, y: float, content: str, anchor: str = "start") -> None:
        shapes.append(f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(content)}</text>')

    def bar(x: float, y: float, width: float, colour: str) -> None:
        size = f'width="{width:.0f}" height="{_BAR}"'
        shapes.append(f'<rect x="{x}" y="{y}" {size} fill="{colour}"/>')

    text(_LABELS - 8, 24, "Training speed as a multiple of PEFT's, float32", "end")
    if len(series) > 1:
        for number, (colour, name) in enumerate(series):
            bar(_LABELS + 120 * number, 14, _BAR, colour)
            text(_LABELS + 120 * number + 18, 24, name)
    for row, (case, values) in enumerate(speedups.items()):
        middle = _TOP + _ROW * row + _BAR
        text(_LABELS - 8, middle + 4, case, "end")
        for number, ((colour, _), value) in enumerate(zip(series, values, strict=True)):
            top = middle - _BAR * len(series) // 2 + _BAR * number
            bar(_LABELS, top, unit * value, colour)
            text(_LABELS + unit * value + 4, top + 10, f"{value:.1f}×")
    peer = _LABELS + unit
    shapes.append(f'<path d="M{peer:.0f} {_TOP - 4}V{height - 22}" stroke="#444"/>')
    text(peer, height - 8, "PEFT", "middle")
    size = f'width="{_WIDTH}" height="{height}" font-family="sans-serif" font-size="11"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"]
    return "\n".join(lines)
