"""RMSNorm and its derivative: alone, with the residual sum before it, or with the rotation of RoPE after it.

Each fused kernel rounds where the separate ones would in a forward pass.
"""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ..guard import Draw
from .common import (
    COLUMNS,
    WIDEST,
    block,
    get,
    launch,
    launch_dependent,
    program,
    put,
    rounded,
    span,
    strided,
    wait_for_inputs,
    warps_for_row,
)
from .guarded import Guarded
from .scratch import Arguments, by_rows, few

_WIDEST_HEAD = 512
_HEADS = 16  # for each program that norms and turns them
_PROGRAMS = 528  # that share the rows for a weight's gradient: four for each multiprocessor of an H100


class Norms(Guarded):
    fuses_norms = True

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float, offset: float, round_first: bool) -> Tensor:
        if weight is None or x.shape[1] > WIDEST:
            return super().rms_norm(x, weight, eps, offset, round_first)
        variant = x.shape[1], x.dtype, weight.dtype, round_first
        return self.run(forward, super().rms_norm, by_rows, variant, x, weight, eps, offset, round_first)

    def rms_norm_backward(self, grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
        if weight is None or x.shape[1] > WIDEST:
            return super().rms_norm_backward(grad, x, weight, eps, offset)
        variant = x.shape[1], x.dtype, weight.dtype
        return self.run(backward, super().rms_norm_backward, by_rows, variant, grad, x, weight, eps, offset)

    def norm_weight_grad(self, grad: Tensor, x: Tensor, eps: float) -> Tensor:
        if x.shape[1] > WIDEST or not x.numel():
            return super().norm_weight_grad(grad, x, eps)
        return self.run(weight_grad, super().norm_weight_grad, by_rows, (x.shape[1], x.dtype), grad, x, eps)

    def add_norm(
        self, x: Tensor, branch: Tensor, weight: Tensor, eps: float, offset: float, round_first: bool
    ) -> tuple[Tensor, Tensor]:
        arguments = x, branch, weight, eps, offset, round_first
        if x.shape[1] > WIDEST:
            return super().add_norm(*arguments)
        variant = x.shape[1], x.dtype, weight.dtype, round_first
        return self.run(add_forward, super().add_norm, by_rows, variant, *arguments)

    def add_norm_backward(
        self, grad: Tensor, other: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float
    ) -> Tensor:
        arguments = grad, other, x, weight, eps, offset
        if x.shape[1] > WIDEST:
            return super().add_norm_backward(*arguments)
        variant = x.shape[1], x.dtype, weight.dtype
        return self.run(add_backward, super().add_norm_backward, by_rows, variant, *arguments)

    def norm_rotate(
        self, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float, offset: float, round_first: bool
    ) -> Tensor:
        arguments = x, weight, cos, sin, eps, offset, round_first
        if x.shape[3] > _WIDEST_HEAD:
            return super().norm_rotate(*arguments)
        variant = x.shape[2:], x.dtype, weight.dtype, round_first
        return self.run(rotate_forward, super().norm_rotate, _by_tokens, variant, *arguments)

    def norm_rotate_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float, offset: float
    ) -> Tensor:
        arguments = grad, x, weight, cos, sin, eps, offset
        if x.shape[3] > _WIDEST_HEAD:
            return super().norm_rotate_backward(*arguments)
        variant = x.shape[2:], x.dtype, weight.dtype
        return self.run(rotate_backward, super().norm_rotate_backward, _by_tokens, variant, *arguments)


