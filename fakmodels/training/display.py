"""A run's progress, on stderr."""

import io
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from statistics import fmean
from typing import Any, Self, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from .run_dir import Line

_LOG_SECONDS = 10


class Display:
    """A bar on a terminal. Anywhere else, the same words as a line every few seconds."""

    def __init__(self, steps: int, figures: tuple[str, ...], shown: bool, on_closed: Callable[[], None]) -> None:
        self.steps = steps
        self.figures = figures
        self.recent: deque[Line] = deque(maxlen=10)
        self.printed_at = -math.inf
        stream = cast(TextIO, _ClosableStream(sys.stderr or io.StringIO(), on_closed))
        self.console = Console(file=stream, quiet=not shown, markup=False, highlight=False, soft_wrap=True)
        self.has_bar = shown and self.console.is_terminal
        self.bar = Progress(
            BarColumn(20),
            TextColumn("{task.description}"),
            console=self.console,
            disable=not self.has_bar,
            refresh_per_second=2,
        )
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
        step = line["step"]
        figures = "  ".join(f"{name} {self._recent_mean(name):.3f}" for name in self.figures)
        seconds = self._recent_mean("seconds")
        rate = self._recent_mean("tokens") / seconds
        left = timedelta(seconds=round(seconds * (self.steps - step)))
        text = f"step {step}/{self.steps}  {figures}  {rate:,.0f} tokens/s  {left} left"
        self.bar.update(self.task, completed=step, description=text)
        is_due = step == self.steps or time.monotonic() > self.printed_at + _LOG_SECONDS
        if is_due and not self.has_bar:
            self.printed_at = time.monotonic()
            self.say(text)

    def held_out(self, line: Line) -> None:
        figures = ", ".join(f"{name} {line[name]:.4f}" for name in self.figures)
        self.say(f"held-out {figures} at step {line['step']}")

    def _recent_mean(self, name: str) -> float:
        return fmean([line[name] for line in self.recent if name in line] or [math.nan])


class _ClosableStream:
    """A stream that reports it, and does not raise, when its terminal or the reader of its pipe has gone."""

    def __init__(self, stream: TextIO, on_closed: Callable[[], None]) -> None:
        self.stream = stream
        self.on_closed = on_closed

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            self.on_closed()
            # Or else every later write would fail too, and so would Python's own flush at exit.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
        return len(text)

    def flush(self) -> None:
        """`write` has done so."""
