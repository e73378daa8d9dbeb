"""Reads UTF-8 files a part at a time, whatever their line ends, with or without a byte-order mark."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

BLOCK = 2**16  # characters
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a byte that is not UTF-8 is read as one of these surrogates


class TextFile:
    """One document, less the white space at its end. Making one checks the whole file, and keeps none of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.length = 0
        position = 0
        line = 1
        with _open(path) as file:
            while block := file.read(BLOCK):
                _check(block, path, line)
                if not block.isspace():
                    self.length = position + len(block.rstrip())
                position += len(block)
                line += block.count("\n")

    def blocks(self) -> Iterator[str]:
        with _open(self.path) as file:
            for start in range(0, self.length, BLOCK):
                yield file.read(min(BLOCK, self.length - start))


def read_lines(path: Path) -> Iterator[str]:
    """Each with its newline."""
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            _check(line, path, number)
            yield line


def _open(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def _check(text: str, path: Path, first_line: int) -> None:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise ValueError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8")
