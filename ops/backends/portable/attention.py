"""Attention in torch, one tile of queries at a time, so that memory is linear in length."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...dtypes import wide_dtype, widen
from ...scoring import Scoring
from ...softmax import in_view, tile_backward, tile_weights
from . import fused

_CPU_TILE = 128  # queries
_GPU_TILE = 512  # queries
_MAX_SCORES = 2**27  # in a tile


def _query_tiles(q: Tensor, keys: int) -> list[slice]:
    batch, heads, length, _ = q.shape
    size = max(1, min(_CPU_TILE if q.is_cpu else _GPU_TILE, _MAX_SCORES // max(1, batch * heads * keys)))
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _tiles(
    q: Tensor, k: Tensor, starts: Tensor | None, mask: Tensor | None, scoring: Scoring
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each tile's queries, the keys that they can reach, and which of those each one sees."""
    length = q.shape[2]
    count = k.shape[2]
    positions = torch.arange(count, device=q.device)
    for queries in _query_tiles(q, count):
        first = queries.start + count - length
        stop = queries.stop + count - length
        keys = slice(0 if scoring.window is None else max(0, first - scoring.window + 1), stop)
        if starts is not None and starts.is_cpu and starts.numel():  # elsewhere the host would wait
            keys = slice(max(keys.start, int(starts[:, queries.start].min())), stop)
        tile_starts = None if starts is None else starts[:, None, queries, None]
        visible = in_view(positions[keys], positions[None, None, first:stop, None], tile_starts, scoring)
        yield queries, keys, visible if mask is None else visible & mask[:, None, None, keys]


def _per_group(a: Tensor, b: Tensor) -> Tensor:
    """a [batch, heads, n, m] @ b [batch, kv_heads, m, d], without repeating b for each query head."""
    return (_stacked(a, b.shape[1]) @ b).view(*a.shape[:3], b.shape[3])


def _stacked(a: Tensor, kv_heads: int) -> Tensor:
    """The query heads of each group, one under another."""
    batch, heads, rows, columns = a.shape
    return a.reshape(batch, kv_heads, heads // kv_heads * rows, columns)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, sinks: Tensor | None, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    if fused.applies(q, v, scoring):
        return fused.efficient(q, k, v, visible, sinks, scoring)
    dtype = wide_dtype(q.dtype)
    weights, lse = tile_weights(_per_group(q.to(dtype), k.to(dtype).mT), visible, sinks, scoring)
    return _per_group(weights, v.to(dtype)), lse


def _attend_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, visible: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor, Tensor]:
    if fused.applies(q, v, scoring):
        return fused.efficient_backward(grad, q, k, v, out, lse, visible, scoring)
    kv_heads = k.shape[1]
    grad, q, k, v = [widen(x) for x in (grad, q, k, v)]
    delta = (grad * out).sum(dim=3)
    weights, dproducts = tile_backward(_per_group(q, k.mT), visible, lse, _per_group(grad, v.mT), delta, scoring)
    dk = _stacked(dproducts, kv_heads).mT @ _stacked(q, kv_heads)
    return _per_group(dproducts, k), dk, _stacked(weights, kv_heads).mT @ _stacked(grad, kv_heads)


def _is_flash(q: Tensor, v: Tensor, mask: Tensor | None, scoring: Scoring) -> bool:
    return mask is None and q.shape[2] == v.shape[2] > 1 and fused.applies(q, v, scoring)


def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, starts: Tensor | None, mask: Tensor | None, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    if _is_flash(q, v, mask, scoring):
        return fused.with_sinks(*fused.flash(q, k, v, starts, scoring), sinks)
    out = q.new_empty(*q.shape[:3], v.shape[3])
    lse = q.new_empty(q.shape[:3], dtype=wide_dtype(q.dtype))
    for queries, keys, visible in _tiles(q, k, starts, mask, scoring):
        tile = q[:, :, queries], k[:, :, keys], v[:, :, keys]
        out[:, :, queries], lse[:, :, queries] = _attend(*tile, visible, sinks, scoring)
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
    if _is_flash(q, v, mask, scoring):
        return fused.flash_backward(grad, q, k, v, out, lse, starts, scoring)
    dq = q.new_empty(q.shape)
    dk = lse.new_zeros(k.shape)
    dv = lse.new_zeros(v.shape)
    for queries, keys, visible in _tiles(q, k, starts, mask, scoring):
        tile = grad[:, :, queries], q[:, :, queries], k[:, :, keys], v[:, :, keys], out[:, :, queries]
        dq[:, :, queries], tile_dk, tile_dv = _attend_backward(*tile, lse[:, :, queries], visible, scoring)
        dk[:, :, keys] += tile_dk
        dv[:, :, keys] += tile_dv
    return dq, dk.to(q.dtype), dv.to(q.dtype)


def store(new: Tensor, ring: Tensor, positions: Tensor, rows: Tensor | None) -> None:
    if not new.numel():
        return
    batch, length = positions.shape
    real = positions.flatten() >= 0
    # Selecting the real tokens would make the host wait. Instead each padding token repeats the first real one.
    tokens = torch.where(real, torch.arange(batch * length, device=new.device), real.int().argmax())
    entries = tokens // length
    columns = tokens % length
    ring_rows = entries if rows is None else rows[entries]
    slots = positions[entries, columns] % ring.shape[2]
    written = new[entries, :, columns].to(ring.dtype)  # [tokens, kv_heads, dim]
    ring[ring_rows, :, slots] = torch.where(real.any(), written, ring[ring_rows, :, slots])


def cached(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    rows: Tensor | None,
    sinks: Tensor | None,
    scoring: Scoring,
) -> Tensor:
    capacity = keys.shape[2]
    out = torch.empty_like(q)
    used = slice(None) if rows is None else rows
    if not q.numel():
        return out
    newest = positions.amax(dim=1, keepdim=True)
    held = (newest - (newest - torch.arange(capacity, device=q.device)) % capacity)[:, None, None]  # by each slot
    for queries in _query_tiles(q, capacity):
        # Slots past the last position are empty or in the future. Only a CPU can know it without a wait.
        slots = slice(max(0, int(positions[:, queries].max())) + 1 if q.is_cpu else None)
        visible = in_view(held[..., slots], positions[:, None, queries, None], None, scoring) & (held[..., slots] >= 0)
        out[:, :, queries], _ = _attend(
            q[:, :, queries], keys[used, :, slots], values[used, :, slots], visible, sinks, scoring
        )
    return out
