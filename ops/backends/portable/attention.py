"""Attention in torch, one tile of queries at a time, so that memory is linear in length.

A tile meets only the keys that its queries can reach, and a mask says which of those each query sees. The backward
pass walks the same tiles, and finds their weights again from the log-sum-exp. On CUDA, torch's own kernels take a
whole sequence or a tile where they can (see fused.py).
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...attention.scoring import AttentionInputs, Scoring
from ...attention.softmax import in_view, tile_backward, tile_weights
from ...core.dtypes import wide_dtype, widen
from . import fused
from .matmul import product

_CPU_TILE = 128  # queries
_GPU_TILE = 512  # queries
_MAX_SCORES = 2**27  # in a tile


def query_tiles(q: Tensor, keys: int) -> list[slice]:
    batch, heads, length, _ = q.shape
    size = max(1, min(_CPU_TILE if q.is_cpu else _GPU_TILE, _MAX_SCORES // max(1, batch * heads * keys)))
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _tiles(inputs: AttentionInputs) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each tile's queries, the keys that they can reach, and which of those each one sees."""
    q, k, _, _, starts, mask, scoring, _ = inputs
    length = q.shape[2]
    count = k.shape[2]
    positions = torch.arange(count, device=q.device)
    for queries in query_tiles(q, count):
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
    return product(stacked(a, b.shape[1]), b).view(*a.shape[:3], b.shape[3])


def stacked(a: Tensor, kv_heads: int) -> Tensor:
    """The query heads of each group, one under another."""
    batch, heads, rows, columns = a.shape
    return a.reshape(batch, kv_heads, heads // kv_heads * rows, columns)


def attend(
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
    dk = product(stacked(dproducts, kv_heads).mT, stacked(q, kv_heads))
    dv = product(stacked(weights, kv_heads).mT, stacked(grad, kv_heads))
    return _per_group(dproducts, k), dk, dv


def _is_flash(inputs: AttentionInputs) -> bool:
    is_whole = inputs.mask is None and inputs.q.shape[2] == inputs.v.shape[2] > 1
    return is_whole and fused.applies(inputs.q, inputs.v, inputs.scoring) and not fused.lacks_flash(inputs.q)


def forward(inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    q, k, v, sinks, starts, _, scoring, _ = inputs
    if _is_flash(inputs):
        return fused.with_sinks(*fused.flash(q, k, v, starts, scoring), sinks)
    out = q.new_empty(*q.shape[:3], v.shape[3])
    lse = q.new_empty(q.shape[:3], dtype=wide_dtype(q.dtype))
    for queries, keys, visible in _tiles(inputs):
        tile = q[:, :, queries], k[:, :, keys], v[:, :, keys]
        out[:, :, queries], lse[:, :, queries] = attend(*tile, visible, sinks, scoring)
    return out, lse


def backward(grad: Tensor, inputs: AttentionInputs, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
    q, k, v, _, starts, _, scoring, _ = inputs
    if _is_flash(inputs):
        return fused.flash_backward(grad, q, k, v, out, lse, starts, scoring)
    return tiled_backward(grad, inputs, out, lse)


def tiled_backward(
    grad: Tensor, inputs: AttentionInputs, out: Tensor, lse: Tensor, listed: Tensor | None = None
) -> Sequence[Tensor]:
    """With lists [batch, 1, length, k], a query sees only the keys in its own."""
    q, k, v, _, _, _, scoring, _ = inputs
    dq = q.new_empty(q.shape)
    dk = lse.new_zeros(k.shape)
    dv = lse.new_zeros(v.shape)
    for queries, keys, visible in _tiles(inputs):
        if listed is not None:
            places = listed[:, :, queries].long() + 1  # so that an empty place marks column 0
            marks = visible.new_zeros(*places.shape[:3], 1 + k.shape[2]).scatter_(3, places, True)
            visible = visible & marks[..., 1:][..., keys]
        tile = grad[:, :, queries], q[:, :, queries], k[:, :, keys], v[:, :, keys], out[:, :, queries]
        dq[:, :, queries], tile_dk, tile_dv = _attend_backward(*tile, lse[:, :, queries], visible, scoring)
        dk[:, :, keys] += tile_dk
        dv[:, :, keys] += tile_dv
    return dq, dk.to(q.dtype), dv.to(q.dtype)
