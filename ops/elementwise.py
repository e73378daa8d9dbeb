"""The residual add and the soft cap: ops of their own, so that a recorded decode step needs no torch call."""

from typing import Any

import torch
from torch import Tensor

from .backends import Backend
from .checks import check_devices, check_float, check_positive, check_shape
from .function import Gradients, apply, manual_backward


def add(x: Tensor, y: Tensor) -> Tensor:
    """x + y, exactly, for two tensors of one shape."""
    check_float("x", x)
    check_float("y", y)
    check_shape("y", y.shape, *x.shape)
    check_devices(x, y)
    dtype = x.dtype if x.dtype == y.dtype else torch.promote_types(x.dtype, y.dtype)
    return apply(Add, x.to(dtype), y.to(dtype))


def softcap(x: Tensor, cap: float) -> Tensor:
    """cap * tanh(x / cap)."""
    check_float("x", x)
    check_positive("cap", cap)
    return apply(Softcap, x, cap)


class Add(torch.autograd.Function):
    """z = x + y for two tensors of one shape, and so dx = dy = g."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, y: Tensor) -> Tensor:
        return backend.add(x, y)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        (grad,) = grads
        return None, grad, grad


class Softcap(torch.autograd.Function):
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
