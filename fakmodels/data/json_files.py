"""The rows of a JSON or JSON Lines file, each with the line that it starts on."""

import json
import re
from itertools import islice
from pathlib import Path
from typing import Any

from .sources import Place, Rows
from .text_files import read_lines

_GAP = re.compile(r"[\s,\ufeff]*")  # between JSON rows; files joined with `cat` keep their byte-order marks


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


def json_rows(path: Path) -> Rows:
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
