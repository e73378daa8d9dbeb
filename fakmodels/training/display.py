"""What a run shows: a progress bar on stderr, and a loss curve in SVG."""

import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from statistics import fmean
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

Line = dict[str, Any]
_LOG_SECONDS = 10


class Display:
    """A bar on a terminal. Anywhere else, the same words as a line every few seconds."""

    def __init__(self, steps: int, shown: bool) -> None:
        self.steps, self.recent, self.printed = steps, deque[Line](maxlen=10), -float("inf")
        self.console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, soft_wrap=True)
        self.has_bar = shown and self.console.is_terminal
        columns = BarColumn(20), TextColumn("{task.description}")
        self.bar = Progress(*columns, console=self.console, disable=not self.has_bar, refresh_per_second=2)
        self.task = self.bar.add_task("starting", total=steps)

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.has_bar:
            self.bar.stop()

    def say(self, text: str) -> None:
        self.console.print(text)

    def step(self, line: Line) -> None:
        self.recent.append(line)
        loss, tokens, seconds = (fmean(each[key] for each in self.recent) for key in ("loss", "tokens", "seconds"))
        left = timedelta(seconds=round(seconds * (self.steps - line["step"])))
        text = f"step {line['step']}/{self.steps}  loss {loss:.3f}  {tokens / seconds:,.0f} tokens/s  {left} left"
        self.bar.update(self.task, completed=line["step"], description=text)
        if not self.has_bar and (time.monotonic() > self.printed + _LOG_SECONDS or line["step"] == self.steps):
            self.printed = time.monotonic()
            self.say(text)


def loss_curve(metrics: Sequence[Line], held_out: Sequence[Line]) -> str:
    """A long run's steps are averaged down to 500 points."""
    size = len(metrics) // 500 + 1
    groups = [metrics[at : at + size] for at in range(0, len(metrics), size)]
    series = {
        ("training", "#2166ac"): [(group[-1]["step"], fmean(each["loss"] for each in group)) for group in groups],
        ("held out", "#d6600d"): [(each["step"], each["loss"]) for each in held_out],
    }
    points = [point for each in series.values() for point in each]
    last, top = max([1, *(step for step, _ in points)]), max([1e-9, *(loss for _, loss in points)])

    def place(step: float, loss: float) -> tuple[float, float]:
        return round(60 + 550 * step / last, 1), round(320 - 280 * loss / top, 1)

    parts = ['<rect width="640" height="370" fill="white"/>', '<text x="320" y="360">step</text>']
    for quarter in range(5):
        step, loss = round(last * quarter / 4), top * quarter / 4
        x, y = place(step, loss)
        parts.append(f'<path d="M60 {y}H610" stroke="#ddd"/><text x="{x}" y="340">{step}</text>')
        parts.append(f'<text x="32" y="{y + 4}">{loss:.3g}</text>')
    for index, ((name, colour), line) in enumerate(item for item in series.items() if item[1]):
        path = " ".join("{},{}".format(*place(*point)) for point in line)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="{260 + 130 * index}" y="24" fill="{colour}">{name} loss</text>')
    style = 'font-family="sans-serif" font-size="13" text-anchor="middle"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 370" {style}>', *parts, "</svg>\n"])
