"""Curves over a run's steps, as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median_high

from markupsafe import Markup

_WIDTH, _HEIGHT = 440, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 420, 28, 200
_MAX_POINTS = 150
_MAX_DOTS = 30
_COLOURS = 8
_MOST_ABOVE_OTHERS = 3  # a curve that has diverged would flatten the rest

Points = Sequence[tuple[float, float]]


def line_chart(curves: Mapping[str, Points], last_step: int) -> Markup:
    """Returns an SVG chart of the curves. A curve's name is its label, and gives its CSS class."""
    curves = {name: _averaged(points) for name, points in curves.items() if points}
    highest = [max(y for _, y in points) for points in curves.values()] or [1]
    levels = _ticks(min(max(highest), _MOST_ABOVE_OTHERS * median_high(highest)))

    def place(step: float, value: float) -> tuple[float, float]:
        x = _LEFT + (_RIGHT - _LEFT) * step / last_step
        return round(x, 1), round(_BOTTOM - (_BOTTOM - _TOP) * min(1, value / levels[-1]), 1)

    shapes = []
    for level in levels:
        _, y = place(0, level)
        shapes.append(f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{level:.4g}</text>')
    for step in (step for step in _ticks(last_step) if step <= last_step and step % 1 == 0):
        x, _ = place(step, 0)
        shapes.append(f'<text x="{x}" y="{_BOTTOM + 18}" text-anchor="middle">{step:,.0f}</text>')
    gap = min(90, (_RIGHT - _LEFT) / max(1, len(curves)))
    for number, (name, points) in enumerate(curves.items()):
        placed = [place(*point) for point in points]
        dots = placed if len(placed) <= _MAX_DOTS else []
        shapes += [
            f'<g class="{_style(name)}">',
            f'<text x="{_LEFT + gap * number:.0f}" y="14">{name}</text>',
            f'<polyline points="{" ".join(f"{x},{y}" for x, y in placed)}"/>',
            *(f'<circle cx="{x}" cy="{y}" r="3"/>' for x, y in dots),
            "</g>",
        ]
    return Markup(f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(shapes)}</svg>')


def _style(name: str) -> str:
    return f"c{int(name) % _COLOURS}" if name.isdigit() else name


def _averaged(points: Points) -> Points:
    size = math.ceil(len(points) / _MAX_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _ticks(highest: float) -> list[float]:
    """Round numbers from zero to `highest` or just past it."""
    highest = highest if highest > 0 else 1
    unit = 10 ** math.floor(math.log10(highest / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if 6 * unit * factor >= highest)
    return [gap * number for number in range(math.ceil(highest / gap) + 1)]
