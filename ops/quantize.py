"""Turn a dense matrix into int8 or int4 blocks."""

from typing import Literal

import torch
from torch import Tensor

from . import backends, formats
from .checks import check_float
from .formats import BLOCK
from .packed import Packed


def quantize(matrix: Tensor, format: Literal["int8", "int4"]) -> Packed:
    """Pack [out, in] or [experts, out, in]; `in` must be a multiple of 32.

    int8 scales each block's largest magnitude to 127. int4 tries several scales, and favours the large values.
    """
    check_float("matrix", matrix)
    formats.quantizable(format)
    if matrix.dim() not in (2, 3) or matrix.shape[-1] % BLOCK:
        raise ValueError(f"{format} needs a matrix whose width is a multiple of {BLOCK}, not {list(matrix.shape)}")
    backend = backends.select(matrix.device, matrix.dtype)
    blocks, scales = backend.quantize(matrix.detach().reshape(-1, BLOCK), format)
    if not matrix.is_meta and not scales.isfinite().all():
        raise ValueError(f"the matrix holds a value that is not finite or is too large for {format}")
    shape = (*matrix.shape[:-1], matrix.shape[-1] // BLOCK)
    return Packed(blocks.view(*shape, blocks.shape[-1]), scales.view(torch.int16).view(shape))
