"""The gated delta rule's g, -exp(log_rate) * softplus(x + bias), and its derivative."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from .common import get, launch, program, span, strided

_BLOCK = 128  # values, one for each thread


@triton.jit
def softplus(x):
    """Far below 0, where 1 + exp(x) loses the digits that count, a series takes over."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 1 / 32, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["count"])
def log_decay_kernel(x, xs, log_rate, rs, bias, bs, grad, ds, out, count, heads, BLOCK: tl.constexpr):
    """g or, given `grad`, the gradient of x."""
    places = span(program(0) * BLOCK, BLOCK)
    row, head = places // heads, places % heads
    inside = row < count
    shifted = get(x + row * xs[0] + head * xs[1], inside) + get(bias + head * bs[0], inside)
    rate = tl.exp(get(log_rate + head * rs[0], inside))
    if grad is None:
        tl.store(out + places, -rate * softplus(shifted), inside)
    else:
        tl.store(out + places, -rate * tl.sigmoid(shifted) * get(grad + row * ds[0] + head * ds[1], inside), inside)


def forward(x: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
    return _launch(x, log_rate, bias, None)


def backward(grad: Tensor, x: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
    return _launch(x, log_rate, bias, grad)


def _launch(x: Tensor, log_rate: Tensor, bias: Tensor, grad: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape, dtype=torch.float32)
    arguments = *strided(x, log_rate, bias, grad), out, *x.shape
    launch(log_decay_kernel, (cdiv(x.numel(), _BLOCK),), *arguments, _BLOCK)
    return out
