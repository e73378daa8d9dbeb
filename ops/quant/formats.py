"""The packed formats, in one table. Each stores a matrix's rows in blocks of low-bit codes that share scales.

Most keep codes and scales in two tensors. `blocks` is [out, in/32, bytes of a block], and `scales` has a row for each
of the matrix's:

format   a block     a row of scales                                          value
int8     int8  [32]  int16 [in/32]: float16                                   code * scale
int4     uint8 [16]  int16 [in/32]: float16                                   (code - 8) * scale
mxfp4    uint8 [16]  uint8 [in/32]                                            E2M1[code] * 2 ** (scale - 127)
nvfp4    uint8 [16]  int16 [2 + in/32]: a float32 factor, then E4M3 [in/16]   E2M1[code] * scale * factor
fp8      uint8 [32]  int32 [in/group]: float32                                E4M3[code] * scale
nf4      uint8 [16]  int32 [in/group]: float32                                NF4[code] * scale
affine4  uint8 [16]  int32 [2 * in/group]: a float32 scale and min, in turn   code * scale + min
affine8  uint8 [32]  the same                                                 code * scale + min

Byte b of a 4-bit block holds input 2b in its low nibble and input 2b + 1 in its high one. Scales are held as integers
so that `Module.to(dtype)` leaves them alone. A group is the whole row, or a power of two from 32 up. No E4M3 is NaN,
and nvfp4's are not negative.

GPTQ may form its groups from inputs that are not neighbours. `affine4_reordered` and `affine8_reordered` store the
columns group by group. Below the scales come group/2 more rows, which hold the input of each stored column.

GGUF's types keep the file's own bytes, scales and all, in one tensor: uint8 [out, in/block, bytes of a block].
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from . import dequantize as decoding
from .dequantize import Decoded
from .tables import CODEBOOKS
from .tables import NF4 as NF4

BLOCK = 32  # inputs in a block
SUPER_BLOCK = 256  # and in one of a K-quant, whose parts have small scales of their own
REORDERED = "_reordered"


class Format(NamedTuple):
    name: str
    block: int  # inputs
    block_bytes: int  # in the tensor `blocks`
    decode: Callable[..., Decoded]  # takes the blocks, and the scales if they are apart
    code_dtype: torch.dtype = torch.uint8
    scale_dtype: torch.dtype | None = None
    quantizable: bool = False  # a model can be loaded in it, and saved so in safetensors
    group: int | None = None  # the usual number of inputs that share scales, where each matrix has its own
    group_scales: int = 1  # entries of `scales` for each group
    row_scales: int = 0  # and before a row's groups

    @property
    def is_gguf(self) -> bool:
        return self.scale_dtype is None

    @property
    def bytes_per_weight(self) -> float:
        """With the usual group."""
        scale_bytes = self.group_scales * self.scale_dtype.itemsize if self.scale_dtype else 0
        return self.block_bytes / self.block + scale_bytes / (self.group or self.block)

    @property
    def is_reordered(self) -> bool:
        return self.name.endswith(REORDERED)

    def group_for(self, width: int, shared_by: int | None = None) -> int:
        """The largest group for a row in which runs of `shared_by` inputs have the same scales."""
        if self.group is None:
            return self.block
        shared_by = shared_by or self.group
        return width if 0 < width <= shared_by else math.gcd(width, shared_by, 2**30)

    def scales_shape(self, shape: Sequence[int], group: int) -> tuple[int, ...]:
        *stack, rows, width = shape
        order_rows = group // 2 if self.is_reordered else 0
        return *stack, rows + order_rows, self.row_scales + self.group_scales * (width // group)


_AFFINE = (
    Format("affine4", BLOCK, 16, decoding.affine4, torch.uint8, torch.int32, group=128, group_scales=2),
    Format("affine8", BLOCK, 32, decoding.affine8, torch.uint8, torch.int32, group=128, group_scales=2),
)
FORMATS = {
    format.name: format
    for format in (
        Format("int8", BLOCK, 32, decoding.int8, torch.int8, torch.int16, quantizable=True),
        Format("int4", BLOCK, 16, decoding.int4, torch.uint8, torch.int16, quantizable=True),
        Format("mxfp4", BLOCK, 16, decoding.mxfp4, torch.uint8, torch.uint8),
        Format("nvfp4", BLOCK, 16, decoding.nvfp4, torch.uint8, torch.int16, row_scales=2),
        Format("fp8", BLOCK, 32, decoding.fp8, torch.uint8, torch.int32, quantizable=True, group=128),
        Format("nf4", BLOCK, 16, decoding.nf4, torch.uint8, torch.int32, group=64),
        *_AFFINE,
        *(format._replace(name=format.name + REORDERED) for format in _AFFINE),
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
        Format("iq1_s", SUPER_BLOCK, 50, decoding.iq1_s),
        Format("iq1_m", SUPER_BLOCK, 56, decoding.iq1_m),
        Format("iq2_xxs", SUPER_BLOCK, 66, decoding.iq2_xxs),
        Format("iq2_xs", SUPER_BLOCK, 74, decoding.iq2_xs),
        Format("iq2_s", SUPER_BLOCK, 82, decoding.iq2_s),
        Format("iq3_xxs", SUPER_BLOCK, 98, decoding.iq3_xxs),
        Format("iq3_s", SUPER_BLOCK, 110, decoding.iq3_s),
    )
}
GGUF = {name: format for name, format in FORMATS.items() if format.is_gguf}
QUANTIZABLE = tuple(name for name, format in FORMATS.items() if format.quantizable)
WIDENED = ("fp8", "nf4", *CODEBOOKS)  # no integer kernel reads these, so their inputs are never rounded to 8 bits
UNNAMED = ("int8", "int4", "mxfp4")  # the dtypes of their two tensors tell these apart


def named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"unknown packed format {name!r}: choose from {', '.join(FORMATS)}")
    return FORMATS[name]


def stored_as(code_dtype: torch.dtype | None, scale_dtype: torch.dtype | None) -> Format:
    """The format that a pair of tensors is in, where nothing names it."""
    for format in map(named, UNNAMED):
        if (format.code_dtype, format.scale_dtype) == (code_dtype, scale_dtype):
            return format
    raise TypeError(f"no packed format has {code_dtype} blocks and {scale_dtype} scales")


def quantizable(name: str) -> Format:
    """The format, if `quantize` makes it."""
    if name not in QUANTIZABLE:
        raise ValueError(f"unknown quantisation {name!r}: choose from {', '.join(QUANTIZABLE)}")
    return FORMATS[name]
