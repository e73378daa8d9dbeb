"""Products with matrices of any stored format, in torch. A matrix is converted a piece at a time."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ...packed import Matrix, Packed
from ...precision import wide_dtype

_PIECE_ELEMENTS = 2**22


def dense(x: Tensor, matrix: Matrix, bias: Tensor | None, scale: float) -> Tensor:
    bias = None if bias is None else bias.to(x.dtype)
    if isinstance(matrix, Tensor) and (matrix.dtype == x.dtype or matrix.numel() <= _PIECE_ELEMENTS):
        if scale == 1:
            return F.linear(x, matrix.to(x.dtype), bias)
        y = F.linear(x, matrix.to(x.dtype))
    else:
        y = _piecewise(x, matrix)
    y = y if scale == 1 else y * scale
    return y if bias is None else y + bias


def _piecewise(x: Tensor, matrix: Matrix) -> Tensor:
    outputs, inputs = matrix.shape
    if isinstance(matrix, Packed) and matrix.transposed:  # its stored rows run along x's channels
        step = max(1, _PIECE_ELEMENTS // max(outputs, 1))
        total = x.new_zeros(x.shape[0], outputs, dtype=wide_dtype(x.dtype))
        for start in range(0, inputs, step):
            total += F.linear(x[:, start : start + step], matrix[start : start + step].unpack(x.dtype))
        return total.to(x.dtype)
    step = max(1, _PIECE_ELEMENTS // max(inputs, 1))
    y = x.new_empty(x.shape[0], outputs)
    for start in range(0, outputs, step):
        piece = matrix[start : start + step]
        y[:, start : start + step] = F.linear(
            x, piece.unpack(x.dtype) if isinstance(piece, Packed) else piece.to(x.dtype)
        )
    return y


def grouped(x: Tensor, stack: Matrix, offsets: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    y = x.new_zeros(x.shape[0], stack.shape[1])
    for expert, (start, stop) in enumerate(pairwise(offsets.tolist())):
        if stop > start:
            y[start:stop] = dense(x[start:stop], stack[expert], None if bias is None else bias[expert], scale)
    return y


def grouped_outer(grad: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    return torch.stack([grad[start:stop].mT @ x[start:stop] for start, stop in pairwise(offsets.tolist())])
