"""Reads rows from files, the hub or memory. Each comes with its place, for error messages."""

import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from textwrap import shorten
from types import ModuleType
from typing import Any, NamedTuple, cast

from fakmodels.utils.escaping import one_line

from .row import key_of
from .shapes import TEXT, Columns
from .sources import (
    DOCUMENTS,
    JSON,
    TABLES,
    WORKBOOKS,
    File,
    Source,
    files_in,
    find_file,
    folder_files,
    is_on_hub,
    names_in,
)
from .text_files import TextFile, read_lines
from .turns import is_message
from .workbooks import Grid, read_sheets

log = logging.getLogger("fakmodels")

_HUB = re.compile(r"hf:(?P<repository>[\w.-]+/[\w.-]+)(?:/(?P<subset>[^:]+))?(?::(?P<split>.+))?")
_GAP = re.compile(r"[\s,\ufeff]*")  # between JSON rows; files joined with `cat` keep their byte-order marks
_MARKDOWN = re.compile(r"```|~~~|:?-{3,}:?(\s+:?-{3,}:?)+")  # a code block's end, or the rule under a header
_TOTAL = re.compile(r"((grand|sub)[ -]?)?(totals?|sum)\s*:?", re.IGNORECASE)
_HEADER_SEARCH = 10  # filled lines in which a table's header must come, after a title or Excel's `sep=;`
_SAMPLE = 1000  # lines from which a table's layout is told
_LARGE_FILE = 2**25  # bytes


class Place(NamedTuple):
    source: str  # empty for rows in memory
    number: int | None = None
    unit: str = "line"

    def __str__(self) -> str:
        position = "" if self.number is None else f"{self.unit} {self.number}"
        return ", ".join(filter(None, (self.source, position)))


Rows = Iterator[tuple[Place, Any]]


def read_rows(source: Source, columns: Columns, held_out: object = None) -> Rows:
    """A table's header is the first line that has the `columns`.

    A folder or a workbook is read without those of its files or sheets that the source `held_out` names.
    """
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
    paths = [path for path in paths if not _is_held_out(File(path), held_out)]
    for path in paths:
        yield from _file_rows(File(path), columns, held_out)
    _report_read(f"the files of {folder}", [path.name for path in paths], [path.name for path in others])


def _is_held_out(file: File, held_out: list[File]) -> bool:
    is_named = any(map(file.is_same, held_out))
    if is_named:
        log.info("%s is held out, and so is not trained on", file.sheet or file.path)
    return is_named


def _report_read(whole: str, read: Collection[str], unread: Collection[str]) -> None:
    left = f"; but not {shorten(', '.join(unread), 200)}" if unread else ""
    message = one_line(f"Of {whole}, read {shorten(', '.join(read), 200)}{left}")
    log.log(logging.WARNING if unread else logging.INFO, "%s", message)


