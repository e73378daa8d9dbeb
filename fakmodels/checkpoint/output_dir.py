"""Output folders: one that holds other work is written to only on request, and then only our own names go."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from ..text import TOKENIZER_FILES
from ..utils.files import check_replaceable, is_among
from .architecture import CONFIG
from .notes import ADAPTER_NOTES, MODEL_NOTES
from .peft.config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from .safetensors.reading import INDEX, SINGLE
from .safetensors.writing import SHARD_PATTERN
from .sentence_folders import SENTENCE_FILES
from .sources.source import GENERATION_CONFIG

LOCK = ".lock"
# The configs go first, so that a folder that is half emptied is not taken for a model.
_MODEL_FILES = (
    CONFIG,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    ADAPTER_NOTES,
    MODEL_NOTES,
    SINGLE,
    INDEX,
    SHARD_PATTERN,
    GENERATION_CONFIG,
    *TOKENIZER_FILES,
    *SENTENCE_FILES,
)
_MOVING = ".moving.partial"  # a finished model, whose files are on their way up into the folder


def check_output(folder: Path, overwrite: bool, inputs: Iterable[str | Path | None], advice: str = "") -> None:
    """`inputs` are the folders being read. Hidden files, which systems and killed writes leave, are no one's work."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"the output {folder} is a file, not a folder")
    if is_among(folder, inputs):
        raise ValueError(f"{folder} is being read from: choose another output folder")
    held = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    if held and not overwrite:
        raise FileExistsError(f"{folder} already holds {held[0]}: choose another folder, or add {advice}--overwrite")


def remove_model(folder: Path) -> None:
    """Whatever model or adapter is there, so that none of it mixes with the next."""
    paths = [path for pattern in _MODEL_FILES for path in folder.glob(pattern)]
    check_replaceable(paths)
    for path in paths:
        path.unlink()


def take_lock(folder: Path, refusal: str) -> filelock.BaseFileLock:
    """The system lets go of it when the process ends, however that happens."""
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise BlockingIOError(refusal) from None
    return lock


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Hold the folder, clear what killed writers left in it, and give a hidden folder there to work in."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = take_lock(folder, refusal=f"another process is writing to {folder}")
    try:
        _remove_unfinished(folder)
        scratch = folder / ".export.partial"
        scratch.mkdir()
        yield scratch
    finally:
        try:
            _remove_unfinished(folder)
        finally:
            with suppress(OSError):  # Windows removes it on release, and not before
                (folder / LOCK).unlink()
            lock.release()


def move_model(written: Path, folder: Path) -> None:
    """Replace the folder's model with the one in `written`. config.json comes last, and marks it complete."""
    moving = written.rename(folder / _MOVING)
    remove_model(folder)
    files = [path for path in moving.rglob("*") if path.is_file()]
    for path in sorted(files, key=lambda path: path.name == CONFIG):
        target = folder / path.relative_to(moving)
        target.parent.mkdir(exist_ok=True)
        path.replace(target)


def is_half_moved(folder: Path) -> bool:
    """Whether the model's files in the folder are only what a killed `move_model` got to."""
    return (folder / _MOVING).is_dir() and not any((folder / name).exists() for name in (CONFIG, ADAPTER_CONFIG))


def _remove_unfinished(folder: Path) -> None:
    if is_half_moved(folder):
        remove_model(folder)
    for path in folder.glob(".*.partial"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
