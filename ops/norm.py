"""RMSNorm over the last axis, which may be a model's width or one head."""

from typing import Any

import torch
from torch import Tensor

from .backends import Backend
from .core.checks import as_rows, check_devices, check_float, check_shape
from .core.dtypes import widen
from .core.function import Gradients, Op, apply, manual_backward, needs_grad
from .core.precision import allows_rounding, resolve_rounding, saved_dtype


def rms_norm(
    x: Tensor, weight: Tensor | None, *, eps: float = 1e-6, offset: float = 0.0, round_first: bool = False
) -> Tensor:
    """(offset + weight) * x / sqrt(mean(x²) + eps), found in float32 and returned in x's dtype.

    Gemma's offset is 1. `round_first` rounds to x's dtype before the weight is applied as well, as Llama does.
    A weight of None counts as ones.
    """
    rows = as_rows("x", x)
    if weight is not None:
        check_float("weight", weight)
        check_shape("weight", weight.shape, x.shape[-1])
    check_devices(x, weight)
    if eps is None or not eps >= 0:  # None is nn.RMSNorm's default
        raise ValueError(f"eps must be a number from 0 up, such as 1e-6, not {eps}")
    rounding = resolve_rounding(weight is not None and allows_rounding(weight))
    saved_as = saved_dtype(x, rounding) if needs_grad(x, weight) else x.dtype
    return apply(RMSNorm, rows, weight, eps, offset, round_first, saved_as).view(x.shape)


class RMSNorm(Op):
    """y = w * n with n = x / r, r = sqrt(mean(x²) + eps) and w = offset + weight, for x [rows, width].

    dx = (g w - n mean(g w n)) / r, and dweight is the sum of g n over the rows.
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        weight: Tensor | None,
        eps: float,
        offset: float,
        round_first: bool,
        saved_as: torch.dtype,
    ) -> Tensor:
        ctx.backend = backend
        ctx.eps = eps
        ctx.offset = offset
        ctx.save_for_backward(backend.cast(x, saved_as), weight)
        return backend.rms_norm(x, weight, eps, offset, round_first)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        _backend, needs_dx, needs_dweight, *_ = ctx.needs_input_grad
        backend: Backend = ctx.backend
        x = backend.cast(x, grad.dtype)
        dx = dweight = None
        if needs_dx:
            dx = backend.rms_norm_backward(grad, x, weight, ctx.eps, ctx.offset)
        if needs_dweight:
            terms = grad * backend.rms_norm(widen(x), torch.ones_like(weight), ctx.eps, 0.0, False)
            dweight = backend.sum_rows(terms)
        return None, dx, dweight, None, None, None, None
