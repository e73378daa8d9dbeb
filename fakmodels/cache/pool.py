"""The pages of all the attention layers that have one window. Those layers use the same page numbers."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from .. import ops
from .keys import KVPages
from .pages import PAGE, Allocator, Tokens, pages_for

_OUT_OF_MEMORY = MemoryError, OSError, RuntimeError  # from Python, from mmap and from torch
_BEYOND_A_WINDOW = 3  # pages: one that it straddles, one so that a draft can be taken back, and one for new tokens


class Pool:
    """A table lists each row's pages. Under a sliding window a row lets go of those that it has left behind.

    Changes are noted on the host, and reach the device together at `flush`.
    """

    def __init__(self, layers: Sequence[KVPages], device: torch.device) -> None:
        self.window = layers[0].window
        self.pages = Allocator()
        self.limit: float = math.inf  # of pages
        self.allocations = 0  # goes up whenever its tensors are replaced, which ends any recording that reads them
        self._layers = layers
        self._device = device
        self._held: list[range] = []  # of each row, the columns of the table whose pages it uses
        self._host_table = np.zeros((0, 0), np.int32)
        self._new_entries: dict[int, int] = {}  # by place in the flattened table
        self._copies: dict[int, int] = {}  # the source of each target

    @property
    def page_bytes(self) -> int:
        return sum(layer.page_bytes for layer in self._layers)

    def first_seen(self, position: int) -> int:
        """The column of the first page that a query at this position reads."""
        return 0 if self.window is None else max(0, position - self.window + 1) // PAGE

    def most_held(self, columns: int) -> int:
        """By one row with so many pages of text, between passes."""
        return columns if self.window is None else min(columns, pages_for(self.window) + _BEYOND_A_WINDOW)

    # One row's pages

    def missing(self, row: int, columns: int) -> int:
        return max(0, columns - self._held[row].stop)

    def extend(self, row: int, columns: int) -> None:
        """Give the row new pages up to this column. They must be available."""
        for _ in range(self.missing(row, columns)):
            self._append(row, self.pages.take())

    def share(self, row: int, first: int, pages: Sequence[int]) -> None:
        """Start an empty row on full pages that are labelled, from this column on."""
        self._held[row] = range(first, first)
        for page in pages:
            self.pages.share(page)
            self._append(row, page)

    def copy(self, source: int, row: int, column: int) -> None:
        self._copies[int(self._host_table[row, column])] = self._copies.get(source, source)

    def label(self, row: int, column: int, prefix: bytes, tokens: Tokens) -> None:
        if column in self._held[row]:
            self.pages.label(int(self._host_table[row, column]), prefix, tokens)

    def slide(self, row: int, length: int) -> None:
        held = self._held[row]
        first = self.first_seen(length - PAGE)
        if first > held.start:
            for page in self._host_table[row, held.start : first].tolist():
                self.pages.release(page, is_passed=True)
            self._held[row] = range(first, held.stop)

    def release(self, row: int, *, is_spoiled: bool = False) -> None:
        for page in reversed(self._pages_of(row)):  # so that the end of a text is evicted before its start
            if is_spoiled:
                self.pages.forget(page)
            self.pages.release(page)
        self._held[row] = range(0)

    def flush(self) -> None:
        if self._new_entries:
            places, pages = self._uploaded(self._new_entries)
            self._table.view(-1)[places] = pages.int()
            self._new_entries = {}
        if self._copies:
            targets, sources = self._uploaded(self._copies)
            for layer in self._layers:
                layer.copy_pages(sources, targets)
            self._copies = {}

    # Sizes

    def reshape_table(self, rows: int, columns: int) -> None:
        """Rows that go must be empty."""
        kept = self._host_table[:rows, :columns]
        self._host_table = np.zeros((rows, columns), np.int32)
        self._host_table[: len(kept), : kept.shape[1]] = kept
        self._held = self._held[:rows] + [range(0)] * (rows - len(self._held))
        with torch.inference_mode(False):
            self._table = ops.upload(self._host_table.copy(), self._device)
        self._new_entries = {}
        for layer in self._layers:
            layer.use_table(self._table, self._host_table)
        self.allocations += 1

    def grow(self, size: int) -> None:
        """To this many pages, as far as the limit and the machine allow."""
        while (size := int(min(size, self.limit))) > self.pages.size:
            self.allocations += 1
            try:
                for layer in self._layers:
                    layer.resize(size, slice(self.pages.touched))
            except _OUT_OF_MEMORY:  # a layer that has grown already does no harm
                self.limit = (self.pages.size + size) // 2
            else:
                self.pages.grow(size)

    def compact(self, size: int) -> None:
        """Shrink to this many pages, or to those in use. Their labels are lost."""
        self.flush()
        in_use = sorted({page for row in range(len(self._held)) for page in self._pages_of(row)})
        numbers = np.zeros(self.pages.size, np.int32)
        numbers[in_use] = np.arange(len(in_use))
        self._host_table = numbers[self._host_table]
        self.reshape_table(*self._host_table.shape)
        size = max(size, len(in_use))
        for layer in self._layers:
            layer.resize(size, ops.upload(np.array(in_use, np.int64), self._device))
        self.pages = Allocator()
        self.pages.grow(size)
        taken = [self.pages.take() for _ in in_use]
        for row in range(len(self._held)):
            for page in self._pages_of(row):
                self.pages.share(page)
        for page in taken:
            self.pages.release(page)

    def _pages_of(self, row: int) -> list[int]:
        held = self._held[row]
        return self._host_table[row, held.start : held.stop].tolist()

    def _append(self, row: int, page: int) -> None:
        held = self._held[row]
        self._held[row] = range(held.start, held.stop + 1)
        self._host_table[row, held.stop] = page
        self._new_entries[row * self._host_table.shape[1] + held.stop] = page

    def _uploaded(self, pairs: dict[int, int]) -> tuple[torch.Tensor, ...]:
        return ops.upload(np.array([list(pairs), list(pairs.values())], np.int64), self._device).unbind()
