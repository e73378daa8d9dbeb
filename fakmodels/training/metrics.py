"""Where a run's measurements go: its history, its folder and accelerate's trackers."""

from dataclasses import dataclass, field

from .distributed import Processes
from .run_dir import HELD_OUT, METRICS, Line, RunFolder
from .run_settings import RunSettings


@dataclass
class History:
    """The lines of metrics.jsonl and held_out.jsonl."""

    metrics: list[Line] = field(default_factory=list)
    held_out: list[Line] = field(default_factory=list)


class MetricsLog:
    def __init__(self, history: History, folder: RunFolder | None, settings: RunSettings, processes: Processes) -> None:
        self.history = history
        self.folder = folder if processes.is_first else None
        self.accelerator = processes.accelerator
        self.accelerator.init_trackers("fakmodels", {name: str(value) for name, value in settings.as_json().items()})

    def add_step(self, line: Line) -> None:
        self.history.metrics.append(line)
        self._write(line, METRICS, "train")

    def add_held_out(self, line: Line) -> None:
        self.history.held_out.append(line)
        self._write(line, HELD_OUT, "held_out")

    def has_held_out(self, step: int) -> bool:
        lines = self.history.held_out
        return bool(lines) and lines[-1]["step"] == step

    def close(self) -> None:
        for tracker in self.accelerator.trackers:
            tracker.finish()

    def _write(self, line: Line, file: str, group: str) -> None:
        if self.folder:
            self.folder.append(file, line)
        values = {f"{group}/{name}": value for name, value in line.items() if name != "step"}
        self.accelerator.log(values, line["step"])
