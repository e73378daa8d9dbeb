"""Causal attention over whole sequences, as in training.

It keeps the output and each query's log-sum-exp, never a length x length matrix. From those the backward pass finds
the softmax's weights again, as flash attention does. Windows, padding and packed examples only change which keys a
query sees. cached.py is the form for generation, and sparse.py the one that reads listed keys.
"""

from typing import Any

from torch import Tensor

from .. import backends
from ..backends import Backend
from ..core.checks import check_devices, check_float, check_integer, check_shape
from ..core.function import Gradients, Op, apply, autocast_input, manual_backward, needs_grad
from ..core.precision import Rounding, resolve_rounding, saved_dtype
from ..core.segments import Segments, checked_starts
from .scoring import AttentionInputs, Scoring, checked_scoring
from .softmax import sink_gradient
from .sparse import sparse_attention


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
    """softmax(scale * q kᵀ) v, always causal: a query sees its own key and the earlier ones.

    q and the result are [batch, heads, length, dim]. k and v may have fewer heads, and more positions: q lines up with
    the last of them.

    sinks     [heads]: a logit that joins each softmax and has no value
    window    how many keys a query sees, its own included
    softcap   turns each score s into softcap * tanh(s / softcap)
    scale     1 / sqrt(dim) by default
    indices   [batch, length, k] or [batch, heads, length, k]: attend to these keys alone; -1 is an empty place
    mask      [batch, keys], bool: False marks padding, which no query sees
    segments  [batch, keys], integers: each run of equal values is one packed example, and sees only itself

    A query that sees no key gives zeros. `allow_rounding` says that q, k and v came from bfloat16 or packed weights:
    only then does the "fast" precision round them to bfloat16.
    """
    q = autocast_input(check_float("q", q))
    k = autocast_input(check_float("k", k))
    v = autocast_input(check_float("v", v))
    scoring = checked_scoring(q, k, v, sinks, scale, softcap, window)
    batch, heads, length, _ = q.shape
    keys = k.shape[2]
    starts = checked_starts(q, batch, keys, mask, segments)
    if starts is not None and length < keys:
        starts = starts[:, keys - length :]
    if indices is None:
        rounding = resolve_rounding(allow_rounding)
        return apply(Attention, q, k, v, sinks, starts, mask, scoring, rounding, needs_grad(q, k, v, sinks))
    check_integer("indices", indices)
    check_devices(q, indices)
    if indices.dim() == 4:
        check_shape("indices", indices.shape, batch, heads, length, "k")
    else:
        check_shape("indices", indices.shape, batch, length, "k")
    indices = backends.select(q.device, q.dtype).checked_indices(indices, keys, "key index", lowest=-1)
    return sparse_attention(AttentionInputs(q, k, v, sinks, starts, mask, scoring), indices)


class Attention(Op):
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
        inputs = AttentionInputs(backend.cast(q, dtype), k, v, sinks, starts, mask, scoring, rounding)
        out, lse = backend.attention(inputs)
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
        inputs = AttentionInputs(backend.cast(q, grad.dtype), k, v, sinks, ctx.starts, mask, ctx.scoring, ctx.rounding)
        out = backend.cast(out, grad.dtype)
        dq, dk, dv = backend.attention_backward(grad, inputs, out, lse)
        dsinks = sink_gradient(grad, sinks, out, lse) if needs_dsinks else None
        return None, dq, dk, dv, dsinks, None, None, None, None, None
