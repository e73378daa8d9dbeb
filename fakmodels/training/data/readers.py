"""Reads rows from files, the hub or memory. Each comes with its place, for error messages."""

import csv
import difflib
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from .formats import EXPECTED_KEYS, key_of, shapes_of

Source = str | Path | Sequence[Mapping[str, Any]]
Rows = Iterator[tuple[str, Any]]

_HUB = re.compile(r"hf:(?P<repository>[\w.-]+/[\w.-]+)(?:/(?P<subset>[^:]+))?(?::(?P<split>.+))?")
_GAP = re.compile(r"[\s,\ufeff]*")  # between JSON rows; files joined with `cat` keep their byte-order marks
_HEADER_SEARCH = 10  # lines in which a table's header must come, after a title or Excel's `sep=;`


def read_rows(source: Source) -> Rows:
    if isinstance(source, Mapping):
        raise TypeError("the data must be a file's name or a list of rows, not one mapping")
    if not isinstance(source, str | Path):
        return _numbered(source, "row")
    if str(source).startswith("hf:"):
        return _hub_rows(str(source))
    path = Path(source).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder: name one data file")
    if not path.exists():
        near = difflib.get_close_matches(path.name, [other.name for other in path.parent.glob("*")], n=1, cutoff=0.8)
        hint = f"did you mean {path.parent / near[0]}?" if near else "a data set on the hub is written hf:OWNER/NAME"
        raise FileNotFoundError(f"there is no file {path}; {hint}")
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return _json_rows(path)
        case ".csv" | ".tsv":
            return _table_rows(path)
        case ".txt" | ".md":
            return iter([(str(path), {"text": _read(path).rstrip()})])
        case ".parquet":
            return _parquet_rows(path)
    raise ValueError(f"{path}: a data file's name must end in .jsonl, .json, .csv, .tsv, .txt, .md or .parquet")


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8")
    return text


def _json_rows(path: Path) -> Rows:
    """One array, or one object after another: JSON Lines, even if an editor has indented it."""
    text, decoder = _read(path).rstrip(), json.JSONDecoder()
    in_array = text.lstrip().startswith("[")
    position = text.index("[") + 1 if in_array else 0
    line, counted = 1, 0
    while (position := _skip_gap(text, position)) < len(text):
        if in_array and text[position : position + 2] == "]":
            return
        line, counted = line + text.count("\n", counted, position), position
        try:
            row, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            where = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}, column {error.colno}"
            raise ValueError(
                f"{path}, line {line}: not valid JSON ({error.msg.removesuffix(' at')} at {where})"
            ) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: not valid JSON ({error})") from None
        yield f"{path}, line {line}", row
    if in_array:
        raise ValueError(f"{path}, line {line}: the file ends before its JSON array is closed")


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _table_rows(path: Path) -> Rows:
    lines = io.StringIO(_read(path)).readlines()
    start, delimiter, header = _find_header(path, lines)
    if repeated := [key for key in header if key and header.count(key) > 1]:
        raise ValueError(f"{path}, line {start}: two columns are named {repeated[0]}")
    reader = csv.reader(lines[start:], delimiter=delimiter, strict=True)
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # the default is less than a long document
    line = start + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under {len(header)} headings")
            if any(cell.strip() for cell in cells):
                yield f"{path}, line {line}", dict(zip(header, cells + [""] * len(header), strict=False))
            line = start + reader.line_num + 1
    except csv.Error as error:
        advice = f"put a cell that holds {delimiter!r} or a quote in quotes, and double the quotes inside it"
        raise ValueError(f"{path}, line {line}: {error}; {advice}") from None


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The number of the first line that names a shape's columns, the delimiter with which it does, and the columns."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for number, line in islice(filled, _HEADER_SEARCH):
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            header = [key_of(cell) for cell in next(csv.reader([line[:100_000]], delimiter=delimiter))]
            if shapes_of(header):
                return number, delimiter, header
    found = next((line.strip() for line in lines if line.strip()), "")
    raise ValueError(f"{path}: expected a header with {EXPECTED_KEYS}, but the file starts {found!r:.100}")


def _parquet_rows(path: Path) -> Rows:
    datasets = _import_datasets("Parquet files")
    try:
        table = datasets.Dataset.from_parquet(str(path))
    except (ValueError, datasets.exceptions.DatasetsError) as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error.__cause__ or error}") from None
    return _numbered(table, f"{path}, row")


def _hub_rows(name: str) -> Rows:
    if not (parts := _HUB.fullmatch(name)):
        raise ValueError(f"{name}: a data set on the hub is written hf:OWNER/NAME[/SUBSET][:SPLIT]")
    datasets = _import_datasets("Data sets on the hub")
    table = datasets.load_dataset(parts["repository"], parts["subset"], split=parts["split"] or "train")
    return _numbered(table, f"{name}, row")


def _import_datasets(purpose: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise ValueError(f"{purpose} need the datasets package: pip install datasets") from None
    return datasets


def _numbered(rows: Iterable[Any], prefix: str) -> Rows:
    is_arrow = hasattr(rows, "features")
    for number, row in enumerate(rows, 1):
        yield f"{prefix} {number}", {key: _without_nulls(cell) for key, cell in row.items()} if is_arrow else row


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, set to null: a call would gain other tools' arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
