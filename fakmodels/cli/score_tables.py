"""The shares that `fakmodels eval` found, and its confusion tables, for a person to read on stderr."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..evaluation.fields import OTHER
from ..utils.escaping import one_line

Confusion = dict[str, dict[str, int]]
_MOST_CLASSES = 10  # of a whole table; for more, the commonest mistakes are listed
_MOST_MISTAKES = 15


def show_scores(figures: dict[str, Any]) -> None:
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    scored = {"model": _shares(figures)}
    if "base" in figures:
        scored["base"] = _shares(figures["base"])
    if scored["model"]:
        table = _table(f"{figures['rows']:,} rows, with 95% intervals", *scored)
        for name in scored["model"]:
            table.add_row(one_line(name), *(shares.get(name, "") for shares in scored.values()))
        console.print(table)
    for name, scores in figures.get("fields", {}).items():
        if confusion := scores.get("confusion"):
            console.print(_matrix(name, confusion) if len(confusion) <= _MOST_CLASSES else _mistakes(name, confusion))


def _shares(figures: dict[str, Any]) -> dict[str, str]:
    shares = {name: _share(figures[name], bounds) for name, bounds in figures.get("intervals", {}).items()}
    for name, scores in figures.get("fields", {}).items():
        shares[f"{name}: accuracy"] = _share(scores["accuracy"], scores["interval"])
        shares[f"{name}: macro F1"] = f"{scores['macro_f1']:.3f}"
    return shares


def _share(share: float, bounds: list[float]) -> str:
    return f"{share:.1%} ({bounds[0]:.0%} to {bounds[1]:.0%})"


def _matrix(field: str, confusion: Confusion) -> Table:
    """A row for each expected class, and a column for each answer. The columns are numbered, so that they fit."""
    numbers = {name: str(number) for number, name in enumerate(confusion, 1)}
    table = _table(f"{field}: expected \\ answered", *numbers.values(), OTHER)
    for name, counts in confusion.items():
        table.add_row(one_line(f"{numbers[name]} {name}"), *(str(counts.get(each, ".")) for each in (*numbers, OTHER)))
    return table


def _mistakes(field: str, confusion: Confusion) -> Table:
    mistakes = [(name, given, count) for name, counts in confusion.items() for given, count in counts.items()]
    mistakes = sorted((each for each in mistakes if each[0] != each[1]), key=lambda each: -each[2])
    table = _table(f"{field}: expected", "answered in its place", "rows")
    for name, given, count in mistakes[:_MOST_MISTAKES]:
        table.add_row(one_line(name), one_line(given), str(count))
    return table


def _table(first: str, *headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(one_line(first), overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table
