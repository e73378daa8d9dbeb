"""Sums, products, the sigmoid, SiLU and the soft cap: ops, so that a recorded decode step needs no torch call."""

import math
from typing import Any

import torch
from torch import Tensor

from .backends import Backend
from .core.checks import check_devices, check_float, check_positive, check_shape
from .core.dtypes import wide_dtype, widen
from .core.function import Gradients, Op, apply, manual_backward


def add(x: Tensor, y: Tensor) -> Tensor:
    """x + y, exactly, for two tensors of one shape."""
    check_float("x", x)
    check_float("y", y)
    check_shape("y", y.shape, *x.shape)
    check_devices(x, y)
    dtype = x.dtype if x.dtype == y.dtype else torch.promote_types(x.dtype, y.dtype)
    return apply(Add, x.to(dtype), y.to(dtype))


def multiply(x: Tensor, y: Tensor | float) -> Tensor:
    """x * y in x's dtype. y is a number, or a tensor that broadcasts to x's shape."""
    check_float("x", x)
    if not isinstance(y, Tensor):
        return apply(Scale, x, float(y))
    check_float("y", y)
    check_devices(x, y)
    if y.dim() > x.dim() or any(size not in (1, x.shape[axis]) for axis, size in enumerate(y.shape, -y.dim())):
        raise ValueError(f"y of shape {list(y.shape)} does not broadcast to x's shape, {list(x.shape)}")
    return apply(Multiply, x, y)


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    check_float("x", x)
    return apply(Sigmoid, x)


def silu(x: Tensor, scale: float = 1.0) -> Tensor:
    """u * sigmoid(u), where u = scale * x."""
    check_float("x", x)
    return apply(Silu, x, float(scale))


def softcap(x: Tensor, cap: float) -> Tensor:
    """cap * tanh(x / cap)."""
    check_float("x", x)
    check_positive("cap", cap)
    return apply(Softcap, x, cap)


def widened(x: Tensor) -> Tensor:
    """x in float32, unless it is that wide already."""
    return x if check_float("x", x).dtype == wide_dtype(x.dtype) else apply(Widening, x)


class Add(Op):
    """z = x + y for two tensors of one shape, and so dx = dy = g."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, y: Tensor) -> Tensor:
        return backend.add(x, y)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        (grad,) = grads
        return None, grad, grad


class Scale(Op):
    """z = x * factor for a number, and so dx = g * factor."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, factor: float) -> Tensor:
        ctx.backend = backend
        ctx.factor = factor
        return backend.multiply(x, factor)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return None, ctx.backend.multiply(grad, ctx.factor), None


class Multiply(Op):
    """z = x * y, and so dx = g * y, and dy is g * x summed over the axes along which y was repeated."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, y: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(x if y.requires_grad else None, y)
        return backend.multiply(x, y)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, y = ctx.saved_tensors
        _backend, needs_dx, needs_dy = ctx.needs_input_grad
        backend: Backend = ctx.backend
        dx = backend.multiply(grad, y) if needs_dx else None
        dy = _sum_to(backend, backend.multiply(widen(grad), x), y.shape) if needs_dy else None
        return None, dx, dy


def _sum_to(backend: Backend, terms: Tensor, shape: torch.Size) -> Tensor:
    """As `terms.sum_to_size(shape)`, in an order that the number of threads does not change."""
    sizes = [1] * (terms.dim() - len(shape)) + list(shape)
    repeated = [axis for axis, size in enumerate(sizes) if size != terms.shape[axis]]
    if not repeated:
        return terms.reshape(shape)
    count = math.prod([terms.shape[axis] for axis in repeated])
    rows = terms.movedim(repeated, list(range(len(repeated)))).reshape(count, math.prod(shape))
    return backend.sum_rows(rows).view(shape)


class Sigmoid(Op):
    """y = 1 / (1 + exp(-x)), and so dx = g * y * (1 - y)."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor) -> Tensor:
        step = backend.sigmoid(x)
        ctx.save_for_backward(step)
        return step

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (step,) = ctx.saved_tensors
        return None, grad * step * (1 - step)


class Silu(Op):
    """y = u * s with u = scale * x and s = sigmoid(u), and so dx = g * scale * s * (1 + u * (1 - s))."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, scale: float) -> Tensor:
        ctx.backend = backend
        ctx.scale = scale
        ctx.save_for_backward(x)
        return backend.silu(x, scale)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x,) = ctx.saved_tensors
        scaled = widen(x) * ctx.scale
        step = ctx.backend.sigmoid(scaled)
        return None, step * (1 + scaled * (1 - step)) * ctx.scale * grad, None


class Softcap(Op):
    """y = cap * tanh(x / cap) for x of any shape, and so dx = g * (1 - (y / cap)²)."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, cap: float) -> Tensor:
        capped = backend.softcap(x, cap)
        ctx.cap = cap
        ctx.save_for_backward(capped)
        return capped

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (capped,) = ctx.saved_tensors
        return None, grad * (1 - (capped / ctx.cap).square()), None


class Widening(Op):
    """y = x in float32, and so dx = g, which autograd narrows."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor) -> Tensor:
        return backend.cast(x, torch.float32)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        (grad,) = grads
        return None, grad
