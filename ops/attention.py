"""Causal attention. It keeps the output and the log-sum-exp, never a length x length matrix."""

from typing import Any

import torch
from torch import Tensor

from . import backends
from .backends import Backend
from .checks import check_devices, check_float, check_integer, check_shape
from .function import Gradients, apply, autocast_input, manual_backward, needs_grad
from .precision import Rounding, resolve_rounding, saved_dtype
from .scoring import Scoring, checked_scoring
from .softmax import sink_gradient
from .sparse_attention import SparseAttention


class Segments:
    """Packed examples [batch, keys], read once for all the layers that share them."""

    def __init__(self, segments: Tensor) -> None:
        check_integer("segments", segments)
        check_shape("segments", segments.shape, "batch", "keys")
        positions = torch.arange(segments.shape[1], device=segments.device)
        begins = segments != segments.roll(1, dims=1)
        self.starts = (positions * begins).cummax(dim=1).values  # for each position, where its example begins


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    sinks: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    indices: Tensor | None = None,
    mask: Tensor | None = None,
    segments: Tensor | Segments | None = None,
    allow_rounding: bool = False,
) -> Tensor:
    """q is [batch, heads, length, dim]; k and v may have fewer heads, and more positions: q lines up with the last.

    sinks     [heads]: a logit that joins each softmax and has no value
    window    how many keys a query sees, its own included
    indices   [batch, length, k] or [batch, heads, length, k]: attend to these keys alone; -1 is an empty place
    mask      [batch, keys], bool: False marks padding, which no query sees
    segments  [batch, keys], integers: each run of equal values is one packed example, and sees only itself

    A query that sees no key gives zeros. `allow_rounding` says that q, k and v came from bfloat16 or packed weights:
    only then does the "fast" precision round them to bfloat16.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_float(name, tensor)
    q = autocast_input(q)
    k = autocast_input(k)
    v = autocast_input(v)
    scoring = checked_scoring(q, k, v, sinks, scale, softcap, window)
    batch, heads, length, _ = q.shape
    keys = k.shape[2]
    starts = None
    if segments is not None:
        starts = (segments if isinstance(segments, Segments) else Segments(segments)).starts
        check_shape("segments", starts.shape, batch, keys)
        starts = starts if length == keys else starts[:, keys - length :]
    check_devices(q, indices, mask, starts)
    if mask is not None:
        check_shape("mask", mask.shape, batch, keys)
        if mask.dtype != torch.bool:
            raise TypeError(f"mask must be a bool tensor, not {mask.dtype}")
    if indices is None:
        rounding = resolve_rounding(allow_rounding)
        return apply(Attention, q, k, v, sinks, starts, mask, scoring, rounding, needs_grad(q, k, v, sinks))
    check_integer("indices", indices)
    if indices.dim() == 4:
        check_shape("indices", indices.shape, batch, heads, length, "k")
    else:
        check_shape("indices", indices.shape, batch, length, "k")
    indices = backends.select(q.device, q.dtype).checked_indices(indices, keys, "key index", lowest=-1)
    return apply(SparseAttention, q, k, v, sinks, starts, mask, indices, scoring)


class Attention(torch.autograd.Function):
    """out = P v with P = exp(S - lse), S = scale * q kᵀ where visible, and lse = log(Σ exp(S) + exp(sink)).

    q is [batch, heads, length, dim], and k and v are [batch, kv_heads, keys, dim]. The backward pass finds P again
    from lse, a tile at a time: dv = Pᵀ g, dS = P * (g vᵀ - g · out), dq = scale * dS k and dk = scale * dSᵀ q.
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        starts: Tensor | None,
        mask: Tensor | None,
        scoring: Scoring,
        rounding: Rounding,
        differentiated: bool,
    ) -> Tensor:
        # Both passes must read the same q, k and v, or the rows of P would no longer sum to 1. So what is to be saved
        # in bfloat16 is rounded first, with or without autograd.
        dtype = q.dtype
        saved_as = saved_dtype(q, rounding)
        q, k, v = [backend.cast(x, saved_as) for x in (q, k, v)]
        out, lse = backend.attention(backend.cast(q, dtype), k, v, sinks, starts, mask, scoring, rounding)
        if differentiated:
            ctx.backend = backend
            ctx.scoring = scoring
            ctx.rounding = rounding
            ctx.starts = starts  # this very tensor: a back end may remember what it read from it
            ctx.save_for_backward(q, k, v, sinks, mask, backend.cast(out, saved_as), lse)
        return out

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        q, k, v, sinks, mask, out, lse = ctx.saved_tensors
        _backend, _q, _k, _v, needs_dsinks, *_ = ctx.needs_input_grad
        backend: Backend = ctx.backend
        q = backend.cast(q, grad.dtype)
        out = backend.cast(out, grad.dtype)
        # The log-sum-exp includes the sink, so the usual backward pass needs to know nothing of it.
        dq, dk, dv = backend.attention_backward(grad, q, k, v, out, lse, ctx.starts, mask, ctx.scoring, ctx.rounding)
        dsinks = sink_gradient(grad, sinks, out, lse) if needs_dsinks else None
        return None, dq, dk, dv, dsinks, None, None, None, None, None
