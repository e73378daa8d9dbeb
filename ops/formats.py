"""The packed formats, in one table. Each stores a matrix's rows in blocks of low-bit codes that share one scale.

format  blocks                  scales                  value
int8    int8  [out, in/32, 32]  float16 bits, as int16  code * scale                    (GGUF's Q8_0)
int4    uint8 [out, in/32, 16]  float16 bits, as int16  (code - 8) * scale              (GGUF's Q4_0)
mxfp4   uint8 [out, in/32, 16]  uint8                   E2M1[code] * 2 ** (scale - 127)

Byte b of a 4-bit block holds input 2b in its low nibble and input 2b + 1 in its high one. Scales are integers so that
`Module.to(dtype)` leaves them alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 32  # inputs that share a scale


class Format(NamedTuple):
    name: str
    code_dtype: torch.dtype
    scale_dtype: torch.dtype
    block_bytes: int  # of the codes alone
    quantizable: bool  # `quantize` makes it; the others only come from checkpoints
    unpack: Callable[[Tensor, Tensor], Tensor]  # blocks and scales to float32 [..., blocks, 32]

    @property
    def bytes_per_weight(self) -> float:
        return (self.block_bytes + self.scale_dtype.itemsize) / BLOCK


def _nibbles(blocks: Tensor) -> Tensor:
    return torch.stack((blocks & 15, blocks >> 4), dim=-1).flatten(-2)


def _float16_scales(scales: Tensor) -> Tensor:
    return scales.view(torch.float16).float()[..., None]


def _unpack_int8(blocks: Tensor, scales: Tensor) -> Tensor:
    return blocks.float() * _float16_scales(scales)


def _unpack_int4(blocks: Tensor, scales: Tensor) -> Tensor:
    return (_nibbles(blocks).float() - 8) * _float16_scales(scales)


def _unpack_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    # A code is a sign bit and a magnitude: 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4, 6.
    codes = _nibbles(blocks)
    magnitude = (codes & 7).float()
    doubled = magnitude + (magnitude - 4).relu() + 2 * (magnitude - 6).relu()
    signed_half = 0.5 - (codes >> 3)
    powers = (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)  # 2 ** -127 is subnormal
    return doubled * signed_half * powers[..., None]


FORMATS = {
    "int8": Format("int8", torch.int8, torch.int16, block_bytes=32, quantizable=True, unpack=_unpack_int8),
    "int4": Format("int4", torch.uint8, torch.int16, block_bytes=16, quantizable=True, unpack=_unpack_int4),
    "mxfp4": Format("mxfp4", torch.uint8, torch.uint8, block_bytes=16, quantizable=False, unpack=_unpack_mxfp4),
}


def named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"unknown packed format {name!r}: choose from {', '.join(FORMATS)}")
    return FORMATS[name]


def stored_as(code_dtype: torch.dtype | None, scale_dtype: torch.dtype | None) -> Format:
    """The format that a pair of tensors is in. Safetensors files do not name it."""
    for format in FORMATS.values():
        if (format.code_dtype, format.scale_dtype) == (code_dtype, scale_dtype):
            return format
    raise TypeError(f"no packed format has {code_dtype} blocks and {scale_dtype} scales")


def quantizable(name: str) -> Format:
    """The format, if `quantize` makes it."""
    names = [format.name for format in FORMATS.values() if format.quantizable]
    if name not in names:
        raise ValueError(f"unknown quantisation {name!r}: choose {' or '.join(names)}")
    return FORMATS[name]
