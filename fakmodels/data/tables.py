"""The rows of a CSV file or a workbook, as people make them: under a title, perhaps, and above a line of totals.

A table's header is the first line that has the columns which are to be read.
"""

import csv
import json
import logging
import re
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from ..utils.escaping import one_line
from .row import key_of
from .shapes import Columns
from .sources import File, Place, Rows, is_held_out, report_read
from .text_files import read_lines
from .turns import is_message
from .workbooks import Grid, read_sheets

log = logging.getLogger("fakmodels")
_MARKDOWN = re.compile(r"```|~~~|:?-{3,}:?(\s+:?-{3,}:?)+")  # a code block's end, or the rule under a header
_TOTAL = re.compile(r"((grand|sub)[ -]?)?(totals?|sum)\s*:?", re.IGNORECASE)
_HEADER_SEARCH = 10  # filled lines in which a table's header must come, after a title or Excel's `sep=;`
_SAMPLE = 1000  # lines from which a table's layout is told


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]  # with the spaces around them


def csv_rows(path: Path, columns: Columns) -> Rows:
    return _without_totals(_csv_rows(path, columns))


def _csv_rows(path: Path, columns: Columns) -> Rows:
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


def workbook_rows(file: File, columns: Columns, held_out: list[File]) -> Rows:
    """Those of every sheet that has the columns."""
    read: list[str] = []
    unread: dict[str, list[str]] = {}  # each with its fullest row, which may be meant as its header
    for name, grid in read_sheets(file.path, file.sheet):
        if file.sheet is None and is_held_out(File(file.path, name), held_out):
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
        report_read(f"the sheets of {file.path}", read, unread)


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
