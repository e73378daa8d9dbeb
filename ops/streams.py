"""A residual stream that is several streams side by side, [..., streams, width].

All start as copies of the embedding. A body, such as attention, reads a gated mean of them, and its output is added to
each in a measure of its own. The gates' logits come from projections, which are other ops.
"""

from typing import Any

import torch
from torch import Tensor

from .backends import Backend
from .backends.portable import streams
from .core.checks import check_devices, check_eps, check_float, check_shape
from .core.dtypes import widen
from .core.function import Gradients, Op, apply, manual_backward


def copy_streams(x: Tensor, count: int) -> Tensor:
    """From [..., width] to so many copies, [..., count, width]."""
    if check_float("x", x).dim() == 0 or count < 1:
        raise ValueError(f"cannot make {count} streams of a tensor of shape {list(x.shape)}")
    return apply(CopyStreams, _as_tokens(x, 1), count).view(*x.shape[:-1], count, x.shape[-1])


def stream_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    """`rms_norm` of each stream, with its own row of weight [streams, width]."""
    _check(x, weight=(weight, x.shape[-2:]))
    check_eps(eps)
    return apply(StreamNorm, _as_tokens(x, 2), weight, eps, offset).view(x.shape)


def read_streams(x: Tensor, logits: Tensor) -> Tensor:
    """[..., width]: the mean over the streams of sigmoid(logits) * x. `logits` has x's shape."""
    _check(x, logits=(logits, x.shape))
    return apply(ReadStreams, _as_tokens(x, 2), _as_tokens(logits, 2)).view(_one_stream(x))


def write_streams(x: Tensor, y: Tensor, logits: Tensor) -> Tensor:
    """Each stream of x, plus 2 * sigmoid(logits / streams) * y. y is [..., width], and `logits` [..., streams]."""
    _check(x, y=(y, _one_stream(x)), logits=(logits, x.shape[:-1]))
    return apply(WriteStreams, _as_tokens(x, 2), _as_tokens(y, 1), _as_tokens(logits, 1)).view(x.shape)


def gate_streams(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """v [..., width] for each stream, in the measure that its q and k agree:

    s = q · k / sqrt(width);   out = sigmoid(sign(s) * sqrt(max(|s|, 1e-6))) * v
    """
    _check(q, k=(k, q.shape), v=(v, _one_stream(q)))
    return apply(GateStreams, _as_tokens(q, 2), _as_tokens(k, 2), _as_tokens(v, 1)).view(q.shape)


def _check(x: Tensor, **others: tuple[Tensor, torch.Size]) -> None:
    """Each of the others comes with the shape that it must have."""
    if check_float("the streams", x).dim() < 2 or 0 in x.shape[-2:]:
        raise ValueError(f"the streams must have shape [..., streams, width], not {list(x.shape)}")
    for name, (tensor, shape) in others.items():
        check_shape(name, check_float(name, tensor).shape, *shape)
        check_devices(x, tensor)


def _one_stream(x: Tensor) -> torch.Size:
    return x.shape[:-2] + x.shape[-1:]


def _as_tokens(x: Tensor, kept: int) -> Tensor:
    """With one axis in place of all but the last `kept`."""
    return x.reshape(x.shape[:-kept].numel(), *x.shape[-kept:])


class CopyStreams(Op):
    """y[:, s] = x, and so dx is the sum of g over the streams."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, count: int) -> Tensor:
        return backend.copy_streams(x, count)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return None, grad.sum(dim=1), None


class StreamNorm(Op):
    """y = w * n, where n is the norm with no weight and w = offset + weight.

    dx is what that norm makes of g w, and dweight is the sum of g n over the tokens.
    """

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        ctx.backend = backend
        ctx.eps = eps
        ctx.offset = offset
        ctx.save_for_backward(x, weight)
        return backend.stream_norm(x, weight, eps, offset)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        _backend, needs_dx, needs_dweight, *_ = ctx.needs_input_grad
        backend: Backend = ctx.backend
        rows = x.flatten(0, 1)
        dx = dweight = None
        if needs_dx:
            gained = backend.multiply(grad, widen(weight) + ctx.offset).flatten(0, 1)
            dx = backend.rms_norm_backward(gained, rows, None, ctx.eps, 0.0).view(x.shape)
        if needs_dweight:
            normed = backend.rms_norm(widen(rows), None, ctx.eps, 0.0, False).view(x.shape)
            dweight = backend.sum_rows((grad * normed).flatten(1)).view(weight.shape)
        return None, dx, dweight, None, None


class ReadStreams(Op):
    """y = mean(a x) with a = sigmoid(logits), and so dx = g a / streams and dlogits = dx * x * (1 - a)."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, logits: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(x, logits)
        return backend.read_streams(x, logits)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, logits = ctx.saved_tensors
        gates = ctx.backend.sigmoid(widen(logits))
        dx = gates * (widen(grad)[:, None] / x.shape[1])
        return None, dx, (1 - gates).mul_(x).mul_(dx)


class WriteStreams(Op):
    """z = x + 2 a y with a = sigmoid(logits / streams).

    dx = g, dy is the sum of 2 a g over the streams, and dlogits = 2 a (1 - a) (g · y) / streams.
    """

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, y: Tensor, logits: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(y, logits)
        return backend.write_streams(x, y, logits)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        y, logits = ctx.saved_tensors
        count = logits.shape[1]
        gates = ctx.backend.sigmoid(widen(logits) / count)
        dy, dgates = _gated_backward(grad, 2 * gates, y)
        return None, grad, dy, dgates * 2 * gates * (1 - gates) / count


class GateStreams(Op):
    """out = a v with a = sigmoid(r), where r is the signed root of the score s.

    dv is the sum of a g over the streams. With ds = a (1 - a) (g · v) / (2 |r|), which is 0 where |s| is held at its
    least, dq = ds k / sqrt(width) and dk = ds q / sqrt(width).
    """

    @staticmethod
    def forward(ctx: Any, backend: Backend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(q, k, v)
        return backend.gate_streams(q, k, v)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        q, k, v = ctx.saved_tensors
        scores = streams.scores(q, k)
        roots = streams.signed_root(scores)
        gates = ctx.backend.sigmoid(roots)
        dv, dgates = _gated_backward(grad, gates, v)
        dscores = (dgates * gates * (1 - gates) / (2 * roots.abs())).masked_fill(scores.abs() < streams.LEAST_SCORE, 0)
        dproducts = dscores[..., None] * q.shape[2] ** -0.5
        return None, dproducts * k, dproducts * q, dv


def _gated_backward(grad: Tensor, gates: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of y [tokens, width] and of gates [tokens, streams], from that of their product."""
    grad = widen(grad)
    return (grad * gates[..., None]).sum(dim=1), (grad * y[:, None]).sum(dim=2)
