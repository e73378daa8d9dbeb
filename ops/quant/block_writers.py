"""Codes and scales, laid out as each packed format stores them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .grids import GRIDS
from .packed import Packed


class Blocks(NamedTuple):
    codes: Tensor  # int16 [out, blocks, weights]
    scales: Tensor  # [out, blocks, groups]
    offsets: Tensor
    scale_unit: Tensor  # [out, blocks, 1]
    offset_unit: Tensor


def write(format: str, codes: Tensor, scales: Tensor, offsets: Tensor, units: Tensor) -> Packed:
    """Codes are [out, in], scales and offsets [out, in / group], and units a pair of those."""
    count = codes.shape[1] // GRIDS[format].block
    codes, scales, offsets, *both = (part.unflatten(1, (count, -1)) for part in (codes, scales, offsets, *units))
    blocks = Blocks(codes.short(), scales, offsets, *(unit[..., :1] for unit in both))
    if format in ("int8", "int4"):
        stored = blocks.codes.char() if format == "int8" else _join((blocks.codes + 8).byte(), bits=4, apart=1)
        return Packed(stored.contiguous(), scales[..., 0].half().view(torch.int16))
    return Packed.from_gguf(torch.cat(_GGUF_FIELDS[format](blocks), dim=2).flatten(1), format)


def _join(values: Tensor, bits: int, apart: int) -> Tensor:
    """The low `bits` of each value. Those that share a byte lie `apart`, and the first takes the lowest bits."""
    fields = (values & 2**bits - 1).unflatten(-1, (-1, 8 // bits, apart)).unbind(-2)
    joined = fields[0]
    for index, field in enumerate(fields[1:], start=1):
        joined = joined | field << index * bits
    return joined.flatten(-2)


def _float16(values: Tensor) -> Tensor:
    return values.half().flatten().view(torch.uint8).view(*values.shape[:-1], 2)


def _five_bits(codes: Tensor) -> list[Tensor]:
    return [_join(codes >> 4, bits=1, apart=1), _join(codes, bits=4, apart=16)]


def _k_header(blocks: Blocks) -> list[Tensor]:
    """The two units, and then sixteen multiples of six bits in twelve bytes."""
    early_scales, late_scales = (blocks.scales / blocks.scale_unit).round().byte().chunk(2, dim=2)
    early_offsets, late_offsets = (-blocks.offsets / blocks.offset_unit).round().byte().chunk(2, dim=2)
    return [
        _float16(blocks.scale_unit),
        _float16(blocks.offset_unit),
        early_scales | late_scales >> 4 << 6,
        early_offsets | late_offsets >> 4 << 6,
        late_scales & 15 | late_offsets << 4,
    ]


def _q8_0(blocks: Blocks) -> list[Tensor]:
    return [_float16(blocks.scales), blocks.codes.char().view(torch.uint8)]


def _q4_0(blocks: Blocks) -> list[Tensor]:
    return [_float16(blocks.scales), _join((blocks.codes + 8).byte(), bits=4, apart=16)]


def _q5_0(blocks: Blocks) -> list[Tensor]:
    return [_float16(blocks.scales), *_five_bits((blocks.codes + 16).byte())]


def _q5_1(blocks: Blocks) -> list[Tensor]:
    return [_float16(blocks.scales), _float16(blocks.offsets), *_five_bits(blocks.codes.byte())]


def _q4_k(blocks: Blocks) -> list[Tensor]:
    return [*_k_header(blocks), _join(blocks.codes.byte(), bits=4, apart=32)]


def _q5_k(blocks: Blocks) -> list[Tensor]:
    codes = blocks.codes.byte()
    return [*_k_header(blocks), _join(codes >> 4, bits=1, apart=32), _join(codes, bits=4, apart=32)]


def _q6_k(blocks: Blocks) -> list[Tensor]:
    codes = (blocks.codes + 32).byte()
    multiples = (blocks.scales / blocks.scale_unit).round().char().view(torch.uint8)
    return [_join(codes, bits=4, apart=64), _join(codes >> 4, bits=2, apart=32), multiples, _float16(blocks.scale_unit)]


_GGUF_FIELDS: dict[str, Callable[[Blocks], list[Tensor]]] = {
    "q8_0": _q8_0,
    "q4_0": _q4_0,
    "q5_0": _q5_0,
    "q5_1": _q5_1,
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
}
