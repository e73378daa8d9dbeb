"""Attention in torch, one tile of queries at a time, so that memory is linear in length."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...precision import wide_dtype, widen
from ...scoring import Scoring
from ...softmax import in_view, tile_backward, tile_weights

_TILE = 128  # queries


def _tiles(
    q: Tensor, k: Tensor, starts: Tensor | None, mask: Tensor | None, scoring: Scoring
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each tile's queries, the keys that they can reach, and which of those each one sees."""
    length, count = q.shape[2], k.shape[2]
    positions = torch.arange(count, device=q.device)
    for start in range(0, length, _TILE):
        queries = slice(start, min(start + _TILE, length))
        first, stop = queries.start + count - length, queries.stop + count - length
        keys = slice(0 if scoring.window is None else max(0, first - scoring.window + 1), stop)
        tile_starts = None if starts is None else starts[:, None, queries, None]
        visible = in_view(positions[keys], positions[first:stop, None], tile_starts, scoring)
        yield queries, keys, visible if mask is None else visible & mask[:, None, None, keys]


def _per_group(a: Tensor, b: Tensor) -> Tensor:
    """a [batch, heads, n, m] @ b [batch, kv_heads, m, d], without repeating b for each query head."""
    return (_stacked(a, b.shape[1]) @ b).view(*a.shape[:3], b.shape[3])


def _stacked(a: Tensor, kv_heads: int) -> Tensor:
    """The query heads of each group, one under another."""
    batch, heads, rows, columns = a.shape
    return a.reshape(batch, kv_heads, heads // kv_heads * rows, columns)


def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, starts: Tensor | None, mask: Tensor | None, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[:3], dtype=wide_dtype(q.dtype))
    q, k, v = widen(q), widen(k), widen(v)
    for queries, keys, visible in _tiles(q, k, starts, mask, scoring):
        products = _per_group(q[:, :, queries], k[:, :, keys].mT)
        weights, lse[:, :, queries] = tile_weights(products, visible, sinks, scoring)
        out[:, :, queries] = _per_group(weights, v[:, :, keys])
    return out, lse


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    starts: Tensor | None,
    mask: Tensor | None,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, kv_heads = q.dtype, k.shape[1]
    grad, q, k, v = widen(grad), widen(q), widen(k), widen(v)
    dq, dk, dv = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    delta = (grad * out).sum(dim=3)
    for queries, keys, visible in _tiles(q, k, starts, mask, scoring):
        query, dout = q[:, :, queries], grad[:, :, queries]
        products, weight_grads = _per_group(query, k[:, :, keys].mT), _per_group(dout, v[:, :, keys].mT)
        weights, dproducts = tile_backward(
            products, visible, lse[:, :, queries], weight_grads, delta[:, :, queries], scoring
        )
        dq[:, :, queries] = _per_group(dproducts, k[:, :, keys])
        dk[:, :, keys] += _stacked(dproducts, kv_heads).mT @ _stacked(query, kv_heads)
        dv[:, :, keys] += _stacked(weights, kv_heads).mT @ _stacked(dout, kv_heads)
    return dq.to(dtype), dk.to(dtype), dv.to(dtype)


def store(new: Tensor, ring: Tensor, positions: Tensor) -> None:
    # Selecting the real tokens would make the host wait. Instead each padding token takes a slot of its own, after
    # the row's last, and writes back what was there.
    padding = positions < 0
    spare = positions.amax(dim=1, keepdim=True) + padding.cumsum(dim=1)
    slots = (torch.where(padding, spare, positions) % ring.shape[2])[:, None, :, None].expand(new.shape)
    ring.scatter_(2, slots, torch.where(padding[:, None, :, None], ring.gather(2, slots), new.to(ring.dtype)))


def cached(
    q: Tensor, keys: Tensor, values: Tensor, positions: Tensor, sinks: Tensor | None, scoring: Scoring
) -> Tensor:
    capacity = keys.shape[2]
    newest = positions.amax(dim=1, keepdim=True)
    held = (newest - (newest - torch.arange(capacity, device=q.device)) % capacity)[:, None, None]  # by each slot
    out, dtype = torch.empty_like(q), wide_dtype(q.dtype)
    keys, values = keys.to(dtype), values.to(dtype)
    for start in range(0, q.shape[2], _TILE):
        queries = slice(start, start + _TILE)
        visible = in_view(held, positions[:, None, queries, None], None, scoring) & (held >= 0)
        weights, _ = tile_weights(_per_group(widen(q[:, :, queries]), keys.mT), visible, sinks, scoring)
        out[:, :, queries] = _per_group(weights, values)
    return out
