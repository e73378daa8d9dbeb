"""Kernels that work a row at a time: gated activations, RMSNorm, RoPE, the loss, and sums and copies of rows."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from .common import capped, get, program, put, rounded, span


@triton.jit
def gate(
    gates, gs, ups, us, grad, ds, out, dup, width, alpha, limit, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    """out = g * s(g) * u for a step s from 0 to 1. Given `grad`, out and dup are the gradients of g and u."""
    row, columns = program(0), span(program(1) * BLOCK, BLOCK)
    inside = columns < width
    g, u = get(gates + row * gs[0] + columns * gs[1], inside), get(ups + row * us[0] + columns * us[1], inside)
    if ACTIVATION == "clamped_swiglu":
        g_clamped, u_clamped = g > limit, tl.abs(u) > limit
        g, u = tl.where(g_clamped, limit, g), tl.where(u_clamped, tl.where(u > 0, limit, -limit), u) + 1
        step = tl.sigmoid(alpha * g)
        slope = alpha * step * (1 - step)
    elif ACTIVATION == "gelu_erf":
        step = (1 + tl.erf(g * 0.7071067811865476)) / 2
        slope = tl.exp(-g * g / 2) * 0.3989422804014327  # 1 / sqrt(2 pi)
    elif ACTIVATION == "gelu_tanh":
        square = tl.minimum(g * g, 900.0)  # the step is flat long before, and its slope must stay finite
        step = tl.sigmoid(1.5957691216057308 * g * (1 + 0.044715 * square))  # 2 sqrt(2 / pi)
        slope = step * (1 - step) * 1.5957691216057308 * (1 + 3 * 0.044715 * square)
    else:
        step = tl.sigmoid(g)
        slope = step * (1 - step)
    if grad is None:
        put(out + row * width + columns, g * step * u, inside)
    else:
        d = get(grad + row * ds[0] + columns * ds[1], inside)
        dg, du = d * u * (step + g * slope), d * g * step
        if ACTIVATION == "clamped_swiglu":
            dg, du = tl.where(g_clamped, 0.0, dg), tl.where(u_clamped, 0.0, du)
        put(out + row * width + columns, dg, inside)
        put(dup + row * width + columns, du, inside)


@triton.jit
def rms_norm(
    x, xs, weight, ws, grad, ds, out, count, width, eps, offset,
    ROUND_FIRST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The normed rows or, given `grad`, the gradient of x."""
    rows, columns = span(program(0) * ROWS, ROWS)[:, None], span(0, BLOCK)[None, :]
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


@triton.jit
def rotate(x, xs, cos, cs, sin, ss, out, os, length, heads, half, HEADS: tl.constexpr, HALF: tl.constexpr):
    batch, token = program(0) // length, program(0) % length
    head, pair = span(program(1) * HEADS, HEADS)[:, None], span(0, HALF)[None, :]
    inside = (head < heads) & (pair < half)
    c = get(cos + batch * cs[0] + token * cs[1] + pair * cs[2], pair < half)
    s = get(sin + batch * ss[0] + token * ss[1] + pair * ss[2], pair < half)
    x += batch * xs[0] + head * xs[1] + token * xs[2]
    out += batch * os[0] + head * os[1] + token * os[2]
    first, second = get(x + pair * xs[3], inside), get(x + (pair + half) * xs[3], inside)
    put(out + pair * os[3], first * c - second * s, inside)
    put(out + (pair + half) * os[3], second * c + first * s, inside)


@triton.jit
def _logits(pointers, inside, softcap):
    logits = get(pointers, inside)
    if softcap is not None:
        logits = capped(logits, softcap)
    return logits


@triton.jit
def cross_entropy(logits, ls, labels, losses, width, softcap, BLOCK: tl.constexpr):
    """One pass over a row finds its softmax's denominator, and a second overwrites it with its gradient."""
    logits += program(0) * ls[0]
    label = tl.load(labels + program(0))
    peak, total, chosen = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for start in range(0, width, BLOCK):
        columns = span(start, BLOCK)
        z = tl.where(columns < width, _logits(logits + columns * ls[1], columns < width, softcap), -float("inf"))
        higher = tl.maximum(peak, tl.max(z, 0))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(z - higher), 0)
        chosen += tl.sum(tl.where(columns == label, z, 0.0), 0)
        peak = higher
    tl.store(losses + program(0), peak - chosen + tl.log(total))
    for start in range(0, width, BLOCK):
        columns = span(start, BLOCK)
        z = _logits(logits + columns * ls[1], columns < width, softcap)
        grad = tl.exp(z - peak) / total - tl.where(columns == label, 1.0, 0.0)
        if softcap is not None:
            grad *= 1 - (z / softcap) * (z / softcap)
        put(logits + columns * ls[1], grad, columns < width)


@triton.jit
def sum_rows(rows, rs, order, offsets, weights, out, width, each, BLOCK: tl.constexpr):
    """Row i is the sum of rows[order[j]], weighted if need be, for j in its span of the offsets or its `each` places.

    One program adds them in that order, so the sum is the same every time.
    """
    row, columns = program(0), span(program(1) * BLOCK, BLOCK)
    if offsets is None:
        first, stop = row * each, (row + 1) * each
    else:
        first, stop = tl.load(offsets + row), tl.load(offsets + row + 1)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in range(first, stop):
        term = get(rows + tl.load(order + place) * rs[0] + columns * rs[1], columns < width)
        if weights is not None:
            term *= tl.load(weights + place).to(tl.float32)
        total += term
    put(out + row * width + columns, total, columns < width)
