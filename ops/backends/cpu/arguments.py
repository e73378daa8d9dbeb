"""Tensors as the kernels' structs want them. Each helper copies only if the layout or dtype demands it."""

import math

import numpy as np
import torch
from torch import Tensor

from ...quant import tables
from ...quant.formats import BLOCK
from ...quant.packed import Matrix, Packed
from .layout import Fields
from .recording import aligned_bytes, current_recording

DENSE_FORMATS = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_LARGE_BYTES = 2**20
_WHOLE_ROW = 40  # a shift that puts every block in the first group


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Large buffers come from numpy, which asks for huge pages, and whose freed blocks glibc can reuse whole.

    Torch's aligned blocks never fit the holes that their twins leave, which costs a training step a third more memory.
    """
    size = math.prod(shape) * dtype.itemsize
    recording = current_recording()
    stand_in = np.dtype(f"u{dtype.itemsize}")  # numpy has no bfloat16
    # Indices are never reused in a recording: a late thread may still count its tasks from them.
    if recording and size and dtype not in (torch.int32, torch.int64):
        array = recording.allocate(shape, stand_in)
    elif size >= _LARGE_BYTES:
        array = aligned_bytes(size).view(stand_in).reshape(shape)
    else:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(array).view(dtype).detach()  # autograd lets nobody change a view


def empty_heads(batch: int, heads: int, length: int, dim: int) -> Tensor:
    """Stored position by position, so that merging the heads is free."""
    return empty(batch, length, heads, dim).transpose(1, 2).detach()


def floats(x: Tensor) -> Tensor:
    return x.float().contiguous()


def integers(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.long().contiguous()


def with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 or x.shape[-1] <= 1 else x.contiguous()


def float_rows(x: Tensor) -> Fields:
    """x [..., width] as float32 rows, which may lie apart."""
    rows = with_dense_rows(flat_rows(x.float()))
    return {"x": rows, "rows": rows.shape[0], "width": rows.shape[1], "row_stride": rows.stride(0)}


def flat_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), math.prod(x.shape[-1:]))


def readable(x: Tensor) -> Tensor:
    return x if x.dtype in DENSE_FORMATS else x.float()


def dense(x: Tensor | None) -> Fields:
    """`Dense` in formats.h."""
    if x is None:
        return {"data": None, "format": "float32"}
    x = readable(x).contiguous()
    return {"data": x, "format": DENSE_FORMATS[x.dtype]}


def heads(x: Tensor | None) -> Fields:
    """`Heads` in attention.h."""
    if x is None:
        return {"data": None, "format": "float32", "batch_stride": 0, "head_stride": 0, "position_stride": 0}
    x = with_dense_rows(x)
    batch, head, position, _ = (stride * x.element_size() for stride in x.stride())
    return {
        "data": x,
        "format": DENSE_FORMATS[x.dtype],
        "batch_stride": batch,
        "head_stride": head,
        "position_stride": position,
    }


def matrix(m: Matrix) -> Fields:
    """`Matrix` in formats.h: the stored rows of a matrix or a stack."""
    is_stack = len(m.shape) == 3
    group_shift = 0
    if isinstance(m, Packed):
        format = m.format
        group_blocks = m.group // BLOCK
        group_shift = _WHOLE_ROW if group_blocks == m.blocks.shape[-2] else group_blocks.bit_length() - 1
        data = m.blocks if m.blocks.stride()[-2:] == (m.blocks.shape[-1], 1) else m.blocks.contiguous()
        scales = None if m.scales is None else with_dense_rows(m.scales)
    else:
        data = with_dense_rows(readable(m))
        format = DENSE_FORMATS[data.dtype]
        scales = None
    expert_stride, row_stride = _strides(data, is_stack)
    scales_expert_stride, scales_row_stride = _strides(scales, is_stack)
    return {
        "format": format,
        "data": data,
        "expert_stride": expert_stride,
        "row_stride": row_stride,
        "scales": tables.table(format, data.device) if format in tables.CODEBOOKS else scales,
        "scales_expert_stride": scales_expert_stride,
        "scales_row_stride": scales_row_stride,
        "group_shift": group_shift,
    }


def _strides(x: Tensor | None, is_stack: bool) -> tuple[int, int]:
    """Of an expert and of a row, in bytes."""
    if x is None:
        return 0, 0
    if is_stack:
        return x.stride(0) * x.element_size(), x.stride(1) * x.element_size()
    return 0, x.stride(0) * x.element_size()


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
