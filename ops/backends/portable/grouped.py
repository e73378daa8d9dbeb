"""Matmuls of rows that are sorted by expert.

A CPU loops over the experts. On another device, reading the offsets makes the host wait, so there the shapes alone
decide what runs:

                few rows, as in decoding                          many rows
dense experts   each row meets a copy of its expert's matrix      equal tiles of one expert each, in a batched matmul
packed experts  all rows meet each expert that may have any       the host does wait, as unpacking takes far longer

Either way, a packed expert is unpacked at most once.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.dtypes import wide_dtype, widen
from ...core.precision import Rounding
from ...quant.packed import Matrix, Packed
from .matmul import dense, piece_elements, product

FEW_ROWS = 256  # whose matmul with a matrix takes less time than unpacking it


def reads_offsets(x: Tensor) -> bool:
    return x.is_cpu


def _may_wait(x: Tensor) -> bool:
    """A meta tensor has no values to read, and a CUDA graph cannot ask the host."""
    return not x.is_meta and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def matmul(
    x: Tensor, stack: Matrix, offsets: Tensor, bias: Tensor | None, scale: float, rounding: Rounding = "none"
) -> Tensor:
    rows = x.shape[0]
    if reads_offsets(x) or 0 in (*x.shape, *stack.shape):
        products = [
            dense(x[start:stop], stack[expert], None if bias is None else bias[expert], scale, rounding)
            for expert, (start, stop) in enumerate(pairwise(offsets.tolist()))
            if stop > start
        ]
        return torch.cat(products) if products else x.new_zeros(rows, stack.shape[1])

    owners = None
    if isinstance(stack, Packed):
        if rows > FEW_ROWS and _may_wait(x):
            y = _unpacking_in_turn(x, stack, offsets.tolist())
        else:
            owners = _owners(offsets, rows)
            y = _unpacking_the_busiest(x, stack, offsets, owners)
    elif rows <= stack.shape[0]:
        owners = _owners(offsets, rows)
        step = _matrices_in_a_piece(x, stack.shape)
        pieces = zip(x.unsqueeze(1).split(step), owners.split(step), strict=True)
        y = _joined([product(part, stack[experts].to(x.dtype).mT) for part, experts in pieces]).squeeze(1).detach()
    else:
        tiles = _Tiles.of(offsets, rows)
        products = [product(x[held], stack[experts].to(x.dtype).mT) for experts, held, _ in tiles.pieces(stack.shape)]
        y = _joined(products).flatten(0, 1)[tiles.places]
    y = y if scale == 1 else y * scale
    return y if bias is None else y + bias.to(x.dtype)[_owners(offsets, rows) if owners is None else owners]


def _unpacking_the_busiest(x: Tensor, stack: Packed, offsets: Tensor, owners: Tensor) -> Tensor:
    """No more experts than rows can have any. For one token, those are just the ones that it chose."""
    rows = x.shape[0]
    count = stack.shape[0]
    step = _matrices_in_a_piece(x, stack.shape)
    if rows < count:
        busiest = (offsets[1:] - offsets[:-1]).topk(rows).indices
        pieces = (stack[experts] for experts in busiest.split(step))
        owners = (owners[:, None] == busiest).byte().argmax(dim=1)
    else:
        pieces = (stack[start : start + step] for start in range(0, count, step))
    products = _joined([product(x, piece.unpack(x.dtype).mT) for piece in pieces])  # [experts, rows, out]
    return products[owners, torch.arange(rows, device=x.device)]


def _unpacking_in_turn(x: Tensor, stack: Packed, offsets: list[int]) -> Tensor:
    products = []
    for first, stop in _busy_runs(offsets, _matrices_in_a_piece(x, stack.shape)):
        for expert, matrix in enumerate(stack[first:stop].unpack(x.dtype), first):
            products.append(product(x[offsets[expert] : offsets[expert + 1]], matrix.mT))
    return torch.cat(products)


def _busy_runs(offsets: list[int], longest: int) -> Iterator[tuple[int, int]]:
    """Spans of neighbouring experts that have rows, to be unpacked together."""
    for is_busy, run in groupby(range(len(offsets) - 1), lambda expert: offsets[expert + 1] > offsets[expert]):
        experts = list(run)
        for first in experts[::longest] if is_busy else ():
            yield first, min(first + longest, experts[-1] + 1)


def _matrices_in_a_piece(x: Tensor, shape: tuple[int, ...]) -> int:
    """How many matrices of a stack may be copied or unpacked at once."""
    return max(1, piece_elements(x) // (shape[1] * shape[2]))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def outer(grad: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    if reads_offsets(x) or 0 in (*x.shape, *grad.shape):
        return torch.stack([product(grad[a:b].mT, x[a:b]) for a, b in pairwise(offsets.tolist())])
    total = x.new_zeros(offsets.shape[0] - 1, grad.shape[1], x.shape[1], dtype=wide_dtype(x.dtype))
    for experts, rows, filler in _Tiles.of(offsets, x.shape[0]).pieces(total.shape):
        add_rows(total, experts, product(grad[rows].masked_fill(filler, 0).mT, x[rows].masked_fill(filler, 0)))
    return total


def add_rows(total: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    if total.is_cuda:  # each form adds in a fixed order only on its own device
        return total.index_put_((ids,), widen(rows), accumulate=True)
    return total.index_add_(0, ids, widen(rows))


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
        """At most two tiles per expert."""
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
        """The first three fields, for a few tiles at a time."""
        step = _matrices_in_a_piece(self.rows, shape)
        return list(zip(self.experts.split(step), self.rows.split(step), self.filler.split(step), strict=True))
