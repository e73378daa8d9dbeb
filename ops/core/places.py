"""Where the tokens of a pass lie in a cache.

A pass is one flat list of tokens, and each has a position in its text and the row of the cache that holds that text.
The list is made of blocks, laid end to end. A block [entries, length] is so many runs of equal length, each of which
is neighbouring tokens of one text. An engine's pass starts with a block [tokens, 1] of those that it decodes or
checks, and goes on with a block [1, length] for each chunk of a prompt. A padded batch is a single block.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .host import is_for_graph

_Found = TypeVar("_Found")


class Places:
    """`positions` and `rows` are [tokens], and a position of -1 marks padding. `host` [2, tokens] has both again."""

    def __init__(
        self, positions: Tensor, rows: Tensor, shapes: Sequence[tuple[int, int]], host: np.ndarray | None = None
    ) -> None:
        self.positions = positions
        self.rows = rows
        self.shapes = shapes
        self._host = host
        self._found: dict[Hashable, Any] = {}

    @classmethod
    def of_block(cls, positions: Tensor, rows: Tensor | None = None) -> "Places":
        """From positions [entries, length] and rows [entries]. By default entry i is row i."""
        entries, length = positions.shape
        rows = torch.arange(entries, device=positions.device) if rows is None else rows
        return cls(positions.long().flatten(), rows.long()[:, None].expand(-1, length).flatten(), [(entries, length)])

    @property
    def host(self) -> np.ndarray | None:
        """None if the host would have to wait for the values, or if a graph would freeze them."""
        if is_for_graph() or type(self.positions) is not Tensor:  # a traced tensor has no values
            return None
        if self._host is None and self.positions.is_cpu:
            self._host = np.stack([self.positions.numpy(), self.rows.numpy()])
        return self._host

    @property
    def may_pad(self) -> bool:
        return self.once("may pad", lambda: self.host is None or bool((self.host[0] < 0).any()))

    @property
    def blocks(self) -> list[tuple[slice, "Places"]]:
        """Each block's tokens in the pass, and its own places."""
        if len(self.shapes) == 1:
            return [(slice(None), self)]
        return self.once("blocks", self._split)

    @property
    def grid(self) -> tuple[Tensor, Tensor]:
        """Of a single block: its positions [entries, length] and its rows [entries]."""
        ((entries, length),) = self.shapes
        return self.positions.view(entries, length), self.rows[:: max(length, 1)]

    def once(self, key: Hashable, find: Callable[[], _Found]) -> _Found:
        """What follows from the places is found by the first layer that needs it, and kept for the others."""
        if key not in self._found:
            self._found[key] = find()
        return self._found[key]

    def forget(self) -> None:
        """Call this when the tensors have been filled anew."""
        self._found.clear()

    def _split(self) -> list[tuple[slice, "Places"]]:
        blocks = []
        start = 0
        for entries, length in self.shapes:
            tokens = slice(start, start + entries * length)
            host = None if self._host is None else self._host[:, tokens]
            blocks.append((tokens, Places(self.positions[tokens], self.rows[tokens], [(entries, length)], host)))
            start = tokens.stop
        return blocks


class KeyValues(NamedTuple):
    """One layer's keys and values, [pages, kv_heads, page_size, dim], dense in memory with the first axes in any order.

    Position p of a row is in slot p % page_size of page table[row, p // page_size]. Only the pages that some query
    sees are read. With no table, row r has page r to itself, and goes round it as a ring.

    A latent is held once: its values are a view of the keys' first channels. An index has only keys.
    """

    keys: Tensor
    values: Tensor
    table: Tensor | None = None  # [rows, most pages], int32
    host_table: np.ndarray | None = None

    @property
    def is_latent(self) -> bool:
        return self.values.shape[3] < self.keys.shape[3]

    @property
    def capacity(self) -> int:
        """The most keys that a query can see."""
        return self.keys.shape[2] * (1 if self.table is None else self.table.shape[1])
