"""A run's folder. Each file is replaced whole or only appended to, so a run killed at any moment can resume."""

import json
import logging
import math
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch
from torch import Tensor

from ..checkpoint.output_dir import check_output, remove_model, take_lock
from ..checkpoint.peft.config import ADAPTER_CONFIG
from ..checkpoint.safetensors.reading import open_file
from ..checkpoint.safetensors.writing import write_tensors
from ..utils.files import read_settings, write_json, written_aside
from ..utils.validation import as_targets, validated
from .distributed import assign
from .sharded_files import Listing, list_sharded, read_sharded

log = logging.getLogger("fakmodels")
FORMAT_VERSION = 1
SHARDED_VERSION = 2  # of a checkpoint that holds only its step, and has its tensors in a folder beside it
RUN = "run.json"
CHECKPOINT = "checkpoint.safetensors"
CURVE = "loss.svg"
METRICS = "metrics.jsonl"
HELD_OUT = "held_out.jsonl"
JOINED = "checkpoint-joined.shards"  # holds a sharded model while it is being saved
_RESUME = "resume"  # the part of RUN that a resumed run is compared with
_HEADER = "header"  # the checkpoint's own JSON, as a tensor of bytes
# What a run had if its run.json does not say.
_UNRECORDED = {"objective": "sft", "precision": "exact"}

Line = dict[str, Any]  # of METRICS or HELD_OUT


class StoppedRun(NamedTuple):
    """The run whose checkpoint is in the folder."""

    step: int
    settings: dict[str, Any]
    is_sharded: bool
    best: dict[str, Any] | None  # what `Best` recorded


