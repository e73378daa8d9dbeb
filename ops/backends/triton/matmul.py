"""One kernel for x @ matrix.T: the matrix is dense, in any layout, and alone or one of a stack of experts."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .common import block, capability, dot, get, launch, program, put, rounded, span, strided

_FEW_ROWS = 16  # of x for each matrix, up to which tiles are narrow
MANY_ROWS = 256  # and from which they are largest
_ROWS_TO_COPY = 128  # and from which the copy engine feeds them
_COPIED_TILE = 128, 256, 64


@triton.jit
def tile_of_group(offsets, tile, experts, M: tl.constexpr, EXPERTS: tl.constexpr):
    """Each expert's rows make whole tiles. This one's expert, its first row and the end of the expert's rows."""
    e = tl.arange(0, EXPERTS)
    firsts = tl.load(offsets + e, e < experts, 0)
    stops = tl.load(offsets + e + 1, e < experts, 0)
    counts = (stops - firsts + M - 1) // M
    within = tile - (tl.cumsum(counts, 0) - counts)
    own = (within >= 0) & (within < counts)
    expert = tl.sum(tl.where(own, e, 0), 0).to(tl.int64)
    return expert, tl.sum(tl.where(own, firsts + within * M, 0), 0), tl.sum(tl.where(own, stops, 0), 0)


