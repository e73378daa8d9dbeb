"""A row's cells by name, with a record of which were read."""

import copy
import datetime
import json
import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any

from ..utils.validation import MustBe, validated

_Mark = Annotated[bool, MustBe("0, 1, true or false")]


def key_of(name: object) -> str:
    """Letter case, and spaces around a name, make no difference."""
    return str(name).strip().lower()


def is_blank(value: object) -> bool:
    """What tables and JSON have where there is no value."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str | list | tuple | Mapping) and not value)


def as_text(value: object, name: str) -> str:
    """Numbers and booleans are written as JSON writes them."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int | float) and not is_blank(value):
        return json.dumps(value)
    if isinstance(value, datetime.date | datetime.time):
        return str(value)
    raise ValueError(f"{name} must be text, not {value!r:.60}")


def as_answer(value: object, name: str) -> str:
    """An answer may also be an object or an array, which the model learns to write as JSON."""
    if not isinstance(value, Mapping | list | tuple):
        return as_text(value, name)
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} cannot be written as JSON: {error}") from None


class Row:
    """A row, or a message in one. `take` and the methods built on it count a cell as read."""

    def __init__(self, cells: object, kind: str = "row") -> None:
        if not isinstance(cells, Mapping):
            raise ValueError(f"each {kind} must be an object with named fields, not {cells!r:.60}")
        self._cells = cells
        self._names = {key_of(name): name for name in cells}  # as the file spells them
        self._taken: set[object] = set()

    @property
    def keys(self) -> list[str]:
        return list(self._names)

    @property
    def cells(self) -> dict[str, Any]:
        return {str(name): value for name, value in self._cells.items()}

    @property
    def unread(self) -> dict[str, Any]:
        return {str(name): value for name, value in self._cells.items() if name not in self._taken}

    @property
    def unread_names(self) -> list[str]:
        """Of the cells that are not blank."""
        return [name for name, value in self.unread.items() if not is_blank(value)]

    def was_read(self, key: str) -> bool:
        return key in self._names and self._names[key] in self._taken

    def first_filled(self, *keys: str) -> str | None:
        return next((key for key in keys if not is_blank(self.peek(key))), None)

    def peek(self, key: str) -> Any:
        return self._cells[self._names[key]] if key in self._names else None

    def take(self, key: str) -> Any:
        self._taken.add(self._names.get(key))
        return self.peek(key)

    def without(self, keys: Collection[str]) -> "Row":
        """A view that lacks those cells. What it reads counts as read here too."""
        view = copy.copy(self)
        view._names = {key: name for key, name in self._names.items() if key not in keys}  # noqa: SLF001
        return view

    def with_cell(self, key: str, value: Any) -> "Row":
        """Another row, in which one cell is replaced."""
        return Row({**self._cells, self._names[key]: value})

    def text(self, key: str) -> str:
        return as_text(self.take(key), key)

    def mark(self, key: str) -> bool:
        value = self.take(key)
        return bool(validated(_Mark, value.strip() if isinstance(value, str) else value, key))

    def nested(self, key: str) -> Any:
        """An object or an array. Tables hold these as JSON text."""
        value = self.take(key)
        if not isinstance(value, str):
            return value
        try:
            return json.loads(value.strip() or "null")
        except (ValueError, RecursionError):
            raise ValueError(f"{key} is not valid JSON: {value!r:.60}") from None

    def array(self, key: str) -> list[Any]:
        value = self.nested(key) or []
        if not isinstance(value, list | tuple):
            raise ValueError(f"{key} must be a list, not {value!r:.60}")
        return list(value)
