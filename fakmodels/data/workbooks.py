"""The sheets of an Excel or OpenDocument workbook, as grids of text. calamine reads the files."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .row import key_of


@dataclass(frozen=True)
class FormulaError:
    """A cell such as #N/A. It is not text, so it stops a run only if its column is read."""

    shown: str

    def __repr__(self) -> str:
        return f"the error {self.shown}"


Grid = list[list[Any]]  # from the cell A1. Each is a text or a FormulaError.


def read_sheets(path: Path, wanted: str | None) -> Iterator[tuple[str, Grid]]:
    """The one that is wanted, or else all that are not hidden, each with its name."""
    import python_calamine as calamine

    try:
        with calamine.load_workbook(path) as workbook:
            sheets = [each for each in workbook.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
            if wanted is None:
                names = [each.name for each in sheets if each.visible == calamine.SheetVisibleEnum.Visible]
            else:
                names = [each.name for each in sheets if key_of(each.name) == key_of(wanted)]
            if not names:
                found = ", ".join(each.name for each in sheets)
                raise ValueError(f"{path} has no sheet {wanted or 'that is visible'}; it has {found}")
            tells_merges = path.suffix.lower() != ".ods"
            for name in names:
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=tells_merges)
                values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                grid = [[_cell(value, calamine.CellError) for value in row] for row in values]
                for (top, left), (bottom, _) in sheet.merged_cell_ranges if tells_merges else ():
                    _fill_down(grid[top : bottom + 1], left)
                yield name, grid
    except calamine.PasswordError:
        raise ValueError(f"{path} has a password: save a copy without one") from None
    except calamine.CalamineError as error:
        raise ValueError(f"{path} is not a readable workbook: {error}") from None


def _cell(value: Any, error: type[Any]) -> str | FormulaError:
    if isinstance(value, error):
        return FormulaError(value.value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):  # a sheet shows 15 digits, so that 0.1 + 0.2 is 0.3
        return str(int(value)) if value.is_integer() and abs(value) < 2**53 else f"{value:.15g}"
    return str(value).replace("\r\n", "\n")


def _fill_down(rows: Grid, column: int) -> None:
    """A cell that is merged over several rows belongs to each, but is stored only in the first."""
    for row in rows[1:]:
        if column < len(row):
            row[column] = rows[0][column]
