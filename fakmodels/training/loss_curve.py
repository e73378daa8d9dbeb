"""A run's losses, or its rewards, as an SVG chart."""

from statistics import fmean
from typing import NamedTuple
from xml.sax.saxutils import escape

from .metrics import History

_MAX_POINTS = 500
# The edges of the plot, in a chart of 640 by 370.
_HEIGHT = 370
_LEFT = 60
_RIGHT = 610
_TOP = 40
_BOTTOM = 320
_OPENING = """\
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 {height}"
     font-family="sans-serif" font-size="13" text-anchor="middle">
<rect width="640" height="{height}" fill="white"/>"""


class Point(NamedTuple):
    step: int
    value: float


def loss_curve(history: History, figures: tuple[str, ...]) -> str:
    """A chart for each figure, one below another."""
    parts = [_OPENING.format(height=_HEIGHT * len(figures))]
    for index, figure in enumerate(figures):
        parts += _chart(history, figure, index * _HEIGHT)
    return "\n".join([*parts, "</svg>\n"])


def _chart(history: History, figure: str, top: int) -> list[str]:
    training = _averaged([Point(line["step"], line[figure]) for line in history.metrics if figure in line])
    held_out = [Point(line["step"], line[figure]) for line in history.held_out if figure in line]
    last_step = max([1, *(point.step for point in training + held_out)])
    values = [point.value for point in training + held_out]
    lowest = min([0.0, *values])
    span = max([1e-9, *values]) - lowest

    def x(step: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(top + _BOTTOM - (_BOTTOM - _TOP) * (value - lowest) / span, 1)

    parts = [f'<text x="320" y="{top + 360}">step</text>']
    for quarter in range(5):
        step = round(last_step * quarter / 4)
        value = lowest + span * quarter / 4
        parts.append(f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(step)}" y="{top + 340}">{step}</text>')
        parts.append(f'<text x="32" y="{y(value) + 4}">{value:.3g}</text>')
    for name, colour, left, points in (("training", "#2166ac", 190, training), ("held out", "#d6600d", 470, held_out)):
        if points:
            path = " ".join(f"{x(point.step)},{y(point.value)}" for point in points)
            parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
            parts.append(f'<text x="{left}" y="{top + 24}" fill="{colour}">{name} {escape(figure)}</text>')
    return parts


def _averaged(points: list[Point]) -> list[Point]:
    """A long run's steps, in at most `_MAX_POINTS` groups."""
    size = len(points) // _MAX_POINTS + 1
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [Point(group[-1].step, fmean(point.value for point in group)) for group in groups]
