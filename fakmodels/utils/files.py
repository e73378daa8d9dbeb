"""Reading settings files, and writing any file so that a reader sees the old one or the new one, whole."""

import json
import os
import time
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MAX_SETTINGS_BYTES = 2**22
_SHARING_VIOLATION = 32  # Windows' number for it
_PATIENCE_SECONDS = 2  # for a virus scanner or an indexer, which opens each new file for a moment


def read_text(path: Path, limit: int = MAX_SETTINGS_BYTES) -> str:
    """A UTF-8 file of at most `limit` bytes."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    if path.stat().st_size > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot read {path}: it is not UTF-8 text ({error})") from None


def read_settings(path: Path, limit: int = MAX_SETTINGS_BYTES) -> dict[str, Any]:
    """A JSON object, or a TOML document if the name says so."""
    text = read_text(path, limit)
    try:
        settings = tomllib.loads(text) if path.suffix.lower() == ".toml" else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return settings


def is_among(path: Path, sources: Iterable[str | Path | None]) -> bool:
    """Whether it is one of these, by any name. A source need not be a path that exists."""
    others = (Path(source).expanduser() for source in sources if source)
    return path.exists() and any(other.exists() and other.samefile(path) for other in others)


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """A name to write to, which then replaces `path`. The old file may be mapped, so it is never written over."""
    aside = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield aside
        with aside.open("rb+") as file:
            os.fsync(file.fileno())
        check_replaceable([aside, path])
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def check_replaceable(paths: Iterable[Path]) -> None:
    """Windows neither replaces nor removes a file that is open or mapped. Ask about all before changing any."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for path in paths:
        while _is_held(path):
            if time.monotonic() > deadline:
                raise PermissionError(f"{path} is in use, as by a model loaded from it: write to another folder")
            time.sleep(0.05)


def _is_held(path: Path) -> bool:
    try:
        path.replace(path)  # changes nothing, but needs what a real move would
    except OSError as error:
        return getattr(error, "winerror", None) == _SHARING_VIOLATION
    return False


def write_json(path: Path, value: Any) -> None:
    with written_aside(path) as aside:
        aside.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
