"""Which kernel a matmul gets, and the inputs on which the guard tries it.

         one token     up to 64 for each matrix   more, or a transposed packed matrix
dense    one_token.py  cuBLAS, or matmul.py for a stack of experts or another dtype than x's
packed   one_token.py  packed.py                  unpacked by packed.py, and then as a dense one
"""

import math
from collections.abc import Hashable

import torch
from torch import Tensor
from triton import cdiv

from ...core.precision import Rounding
from ...quant.packed import Matrix, Packed
from ..guard import Draw
from ..portable import grouped
from ..portable.matmul import dense, piece_elements
from . import matmul, one_token, packed, scratch
from .guarded import Guarded
from .scratch import Arguments, drawn_matrix
from .stored import stored

_MOST_UNPACKED = 2**28  # weights at once, which is more than any matrix in a layer of a 70B model


class Products(Guarded):
    def matmul(
        self,
        x: Tensor,
        matrix: Matrix,
        offsets: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        scale: float = 1.0,
        into: Tensor | None = None,
        rounding: Rounding = "none",
    ) -> Tensor:
        arguments = x, matrix, offsets, bias, scale, into
        if not x.numel() or 0 in matrix.shape:
            return self._matmul(*arguments)
        if offsets is None and len(x) == 1 and scale == 1 and into is None and (w := stored(matrix)):
            variant = x.dtype, w.variant, bias is None
            return self.run(one_token.matmul, self._linear, _linear_scratch, variant, x, matrix, bias)
        if isinstance(matrix, Packed):
            return self._packed_matmul(x, matrix, offsets, bias, scale, into)
        if offsets is None and len(x) > 1 and matrix.dtype == x.dtype:
            return self._matmul(*arguments)
        return self.run(matmul.matmul, self._matmul, scratch.matmul, _variant(x, matrix, bias, into), *arguments)

    def _packed_matmul(
        self, x: Tensor, matrix: Packed, offsets: Tensor | None, bias: Tensor | None, scale: float, into: Tensor | None
    ) -> Tensor:
        arguments = x, matrix, offsets, bias, scale, into
        experts = 1 if offsets is None else matrix.shape[0]
        is_few = len(x) <= packed.MOST_ROWS * experts and x.element_size() == 2
        if is_few and (into is None or into.is_contiguous()) and (w := stored(matrix)):
            variant = x.dtype, w.variant, experts, packed.tile(x, w, experts), bias is None, into is None
            return self.run(packed.few_tokens, self._matmul, scratch.matmul, variant, *arguments)
        if offsets is not None and len(x) > grouped.FEW_ROWS:
            rows = matmul.class_of(cdiv(len(x), experts))
            of_stack = x.dtype, matrix.format, matrix.shape, matrix.transposed, rows, bias is None, into is None
            return self.run(self._by_pieces, self._matmul, scratch.matmul, of_stack, *arguments)
        if offsets is not None or not stored(_upright(matrix)):
            return self._matmul(*arguments)
        if math.prod(matrix.shape) <= _MOST_UNPACKED:
            return self.matmul(x, self._unpacked(matrix, x.dtype), bias=bias, scale=scale, into=into)
        y = dense(x, matrix, bias, scale, unpack=self._unpacked)
        return y if into is None else into.add_(y)

    def _by_pieces(
        self, x: Tensor, stack: Packed, offsets: Tensor, bias: Tensor | None, scale: float, into: Tensor | None
    ) -> Tensor:
        """A few experts are unpacked at a time. Which rows they have is known only on the device."""
        experts, outputs, inputs = stack.shape
        most = _MOST_UNPACKED // 2 if stored(_upright(stack)) else piece_elements(x)  # torch needs room to unpack
        step = max(1, most // (outputs * inputs))
        y = x.new_empty(len(x), outputs) if into is None else into
        for first in range(0, experts, step):
            piece = self._unpacked(stack[first : first + step], x.dtype)
            its_bias = None if bias is None else bias[first : first + step]
            tile = matmul.tile_shape(x, piece, experts)
            matmul.write(y, x, piece, offsets[first : first + step + 1], its_bias, scale, into is not None, tile)
            del piece  # before the next is made
        return y

    def _unpacked(self, matrix: Packed, dtype: torch.dtype) -> Tensor:
        whole = self._rows(_upright(matrix), None, dtype)
        return whole.mT if matrix.transposed else whole

    def gather_rows(self, table: Matrix, ids: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
        if isinstance(table, Tensor) or len(ids) * table.shape[1] >= 2**31:
            return super().gather_rows(table, ids, dtype, scale)
        rows = self._rows(table, ids, dtype)
        return rows if scale == 1 else rows * scale

    def _rows(self, matrix: Packed, ids: Tensor | None, dtype: torch.dtype) -> Tensor:
        w = stored(matrix)
        if w is None:
            return _unpack(matrix, ids, dtype)
        variant = matrix.format, matrix.shape[-1], matrix.group, ids is None, dtype
        return self.run(packed.unpack, _unpack, _unpack_scratch, variant, matrix, ids, dtype)

    def _matmul(
        self, x: Tensor, matrix: Matrix, offsets: Tensor | None, bias: Tensor | None, scale: float, into: Tensor | None
    ) -> Tensor:
        return super().matmul(x, matrix, offsets, bias=bias, scale=scale, into=into)

    def _linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        return super().matmul(x, matrix, bias=bias)

    def outer(
        self,
        grad: Tensor,
        x: Tensor,
        offsets: Tensor | None = None,
        *,
        into: Tensor | None = None,
        rounding: Rounding = "none",
    ) -> Tensor:
        if offsets is None:
            return super().outer(grad, x, into=into)
        variant = grad.shape[1], x.shape[1], grad.dtype
        return self.run(matmul.grouped_outer, super().outer, scratch.outer, variant, grad, x.to(grad.dtype), offsets)


def _upright(matrix: Packed) -> Packed:
    return matrix.mT if matrix.transposed else matrix


def _unpack(matrix: Packed, ids: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (matrix if ids is None else matrix[ids]).unpack(dtype)


def _variant(x: Tensor, matrix: Tensor, bias: Tensor | None, into: Tensor | None) -> Hashable:
    layout = matrix.shape, matmul.is_by_columns(matrix), matmul.tile_shape(x, matrix)
    return x.dtype, matrix.dtype, layout, bias is None, into is None


def _unpack_scratch(draw: Draw, matrix: Packed, ids: Tensor | None, dtype: torch.dtype) -> Arguments:
    first = matrix[:64] if len(matrix.shape) == 2 else matrix[0, :64]
    return first, None if ids is None else draw.indices(first.shape[0], 16).to(ids.dtype), dtype


def _linear_scratch(draw: Draw, x: Tensor, matrix: Matrix, bias: Tensor | None) -> Arguments:
    return draw.like(x), drawn_matrix(draw, matrix), draw.like(bias)
