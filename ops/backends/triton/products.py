"""Which kernel a matmul gets, and the inputs on which the guard tries it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...core.precision import Rounding
from ...quant.packed import Matrix
from ..guard import Draw
from ..portable import Backend
from . import matmul, one_token, scratch
from .scratch import Arguments, drawn_matrix
from .stored import stored


class Products(Backend):
    run: Callable[..., Any]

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
        if not x.numel():
            return self._matmul(*arguments)
        if offsets is None and len(x) == 1 and scale == 1 and into is None and (w := stored(matrix)):
            of_row = x.dtype, w.variant, bias is None
            return self.run(one_token.matmul, self._linear, _linear_scratch, of_row, x, matrix, bias)
        if isinstance(matrix, Tensor) and offsets is None and len(x) > 1 and matrix.dtype == x.dtype:  # for cuBLAS
            return self._matmul(*arguments)
        if not isinstance(matrix, Tensor) and matrix.format not in matmul.FORMATS:
            return self._matmul(*arguments)
        held_as = matrix.dtype if isinstance(matrix, Tensor) else matrix.format
        layout = matrix.shape, matmul.is_by_columns(matrix), matmul.tile_shape(x, matrix)
        variant = x.dtype, held_as, layout, bias is None, into is None
        return self.run(matmul.matmul, self._matmul, scratch.matmul, variant, *arguments)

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


def _linear_scratch(draw: Draw, x: Tensor, matrix: Matrix, bias: Tensor | None) -> Arguments:
    return draw.like(x), drawn_matrix(draw, matrix), draw.like(bias)
