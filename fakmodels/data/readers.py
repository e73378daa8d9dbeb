"""Reads rows from files, the hub or memory. Each comes with its place, for error messages."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from .json_files import json_rows
from .shapes import TEXT, Columns
from .sources import (
    DOCUMENTS,
    JSON,
    TABLES,
    WORKBOOKS,
    File,
    Place,
    Rows,
    Source,
    files_in,
    find_file,
    folder_files,
    is_held_out,
    is_on_hub,
    names_in,
    report_read,
)
from .tables import csv_rows, workbook_rows
from .text_files import TextFile

log = logging.getLogger("fakmodels")

_HUB = re.compile(r"hf:(?P<repository>[\w.-]+/[\w.-]+)(?:/(?P<subset>[^:]+))?(?::(?P<split>.+))?")
_LARGE_FILE = 2**25  # bytes


def read_rows(source: Source, columns: Columns, held_out: object = None) -> Rows:
    """A folder or a workbook is read without those of its files or sheets that the source `held_out` names."""
    if isinstance(source, Mapping):
        raise TypeError("the data must be a file's name or a list of rows, not one mapping")
    names = names_in(source)
    if not names:
        yield from _numbered(cast(Iterable[Any], source), "")
    files = files_in(source)  # all are found before any is read
    for (path, _), count in Counter((file.path.resolve(), file.sheet) for file in files).items():
        if count > 1:
            raise ValueError(f"the data names {path} twice")
    for name in names:
        if is_on_hub(name):
            yield from _hub_rows(name)
        elif (found := find_file(name)).path.is_dir():
            yield from _folder_rows(found.path, columns, files_in(held_out))
        else:
            yield from _file_rows(found, columns, files_in(held_out))


def _folder_rows(folder: Path, columns: Columns, held_out: list[File]) -> Rows:
    paths, others = folder_files(folder)
    paths = [path for path in paths if not is_held_out(File(path), held_out)]
    for path in paths:
        yield from _file_rows(File(path), columns, held_out)
    report_read(f"the files of {folder}", [path.name for path in paths], [path.name for path in others])


def _file_rows(file: File, columns: Columns, held_out: list[File]) -> Rows:
    path = file.path
    if path.stat().st_size > _LARGE_FILE:
        log.info("Reading %s, which has %d MB", path, path.stat().st_size // 10**6)
    suffix = path.suffix.lower()
    if suffix in JSON:
        return json_rows(path)
    if suffix in TABLES:
        return csv_rows(path, columns)
    if suffix in WORKBOOKS:
        return workbook_rows(file, columns, held_out)
    if suffix in DOCUMENTS:
        return iter([(Place(str(path)), {TEXT: TextFile(path)})])
    if suffix == ".parquet":
        return _parquet_rows(path)
    raise ValueError(f"{path}: a data file's name must end in .jsonl, .json, .csv, .tsv, .xlsx, .txt, .md or .parquet")


def _parquet_rows(path: Path) -> Rows:
    datasets = _import_datasets("Parquet files")
    try:
        table = datasets.Dataset.from_parquet(str(path))
    except (ValueError, datasets.exceptions.DatasetsError) as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error.__cause__ or error}") from None
    return _numbered(table, str(path))


def _hub_rows(name: str) -> Rows:
    parts = _HUB.fullmatch(name)
    if parts is None:
        raise ValueError(f"{name}: a data set on the hub is written hf:OWNER/NAME[/SUBSET][:SPLIT]")
    datasets = _import_datasets("Data sets on the hub")
    table = datasets.load_dataset(parts["repository"], parts["subset"], split=parts["split"] or "train")
    return _numbered(table, name)


def _import_datasets(purpose: str) -> ModuleType:
    try:
        import datasets
    except ImportError:
        raise ValueError(f"{purpose} need the datasets package: pip install datasets") from None
    return datasets


def _numbered(rows: Iterable[Any], source: str) -> Rows:
    is_arrow = hasattr(rows, "features")
    for number, row in enumerate(rows, 1):
        cells = {key: _without_nulls(cell) for key, cell in row.items()} if is_arrow else row
        yield Place(source, number, "row"), cells


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, set to null: a call would gain other tools' arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
