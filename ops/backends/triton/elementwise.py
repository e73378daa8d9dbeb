"""The small ops of a step, for each of which torch would launch several kernels."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...core.fusion import Residual
from .common import (
    COLUMNS,
    block,
    capped,
    get,
    launch_dependent,
    program,
    put,
    rounded,
    span,
    wait_for_inputs,
    warps_for_row,
)


@triton.jit
def join_kernel(
    y, stream, gain, out, eps, offset, scale,
    WIDTH: tl.constexpr, ROUND_FIRST: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """It rounds wherever the separate ops would."""
    dtype: tl.constexpr = out.dtype.element_ty
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if gain is not None:
        gains = get(gain + columns, inside) + offset
    wait_for_inputs(PDL)
    at = program(0) * WIDTH + columns
    values = get(y + at, inside)
    if gain is not None:
        values *= tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps)
        values = rounded(gains * (rounded(values, dtype) if ROUND_FIRST else values), dtype).to(tl.float32)
    put(out + at, get(stream + at, inside) + rounded(scale * values, dtype), inside)


def join(y: Tensor, residual: Residual) -> Tensor:
    count, width = y.shape
    out = y.new_empty(count, width)
    gain, eps, offset, round_first = residual.norm or (None, 0.0, 0.0, False)
    launch_dependent(
        join_kernel, (count,), y.contiguous(), residual.stream.contiguous(), gain, out, float(eps), float(offset),
        float(residual.scale), width, round_first, block(width), num_warps=warps_for_row(width),
    )  # fmt: skip
    return out


@triton.jit
def softcap_kernel(x, out, size, cap, BLOCK: tl.constexpr, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    i = span(program(0) * BLOCK, BLOCK)
    put(out + i, capped(get(x + i, i < size), cap), i < size)


def softcap(x: Tensor, cap: float) -> Tensor:
    out = x.new_empty(x.shape)
    launch_dependent(softcap_kernel, (cdiv(x.numel(), COLUMNS),), x.contiguous(), out, x.numel(), float(cap), COLUMNS)
    return out
