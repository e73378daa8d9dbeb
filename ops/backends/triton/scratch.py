"""Shared makers of the inputs on which the guard tries a kernel: a real call's widths and dtypes, with few rows.

Each function takes a `Draw` and then a primitive's arguments, and returns new arguments. Of the caller's tensors it
reads no values and hands on none, but for a matrix that is too large to draw again, which both sides only read.
"""

from typing import Any

import torch
from torch import Tensor

from ...core.fusion import Norm
from ...quant.packed import Matrix
from ..guard import Draw
from .matmul import MANY_ROWS

Arguments = tuple[Any, ...]
_LARGEST_DRAWN = 2**24  # elements of a matrix. Adapters are smaller, and must be drawn since they start as zeros.
_BATCH = 2


def few(count: int, least: int = 16) -> int:
    """A small count in place of this one. Triton compiles apart for multiples of 16, so the remainder is kept."""
    return least + count % 16


def by_rows(draw: Draw, *arguments: Any) -> Arguments:
    """For any primitive whose tensors are [rows, width], or weights [width]."""

    def drawn(x: Tensor) -> Tensor:
        return draw.like(x, few(len(x))) if x.dim() == 2 else draw.like(x)

    return tuple(drawn(each) if isinstance(each, Tensor) else each for each in arguments)


def scatter_rows(draw: Draw, grad: Tensor, ids: Tensor, rows: int, dtype: torch.dtype) -> Arguments:
    return draw.like(grad, 16), draw.indices(8, 16), 8, dtype


def combine(draw: Draw, rows: Tensor, slots: Tensor, weights: Tensor) -> Arguments:
    return draw.like(rows, 16), draw.indices(16, 4, slots.shape[1]), draw.like(weights, 4)


def cross_entropy(draw: Draw, logits: Tensor, labels: Tensor, softcap: float | None) -> Arguments:
    return 4 * draw.like(logits, 4), draw.indices(logits.shape[1], 4), softcap


def rotate(draw: Draw, x: Tensor, cos: Tensor, sin: Tensor) -> Arguments:
    length = few(x.shape[2])
    return draw.like(x, _BATCH, x.shape[1], length), draw.like(cos, _BATCH, length), draw.like(sin, _BATCH, length)


def drawn_matrix(draw: Draw, matrix: Any) -> Any:
    """One that keeps the size of its input. A packed or a large one stays as it is, and so does None."""
    if isinstance(matrix, Tensor) and matrix.numel() <= _LARGEST_DRAWN:
        return draw.like(matrix).div_(matrix.shape[-1] ** 0.5)
    return matrix


def drawn_norm(draw: Draw, norm: Norm | None) -> Norm | None:
    return None if norm is None else norm._replace(weight=draw.like(norm.weight))


def matmul(
    draw: Draw,
    x: Tensor,
    matrix: Matrix,
    offsets: Tensor | None,
    bias: Tensor | None,
    scale: float,
    into: Tensor | None,
) -> Arguments:
    experts = 1 if offsets is None else len(offsets) - 1
    rows = min(len(x), few(len(x), MANY_ROWS * experts))  # as many as select the same tile
    matrix = drawn_matrix(draw, matrix)
    offsets = None if offsets is None else drawn_offsets(draw, rows, experts)
    return draw.like(x, rows), matrix, offsets, draw.like(bias), 0.5, draw.like(into, rows)


def outer(draw: Draw, grad: Tensor, x: Tensor, offsets: Tensor) -> Arguments:
    return draw.like(grad, 128), draw.like(x, 128), drawn_offsets(draw, 128, experts=2)


def drawn_offsets(draw: Draw, rows: int, experts: int) -> Tensor:
    choices, _ = draw.indices(experts, rows).sort()
    return torch.searchsorted(choices, draw.arange(0, experts + 1))
