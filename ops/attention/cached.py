"""Attention over a key/value cache, for generation."""

from typing import Any

import torch
from torch import Tensor

from ..backends import Backend
from ..core.checks import check_devices, check_float, check_integer, check_same_dtype, check_shape
from ..core.function import Gradients, apply, autocast_input
from ..core.precision import Rounding, resolve_rounding
from .scoring import Scoring, checked_scoring


def cached_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    *,
    rows: Tensor | None = None,
    sinks: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    allow_rounding: bool = False,
) -> Tensor:
    """Write k and v into the cache, then attend to it. There is no backward pass.

    keys and values are contiguous rings [batch, kv_heads, capacity, dim] that start as zeros: position p is in slot
    p % capacity. positions [batch, length] rise by one along a row; -1 marks padding, which is not stored and gives
    zeros. The ring must be large enough that no write replaces a key which one of these queries sees.

    With rows [batch], entry i uses row rows[i] of the rings, which may have any number of rows. Entries may share a
    row, since all are stored before any attends. `allow_rounding` is as in `attention`, for lengths above 1.

    If k and v are None, nothing is stored: another layer has put these positions in the rings.
    """
    q = autocast_input(check_float("q", q))
    check_float("keys", keys)
    if k is None and v is None:
        check_shape("q", q.shape, "batch", "heads", "length", "dim")
        check_shape("keys", keys.shape, "rows", "kv_heads", "capacity", "dim")
        kv_heads = keys.shape[1]
        like_keys = q[:, :1].expand(-1, kv_heads, -1, -1)
        scoring = checked_scoring(q, like_keys, like_keys, sinks, scale, softcap, window)
    else:
        k = autocast_input(check_float("k", k))
        v = autocast_input(check_float("v", v))
        scoring = checked_scoring(q, k, v, sinks, scale, softcap, window)
        check_shape("v", v.shape, q.shape[0], "kv_heads", *q.shape[2:])
        kv_heads = k.shape[1]
    batch, _, length, dim = q.shape
    check_shape("keys", keys.shape, batch if rows is None else "rows", kv_heads, "capacity", dim)
    check_shape("values", values.shape, *keys.shape)
    check_same_dtype(keys=keys, values=values)
    check_integer("positions", positions)
    check_shape("positions", positions.shape, batch, length)
    if rows is not None:
        check_integer("rows", rows)
        check_shape("rows", rows.shape, batch)
    check_devices(q, keys, values, positions, rows)
    if not (keys.is_contiguous() and values.is_contiguous()) or keys.shape[2] < max(length, 1):
        raise ValueError(f"the cache must be contiguous, with room for the {length} new positions")
    if keys.element_size() > q.element_size() and keys.dtype == torch.float64:
        raise TypeError(f"a float64 cache needs float64 queries, not {q.dtype}")
    rounding = resolve_rounding(allow_rounding)
    return apply(CachedAttention, q, k, v, keys, values, positions, rows, sinks, scoring, rounding)


class CachedAttention(torch.autograd.Function):
    """keys[row, :, p % capacity] = k, and likewise values; then out = softmax(scale * q keysᵀ where visible) values."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        keys: Tensor,
        values: Tensor,
        positions: Tensor,
        rows: Tensor | None,
        sinks: Tensor | None,
        scoring: Scoring,
        rounding: Rounding,
    ) -> Tensor:
        if rows is not None:
            rows = backend.checked_indices(rows, keys.shape[0], "cache row")
        if k is not None and v is not None:
            backend.store(k, v, keys, values, positions, rows)
        return backend.cached_attention(q, keys, values, positions, rows, sinks, scoring, rounding)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        raise RuntimeError("gradients do not flow through a key/value cache: train without cache=")
