"""Where the tokens of a pass lie in the rings of a cache. Whatever follows from that is found once for all layers."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...core.host import graph_run, known_values, upload

_Found = TypeVar("_Found")
_SPARSEST = 3  # copying a row out costs about as much as reading this many where they are


class OnHost(NamedTuple):
    positions: np.ndarray  # [batch, length]
    rows: np.ndarray  # [batch]


class Places:
    """positions [batch, length] and rows [batch], as the cached ops take them, and not empty.

    Where the `host` knows them, a layer reads only the slots in use. Where it does not, as in a CUDA graph, nothing
    here waits for the device, and no shape depends on their values.
    """

    def __init__(self, positions: Tensor, rows: Tensor | None, host: OnHost | None = None) -> None:
        self.positions = positions
        self.rows = rows
        self.host = host
        self.may_pad = host is None or host.positions.min() < 0
        self._found: dict[Hashable, Any] = {}

    @staticmethod
    def of(positions: Tensor, rows: Tensor | None) -> "Places":
        """The same object for each layer, as long as the host can tell that the values are the same.

        In one run for a graph, they are if they lie in the same memory.
        """
        known_positions = known_values(positions)
        known_rows = np.arange(positions.shape[0]) if rows is None else known_values(rows)
        if known_positions is not None and known_rows is not None:
            return _known_places(_as_bytes(known_positions), _as_bytes(known_rows), positions.device)
        shared = graph_run()
        if shared is None:
            return Places(positions, rows)
        return shared.setdefault((_memory_of(positions), _memory_of(rows)), Places(positions, rows))

    def once(self, find: Callable[..., _Found], *arguments: Hashable) -> _Found:
        """`find(self, *arguments)`, from the first layer that asked."""
        key = find, arguments
        if key not in self._found:
            self._found[key] = find(self, *arguments)
        return self._found[key]

    def ring_rows(self) -> Tensor:
        return torch.arange(len(self.positions), device=self.positions.device) if self.rows is None else self.rows


def _memory_of(indices: Tensor | None) -> Hashable:
    if indices is None:
        return None
    return indices.untyped_storage(), indices.storage_offset(), indices.shape, indices.stride()


def _as_bytes(indices: np.ndarray) -> bytes:
    return indices.astype(np.int64, copy=False).tobytes()


@functools.lru_cache(maxsize=2)  # a chunk that borrows a longer ring has two sets of rows
def _known_places(positions: bytes, rows: bytes, device: torch.device) -> Places:
    """It has tensors of its own, since it may outlive the values in the caller's."""
    both = np.frombuffer(bytearray(rows + positions), np.int64)
    batch = len(rows) // both.itemsize
    uploaded = upload(torch.from_numpy(both), device)
    return Places(
        uploaded[batch:].view(batch, -1), uploaded[:batch], OnHost(both[batch:].reshape(batch, -1), both[:batch])
    )


class Grid(NamedTuple):
    """A pass's queries, arranged by their rows of the cache so that those are read where they lie, and only once."""

    rows: slice | Tensor  # of the rings
    positions: Tensor  # [rows, queries]
    entries: Tensor | None = None  # [rows * queries]: the batch entry in each cell, unless they are in order
    cells: Tensor | None = None  # [batch]: the cell of each entry

    @classmethod
    def of(cls, places: Places) -> "Grid":
        positions = places.positions
        batch, length = positions.shape
        if places.host is None:
            return cls(slice(None) if places.rows is None else places.rows, positions)
        is_real = places.host.positions.max(axis=1) >= 0
        rows = np.where(is_real, places.host.rows, places.host.rows[is_real.argmax()])  # padding reads no more rows
        first = int(rows.min())
        count = int(rows.max()) + 1 - first
        if np.array_equal(rows, first + np.arange(batch)):
            return cls(slice(first, first + count), positions)
        if length > 1:
            return cls(places.ring_rows(), positions)
        if count == 1:  # a token and its draft
            return cls(slice(first, first + 1), positions.mT)

        def uploaded(indices: np.ndarray) -> Tensor:
            return upload(torch.from_numpy(indices), positions.device)

        used = np.unique(rows)
        is_sparse = count > _SPARSEST * len(used)
        lines = np.searchsorted(used, rows) if is_sparse else rows - first
        columns = np.tril(rows[:, None] == rows, -1).sum(axis=1)  # how many earlier entries share the row
        entries = np.zeros((lines.max() + 1, columns.max() + 1), np.int64)  # spare cells repeat entry 0, unread
        entries[lines, columns] = np.arange(batch)
        return cls(
            uploaded(used) if is_sparse else slice(first, first + count),
            uploaded(places.host.positions[entries, 0]),
            uploaded(entries.flatten()),
            uploaded(lines * entries.shape[1] + columns),
        )

    def arranged(self, q: Tensor) -> Tensor:
        """[batch, heads, length, dim] as [rows, heads, queries, dim]."""
        if self.entries is not None:
            q = q.index_select(0, self.entries)
        if q.shape[2] == self.positions.shape[1]:
            return q
        return q.squeeze(2).unflatten(0, self.positions.shape).transpose(1, 2)

    def restored(self, out: Tensor, length: int) -> Tensor:
        if out.shape[2] != length:
            out = out.transpose(1, 2).flatten(0, 1).unsqueeze(2)
        return out if self.cells is None else out.index_select(0, self.cells)
