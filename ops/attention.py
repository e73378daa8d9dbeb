"""Causal attention. It keeps the output and the log-sum-exp, never a length x length matrix."""

from typing import Any

import torch
from torch import Tensor

from . import backends
from .backends import Backend
from .checks import check_devices, check_float, check_integer, check_shape
from .dtypes import widen
from .function import Gradients, autocast_input, by_hand, run
from .scoring import Scoring, checked_scoring
from .sparse_attention import sparse_attention, sparse_attention_backward


class Segments:
    """Packed examples [batch, keys], read once for all the layers that share them."""

    def __init__(self, segments: Tensor) -> None:
        check_integer("segments", segments)
        check_shape("segments", segments.shape, "batch", "keys")
        positions = torch.arange(segments.shape[1], device=segments.device)
        # For each position, where its run of equal values begins.
        self._starts = (positions * (segments != segments.roll(1, dims=1))).cummax(dim=1).values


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
) -> Tensor:
    """q is [batch, heads, length, dim]; k and v may have fewer heads, and more positions: q lines up with the last.

    sinks     [heads]: a logit that joins each softmax and has no value
    window    how many keys a query sees, its own included
    indices   [batch, length, k] or [batch, heads, length, k]: attend to these keys alone; -1 is an empty place
    mask      [batch, keys], bool: False marks padding, which no query sees
    segments  [batch, keys], integers: each run of equal values is one packed example, and sees only itself

    A query that sees no key gives zeros.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_float(name, tensor)
    q, k, v = autocast_input(q), autocast_input(k), autocast_input(v)
    scoring = checked_scoring(q, k, v, sinks, scale, softcap, window)
    batch, heads, length, _ = q.shape
    keys = k.shape[2]
    starts = None
    if segments is not None:
        starts = (segments if isinstance(segments, Segments) else Segments(segments))._starts
        check_shape("segments", starts.shape, batch, keys)
        starts = starts if length == keys else starts[:, keys - length :]
    check_devices(q, indices, mask, starts)
    if mask is not None:
        check_shape("mask", mask.shape, batch, keys)
        if mask.dtype != torch.bool:
            raise TypeError(f"mask must be a bool tensor, not {mask.dtype}")
    if indices is not None:
        check_integer("indices", indices)
        check_shape("indices", indices.shape, batch, *([heads] if indices.dim() == 4 else []), length, "k")
        indices = backends.select(q.device, q.dtype).checked_indices(indices, keys, "key index", lowest=-1)
    return run(Attention, q, k, v, sinks, starts, mask, indices, scoring)


class Attention(torch.autograd.Function):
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
        indices: Tensor | None,
        scoring: Scoring,
    ) -> Tensor:
        if indices is None:
            out, lse = backend.attention(q, k, v, sinks, starts, mask, scoring)
        else:
            out, lse = sparse_attention(q, k, v, sinks, starts, mask, indices, scoring)
        ctx.backend, ctx.scoring = backend, scoring
        ctx.starts = starts  # this very tensor: a back end may remember what it read from it
        ctx.save_for_backward(q, k, v, sinks, mask, indices, out, lse)
        return out

    @staticmethod
    @by_hand
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (q, k, v, sinks, mask, indices, out, lse), starts = ctx.saved_tensors, ctx.starts
        # The log-sum-exp includes the sink, so the usual backward pass needs to know nothing of it.
        if indices is None:
            grads = ctx.backend.attention_backward(grad, q, k, v, out, lse, starts, mask, ctx.scoring)
        else:
            grads = sparse_attention_backward(grad, q, k, v, out, lse, starts, mask, indices, ctx.scoring)
        dsinks = None
        if ctx.needs_input_grad[4]:
            sink_weights = (sinks[:, None] - lse).exp()
            dsinks = -(sink_weights * (widen(grad) * out).sum(dim=3)).sum(dim=(0, 2))
        return None, *grads, dsinks, None, None, None, None
