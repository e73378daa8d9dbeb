"""A run's folder. Each file is replaced whole or only appended to, so a run killed at any moment can resume."""

import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.output_dir import check_output, remove_model
from ..checkpoint.peft_config import ADAPTER_CONFIG
from ..checkpoint.safetensors_io import open_file, write_tensors
from ..files import read_settings, write_json, written_aside
from .distributed import assign

log = logging.getLogger("fakmodels")
FORMAT_VERSION = 1
RUN, CHECKPOINT, CURVE = "run.json", "checkpoint.safetensors", "loss.svg"
METRICS, HELD_OUT = "metrics.jsonl", "held_out.jsonl"
_HEADER = "header"  # the checkpoint's own JSON, as a tensor of bytes


class RunFolder:
    """Every process reads it, and only the first writes."""

    def __init__(self, path: str | Path, resume: bool, overwrite: bool, inputs: Iterable[str | Path | None]) -> None:
        self.path = Path(path).expanduser()
        if resume and overwrite:
            raise ValueError("give --resume or --overwrite, not both")
        has_run = (self.path / RUN).is_file()
        self.resuming = resume and has_run
        check_output(self.path, overwrite or self.resuming, inputs, "--resume or " * has_run)
        self.has_checkpoint = self.resuming and (self.path / CHECKPOINT).exists()
        has_result = any((self.path / name).exists() for name in (ADAPTER_CONFIG, "config.json"))
        if self.resuming and has_result and not self.has_checkpoint:
            raise FileNotFoundError(f"{self.path} holds a finished run, but no {CHECKPOINT} to resume from")
        if resume and not self.has_checkpoint:
            log.warning("There is no checkpoint in %s yet: starting from the first step", self.path)

    def precision(self) -> Any:
        """That of the run being resumed, or the default for a new one."""
        return (
            read_settings(self.path / RUN).get("settings", {}).get("precision", "auto")
            if self.has_checkpoint
            else "fast"
        )

    def check_same_run(self, fixed: dict[str, Any], adjustable: dict[str, Any]) -> None:
        if not self.has_checkpoint:
            return
        before = _versioned(read_settings(self.path / RUN), self.path / RUN)
        for name, value in json.loads(json.dumps(fixed | adjustable)).items():
            if (old := before.get("settings", {}).get(name, value)) == value:
                continue
            change = "has changed" if name in ("data", "prompt_text", "base_model") else f"was {old} and is now {value}"
            if name in fixed:
                raise ValueError(f"cannot resume the run in {self.path}: its {name.replace('_', ' ')} {change}")
            log.warning("The run's %s %s, so it does not continue as it would have", name.replace("_", " "), change)

    def begin(self, settings: dict[str, Any], step: int) -> None:
        """Leave nothing in the folder that is later than `step`."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not self.has_checkpoint:
            remove_model(self.path)
            for name in (CHECKPOINT, CURVE, METRICS, HELD_OUT):
                (self.path / name).unlink(missing_ok=True)
        if self.resuming:  # what a killed write left: ours, and safetensors' own
            for path in (*self.path.glob(".*.partial"), *self.path.glob(".tmp??????")):
                if path.is_file():
                    path.unlink()
        write_json(self.path / RUN, {"format_version": FORMAT_VERSION, "settings": settings})
        for name in (METRICS, HELD_OUT):
            lines = "".join(json.dumps(line) + "\n" for line in self.lines(name, step))
            with written_aside(self.path / name) as aside:
                aside.write_text(lines, encoding="utf-8")

    def lines(self, name: str, step: int) -> list[dict[str, Any]]:
        """Those up to `step`. What follows the last newline was cut off by a kill."""
        path = self.path / name
        texts = path.read_text(encoding="utf-8-sig").split("\n")[:-1] if self.has_checkpoint and path.exists() else []
        try:
            return [line for line in map(json.loads, filter(str.strip, texts)) if line["step"] <= step]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is damaged: delete it to resume without it") from None

    def append(self, name: str, line: dict[str, Any]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def save(self, step: int, tensors: dict[str, Tensor]) -> None:
        for name in (METRICS, HELD_OUT):  # they must not fall behind the checkpoint if the power fails
            with (self.path / name).open("ab") as file:
                os.fsync(file.fileno())
        header = json.dumps({"format_version": FORMAT_VERSION, "step": step}).encode()
        write_tensors(self.path / CHECKPOINT, tensors | {_HEADER: torch.tensor(list(header), dtype=torch.uint8)})

    def restore(self, tensors: dict[str, Tensor]) -> int:
        """Fill `tensors` from the checkpoint, if there is one, and return its step."""
        if not self.has_checkpoint:
            return 0
        path = self.path / CHECKPOINT
        stored = open_file(path)
        if _HEADER not in stored:
            raise ValueError(f"{path} is not a training checkpoint")
        header = _versioned(json.loads(stored.pop(_HEADER).map().numpy().tobytes()), path)
        found = {name: (each.shape, each.dtype) for name, each in stored.items()}
        wanted = {name: (tuple(each.shape), each.dtype) for name, each in tensors.items()}
        if found != wanted:
            raise ValueError(f"{path} does not fit this run: it differs at {min(dict(found.items() ^ wanted.items()))}")
        for name, tensor in tensors.items():
            assign(tensor, stored[name].map())
            stored[name].release()
        return int(header["step"])


def _versioned(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    if (version := settings.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"{path} has format_version {version!r}, and this release reads {FORMAT_VERSION}")
    return settings