@triton.jit
def rms_norm_kernel(
    x, xs, weight, ws, grad, ds, other, os, total, out, count, width, eps, offset,
    ROUND_FIRST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The normed rows or, given `grad`, the gradient of x.

    `other` is added to x first, and their sum is left in `total`. Given `grad`, it is added to the result instead.
    """
    wait_for_inputs(PDL)  # before the weight too, which an optimiser may just have written
    rows = span(program(0) * ROWS, ROWS)[:, None]
    columns = span(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < width)
    values = get(x + rows * xs[0] + columns * xs[1], inside)
    if total is not None:
        values = rounded(values + get(other + rows * os[0] + columns * os[1], inside), x.dtype.element_ty)
        put(total + rows * width + columns, values, inside)
        values = values.to(tl.float32)
    gain = get(weight + columns * ws[0], columns < width) + offset
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps)
    normed = values * inverse_rms
    if grad is not None:
        gained = get(grad + rows * ds[0] + columns * ds[1], inside) * gain
        result = inverse_rms * (gained - normed * (tl.sum(gained * normed, 1)[:, None] / width))
        if other is not None:
            result += get(other + rows * os[0] + columns * os[1], inside)
    elif ROUND_FIRST:
        result = gain * rounded(normed, x.dtype.element_ty)
    else:
        result = gain * normed
    put(out + rows * width + columns, result, inside)


def forward(x: Tensor, weight: Tensor, eps: float, offset: float, round_first: bool) -> Tensor:
    return _launch(x, weight, eps, offset, round_first)


def backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return _launch(x, weight, eps, offset, grad=grad)


def add_forward(
    x: Tensor, branch: Tensor, weight: Tensor, eps: float, offset: float, round_first: bool
) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    return total, _launch(x, weight, eps, offset, round_first, other=branch, total=total)


def add_backward(grad: Tensor, other: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return _launch(x, weight, eps, offset, grad=grad, other=other)


def _launch(
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    round_first: bool = False,
    *,
    grad: Tensor | None = None,
    other: Tensor | None = None,
    total: Tensor | None = None,
) -> Tensor:
    count, width = x.shape
    out = x.new_empty(x.shape)
    tile = _tile(width)
    arguments = *strided(x, weight, grad, other), total, out, count, width, float(eps), float(offset), round_first
    launch_dependent(rms_norm_kernel, (cdiv(count, tile["ROWS"]),), *arguments, **tile)
    return out


def _tile(width: int) -> dict[str, int]:
    """A head's rows are short, so a program takes several."""
    return {"ROWS": max(1, COLUMNS // block(width)), "BLOCK": block(width), "num_warps": warps_for_row(width)}


@triton.jit
def norm_weight_kernel(x, xs, grad, ds, parts, count, width, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """parts [programs, width]: each program's sum of grad * normed x over its share of the rows."""
    columns = span(0, BLOCK)[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(program(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = span(start, ROWS)[:, None]
        inside = (rows < count) & (columns < width)
        values = get(x + rows * xs[0] + columns * xs[1], inside)
        normed = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps)
        total += tl.where(inside, get(grad + rows * ds[0] + columns * ds[1], inside) * normed, 0.0)
    tl.store(parts + program(0) * width + columns, tl.sum(total, 0)[None, :], columns < width)


def weight_grad(grad: Tensor, x: Tensor, eps: float) -> Tensor:
    count, width = x.shape
    tile = _tile(width)
    parts = x.new_empty(min(_PROGRAMS, cdiv(count, tile["ROWS"])), width, dtype=torch.float32)
    launch(norm_weight_kernel, (len(parts),), *strided(x, grad), parts, count, width, float(eps), **tile)
    return parts.sum(dim=0)


@triton.jit
def norm_rotate_kernel(
    x, xs, weight, ws, cos, cs, sin, ss, grad, gs, out, length, heads, eps, offset,
    ROUND_FIRST: tl.constexpr, HEADS: tl.constexpr, PAIRS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    """Each head of x [batch, length, heads, 2 * PAIRS], normed and then turned. Or, given `grad`, the gradient of x."""
    dtype: tl.constexpr = x.dtype.element_ty
    batch = program(0) // length
    token = program(0) % length
    head = span(program(1) * HEADS, HEADS)[:, None]
    pair = span(0, HALF)[None, :]
    inside = (head < heads) & (pair < PAIRS)
    c = get(cos + batch * cs[0] + token * cs[1] + pair * cs[2], pair < PAIRS)
    s = get(sin + batch * ss[0] + token * ss[1] + pair * ss[2], pair < PAIRS)
    first_gain = get(weight + pair * ws[0], pair < PAIRS) + offset
    second_gain = get(weight + (pair + PAIRS) * ws[0], pair < PAIRS) + offset
    x += batch * xs[0] + token * xs[1] + head * xs[2]
    first = get(x + pair * xs[3], inside)
    second = get(x + (pair + PAIRS) * xs[3], inside)
    inverse_rms = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * PAIRS) + eps)
    first *= inverse_rms
    second *= inverse_rms
    if grad is None:
        if ROUND_FIRST:
            first = rounded(first, dtype).to(tl.float32)
            second = rounded(second, dtype).to(tl.float32)
        a = rounded(first * first_gain, dtype).to(tl.float32)
        b = rounded(second * second_gain, dtype).to(tl.float32)
        first = a * c - b * s
        second = b * c + a * s
    else:
        grad += batch * gs[0] + token * gs[1] + head * gs[2]
        first_grad = get(grad + pair * gs[3], inside)
        second_grad = get(grad + (pair + PAIRS) * gs[3], inside)
        a = (first_grad * c + second_grad * s) * first_gain
        b = (second_grad * c - first_grad * s) * second_gain
        mean = tl.sum(a * first + b * second, 1)[:, None] / (2 * PAIRS)
        first = inverse_rms * (a - first * mean)
        second = inverse_rms * (b - second * mean)
    out += (program(0) * heads + head) * (2 * PAIRS)
    put(out + pair, first, inside)
    put(out + pair + PAIRS, second, inside)


def rotate_forward(
    x: Tensor,
    weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    offset: float,
    round_first: bool,
    grad: Tensor | None = None,
) -> Tensor:
    batch, length, heads, dim = x.shape
    out = x.new_empty(x.shape)
    together = block(heads, 1, _HEADS)
    tensors = *strided(x, weight, cos.expand(batch, -1, -1), sin.expand(batch, -1, -1), grad), out
    settings = length, heads, float(eps), float(offset), round_first, together, dim // 2, block(dim // 2)
    warps = 2 if dim <= 128 else 8
    launch(norm_rotate_kernel, (batch * length, cdiv(heads, together)), *tensors, *settings, num_warps=warps)
    return out


def rotate_backward(
    grad: Tensor, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, eps: float, offset: float
) -> Tensor:
    return rotate_forward(x, weight, cos, sin, eps, offset, False, grad)


def _by_tokens(draw: Draw, *arguments: Any) -> Arguments:
    """For tensors [batch, length, ...], and a weight."""

    def drawn(x: Tensor) -> Tensor:
        return draw.like(x) if x.dim() == 1 else draw.like(x, min(len(x), 2), few(x.shape[1]))

    return tuple(drawn(each) if isinstance(each, Tensor) else each for each in arguments)
