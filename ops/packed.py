"""A matrix in one of the packed formats of formats.py. A stack of experts has one more axis in front."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from . import formats
from .checks import check_devices, check_shape
from .formats import BLOCK


@dataclass(frozen=True, eq=False)
class Packed:
    """A frozen matrix [out, in], or a stack of them, that ops multiply without unpacking it whole."""

    blocks: Tensor
    scales: Tensor
    transposed: bool = False  # as `mT`: the same storage, seen as [in, out]

    def __post_init__(self) -> None:
        format = formats.named(self.format)
        if self.scales.dim() not in (2, 3):
            raise ValueError(f"scales must be [out, in/32] or [experts, out, in/32], not {list(self.scales.shape)}")
        check_shape("blocks", self.blocks.shape, *self.scales.shape, format.block_bytes)
        check_devices(self.blocks, self.scales)

    @classmethod
    def empty(cls, shape: Sequence[int], format: str, device: torch.device) -> "Packed":
        """Room for a matrix [out, in], or for a stack."""
        layout = formats.named(format)
        scales = torch.empty(*shape[:-1], shape[-1] // BLOCK, dtype=layout.scale_dtype, device=device)
        return cls(scales.new_empty(*scales.shape, layout.block_bytes, dtype=layout.code_dtype), scales)

    @property
    def format(self) -> str:
        return formats.stored_as(self.blocks.dtype, self.scales.dtype).name

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, blocks = self.scales.shape
        return (*stack, blocks * BLOCK, rows) if self.transposed else (*stack, rows, blocks * BLOCK)

    @property
    def mT(self) -> "Packed":
        return Packed(self.blocks, self.scales, not self.transposed)

    def __getitem__(self, index: int | slice | Tensor) -> "Packed":
        """Experts of a stack, or stored rows of a matrix."""
        return Packed(self.blocks[index], self.scales[index], self.transposed)

    def unpack(self, dtype: torch.dtype = torch.float32) -> Tensor:
        dense = formats.named(self.format).unpack(self.blocks, self.scales).flatten(-2).to(dtype)
        return dense.mT if self.transposed else dense


Matrix = Tensor | Packed


def storage_of(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """The tensors behind a matrix, as `matrix_from` takes them back."""
    return (matrix.blocks, matrix.scales) if isinstance(matrix, Packed) else (matrix, None)


def matrix_from(data: Tensor, scales: Tensor | None) -> Matrix:
    return data if scales is None else Packed(data, scales)
