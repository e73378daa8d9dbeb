"""Matrices stored in blocks of 32 low-bit codes that share one scale.

format  blocks                  scales                  value
int8    int8  [out, in/32, 32]  float16 bits, as int16  code * scale                    (GGUF's Q8_0)
int4    uint8 [out, in/32, 16]  float16 bits, as int16  (code - 8) * scale              (GGUF's Q4_0)
mxfp4   uint8 [out, in/32, 16]  uint8                   E2M1[code] * 2 ** (scale - 127)

Byte b of a 4-bit block holds input 2b in its low nibble and input 2b + 1 in its high one. Scales are integers so that
`Module.to(dtype)` leaves them alone. A stack of experts has one more axis in front.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .checks import check_devices, check_shape

BLOCK = 32
_BLOCK_BYTES = {"int8": 32, "int4": 16, "mxfp4": 16}
_FORMATS = {
    (torch.int8, torch.int16): "int8",
    (torch.uint8, torch.int16): "int4",
    (torch.uint8, torch.uint8): "mxfp4",
}


@dataclass(frozen=True, eq=False)
class Packed:
    """A frozen matrix [out, in], or a stack of them, that ops multiply without unpacking it whole."""

    blocks: Tensor
    scales: Tensor
    transposed: bool = False  # as `mT`: the same storage, seen as [in, out]

    def __post_init__(self) -> None:
        if (self.blocks.dtype, self.scales.dtype) not in _FORMATS:
            raise TypeError(f"no packed format has {self.blocks.dtype} blocks and {self.scales.dtype} scales")
        if self.scales.dim() not in (2, 3):
            raise ValueError(f"scales must be [out, in/32] or [experts, out, in/32], not {list(self.scales.shape)}")
        check_shape("blocks", self.blocks.shape, *self.scales.shape, _BLOCK_BYTES[self.format])
        check_devices(self.blocks, self.scales)

    @classmethod
    def _empty(cls, shape: Sequence[int], format: str, device: torch.device) -> "Packed":
        code_dtype, scale_dtype = next(dtypes for dtypes, name in _FORMATS.items() if name == format)
        scales = torch.empty(*shape[:-1], shape[-1] // BLOCK, dtype=scale_dtype, device=device)
        return cls(scales.new_empty(*scales.shape, _BLOCK_BYTES[format], dtype=code_dtype), scales)

    @property
    def format(self) -> str:
        return _FORMATS[self.blocks.dtype, self.scales.dtype]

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
        if self.format == "int8":
            codes = self.blocks
        else:
            codes = torch.stack((self.blocks & 15, self.blocks >> 4), dim=-1).flatten(-2)
        if self.format == "mxfp4":
            # A code is a sign and a magnitude: 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4, 6.
            magnitude = (codes & 7).float()
            values = (magnitude + (magnitude - 4).relu() + 2 * (magnitude - 6).relu()) * (0.5 - (codes >> 3))
            scales = (self.scales.int() << 23).clamp(min=1 << 22).view(torch.float32)  # 2 ** -127 is subnormal
        else:
            values = codes.float() - (8 if self.format == "int4" else 0)
            scales = self.scales.view(torch.float16).float()
        dense = (values * scales[..., None]).flatten(-2).to(dtype)
        return dense.mT if self.transposed else dense


Matrix = Tensor | Packed


def storage_of(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """The tensors behind a matrix, as `matrix_from` takes them back."""
    return (matrix.blocks, matrix.scales) if isinstance(matrix, Packed) else (matrix, None)


def matrix_from(data: Tensor, scales: Tensor | None) -> Matrix:
    return data if scales is None else Packed(data, scales)
