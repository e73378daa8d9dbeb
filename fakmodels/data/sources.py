"""From the names that a user gives for data to the files that they stand for."""

import difflib
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple

from ..utils.escaping import one_line
from .row import key_of

log = logging.getLogger("fakmodels")
Source = str | Path | Sequence[str | Path] | Sequence[Mapping[str, Any]]  # one name, several, or the rows themselves

JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
ROW_FILES = (*JSON, *TABLES, *WORKBOOKS, ".parquet")
DOCUMENTS = (".txt", ".md")
_SHEET = re.compile(rf"(?P<path>.+(?:{'|'.join(map(re.escape, WORKBOOKS))})):(?P<sheet>[^:/\\]+)", re.IGNORECASE)


class File(NamedTuple):
    path: Path  # or a folder's
    sheet: str | None = None

    def is_same(self, other: "File") -> bool:
        return self.path.samefile(other.path) and key_of(self.sheet or "") == key_of(other.sheet or "")


class Place(NamedTuple):
    source: str  # empty for rows in memory
    number: int | None = None
    unit: str = "line"

    def __str__(self) -> str:
        position = "" if self.number is None else f"{self.unit} {self.number}"
        return ", ".join(filter(None, (self.source, position)))


Rows = Iterator[tuple[Place, Any]]


def names_in(source: object) -> list[str]:
    """There are none if the source is rows."""
    if isinstance(source, str | Path):
        return [str(source)]
    if isinstance(source, list | tuple) and all(isinstance(name, str | Path) for name in source):
        return [str(name) for name in source]
    return []


def is_on_hub(name: str) -> bool:
    return name.startswith("hf:")


def find_file(name: str | Path) -> File:
    """A name may end in a workbook's sheet, as in tickets.xlsx:March."""
    parts = _SHEET.fullmatch(str(name))
    path = Path(parts["path"] if parts else name).expanduser()
    if not path.exists():
        near = difflib.get_close_matches(path.name, [other.name for other in path.parent.glob("*")], n=1, cutoff=0.8)
        hint = f"did you mean {path.parent / near[0]}?" if near else "a data set on the hub is written hf:OWNER/NAME"
        raise FileNotFoundError(f"there is no file {path}; {hint}")
    return File(path, parts["sheet"] if parts else None)


def files_in(source: object) -> list[File]:
    """With a folder's files in its place."""
    files: list[File] = []
    for file in (find_file(name) for name in names_in(source) if not is_on_hub(name)):
        files += map(File, folder_files(file.path)[0]) if file.path.is_dir() else [file]
    return files


def folder_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The data files in order of name, and all else. Beside files of rows, a document is a README or the like."""
    paths = [path for path in folder.iterdir() if not path.name.startswith((".", "~$"))]  # ~$ is Excel's lock
    paths.sort(key=lambda path: path.name)  # the same on every system
    for suffixes in (ROW_FILES, DOCUMENTS):
        if found := [path for path in paths if path.suffix.lower() in suffixes and path.is_file()]:
            return found, sorted(set(paths) - set(found))
    raise FileNotFoundError(f"the folder {folder} has no data file")


def is_held_out(file: File, held_out: list[File]) -> bool:
    is_named = any(map(file.is_same, held_out))
    if is_named:
        log.info("%s is held out, and so is not trained on", file.sheet or file.path)
    return is_named


def report_read(whole: str, read: Collection[str], unread: Collection[str]) -> None:
    left = f"; but not {shorten(', '.join(unread), 200)}" if unread else ""
    message = one_line(f"Of {whole}, read {shorten(', '.join(read), 200)}{left}")
    log.log(logging.WARNING if unread else logging.INFO, "%s", message)
