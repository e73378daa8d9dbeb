"""Where a run's measurements go: its history, its folder and accelerate's trackers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .run_dir import HELD_OUT, METRICS, Line, RunFolder
from .run_settings import RunSettings


@dataclass
class History:
    """The lines of metrics.jsonl and held_out.jsonl."""

    metrics: list[Line] = field(default_factory=list)
    held_out: list[Line] = field(default_factory=list)


def find_trackers(names: tuple[str, ...], folder: Path | None) -> list[Any]:
    """accelerate's trackers of those names, yet to be started."""
    trackers = []
    for name in dict.fromkeys(names):
        from accelerate import tracking

        installed = [str(each) for each in tracking.get_available_trackers()]
        if name not in installed:
            raise ValueError(f"the tracker {name!r} is not installed; here are: {', '.join(installed) or 'none'}")
        kind = tracking.LOGGER_TYPE_TO_CLASS[name]
        if kind.requires_logging_directory and folder is None:
            raise ValueError(f"the tracker {name!r} needs an output folder")
        trackers.append(kind("fakmodels", folder) if kind.requires_logging_directory else kind("fakmodels"))
    return trackers


class MetricsLog:
    """Only a run's first process is given the folder and the trackers."""

    def __init__(self, history: History, folder: RunFolder | None, trackers: list[Any], settings: RunSettings) -> None:
        self.history = history
        self.folder = folder
        self.trackers = trackers
        for tracker in trackers:
            tracker.start()
            tracker.store_init_configuration({name: str(value) for name, value in settings.as_json().items()})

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
        for tracker in self.trackers:
            tracker.finish()

    def _write(self, line: Line, file: str, group: str) -> None:
        if self.folder:
            self.folder.append(file, line)
        values = {f"{group}/{name}": value for name, value in line.items() if name != "step"}
        for tracker in self.trackers:
            tracker.log(values, step=line["step"])
