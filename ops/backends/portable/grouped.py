"""Matmuls of rows that are sorted by expert.

A CPU loops over the experts. On another device, reading the offsets would make the host wait, so there the rows are
laid out in equal tiles of one expert each, whose number follows from the shapes alone, for a batched matmul.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ...dtypes import wide_dtype, widen
from ...packed import Matrix, Packed
from .matmul import dense, piece_elements


def reads_offsets(x: Tensor) -> bool:
    return x.is_cpu


def matmul(x: Tensor, stack: Matrix, offsets: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    if reads_offsets(x) or 0 in (*x.shape, *stack.shape):
        y = x.new_zeros(x.shape[0], stack.shape[1])
        for expert, (start, stop) in enumerate(pairwise(offsets.tolist())):
            if stop > start:
                y[start:stop] = dense(x[start:stop], stack[expert], None if bias is None else bias[expert], scale)
        return y
    if isinstance(stack, Tensor) and has_kernel(x) and _suits_kernel(x, stack):
        y = torch._grouped_mm(x, stack.mT, offsets[1:].int())  # noqa: SLF001
    else:
        tiles = _Tiles.of(offsets, x.shape[0])
        products = [x[rows] @ _matrices(stack, experts, x.dtype).mT for experts, rows, _ in tiles.pieces(stack.shape)]
        y = torch.cat(products).flatten(0, 1)[tiles.places]
    y = y if scale == 1 else y * scale
    return y if bias is None else y + bias.to(x.dtype)[_owners(offsets, x.shape[0])]


def outer(grad: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    if reads_offsets(x) or 0 in (*x.shape, *grad.shape):
        return torch.stack([grad[start:stop].mT @ x[start:stop] for start, stop in pairwise(offsets.tolist())])
    total = x.new_zeros(offsets.shape[0] - 1, grad.shape[1], x.shape[1], dtype=wide_dtype(x.dtype))
    for experts, rows, filler in _Tiles.of(offsets, x.shape[0]).pieces(total.shape):
        add_rows(total, experts, grad[rows].masked_fill(filler, 0).mT @ x[rows].masked_fill(filler, 0))
    return total


def add_rows(total: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    if total.is_cuda:  # each form adds in a fixed order only on its own device
        return total.index_put_((ids,), widen(rows), accumulate=True)
    return total.index_add_(0, ids, widen(rows))


def has_kernel(x: Tensor) -> bool:
    """On other GPUs, torch's grouped matmul is a loop that waits for the offsets."""
    return x.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(x.device)[0] == 9


def _suits_kernel(x: Tensor, stack: Tensor) -> bool:
    aligned = not any(size % 8 for size in (*stack.shape[1:], x.storage_offset(), stack.storage_offset()))
    contiguous = x.is_contiguous() and (stack.is_contiguous() or stack.mT.is_contiguous())
    return x.dtype == stack.dtype == torch.bfloat16 and aligned and contiguous and stack.shape[0] < 1024


def _matrices(stack: Matrix, experts: Tensor, dtype: torch.dtype) -> Tensor:
    return stack[experts].unpack(dtype) if isinstance(stack, Packed) else stack[experts].to(dtype)


def _owners(offsets: Tensor, count: int) -> Tensor:
    """Which span of the offsets each of 0 to count - 1 is in. Those past the end count as the last span's."""
    return torch.searchsorted(offsets[1:-1].clone(), torch.arange(count, device=offsets.device), right=True)


class _Tiles(NamedTuple):
    experts: Tensor  # [tiles]
    rows: Tensor  # [tiles, size]
    filler: Tensor  # [tiles, size, 1]: True where a tile runs past its expert's rows
    places: Tensor  # [rows]: where each one is among the flattened tiles

    @classmethod
    def of(cls, offsets: Tensor, rows: int) -> "_Tiles":
        """At most two tiles per expert. A decode step has tiles of one row, and so reads only the chosen experts."""
        count = offsets.shape[0] - 1
        device = offsets.device
        size = -(-rows // count)
        tile_count = min(rows, rows // size + count)
        needed = (offsets[1:] - offsets[:-1] + size - 1) // size
        first_tiles = torch.cat((needed.new_zeros(1), needed.cumsum(dim=0)))
        shifts = first_tiles * size - offsets  # from an expert's rows to their places
        experts = _owners(first_tiles, tile_count)
        held = torch.arange(tile_count * size, device=device).view(-1, size) - shifts[experts, None]
        places = torch.arange(rows, device=device) + shifts[_owners(offsets, rows)]
        return cls(experts, held.clamp(max=rows - 1), (held >= offsets[experts + 1, None])[..., None], places)

    def pieces(self, shape: tuple[int, ...]) -> list[tuple[Tensor, Tensor, Tensor]]:
        """The first three fields, for as many matrices of a stack as may be converted at once."""
        step = max(1, piece_elements(self.rows) // (shape[1] * shape[2]))
        return list(zip(self.experts.split(step), self.rows.split(step), self.filler.split(step), strict=True))
