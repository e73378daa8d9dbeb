"""Sums of chosen rows in a fixed order: an embedding's gradient, and the experts' outputs."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from .common import COLUMNS, block, get, launch, program, put, span, strided


@triton.jit
def sum_rows_kernel(rows, rs, order, offsets, weights, out, width, each, BLOCK: tl.constexpr):
    """Row i is the sum of rows[order[j]], weighted if need be, for j in its span of the offsets or its `each` places.

    One program adds them in that order, so the sum is the same every time.
    """
    row = program(0)
    columns = span(program(1) * BLOCK, BLOCK)
    if offsets is None:
        first = row * each
        stop = (row + 1) * each
    else:
        first = tl.load(offsets + row)
        stop = tl.load(offsets + row + 1)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in range(first, stop):
        term = get(rows + tl.load(order + place) * rs[0] + columns * rs[1], columns < width)
        if weights is not None:
            term *= tl.load(weights + place).to(tl.float32)
        total += term
    put(out + row * width + columns, total, columns < width)


def scatter_rows(grad: Tensor, ids: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    in_order, order = ids.long().sort(stable=True)
    offsets = torch.searchsorted(in_order, torch.arange(rows + 1, device=ids.device))
    return _launch(grad, order, offsets, None, grad.new_empty(rows, grad.shape[1], dtype=dtype))


def combine(rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    out = rows.new_empty(slots.shape[0], rows.shape[1])
    return _launch(rows, slots.contiguous(), None, weights.contiguous(), out)


def _launch(terms: Tensor, order: Tensor, offsets: Tensor | None, weights: Tensor | None, out: Tensor) -> Tensor:
    count, width = out.shape
    each = order.shape[1] if offsets is None else 0
    arguments = *strided(terms), order, offsets, weights, out, width, each, block(width, most=COLUMNS)
    launch(sum_rows_kernel, (count, cdiv(width, COLUMNS)), *arguments)
    return out
