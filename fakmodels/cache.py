"""The key/value cache. Each row of a batch has its own length, and padding is never stored."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import ops
from .spec import AttentionSpec


class LayerCache:
    """One layer's keys and values, [batch, kv_heads, capacity, head_dim]. Position p is in slot p % capacity."""

    def __init__(self, keys: Tensor, values: Tensor, window: int | None) -> None:
        self.keys, self.values, self.window = keys, values, window

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, positions: Any, **scoring: Any) -> Tensor:
        length = q.shape[2]
        if length == 1 or self.keys.shape[2] != self.window:
            return ops.cached_attention(q, k, v, self.keys, self.values, positions, **scoring)
        # A sliding layer's ring has no spare slot, so a chunk would replace keys that its own first queries need.
        # It borrows a longer ring.
        real = positions >= 0
        before = (positions.amax(dim=1) - real.sum(dim=1)).clamp(min=0)
        held = (before[:, None] - torch.arange(self.window, device=q.device))[:, None, :, None]
        longer = [ring.new_zeros(*ring.shape[:2], self.window + length, ring.shape[3]) for ring in self.rings]
        for ring, borrowed in zip(self.rings, longer, strict=True):
            _copy_positions(ring, borrowed, held)
        out = ops.cached_attention(q, k, v, longer[0], longer[1], positions, **scoring)
        for ring, borrowed in zip(self.rings, longer, strict=True):
            _copy_positions(borrowed, ring, held + (positions.amax(dim=1).clamp(min=0) - before)[:, None, None, None])
        return out

    @property
    def rings(self) -> tuple[Tensor, Tensor]:
        return self.keys, self.values

    def reserve(self, tokens: int) -> None:
        extra = min(tokens, self.window or tokens) - self.keys.shape[2]
        if extra > 0:  # a ring below its full size has not wrapped
            self.keys, self.values = (torch.nn.functional.pad(ring, (0, 0, 0, extra)) for ring in self.rings)


def _copy_positions(source: Tensor, target: Tensor, positions: Tensor) -> None:
    positions = positions.expand(*source.shape[:2], -1, source.shape[3])
    target.scatter_(2, positions % target.shape[2], source.gather(2, positions % source.shape[2]))


class Cache:
    """Made by `model.new_cache()` and passed as `model(ids, cache=cache)`. It grows as needed."""

    def __init__(self, layers: Sequence[AttentionSpec], batch: int, device: torch.device, dtype: torch.dtype) -> None:
        def empty(spec: AttentionSpec) -> Tensor:
            return torch.zeros(batch, spec.kv_heads, 0, spec.head_dim, device=device, dtype=dtype)

        self._layers = [LayerCache(empty(spec), empty(spec), spec.window) for spec in layers]
        self._lengths = [0] * batch
        self._device, self._capacity = device, 0
        self._pinned: Tensor | None = None
        self._ids: list[int] = []  # what row 0 holds, where generation knows it

    @property
    def lengths(self) -> tuple[int, ...]:
        """How many tokens each row has seen."""
        return tuple(self._lengths)

    @property
    def nbytes(self) -> int:
        return sum(ring.nbytes for layer in self._layers for ring in layer.rings)

    def reserve(self, tokens: int) -> None:
        """Make room for this many tokens in each row. A sliding layer never holds more than its window."""
        for layer in self._layers:
            layer.reserve(tokens)
        self._capacity = max(self._capacity, tokens)

    def _advance(self, batch: int, length: int, mask: Tensor | None) -> Tensor:
        """Count in the next tokens, and return their positions [batch, length], with -1 for padding."""
        if self._pinned is not None:
            return self._pinned
        if batch != len(self._lengths):
            raise ValueError(f"the cache was made for a batch of {len(self._lengths)}, not {batch}")
        before = torch.tensor(self._lengths, device="cpu").to(self._device)[:, None]
        if mask is None:
            positions, counts = before + torch.arange(length, device=self._device), [length] * batch
        else:
            positions, counts = (before + mask.cumsum(dim=1)) * mask - 1, mask.sum(dim=1).tolist()
        needed = max(self._lengths) + length
        if needed > self._capacity:
            self.reserve(max(needed, 2 * self._capacity))
        self._lengths = [seen + count for seen, count in zip(self._lengths, counts, strict=True)]
        return positions

    def _at(self, positions: Tensor, rows: slice = slice(None)) -> "Cache":
        """A view of some rows that reads its positions from a tensor. Its user reserves the room and keeps count."""
        view = copy.copy(self)
        view._layers = [LayerCache(layer.keys[rows], layer.values[rows], layer.window) for layer in self._layers]
        view._pinned = positions
        return view

    def _reusable(self, ids: Sequence[int]) -> int:
        """How many of these tokens row 0 already holds, leaving at least one to run."""
        same = next((i for i, (a, b) in enumerate(zip(self._ids, ids, strict=False)) if a != b), len(self._ids))
        same, seen = min(same, len(ids) - 1), self._lengths[0]
        forgot = any(layer.window and seen > layer.window for layer in self._layers)
        return 0 if forgot and same < seen - 1 else same  # a ring that has wrapped can go back by only one token