def _file_rows(file: File, columns: Columns, held_out: list[File]) -> Rows:
    path = file.path
    if path.stat().st_size > _LARGE_FILE:
        log.info("Reading %s, which has %d MB", path, path.stat().st_size // 10**6)
    suffix = path.suffix.lower()
    if suffix in JSON:
        return _json_rows(path)
    if suffix in TABLES:
        return _without_totals(_table_rows(path, columns))
    if suffix in WORKBOOKS:
        return _workbook_rows(file, columns, held_out)
    if suffix in DOCUMENTS:
        return iter([(Place(str(path)), {TEXT: TextFile(path)})])
    if suffix == ".parquet":
        return _parquet_rows(path)
    raise ValueError(f"{path}: a data file's name must end in .jsonl, .json, .csv, .tsv, .xlsx, .txt, .md or .parquet")


class _JsonScanner:
    """Takes one JSON value after another from a file, and holds only the lines that the value is on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines = read_lines(path)
        self._text = ""  # whole lines
        self._position = 0
        self._line = 1  # of that position

    @property
    def place(self) -> Place:
        return Place(str(self.path), self._line)

    def peek(self) -> str:
        """The first character of the next value, or nothing at the file's end."""
        while True:
            gap = _GAP.match(self._text, self._position)
            self._advance(gap.end() if gap else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self) -> None:
        self._advance(self._position + 1)

    def value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if error.pos == len(self._text) and self._read_more():  # no string or number runs over a line's end
                    continue
                raise ValueError(f"{self.place}: not valid JSON ({self._describe(error)})") from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{self.place}: not valid JSON ({error})") from None
            self._advance(end)
            return value

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles the lines that are held, so that a value of many lines is not parsed again for each."""
        line_start = self._text.rfind("\n", 0, self._position) + 1
        kept = self._text[line_start:]
        more = "".join(islice(self._lines, kept.count("\n") + 1))
        self._text = kept + more
        self._position -= line_start
        return bool(more)

    def _describe(self, error: json.JSONDecodeError) -> str:
        line = self._line + self._text.count("\n", self._position, error.pos)
        where = f"column {error.colno}" if line == self._line else f"line {line}, column {error.colno}"
        return f"{error.msg.removesuffix(' at')} at {where}"


def _json_rows(path: Path) -> Rows:
    """One array, or one object after another: JSON Lines, even if an editor has indented it."""
    scanner = _JsonScanner(path)
    in_array = scanner.peek() == "["
    place = scanner.place
    if in_array:
        scanner.skip()
    while first := scanner.peek():
        place = scanner.place
        if in_array and first == "]":
            scanner.skip()
            if scanner.peek():
                raise ValueError(f"{place}: not valid JSON (more follows the end of the array)")
            return
        yield place, scanner.value()
    if in_array:
        raise ValueError(f"{place}: the file ends before its JSON array is closed")


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]  # with the spaces around them


def _table_rows(path: Path, columns: Columns) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # the default is less than a long document
    lines = read_lines(path)
    sample = list(islice(lines, _SAMPLE))
    header = _find_header(path, sample, columns)
    names = _column_names(Place(str(path), header.line), header.cells)
    body = sample[header.line :]
    space_after = any(cell.startswith(" ") for cell in header.cells[1:]) or _has_spaced_quotes(body, header.delimiter)
    space_before = space_after and any(cell.endswith(" ") for cell in header.cells[:-1])
    reader = csv.reader(chain(body, lines), delimiter=header.delimiter, skipinitialspace=space_after, strict=True)

    place = Place(str(path), header.line + 1)
    may_warn = not space_after
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"{len(cells)} cells under {len(names)} headings")
            if may_warn and any(cell.startswith(" ") and cell.strip() for cell in cells[1:]):
                may_warn = False
                advice = f"to drop such spaces, type one after each {header.delimiter!r} of the header too"
                log.warning("%s: a cell starts with a space, which is kept; %s", place, advice)
            if space_before:
                cells = [cell.rstrip(" ") for cell in cells]
            if any(cell.strip() for cell in cells) and not _MARKDOWN.fullmatch(" ".join(cells).strip()):
                yield place, _named_cells(names, cells, columns)
            place = Place(str(path), header.line + reader.line_num + 1)
    except csv.Error as error:
        advice = f"put a cell that holds {header.delimiter!r} or a quote in quotes, and double the quotes inside it"
        raise ValueError(f"{place}: {error}; {advice}") from None


def _without_totals(rows: Rows) -> Rows:
    """Rows of totals at a table's end are no data. One that other rows follow is."""
    totals = []
    for place, cells in rows:
        first, *others = [text for cell in cells.values() if (text := str(cell).strip())] or [""]
        if _TOTAL.fullmatch(first) and all(re.search(r"\d", cell) and len(cell) < 32 for cell in others):
            totals.append((place, cells))
        else:
            yield from totals
            yield place, cells
            totals = []
    for place, cells in totals:
        log.warning("%s: skipped as the table's total: %s", place, one_line(" ".join(map(str, cells.values()))))


def _workbook_rows(file: File, columns: Columns, held_out: list[File]) -> Rows:
    """Those of every sheet that has the columns."""
    read: list[str] = []
    unread: dict[str, list[str]] = {}  # each with its fullest row, which may be meant as its header
    for name, grid in read_sheets(file.path, file.sheet):
        if file.sheet is None and _is_held_out(File(file.path, name), held_out):
            continue
        filled = [(number, cells) for number, cells in enumerate(grid, 1) if any(str(cell).strip() for cell in cells)]
        opening = dict(filled[:_HEADER_SEARCH])
        header = next((number for number in opening if _is_header(opening[number], columns)), None)
        if header is None:
            texts = ([str(cell) for cell in cells if cell] for cells in opening.values())
            unread |= {name: max(texts, key=len)} if filled else {}
            continue
        while _is_header(_common(opening[header], opening.get(header + 1, [])), columns):  # it is merged over two rows
            header += 1
        read.append(name)
        yield from _without_totals(_sheet_rows(Place(f"{file.path}:{name}", header, "row"), grid, columns))
    if not read:
        found = "; ".join(f"{name} has {', '.join(cells):.100}" for name, cells in unread.items()) or "it has no rows"
        advice = columns.advice([key_of(cell) for cells in unread.values() for cell in cells])
        raise ValueError(one_line(f"{file.path}: expected a header with {columns.expected()}, but {found}; {advice}"))
    if len(read) > 1 or unread:
        _report_read(f"the sheets of {file.path}", read, unread)


def _common(cells: list[Any], below: list[Any]) -> list[Any]:
    return [cell for cell, other in zip(cells, below, strict=False) if cell == other]


def _sheet_rows(header: Place, grid: Grid, columns: Columns) -> Rows:
    assert header.number is not None
    names = _column_names(header, [str(cell) for cell in grid[header.number - 1]])
    for number, cells in enumerate(grid[header.number :], header.number + 1):
        if any(str(cell).strip() for cell in cells):
            yield header._replace(number=number), _named_cells(names, cells, columns)


def _named_cells(names: list[str], cells: list[Any], columns: Columns) -> dict[str, Any]:
    as_written = columns.composed
    padded = zip(names, [*cells, *[""] * len(names)], strict=False)
    return {name: cell if key_of(name) in as_written else _text_or_messages(cell) for name, cell in padded}


def _is_header(cells: list[Any], columns: Columns) -> bool:
    return bool(columns.shapes([key_of(_unquoted(str(cell))) for cell in cells]))


def _text_or_messages(cell: Any) -> Any:
    """A table holds a message, or a list of them, as JSON. Any other JSON in a cell is text."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        return cell
    messages = value if isinstance(value, list) else [value]
    return value if messages and all(map(is_message, messages)) else cell


def _find_header(path: Path, lines: list[str], columns: Columns) -> _Header:
    """The first line that names a shape's columns, and the delimiter with which it does."""
    filled = [(number, line[:100_000]) for number, line in enumerate(lines, 1) if line.strip()]
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    for number, line in filled[:_HEADER_SEARCH]:
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter))
            if _is_header(cells, columns):
                return _Header(number, delimiter, cells)
    first = next((line.strip() for _, line in filled), "")
    advice = columns.advice([key_of(_unquoted(cell)) for cell in re.split(f"[{delimiters}]", first)])
    raise ValueError(
        f"{path}: expected a header with {columns.expected()}, but the file starts {first!r:.100}; {advice}"
    )


def _column_names(place: Place, headings: list[str]) -> list[str]:
    names = [_unquoted(cell) or f"column {number}" for number, cell in enumerate(headings, 1)]
    keys = [key_of(name) for name in names]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"{place}: two columns are named {one_line(key):.60}")
    return names


def _unquoted(heading: str) -> str:
    """After a space, the csv module takes quotes for part of the cell."""
    return heading.strip().strip('"').strip()


def _has_spaced_quotes(lines: list[str], delimiter: str) -> bool:
    """Whether a quoted cell follows a delimiter and a space. People type that, and no program writes it."""
    escaped = re.escape(delimiter)
    quoted_cell = rf'(?:^|(?<={escaped}))"(?:[^"]|"")*+(?:"|\Z)'
    unquoted = re.sub(quoted_cell, "", "".join(lines), flags=re.MULTILINE)
    return re.search(rf'{escaped} +"', unquoted) is not None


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
