"""The packed formats, in one table. Each stores a matrix's rows in blocks of low-bit codes that share scales.

Three keep codes and scales in two tensors, as safetensors files hold them:

format  blocks                  scales                  value
int8    int8  [out, in/32, 32]  float16 bits, as int16  code * scale
int4    uint8 [out, in/32, 16]  float16 bits, as int16  (code - 8) * scale
mxfp4   uint8 [out, in/32, 16]  uint8                   E2M1[code] * 2 ** (scale - 127)

Byte b of such a 4-bit block holds input 2b in its low nibble and input 2b + 1 in its high one. Scales are integers so
that `Module.to(dtype)` leaves them alone.

GGUF's types keep the file's own bytes, scales and all, in one tensor: uint8 [out, in/block, bytes of a block].
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from . import dequantize as decoding
from .dequantize import Decoded

BLOCK = 32  # inputs in a block
SUPER_BLOCK = 256  # and in one of a K-quant, whose parts have small scales of their own


class Format(NamedTuple):
    name: str
    block: int  # inputs
    block_bytes: int  # in the tensor `blocks`
    decode: Callable[..., Decoded]  # takes the blocks, and the scales if they are apart
    code_dtype: torch.dtype = torch.uint8
    scale_dtype: torch.dtype | None = None
    quantizable: bool = False  # a model can be loaded in it, and saved so in safetensors

    @property
    def is_gguf(self) -> bool:
        return self.scale_dtype is None

    @property
    def bytes_per_weight(self) -> float:
        return (self.block_bytes + (self.scale_dtype.itemsize if self.scale_dtype else 0)) / self.block


FORMATS = {
    format.name: format
    for format in (
        Format("int8", BLOCK, 32, decoding.int8, torch.int8, torch.int16, quantizable=True),
        Format("int4", BLOCK, 16, decoding.int4, torch.uint8, torch.int16, quantizable=True),
        Format("mxfp4", BLOCK, 16, decoding.mxfp4, torch.uint8, torch.uint8),
        Format("q8_0", BLOCK, 34, decoding.q8_0),
        Format("q4_0", BLOCK, 18, decoding.q4_0),
        Format("q4_1", BLOCK, 20, decoding.q4_1),
        Format("q5_0", BLOCK, 22, decoding.q5_0),
        Format("q5_1", BLOCK, 24, decoding.q5_1),
        Format("iq4_nl", BLOCK, 18, decoding.iq4_nl),
        Format("mxfp4_gguf", BLOCK, 17, decoding.mxfp4_gguf),
        Format("q2_k", SUPER_BLOCK, 84, decoding.q2_k),
        Format("q3_k", SUPER_BLOCK, 110, decoding.q3_k),
        Format("q4_k", SUPER_BLOCK, 144, decoding.q4_k),
        Format("q5_k", SUPER_BLOCK, 176, decoding.q5_k),
        Format("q6_k", SUPER_BLOCK, 210, decoding.q6_k),
        Format("iq4_xs", SUPER_BLOCK, 136, decoding.iq4_xs),
    )
}
GGUF = {name: format for name, format in FORMATS.items() if format.is_gguf}


def named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"unknown packed format {name!r}: choose from {', '.join(FORMATS)}")
    return FORMATS[name]


def stored_as(code_dtype: torch.dtype | None, scale_dtype: torch.dtype | None) -> Format:
    """The format that a pair of tensors is in. Safetensors files do not name it."""
    for format in FORMATS.values():
        if not format.is_gguf and (format.code_dtype, format.scale_dtype) == (code_dtype, scale_dtype):
            return format
    raise TypeError(f"no packed format has {code_dtype} blocks and {scale_dtype} scales")


def quantizable(name: str) -> Format:
    """The format, if `quantize` makes it."""
    names = [format.name for format in FORMATS.values() if format.quantizable]
    if name not in names:
        raise ValueError(f"unknown quantisation {name!r}: choose {' or '.join(names)}")
    return FORMATS[name]
