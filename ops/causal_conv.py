"""A short causal convolution of each channel by itself, and then SiLU."""

from typing import Any

import torch
from torch import Tensor

from .backends import Backend
from .core.checks import check_devices, check_float, check_shape
from .core.function import Gradients, Op, apply, manual_backward, needs_grad
from .core.places import Places
from .core.precision import resolve_rounding, saved_dtype
from .core.recurrence import ThroughCache, check_block, check_ring
from .core.segments import Segments, checked_starts


def causal_conv(
    x: Tensor,
    weight: Tensor,
    *,
    dilation: int = 1,
    mask: Tensor | None = None,
    segments: Tensor | Segments | None = None,
    allow_rounding: bool = False,
) -> Tensor:
    """SiLU of a causal depthwise convolution, for x [batch, length, channels] and weight [channels, taps].

    The last tap meets the present token, the taps lie `dilation` tokens apart, and none reaches into another of the
    `segments`. Padding, which `mask` marks with False, is stepped over and gives zeros. `allow_rounding` lets the
    "fast" precision keep x in bfloat16 for the backward pass.
    """
    _check(x, weight, dilation)
    starts = checked_starts(x, x.shape[0], x.shape[1], mask, segments)
    saved_as = saved_dtype(x, resolve_rounding(allow_rounding)) if needs_grad(x, weight) else x.dtype
    return apply(CausalConv, x, weight, starts, mask, dilation, saved_as)


def cached_causal_conv(x: Tensor, weight: Tensor, windows: Tensor, places: Places, *, dilation: int = 1) -> Tensor:
    """Go on from the inputs before, and store the latest. There is no backward pass.

    windows [rows, slots, (taps - 1) * dilation, channels] is a ring of states, as `cached_gated_delta` describes.
    """
    _check(x, weight, dilation)
    channels, taps = weight.shape
    check_block(x, places)
    check_ring("windows", windows, ((taps - 1) * dilation, channels), x, places)
    return apply(CachedCausalConv, x, weight, windows, places, dilation)


def _check(x: Tensor, weight: Tensor, dilation: int) -> None:
    check_float("x", x)
    check_float("weight", weight)
    check_shape("x", x.shape, "batch", "length", "channels")
    check_shape("weight", weight.shape, x.shape[2], "taps")
    check_devices(x, weight)
    if weight.shape[1] == 0:
        raise ValueError("a convolution needs at least one tap")
    if not isinstance(dilation, int) or dilation < 1:
        raise ValueError(f"dilation must be a whole number from 1 up, not {dilation}")


class CausalConv(Op):
    """y = silu(s), where s[t] is the sum over j of weight[:, j] * x[t - (taps - 1 - j) * dilation].

    The backward pass finds s again. With ds = g * silu'(s), each x gains weight[:, j] * ds from the token whose tap j
    met it, and dweight[:, j] is the sum of ds times the x that tap j met.
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        weight: Tensor,
        starts: Tensor | None,
        mask: Tensor | None,
        dilation: int,
        saved_as: torch.dtype,
    ) -> Tensor:
        ctx.backend = backend
        ctx.dilation = dilation
        ctx.save_for_backward(backend.cast(x, saved_as), weight, starts, mask)
        return backend.causal_conv(x, weight, starts, mask, dilation)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        dx, dweight = ctx.backend.causal_conv_backward(grad, *ctx.saved_tensors, ctx.dilation)
        return None, dx, dweight, None, None, None, None


class CachedCausalConv(ThroughCache):
    @staticmethod
    def forward(
        ctx: Any, backend: Backend, x: Tensor, weight: Tensor, windows: Tensor, places: Places, dilation: int
    ) -> Tensor:
        return backend.cached_causal_conv(x, weight, windows, places, dilation)
