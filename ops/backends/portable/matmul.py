"""Matmuls with matrices of any stored format, in torch. A matrix is converted a piece at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.dtypes import wide_dtype
from ...core.precision import Rounding
from ...quant.packed import Matrix, Packed

# The most rows for which a CPU reads bfloat16 weights sooner than it widens them, without and with oneDNN's kernels
_FEW_ROWS = 4
_FEW_ROWS_WITH_ONEDNN = 32


def piece_elements(x: Tensor) -> int:
    """A piece suits a CPU's cache, or is large enough to keep a GPU busy."""
    return 2**22 if x.is_cpu else 2**25


def dense(x: Tensor, matrix: Matrix, bias: Tensor | None, scale: float, rounding: Rounding = "none") -> Tensor:
    bias = None if bias is None else bias.to(x.dtype)
    if rounding == "fast" and isinstance(matrix, Tensor) and _suits_bfloat16(x, matrix):
        y = F.linear(x.bfloat16(), matrix).float()
    elif isinstance(matrix, Tensor) and (matrix.dtype == x.dtype or matrix.numel() <= piece_elements(x)):
        if scale == 1:
            return F.linear(x, matrix.to(x.dtype), bias)
        y = F.linear(x, matrix.to(x.dtype))
    else:
        y = _piecewise(x, matrix)
    y = y if scale == 1 else y * scale
    return y if bias is None else y + bias


def _suits_bfloat16(x: Tensor, matrix: Tensor) -> bool:
    """Widening the weights for each token would take longer than the matmul."""
    if not (x.is_cpu and x.dtype == torch.float32 and matrix.dtype == torch.bfloat16):
        return False
    return x.shape[0] <= _FEW_ROWS or (x.shape[0] <= _FEW_ROWS_WITH_ONEDNN and _has_onednn_bfloat16())


def _has_onednn_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # noqa: SLF001


def _piecewise(x: Tensor, matrix: Matrix) -> Tensor:
    outputs, inputs = matrix.shape
    if isinstance(matrix, Packed) and matrix.transposed:  # its stored rows run along x's channels
        step = max(1, piece_elements(x) // max(outputs, 1))
        total = x.new_zeros(x.shape[0], outputs, dtype=wide_dtype(x.dtype))
        for start in range(0, inputs, step):
            total += F.linear(x[:, start : start + step], matrix[start : start + step].unpack(x.dtype))
        return total.to(x.dtype)
    step = max(1, piece_elements(x) // max(inputs, 1))
    y = x.new_empty(x.shape[0], outputs)
    for start in range(0, outputs, step):
        piece = matrix[start : start + step]
        y[:, start : start + step] = F.linear(
            x, piece.unpack(x.dtype) if isinstance(piece, Packed) else piece.to(x.dtype)
        )
    return y
