"""Attention over a key/value cache, for generation. The cache is a ring for each text, or a pool of pages."""

from typing import Any

import torch
from torch import Tensor

from ..backends import Backend, select
from ..core.checks import check_devices, check_float, check_integer, check_same_dtype, check_shape
from ..core.function import Gradients, apply, autocast_input
from ..core.places import KeyValues, Places
from ..core.precision import Rounding, resolve_rounding
from .preparation import Preparation, by_token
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
    check_float("keys", keys)
    check_shape("keys", keys.shape, "rows", "kv_heads", "capacity", "dim")
    check_shape("q", check_float("q", q).shape, "batch", "heads", "length", "dim")
    batch, _, length, _ = q.shape
    check_shape("keys", keys.shape, batch if rows is None else "rows", "kv_heads", "capacity", "dim")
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
    if rows is not None:
        rows = select(q.device, q.dtype).checked_indices(rows, keys.shape[0], "cache row")
    rings = KeyValues(keys, values)
    scoring: dict[str, Any] = {"sinks": sinks, "window": window, "softcap": softcap, "scale": scale}
    return paged_attention(q, k, v, rings, Places.of_block(positions, rows), allow_rounding=allow_rounding, **scoring)


def paged_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    held: KeyValues,
    places: Places,
    preparation: Preparation | None = None,
    *,
    indices: Tensor | None = None,
    sinks: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    allow_rounding: bool = False,
) -> Tensor:
    """`cached_attention` for any pass of an engine. The batch x length tokens of q are those of `places`, in order.

    With a `preparation`, q, k and v are as they were projected, and get its norms and turns on the way. A latent
    takes k alone, and gives heads as wide as its values. `indices` must be a result of `paged_choose_keys`.
    """
    q = autocast_input(q)
    batch, heads, length, dim = q.shape
    if k is None and v is None:
        like_keys = q[:, :1].expand(-1, held.keys.shape[1], -1, -1)
        scoring = checked_scoring(q, like_keys, like_keys, sinks, scale, softcap, window)
    elif held.is_latent:
        if v is not None or preparation is not None:
            raise ValueError("a latent's values are its keys' first channels: pass a finished k, and None for v")
        k = autocast_input(check_float("k", k))
        scoring = checked_scoring(q, k, k, sinks, scale, softcap, window)
        check_shape("k", k.shape, batch, "kv_heads", length, dim)
    else:
        k = autocast_input(check_float("k", k))
        v = autocast_input(check_float("v", v))
        scoring = checked_scoring(q, k, v, sinks, scale, softcap, window)
        check_shape("v", v.shape, batch, "kv_heads", length, dim)
    check_shape("keys", held.keys.shape, "rows", "kv_heads" if k is None else k.shape[1], "capacity", dim)
    check_shape("positions", places.positions.shape, batch * length)
    if held.keys.dtype == torch.float64 and q.dtype != torch.float64:
        raise TypeError(f"a float64 cache needs float64 queries, not {q.dtype}")
    if preparation is not None:
        _check_norms(preparation, q)
    if indices is not None:
        _check_indices(indices, q, window)
    rounding = resolve_rounding(allow_rounding)
    out = apply(CachedAttention, q, k, v, preparation, held, places, indices, sinks, scoring, rounding)
    return out.view(batch, length, heads, held.values.shape[3]).transpose(1, 2)


def _check_indices(indices: Tensor, q: Tensor, window: int | None) -> None:
    check_shape("indices", indices.shape, q.shape[0], q.shape[2], "k")
    check_devices(q, indices)
    if indices.dtype != torch.int32 or window is not None:
        raise ValueError("indices must come from paged_choose_keys, which knows of no window")


def _check_norms(preparation: Preparation, q: Tensor) -> None:
    for norm in (preparation.q_norm, preparation.k_norm, preparation.v_norm):
        if norm is not None and norm.weight is not None:
            check_shape("weight", check_float("weight", norm.weight).shape, q.shape[3])
            check_devices(q, norm.weight)


class CachedAttention(torch.autograd.Function):
    """Each token's k and v go to its slot; then out = softmax(scale * q keysᵀ where visible) values.

    q, k and v are [batch, heads, length, dim], and the output is [tokens, heads, dim].
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        preparation: Preparation | None,
        held: KeyValues,
        places: Places,
        indices: Tensor | None,
        sinks: Tensor | None,
        scoring: Scoring,
        rounding: Rounding,
    ) -> Tensor:
        if not q.numel():
            return torch.empty_like(by_token(q)[..., : held.values.shape[3]])
        if preparation is not None:
            q = backend.prepare_heads(q, k, v, preparation, held, places)
        elif k is not None and v is not None:
            backend.store(by_token(k), by_token(v), held, places)
        elif k is not None:
            backend.store_keys(by_token(k), held, places)
        if indices is None:
            return backend.cached_attention(by_token(q), held, places, sinks, scoring, rounding)
        listed = indices.flatten(0, 1)[:, None]
        return backend.listed_attention(by_token(q), held, places, listed, sinks, scoring, rounding)[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        raise RuntimeError("gradients do not flow through a key/value cache: train without cache=")
