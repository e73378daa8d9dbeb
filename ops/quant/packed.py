"""A matrix in one of the packed formats of formats.py. A stack of experts has one more axis in front."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.checks import check_devices, check_shape
from . import formats

Index = int | slice | Tensor


@dataclass(frozen=True, eq=False)
class Packed:
    """A frozen matrix [out, in], or a stack of them, that ops multiply without unpacking it whole."""

    blocks: Tensor
    scales: Tensor | None  # GGUF's types keep theirs in the blocks
    transposed: bool = False  # as `mT`: the same storage, seen as [in, out]
    format: str = ""  # the two dtypes tell int8, int4 and mxfp4 apart, so those need no name

    def __post_init__(self) -> None:
        dtypes = self.blocks.dtype, None if self.scales is None else self.scales.dtype
        format = formats.named(self.format) if self.format else formats.stored_as(*dtypes)
        object.__setattr__(self, "format", format.name)
        if dtypes != (format.code_dtype, format.scale_dtype):
            raise TypeError(f"{format.name} does not have {dtypes[0]} blocks and {dtypes[1]} scales")
        is_unnamed = self.scales is not None and format.name in formats.UNNAMED
        leading = self.scales.shape if self.scales is not None and is_unnamed else self.blocks.shape[:-1]
        if len(leading) not in (2, 3):
            each_row = f"in/{format.block}"
            raise ValueError(f"scales must be [out, {each_row}] or [experts, out, {each_row}], not {list(leading)}")
        check_shape("blocks", self.blocks.shape, *leading, format.block_bytes)
        check_devices(self.blocks, self.scales)
        if self.scales is not None and not is_unnamed:
            width = leading[-1] * format.block
            group = self.group
            if group < format.block or group != format.group_for(width, group):
                raise ValueError(f"a group must be a whole row or a power of two from 32 up, not {group} of {width}")
            check_shape("scales", self.scales.shape, *format.scales_shape((*leading[:-1], width), group))

    @classmethod
    def from_gguf(cls, data: Tensor, name: str) -> "Packed":
        """A view of a GGUF tensor's bytes, uint8 [out, bytes of a row] or a stack. `name` is its type, as "q4_k"."""
        if name not in formats.GGUF:
            raise ValueError(f"unknown GGUF type {name!r}: choose from {', '.join(formats.GGUF)}")
        size = formats.GGUF[name].block_bytes
        if data.dim() not in (2, 3) or data.shape[-1] % size:
            raise ValueError(f"{name} needs rows of whole {size}-byte blocks, in 2 or 3 axes, not {list(data.shape)}")
        return cls(data.unflatten(-1, (data.shape[-1] // size, size)), None, format=name)

    @classmethod
    def empty(cls, shape: Sequence[int], format: str, device: torch.device, shared_by: int | None = None) -> "Packed":
        """Room for a matrix [out, in], or for a stack, in which `shared_by` inputs have the same scales."""
        layout = formats.named(format)
        if shape[-1] % layout.block:
            raise ValueError(f"{format} needs a width that is a multiple of {layout.block}, not {shape[-1]}")
        leading = *shape[:-1], shape[-1] // layout.block
        blocks = torch.empty(*leading, layout.block_bytes, dtype=layout.code_dtype, device=device)
        scales_shape = layout.scales_shape(shape, layout.group_for(shape[-1], shared_by))
        scales = None if layout.is_gguf else blocks.new_empty(scales_shape, dtype=layout.scale_dtype)
        return cls(blocks, scales, format=format)

    @classmethod
    def stack(cls, parts: Sequence["Packed"]) -> "Packed":
        """Matrices of one format and shape, as a stack of experts."""
        first = parts[0]
        if any(part.format != first.format for part in parts):
            raise ValueError("a stack of packed matrices must be in one format")
        scales = [part.scales for part in parts if part.scales is not None]
        blocks = torch.stack([part.blocks for part in parts])
        return cls(blocks, torch.stack(scales) if scales else None, first.transposed, first.format)

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, blocks, _ = self.blocks.shape
        width = blocks * formats.FORMATS[self.format].block
        return (*stack, width, rows) if self.transposed else (*stack, rows, width)

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes + (0 if self.scales is None else self.scales.nbytes)

    @property
    def group(self) -> int:
        """The inputs in a block, or those that share scales in a format that lets each matrix choose."""
        format = formats.FORMATS[self.format]
        groups = 0 if self.scales is None or format.group is None else self.scales.shape[-1] // format.group_scales
        return self.blocks.shape[-2] * format.block // groups if groups else format.block

    @property
    def is_reordered(self) -> bool:
        return formats.FORMATS[self.format].is_reordered

    def reordered(self, order: Tensor) -> "Packed":
        """The matrix whose column order[j] is column j of this affine one. `order` is [in], or [experts, in]."""
        assert self.scales is not None
        order_rows = order.int().unflatten(-1, (self.group // 2, self.scales.shape[-1]))
        scales = torch.cat([self.scales, order_rows], dim=-2)
        return Packed(self.blocks, scales, self.transposed, self.format + formats.REORDERED)

    def as_stored(self) -> tuple["Packed", Tensor]:
        """Views of what `reordered` was given."""
        assert self.scales is not None
        rows = self.blocks.shape[-3]
        format = self.format.removesuffix(formats.REORDERED)
        stored = Packed(self.blocks, self.scales[..., :rows, :], self.transposed, format)
        return stored, self.scales[..., rows:, :].flatten(-2)

    @property
    def mT(self) -> "Packed":
        return Packed(self.blocks, self.scales, not self.transposed, self.format)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        """The same format, with each of its tensors moved or copied by `function`."""
        scales = None if self.scales is None else function(self.scales)
        return Packed(function(self.blocks), scales, self.transposed, self.format)

    def __getitem__(self, index: Index | tuple[Index, Index]) -> "Packed":
        """Experts of a stack, stored rows of a matrix, or both."""
        if not self.is_reordered:
            return self.map(lambda tensor: tensor[index])
        stored, order = self.as_stored()
        experts = index[0] if isinstance(index, tuple) else index
        return stored[index].reordered(order[experts] if order.dim() == 2 else order)

    def unpack(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.is_reordered:
            stored, order = self.as_stored()
            places = order.argsort().unsqueeze(-1 if self.transposed else -2)
            return stored.unpack(dtype).take_along_dim(places, dim=-2 if self.transposed else -1)
        decode = formats.FORMATS[self.format].decode
        decoded = decode(self.blocks) if self.scales is None else decode(self.blocks, self.scales)
        dense = decoded.values(dtype).flatten(self.blocks.dim() - 2)
        return dense.mT if self.transposed else dense


Matrix = Tensor | Packed


def storage_of(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """The tensors behind a matrix. `matrix_from` takes them back, with its `format_of`."""
    return (matrix.blocks, matrix.scales) if isinstance(matrix, Packed) else (matrix, None)


def format_of(matrix: Matrix) -> str | None:
    return matrix.format if isinstance(matrix, Packed) else None


def matrix_from(data: Tensor, scales: Tensor | None, format: str | None, transposed: bool = False) -> Matrix:
    return data if format is None else Packed(data, scales, transposed, format)