class RunFolder:
    """Every process of a run reads it. One is its writer, and locks it against other runs until `close`."""

    def __init__(self, path: str | Path, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise ValueError("give --resume or --overwrite, not both")
        self.path = Path(path).expanduser()
        self.resume = resume
        self.overwrite = overwrite
        self.stopped: StoppedRun | None = None  # the run to resume
        self._lock: filelock.BaseFileLock | None = None
        self._unwritten = {METRICS: bytearray(), HELD_OUT: bytearray()}  # lines that a full disk has not taken yet

    def open(self, inputs: Iterable[str | Path | None], is_writer: bool) -> None:
        """Refuse a folder that this run may not use, and find what it resumes. `inputs` are the folders it reads."""
        self.check_not_among(inputs)
        has_run = (self.path / RUN).is_file()
        if has_run and is_writer:
            self._take_lock()
        resuming = self.resume and has_run
        check_output(self.path, self.overwrite or resuming, (), "--resume or " if has_run else "")
        if resuming and (self.path / CHECKPOINT).exists():
            header = self._read_header()
            is_sharded = header["format_version"] == SHARDED_VERSION
            self.stopped = StoppedRun(int(header["step"]), self._read_settings(), is_sharded, header.get("best"))
        elif resuming and any((self.path / name).exists() for name in (ADAPTER_CONFIG, "config.json")):
            raise FileNotFoundError(f"{self.path} holds a finished run, but no {CHECKPOINT} to resume from")
        elif self.resume:
            log.warning("There is no checkpoint in %s yet: starting from the first step", self.path)

    def check_not_among(self, inputs: Iterable[str | Path | None]) -> None:
        check_output(self.path, True, inputs)

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def begin(self, description: dict[str, Any], settings: dict[str, Any]) -> None:
        """The first write. It leaves nothing in the folder that is later than the checkpoint."""
        if self._lock is None:  # no run was here when it was opened, but one may have come while the weights loaded
            self.path.mkdir(parents=True, exist_ok=True)
            self._take_lock()
            check_output(self.path, self.overwrite, ())
        if self.stopped is None:
            remove_model(self.path)
            for name in (CHECKPOINT, CURVE, METRICS, HELD_OUT):
                (self.path / name).unlink(missing_ok=True)
        if (self.path / RUN).exists():  # what a killed write left: ours, and safetensors' own
            for path in (*self.path.glob(".*.partial"), *self.path.glob(".tmp??????")):
                if path.is_file():
                    path.unlink()
            self._remove_shards(but=self.stopped.step if self.stopped else None)
        result = read_settings(self.path / RUN).get("result") if self.stopped else None
        write_json(
            self.path / RUN, {"format_version": FORMAT_VERSION, "result": result, **description, _RESUME: settings}
        )
        for name in (METRICS, HELD_OUT):
            text = "".join(json.dumps(line) + "\n" for line in self.lines(name))
            with written_aside(self.path / name) as aside:
                aside.write_bytes(text.encode())

    def note_result(self, result: dict[str, Any]) -> None:
        """Say in run.json which weights the folder now holds."""
        write_json(self.path / RUN, read_settings(self.path / RUN) | {"result": result})

    def lines(self, name: str) -> list[Line]:
        """Those up to the step that is resumed."""
        path = self.path / name
        if self.stopped is None or not path.exists():
            return []
        try:
            *texts, _cut_off_by_a_kill = path.read_text(encoding="utf-8-sig").split("\n")
            lines = [json.loads(text) for text in texts if text.strip()]
            return [line for line in lines if line["step"] <= self.stopped.step]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is damaged: delete it to resume without it") from None

    def append(self, name: str, line: Line) -> None:
        self._unwritten[name] += json.dumps(line).encode() + b"\n"
        with suppress(OSError):  # the next checkpoint reports it
            self._write_lines(name, sync=False)

    def _write_lines(self, name: str, sync: bool) -> None:
        unwritten = self._unwritten[name]
        with (self.path / name).open("ab", buffering=0) as file:
            while unwritten:
                del unwritten[: file.write(unwritten)]
            if sync:
                os.fsync(file.fileno())

    def room(self) -> float:
        """The bytes that can be written. Some mounts of cloud storage report no size at all."""
        path = self.path.absolute()
        usage = shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists()))
        return usage.free if usage.total else math.inf

    def shards(self, step: int) -> Path:
        """The folder to which the processes of a sharded run write that step's tensors."""
        return self.path / f"checkpoint-{step:08}.shards"

    def save(self, step: int, tensors: dict[str, Tensor] | None, best: dict[str, Any] | None) -> None:
        """With no tensors, they are all in `shards(step)` already, and this makes them the checkpoint."""
        for name in (METRICS, HELD_OUT):  # they must not fall behind the checkpoint if the power fails
            self._write_lines(name, sync=True)
        version = SHARDED_VERSION if tensors is None else FORMAT_VERSION
        header = json.dumps({"format_version": version, "step": step, "best": best}).encode()
        stored = {name: tensor.detach().cpu() for name, tensor in (tensors or {}).items()}
        write_tensors(self.path / CHECKPOINT, stored | {_HEADER: torch.tensor(list(header), dtype=torch.uint8)})
        self._remove_shards(but=step)

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Fill `tensors` from the checkpoint."""
        if self.stopped and self.stopped.is_sharded:
            folder = self.shards(self.stopped.step)
            if not folder.is_dir():
                raise FileNotFoundError(f"{folder} is missing, and holds the checkpoint's tensors")
            _check_fit(folder, list_sharded(folder), tensors)
            read_sharded(folder, tensors)
            return
        path = self.path / CHECKPOINT
        stored = open_file(path)
        _check_fit(path, {(name, each.shape, each.dtype) for name, each in stored.items() if name != _HEADER}, tensors)
        for name, tensor in tensors.items():
            assign(tensor, stored[name].map())
            stored[name].release()

    def _remove_shards(self, but: int | None) -> None:
        for folder in self.path.glob("checkpoint-*.shards"):
            if but is None or folder != self.shards(but):
                shutil.rmtree(folder)

    def _take_lock(self) -> None:
        self._lock = take_lock(self.path, f"another run is using {self.path}: stop it, or choose another folder")

    def _read_header(self) -> dict[str, Any]:
        path = self.path / CHECKPOINT
        stored = open_file(path)
        if _HEADER not in stored:
            raise ValueError(f"{path} is not a training checkpoint")
        header: dict[str, Any] = json.loads(stored[_HEADER].map().numpy().tobytes())
        _check_version(header, path, newest=SHARDED_VERSION)
        return header

    def _read_settings(self) -> dict[str, Any]:
        path = self.path / RUN
        document = read_settings(path)
        _check_version(document, path, newest=FORMAT_VERSION)
        key = _RESUME if _RESUME in document else "settings"  # as earlier releases named it
        settings = _UNRECORDED | validated(dict[str, Any], document.get(key, {}), f"{path}: {key}")
        if settings["precision"] == "auto":  # which trained exactly
            settings["precision"] = "exact"
        if "targets" in settings:
            settings["targets"] = as_targets(settings["targets"])
        return settings


def _check_fit(path: Path, found: Listing, tensors: dict[str, Tensor]) -> None:
    wanted = {(name, tuple(each.shape), each.dtype) for name, each in tensors.items()}
    if found != wanted:
        first = min(name for name, _, _ in found ^ wanted)
        raise ValueError(f"{path} does not fit this run: it differs at {first}")


def _check_version(document: dict[str, Any], path: Path, newest: int) -> None:
    version = document.get("format_version")
    if version not in range(1, newest + 1):
        raise ValueError(f"{path} has format_version {version!r}, and this release reads up to {newest}")
