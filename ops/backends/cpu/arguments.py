"""Tensors as the kernels' structs want them. Each helper copies only if the layout or dtype demands it."""

import math

import numpy as np
import torch
from torch import Tensor

from ...packed import Matrix, Packed
from .launch import Argument

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, "int8": 3, "int4": 4, "mxfp4": 5}
Arguments = tuple[Argument, ...]
_LARGE_BYTES = 2**20


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Large buffers come from numpy, which asks for huge pages, and whose freed blocks glibc can reuse whole.

    Torch's aligned blocks never fit the holes that their twins leave, which costs a training step a third more memory.
    """
    size = 4 * math.prod(shape)
    if size < _LARGE_BYTES or dtype != torch.float32:
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = np.empty(size + 64, np.uint8)
    return torch.from_numpy(np.ndarray(shape, np.float32, block, offset=-block.ctypes.data % 64))


def empty_heads(batch: int, heads: int, length: int, dim: int) -> Tensor:
    """Stored position by position, so that merging the heads is free."""
    return empty(batch, length, heads, dim).transpose(1, 2).detach()  # autograd lets nobody change a view


def floats(x: Tensor) -> Tensor:
    return x.float().contiguous()


def integers(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.long().contiguous()


def with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 or x.shape[-1] <= 1 else x.contiguous()


def readable(x: Tensor) -> Tensor:
    return x if x.dtype in FORMATS else x.float()


def dense(x: Tensor | None) -> Arguments:
    if x is None:
        return None, 0
    x = readable(x).contiguous()
    return x, FORMATS[x.dtype]


def heads(x: Tensor) -> Arguments:
    x = with_dense_rows(x)
    batch, head, position, _ = x.stride()
    size = x.element_size()
    return x, FORMATS[x.dtype], batch * size, head * size, position * size


def matrix(m: Matrix) -> Arguments:
    """The stored rows of a matrix or a stack."""
    if not isinstance(m, Packed):
        m = with_dense_rows(readable(m))
        return FORMATS[m.dtype], m, *_strides(m, m.dim() - 2), None, 0, 0
    blocks = m.blocks if m.blocks.stride()[-2:] == (m.blocks.shape[-1], 1) else m.blocks.contiguous()
    scales, row_axis = with_dense_rows(m.scales), m.scales.dim() - 2
    return FORMATS[m.format], blocks, *_strides(blocks, row_axis), scales, *_strides(scales, row_axis)


def _strides(x: Tensor, row_axis: int) -> tuple[int, int]:
    """Of an expert and of a row, in bytes."""
    return row_axis * x.stride(0) * x.element_size(), x.stride(row_axis) * x.element_size()
