"""Matmuls with matrices of any stored format, in torch. A matrix is converted a piece at a time."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.dtypes import wide_dtype, widen
from ...core.precision import Rounding
from ...quant.packed import Matrix, Packed

Unpack = Callable[[Packed, torch.dtype], Tensor]

# The most rows for which a CPU reads bfloat16 weights sooner than it widens them, without and with oneDNN's kernels
_FEW_ROWS = 4
_FEW_ROWS_WITH_ONEDNN = 32


def piece_elements(x: Tensor) -> int:
    """A piece suits a CPU's cache, or is large enough to keep a GPU busy."""
    return 2**22 if x.is_cpu else 2**25


def most_terms(x: Tensor) -> int | None:
    """That one of torch's matmuls may sum on x's device. On MPS, a sum of 32,767 or more reads past its operands."""
    return 2**14 if x.is_mps else None


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, batched or not. Every matmul whose sum runs over tokens, keys or a matrix's rows must come here."""
    step = most_terms(a)
    if step is None or a.shape[-1] <= step:
        return a @ b
    pieces = zip(a.split(step, dim=-1), b.split(step, dim=-2), strict=True)
    return functools.reduce(torch.add, [widen(left @ right) for left, right in pieces]).to(a.dtype)


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ matrix.T + bias, in one call where the sum is short enough."""
    if x.shape[1] <= (most_terms(x) or x.shape[1]):
        return F.linear(x, matrix, bias)
    y = product(x, matrix.mT)
    return y if bias is None else y + bias


def adds_in_place(x: Tensor, matrix: Matrix, into: Tensor) -> bool:
    """Whether torch's matmul can add this product to `into` by itself, which saves a pass over the result."""
    return isinstance(matrix, Tensor) and x.dtype == matrix.dtype == into.dtype and most_terms(x) is None


def dense(
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None,
    scale: float,
    rounding: Rounding = "none",
    unpack: Unpack = Packed.unpack,
) -> Tensor:
    bias = None if bias is None else bias.to(x.dtype)
    if rounding == "fast" and isinstance(matrix, Tensor) and _suits_bfloat16(x, matrix):
        y = F.linear(x.bfloat16(), matrix).float()
    elif isinstance(matrix, Tensor) and (matrix.dtype == x.dtype or matrix.numel() <= piece_elements(x)):
        if scale == 1:
            return linear(x, matrix.to(x.dtype), bias)
        y = linear(x, matrix.to(x.dtype))
    else:
        y = _piecewise(x, matrix, unpack)
    y = y if scale == 1 else y * scale
    return y if bias is None else y + bias


def _suits_bfloat16(x: Tensor, matrix: Tensor) -> bool:
    """Widening the weights for each token would take longer than the matmul."""
    if not (x.is_cpu and x.dtype == torch.float32 and matrix.dtype == torch.bfloat16):
        return False
    return x.shape[0] <= _FEW_ROWS or (x.shape[0] <= _FEW_ROWS_WITH_ONEDNN and _has_onednn_bfloat16())


def _has_onednn_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # noqa: SLF001


def _piecewise(x: Tensor, matrix: Matrix, unpack: Unpack) -> Tensor:
    outputs, inputs = matrix.shape
    if isinstance(matrix, Packed) and matrix.transposed:  # its stored rows run along x's channels
        step = max(1, piece_elements(x) // max(outputs, 1))
        total = x.new_zeros(x.shape[0], outputs, dtype=wide_dtype(x.dtype))
        for start in range(0, inputs, step):
            total += linear(x[:, start : start + step], unpack(matrix[start : start + step], x.dtype))
        return total.to(x.dtype)
    step = max(1, piece_elements(x) // max(inputs, 1))
    y = x.new_empty(x.shape[0], outputs)
    for start in range(0, outputs, step):
        piece = matrix[start : start + step]
        y[:, start : start + step] = linear(
            x, unpack(piece, x.dtype) if isinstance(piece, Packed) else piece.to(x.dtype)
        )
    return y
