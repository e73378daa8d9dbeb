"""Reading one process's slice of each tensor, for tensor parallelism. Files are mapped, so the rest is never read."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from .. import ops
from ..decoder import Decoder
from ..layers.division import Cut, Part
from ..layers.matrices import named_matrices
from .safetensors.reading import Stored, pieces


class Slicing(Protocol):
    """What the loader asks of whoever divides a model."""

    size: int  # the number of processes

    def cuts(self, model: Decoder, to_pack: Collection[str]) -> dict[str, Cut]:
        """By name, for a model on the meta device, of which these matrices are still to be quantised. It may refuse."""

    def begin(self) -> None:
        """Nothing stands in the way, and the first weight is about to be read."""


def stored_cuts(model: Decoder, cuts: Mapping[str, Cut]) -> dict[str, Cut]:
    """The same cuts, for the tensors that the model holds. Each matrix remembers its own, for its adapters."""
    stored = dict(cuts)
    for path, module, name in named_matrices(model):
        key = f"{path}.{name}"
        if key not in cuts:
            continue
        cut = stored.pop(key)
        module.cuts = {**module.cuts, name: cut}
        matrix = module.matrix(name)
        if isinstance(matrix, ops.Packed):
            of_blocks = _of_blocks(cut, matrix.format)
            stored |= {f"{key}_blocks": of_blocks, f"{key}_scales": Cut(cut.axis, of_blocks.part)}
        else:
            stored[key] = cut.transposed if module.inputs_first else cut
    return stored


def sliced_shape(shape: Sequence[int], cut: Cut | None) -> list[int]:
    sizes = list(shape)
    if cut:
        sizes[cut.axis] = cut.part.count
    return sizes


def sliced(tensor: Tensor, cut: Cut | None) -> Tensor:
    """A copy, unless there is no cut."""
    if cut is None:
        return tensor
    return torch.cat([tensor.narrow(cut.axis, span.start, len(span)) for span in cut.part.spans], cut.axis)


def sliced_pieces(parts: Sequence[Stored], cut: Cut | None) -> Iterator[Tensor]:
    """`pieces`, of the slice alone. The parts may be the matrices of a stack, or their halves."""
    start = 0
    for piece in pieces(*parts):
        if cut is None or piece.dim() + cut.axis > 0:
            yield sliced(piece, cut)
            continue
        is_own = torch.zeros(cut.part.whole, dtype=torch.bool, device="cpu")
        for span in cut.part.spans:
            is_own[span.start : span.stop] = True
        (rows,) = is_own[torch.arange(start, start + len(piece), device="cpu") % len(is_own)].nonzero(as_tuple=True)
        start += len(piece)
        if len(rows):
            yield piece.index_select(0, rows)


def sliced_packed(packed: ops.Packed, cut: Cut | None) -> ops.Packed:
    """No value changes."""
    if cut is None:
        return packed
    axis, part = cut
    if packed.shape[axis] != part.whole:
        raise ValueError(f"it has shape {list(packed.shape)}, which is not what the config implies")
    if packed.is_reordered:
        check_reordered(cut)
        stored, order = packed.as_stored()
        return sliced_packed(stored, cut).reordered(order)
    blocks = sliced(packed.blocks, _of_blocks(cut, packed.format))
    scales = None if packed.scales is None else sliced_scales(packed.scales, packed.format, cut)
    return ops.Packed(blocks, scales, format=packed.format)


def sliced_scales(scales: Tensor, format: str, cut: Cut | None) -> Tensor:
    """Of a packed matrix. If a cut runs through a group of inputs, all become smaller, and repeat their scales."""
    if cut is None or cut.axis != -1:
        return sliced(scales, cut)
    layout = ops.formats.named(format)
    of_groups = scales[..., layout.row_scales :].unflatten(-1, (-1, layout.group_scales))
    group = cut.part.whole // of_groups.shape[-2]
    (span,) = cut.part.spans
    is_in_one_group = span[0] // group == span[-1] // group
    smaller = len(span) if is_in_one_group else math.gcd(group, span.start, span.stop)
    own = of_groups[..., [first // group for first in span[::smaller]], :]
    return torch.cat([scales[..., : layout.row_scales], own.flatten(-2)], dim=-1)


def check_reordered(cut: Cut | None) -> None:
    if cut and cut.axis == -1:
        raise ValueError("its groups are of scattered inputs (act-order), which processes cannot share out")


def of_each_half(cut: Cut) -> Cut:
    """For the experts' gate and up where they are stored apart, from the cut of the rows of both."""
    spans, whole = cut.part.spans, cut.part.whole
    is_interleaved = len(spans) == 1
    return Cut(cut.axis, cut.part // 2 if is_interleaved else Part(spans[:1], whole // 2))


def _of_blocks(cut: Cut, format: str) -> Cut:
    return Cut(cut.axis - 1, cut.part // ops.formats.named(format).block if cut.axis == -1 else cut.part)
