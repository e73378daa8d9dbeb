"""RMSNorm over the last axis, which may be a model's width or one head."""

from typing import Any

import torch
from torch import Tensor

from .backends import Backend
from .checks import as_rows, check_devices, check_float, check_shape
from .dtypes import widen
from .function import Gradients, by_hand, run


def rms_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-6, offset: float = 0.0, round_first: bool = False) -> Tensor:
    """(offset + weight) * x / sqrt(mean(x²) + eps), found in float32 and returned in x's dtype.

    Gemma's offset is 1. `round_first` rounds to x's dtype before the weight is applied as well, as Llama does.
    """
    rows = as_rows("x", x)
    check_float("weight", weight)
    check_shape("weight", weight.shape, x.shape[-1])
    check_devices(x, weight)
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, not {eps}")
    return run(RMSNorm, rows, weight, eps, offset, round_first).view(x.shape)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Backend, x: Tensor, weight: Tensor, eps: float, offset: float, round_first: bool
    ) -> Tensor:
        ctx.backend, ctx.eps, ctx.offset = backend, eps, offset
        ctx.save_for_backward(x, weight)
        return backend.rms_norm(x, weight, eps, offset, round_first)

    @staticmethod
    @by_hand
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        dx = dweight = None
        if ctx.needs_input_grad[1]:
            dx = ctx.backend.rms_norm_backward(grad, x, weight, ctx.eps, ctx.offset)
        if ctx.needs_input_grad[2]:
            terms = grad * ctx.backend.rms_norm(widen(x), torch.ones_like(weight), ctx.eps, 0.0, False)
            dweight = ctx.backend.outer(terms.new_ones(terms.shape[0], 1), terms).squeeze(0)  # a sum in fixed order
        return None, dx, dweight, None, None, None
