"""RMSNorm and its derivative."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from .common import COLUMNS, block, get, launch, program, put, rounded, span, strided

WIDEST = 2**15  # a wider row does not fit a program


@triton.jit
def rms_norm_kernel(
    x, xs, weight, ws, grad, ds, out, count, width, eps, offset,
    ROUND_FIRST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The normed rows or, given `grad`, the gradient of x."""
    rows = span(program(0) * ROWS, ROWS)[:, None]
    columns = span(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < width)
    values = get(x + rows * xs[0] + columns * xs[1], inside)
    gain = get(weight + columns * ws[0], columns < width) + offset
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps)
    normed = values * inverse_rms
    if grad is not None:
        gained = get(grad + rows * ds[0] + columns * ds[1], inside) * gain
        result = inverse_rms * (gained - normed * (tl.sum(gained * normed, 1)[:, None] / width))
    elif ROUND_FIRST:
        result = gain * rounded(normed, x.dtype.element_ty)
    else:
        result = gain * normed
    put(out + rows * width + columns, result, inside)


def forward(x: Tensor, weight: Tensor, eps: float, offset: float, round_first: bool) -> Tensor:
    return _launch(x, weight, None, eps, offset, round_first)


def backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return _launch(x, weight, grad, eps, offset, False)


def _launch(x: Tensor, weight: Tensor, grad: Tensor | None, eps: float, offset: float, round_first: bool) -> Tensor:
    count, width = x.shape
    out = x.new_empty(x.shape)
    together = max(1, COLUMNS // block(width))  # a head's rows are short
    arguments = *strided(x, weight, grad), out, count, width, float(eps), float(offset), round_first, together
    launch(rms_norm_kernel, (cdiv(count, together),), *arguments, block(width), num_warps=4 if width <= 2048 else 16)
    return out