@triton.jit
def _matmul(
    x, xs, w, ws, bias, bs, y, ys, x_blocks, w_blocks, offsets, count, outputs, inputs, experts, scale,
    BY_COLUMNS: tl.constexpr, ADD: tl.constexpr, EXPERTS: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """`x_blocks` and `w_blocks` are descriptors for the copy engine. Past a tile's edges it reads other experts."""
    dtype: tl.constexpr = x.dtype.element_ty
    tile = program(0) // tl.cdiv(outputs, N)
    column = program(0) % tl.cdiv(outputs, N) * N
    if offsets is None:
        expert = tile * 0
        first = tile * M
        stop = count
    else:
        expert, first, stop = tile_of_group(offsets, tile, experts, M, EXPERTS)
    if first >= stop:  # the grid allows for the most tiles that any offsets could need
        return
    m = span(first, M)[:, None]
    n = span(column, N)[None, :]
    w += expert * ws[0]
    total = tl.zeros((K if M == 1 else M, N), tl.float32)
    if x_blocks is not None:
        row, matrix, output = first.to(tl.int32), expert.to(tl.int32), column.to(tl.int32)
        for start in range(0, inputs, K):
            if BY_COLUMNS:
                weights = w_blocks.load([matrix * inputs + start, output])
            else:
                weights = w_blocks.load([matrix * outputs + output, start]).T
            total = dot(x_blocks.load([row, start]), weights, total, dtype)
    else:
        for start in range(0, inputs, K):
            k = span(start, K)
            weights = tl.load(w + n * ws[1] + k[:, None] * ws[2], (n < outputs) & (k[:, None] < inputs), 0.0)
            if M == 1:  # one row is bound by memory, and would fill a sixteenth of a tl.dot
                row = get(x + first * xs[0] + k * xs[1], k < inputs)
                total += row[:, None] * rounded(weights, dtype).to(tl.float32)
            else:
                rows = tl.load(x + m * xs[0] + k[None, :] * xs[1], (m < stop) & (k[None, :] < inputs), 0.0)
                total = dot(rows, weights, total, dtype)
    result = (tl.sum(total, 0)[None, :] if M == 1 else total) * scale
    if bias is not None:
        result += get(bias + expert * bs[0] + n * bs[1], n < outputs)
    y += m * ys[0] + n * ys[1]
    if ADD:
        result += get(y, (m < stop) & (n < outputs))
    put(y, result, (m < stop) & (n < outputs))


def matmul(
    x: Tensor, matrix: Tensor, offsets: Tensor | None, bias: Tensor | None, scale: float, into: Tensor | None
) -> Tensor:
    y = x.new_empty(len(x), matrix.shape[-2]) if into is None else into
    write(y, x, matrix, offsets, bias, scale, into is not None, tile_shape(x, matrix))
    return y


def write(
    y: Tensor,
    x: Tensor,
    w: Tensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    scale: float,
    adds: bool,
    tile: tuple[int, int, int],
) -> None:
    """Only the rows from the first offset up to the last."""
    count = x.shape[0]
    outputs, inputs = w.shape[-2:]
    if offsets is None:
        w = w[None]
        bias = None if bias is None else bias[None]
    experts = w.shape[0]
    m, n, k = tile
    tiles = triton.cdiv(count, m) if offsets is None else min(count, count // m + experts)
    is_copied = tile == _COPIED_TILE
    blocks = _descriptors(x, w) if is_copied else (None, None)
    stages = 4 if is_copied else 3 if x.element_size() == w.element_size() == 2 else 2
    launch(
        _matmul, (tiles * triton.cdiv(outputs, n),), *strided(x, w, bias, y), *blocks, offsets,
        count, outputs, inputs, experts, float(scale), is_by_columns(w), adds, block(experts), m, n, k,
        num_warps=8 if m * n >= 128 * 128 else 4, num_stages=stages,
    )  # fmt: skip


def is_by_columns(matrix: Tensor) -> bool:
    """Whether it is stored [in, out]."""
    return matrix.stride(-1) != 1


def tile_shape(x: Tensor, matrix: Tensor, experts: int | None = None) -> tuple[int, int, int]:
    """Rows, outputs and inputs of a tile. Few rows for each matrix get many narrow programs.

    `experts` is how many share the rows, if this stack holds only some of them.
    """
    *stack, outputs, inputs = matrix.shape
    rows = math.ceil(x.shape[0] / (experts or math.prod(stack)))
    if rows == 1:
        return (1, 32, block(inputs, 32, 128)) if is_by_columns(matrix) else (1, 8, block(inputs, 32, 512))
    if rows <= _FEW_ROWS:
        return 16, 32, block(inputs, 32, 128)
    if rows >= _ROWS_TO_COPY and _suits_copy_engine(x, matrix):
        return _COPIED_TILE
    most = 128 if x.element_size() == 2 else 64
    return (64 if rows < MANY_ROWS else most), block(outputs, 32, most), block(inputs, 32, most // 2)


def class_of(rows: int) -> tuple[bool, ...]:
    """Counts of rows for each matrix get the same tile if they are of one class."""
    return rows == 1, rows <= _FEW_ROWS, rows >= _ROWS_TO_COPY, rows >= MANY_ROWS


def _suits_copy_engine(x: Tensor, stack: Tensor) -> bool:
    """Compute capability 9.0 has one. It needs rows that are dense and begin at multiples of 16 bytes."""
    if capability(x.device) != (9, 0) or stack.dim() != 3:
        return False
    _, outputs, inputs = stack.shape
    _, n, k = _COPIED_TILE
    is_dense = all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in (x, _as_stored(stack)))
    is_narrow = x.dtype == stack.dtype and x.element_size() == 2
    return is_dense and is_narrow and inputs % k == 0 and outputs % 8 == 0 and outputs >= n


def _as_stored(stack: Tensor) -> Tensor:
    return stack.mT if is_by_columns(stack) else stack


def _descriptors(x: Tensor, stack: Tensor) -> tuple[TensorDescriptor, TensorDescriptor]:
    m, n, k = _COPIED_TILE
    tile = [k, n] if is_by_columns(stack) else [n, k]
    return TensorDescriptor.from_tensor(x, [m, k]), TensorDescriptor.from_tensor(_as_stored(stack).flatten(0, 1), tile)


@triton.jit
def _outer(
    grad, x, out, offsets, OUT: tl.constexpr, IN: tl.constexpr, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr
):  # fmt: skip
    expert = program(2)
    n = tl.program_id(1) * N + tl.arange(0, N)[:, None]
    k = tl.program_id(0) * K + tl.arange(0, K)[None, :]
    first = tl.load(offsets + expert).to(tl.int64)
    count = (tl.load(offsets + expert + 1) - first).to(tl.int32)
    m = tl.arange(0, ROWS)
    grad += first * OUT + (m[None, :] * OUT + n % OUT)  # past the edge, wrapping round saves a mask
    x += first * IN + (m[:, None] * IN + k % IN)
    total = tl.zeros((N, K), tl.float32)
    for start in range(0, count, ROWS):
        grads = tl.load(grad, m[None, :] < count - start, 0.0)
        total = dot(grads, tl.load(x, m[:, None] < count - start, 0.0), total, x.dtype.element_ty)
        grad += ROWS * OUT
        x += ROWS * IN
    put(out + (expert * OUT + n) * IN + k, total, (n < OUT) & (k < IN))


def grouped_outer(grad: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    experts = offsets.shape[0] - 1
    outputs = grad.shape[1]
    inputs = x.shape[1]
    out = torch.empty(experts, outputs, inputs, dtype=x.dtype, device=x.device)
    is_narrow = x.element_size() == 2
    n, k = (block(size, most=128 if is_narrow else 64) for size in (outputs, inputs))
    grid = triton.cdiv(inputs, k), triton.cdiv(outputs, n), experts
    arguments = grad.contiguous(), x.contiguous(), out, offsets, outputs, inputs, n, k, 32
    launch(_outer, grid, *arguments, num_stages=4 if is_narrow else 2)
    return out
