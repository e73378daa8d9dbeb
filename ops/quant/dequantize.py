"""Each packed format's bytes as codes and float32 scales, in torch. formats.py lists the formats.

Most codes stay one byte each until `Decoded.values` writes the result, so that unpacking moves little memory.
"""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from .tables import look_up

# What the sixteen codes stand for. E2M1's values are doubled, which makes them whole numbers.
_E2M1 = struct.pack("16b", 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_IQ4 = struct.pack("16b", -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1_WORDS = struct.unpack("4i", _E2M1)
_IQ4_WORDS = struct.unpack("4i", _IQ4)
_E4M3_UNIT = 256


class Decoded(NamedTuple):
    """codes * scales + mins, broadcast. Flattened, the axes after a row's run along its inputs."""

    codes: Tensor
    scales: Tensor
    mins: Tensor | None = None

    def values(self, dtype: torch.dtype) -> Tensor:
        """Computed in float32, and rounded once as it is written."""
        out = self.codes.new_empty(self.codes.shape, dtype=dtype)
        if self.mins is None:
            return torch.mul(self.codes, self.scales, out=out)
        return torch.addcmul(self.mins, self.codes, self.scales, out=out)


# The formats whose scales lie apart


def int8(blocks: Tensor, scales: Tensor) -> Decoded:
    return Decoded(blocks, scales.view(torch.float16).float()[..., None])


def int4(blocks: Tensor, scales: Tensor) -> Decoded:
    return int8(_less(_nibbles(blocks), 8), scales)


def mxfp4(blocks: Tensor, scales: Tensor) -> Decoded:
    return Decoded(_look_up(_E2M1_WORDS, blocks), _half_powers(scales)[..., None, None])


def nvfp4(blocks: Tensor, scales: Tensor) -> Decoded:
    factor = _typed(scales[..., :2], torch.float32)
    small = _e4m3(_typed(scales[..., 2:], torch.uint8)).float() * (_E4M3_UNIT / 2)
    return _in_parts(_look_up(_E2M1_WORDS, blocks).flatten(-3), small * factor)


def fp8(blocks: Tensor, scales: Tensor) -> Decoded:
    return _in_parts(_e4m3(blocks).flatten(-2), scales.view(torch.float32) * _E4M3_UNIT)


def nf4(blocks: Tensor, scales: Tensor) -> Decoded:
    return _in_parts(look_up("nf4", blocks).flatten(-3), scales.view(torch.float32))


def affine4(blocks: Tensor, scales: Tensor) -> Decoded:
    return affine8(_nibbles(blocks), scales)


def affine8(blocks: Tensor, scales: Tensor) -> Decoded:
    pairs = scales.view(torch.float32)
    return _in_parts(blocks.flatten(-2), pairs[..., 0::2], pairs[..., 1::2])


# GGUF's blocks of 32. `d` is a float16 scale and `m` a float16 minimum.


def q8_0(blocks: Tensor) -> Decoded:
    d, codes = blocks.split((2, 32), dim=-1)
    return Decoded(codes.view(torch.int8), _float16(d))


def q4_0(blocks: Tensor) -> Decoded:
    d, codes = blocks.split((2, 16), dim=-1)
    return Decoded(_less(_fields(codes, 4, 16), 8), _float16(d))


def q4_1(blocks: Tensor) -> Decoded:
    d, m, codes = blocks.split((2, 2, 16), dim=-1)
    return Decoded(_fields(codes, 4, 16), _float16(d), _float16(m))


def q5_0(blocks: Tensor) -> Decoded:
    d, high, low = blocks.split((2, 4, 16), dim=-1)
    codes = _fields(low, 4, 16).add_(_fields(high, 1, 1), alpha=16)
    return Decoded(_less(codes, 16), _float16(d))


def q5_1(blocks: Tensor) -> Decoded:
    d, m, high, low = blocks.split((2, 2, 4, 16), dim=-1)
    codes = _fields(low, 4, 16).add_(_fields(high, 1, 1), alpha=16)
    return Decoded(codes, _float16(d), _float16(m))


def iq4_nl(blocks: Tensor) -> Decoded:
    d, codes = blocks.split((2, 16), dim=-1)
    return Decoded(_look_up(_IQ4_WORDS, codes).mT, _float16(d)[..., None])


def mxfp4_gguf(blocks: Tensor) -> Decoded:
    exponent, codes = blocks.split((1, 16), dim=-1)
    return Decoded(_look_up(_E2M1_WORDS, codes).mT, _half_powers(exponent)[..., None])


# GGUF's blocks of 256. Each part of 16 or 32 has a small whole-number scale, which multiplies `d`, and may have a small
# minimum, which multiplies `-m`.


def q2_k(blocks: Tensor) -> Decoded:
    small, codes, d, m = blocks.split((16, 64, 2, 2), dim=-1)
    return _in_parts(_fields(codes, 2, 32), _float16(d) * (small & 15), -_float16(m) * (small >> 4))


def q3_k(blocks: Tensor) -> Decoded:
    high, low, small_low, small_high, d = blocks.split((32, 64, 8, 4, 2), dim=-1)
    codes = _fields(low, 2, 32).add_(_fields(high, 1, 32), alpha=4)
    small = _fields(small_low, 4, 8).add_(_fields(small_high, 2, 4), alpha=16)
    return _in_parts(_less(codes, 4), _float16(d) * _less(small, 32))


def q4_k(blocks: Tensor) -> Decoded:
    header, codes = blocks.split((16, 128), dim=-1)
    return _in_parts(_fields(codes, 4, 32), *_scales_and_mins(header))


def q5_k(blocks: Tensor) -> Decoded:
    header, high, low = blocks.split((16, 32, 128), dim=-1)
    codes = _fields(low, 4, 32).add_(_fields(high, 1, 32), alpha=16)
    return _in_parts(codes, *_scales_and_mins(header))


def q6_k(blocks: Tensor) -> Decoded:
    low, high, small, d = blocks.split((128, 64, 16, 2), dim=-1)
    codes = _fields(low, 4, 64).add_(_fields(high, 2, 32), alpha=16)
    return _in_parts(_less(codes, 32), _float16(d) * small.view(torch.int8))


def iq4_xs(blocks: Tensor) -> Decoded:
    d, small_high, small_low, codes = blocks.split((2, 2, 4, 128), dim=-1)
    small = _fields(small_low, 4, 1).add_(_fields(small_high, 2, 1), alpha=16)
    scales = _float16(d) * _less(small, 32)
    return Decoded(_look_up(_IQ4_WORDS, codes.unflatten(-1, (8, 16))).mT, scales[..., None, None])


# GGUF's blocks of 256 whose codes are entries of a codebook. A part's scale is an odd multiple of a fraction of `d`.


def iq1_s(blocks: Tensor) -> Decoded:
    d, low, words = blocks.split((2, 32, 16), dim=-1)
    words = _typed(words, torch.int16)[..., None]  # four times three high bits, a scale, and the sign of the eighth
    high = _cut(words, 3, 4) | words >> 12 & 8
    codes = look_up("iq1_s", low + 256 * high.flatten(-2))
    return _odd_multiples(codes, words[..., 0] >> 12 & 7, _float16(d) / 8)


def iq1_m(blocks: Tensor) -> Decoded:
    low, high, words = blocks.split((32, 16, 8), dim=-1)
    tops = words[..., 1::2] >> 4  # each word has four scales, and then a quarter of `d`
    d = tops[..., 0::2] | tops[..., 1::2] << 4
    small = _cut(_typed(words, torch.int16)[..., None], 3, 4).flatten(-2)
    return _odd_multiples(look_up("iq1_m", low + 256 * _nibbles(high).int()), small, _float16(d) / 8)


def iq2_xxs(blocks: Tensor) -> Decoded:
    d, parts = blocks.split((2, 64), dim=-1)
    indices, words = parts.unflatten(-1, (8, 8)).chunk(2, dim=-1)
    return _signed_by_words(look_up("iq2_xxs", indices).flatten(-3), words, _float16(d) / 8)


def iq2_xs(blocks: Tensor) -> Decoded:
    d, words, small = blocks.split((2, 64, 8), dim=-1)
    words = _typed(words, torch.int16)
    codes = look_up("iq2_xs", words & 511).mul_(look_up("seven_signs", words >> 9 & 127))
    return _odd_multiples(codes, _nibbles(small), _float16(d) / 8)


def iq2_s(blocks: Tensor) -> Decoded:
    d, low, signs, high, small = blocks.split((2, 32, 32, 8, 8), dim=-1)
    codes = look_up("iq2_s", _fields(high, 2, 1).int().mul_(256).add_(low)).mul_(look_up("signs", signs))
    return _odd_multiples(codes, _nibbles(small), _float16(d) / 8)


def iq3_xxs(blocks: Tensor) -> Decoded:
    d, indices, words = blocks.split((2, 64, 32), dim=-1)
    return _signed_by_words(look_up("iq3_xxs", indices).flatten(-2), words.unflatten(-1, (8, 4)), _float16(d) / 4)


def iq3_s(blocks: Tensor) -> Decoded:
    d, low, high, signs, small = blocks.split((2, 64, 8, 32, 4), dim=-1)
    entries = look_up("iq3_s", _fields(high, 1, 1).short().mul_(256).add_(low))
    codes = entries.view(*signs.shape, 8).mul_(look_up("signs", signs))
    return _odd_multiples(codes, _nibbles(small), _float16(d))


def _signed_by_words(entries: Tensor, words: Tensor, unit: Tensor) -> Decoded:
    """Each 32 weights have a word of four bytes: four times seven signs, and a scale."""
    signs = look_up("seven_signs", _cut(_typed(words, torch.int32), 7, 4).flatten(-2))
    return _odd_multiples(signs.mul_(entries.view_as(signs)), words[..., 3] >> 4, unit)


def _odd_multiples(codes: Tensor, small: Tensor, unit: Tensor) -> Decoded:
    return _in_parts(codes.flatten(-2), unit * (2 * small + 1))


def _cut(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` numbers of `bits` bits in each of `words` [..., 1]."""
    shifts = torch.arange(0, count * bits, bits, dtype=words.dtype, device=words.device)
    return (words >> shifts).bitwise_and_(2**bits - 1)


def _scales_and_mins(header: Tensor) -> tuple[Tensor, Tensor]:
    """Eight of each, in six bits. The last four have their low bits in `rest`, and their top two in the first four."""
    d, m, first, rest = header.split((2, 2, 8, 4), dim=-1)
    last = _fields(rest, 4, 4).add_(first >> 6, alpha=16)
    scales, mins = torch.cat([part.unflatten(-1, (2, 4)) for part in (first & 63, last)], dim=-1).unbind(-2)
    return _float16(d) * scales, -_float16(m) * mins


def _in_parts(codes: Tensor, scales: Tensor, mins: Tensor | None = None) -> Decoded:
    parts = codes.unflatten(-1, (scales.shape[-1], codes.shape[-1] // max(scales.shape[-1], 1)))
    return Decoded(parts, scales[..., None], None if mins is None else mins[..., None])


def _fields(data: Tensor, bits: int, width: int) -> Tensor:
    """Numbers of `bits` bits. Each run of `width` bytes gives those in its lowest bits first, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    runs = data.unflatten(-1, (data.shape[-1] // width, 1, width))
    return (runs >> shifts[:, None]).bitwise_and_(2**bits - 1).flatten(-3)


def _nibbles(data: Tensor) -> Tensor:
    return torch.stack((data & 15, data >> 4), dim=-1).flatten(-2)


def _e4m3(data: Tensor) -> Tensor:
    """The values over _E4M3_UNIT, by putting their bits in a float16's places. Not every device has torch's float8."""
    return data.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.float16)


def _less(codes: Tensor, bias: int) -> Tensor:
    return codes.view(torch.int8).sub_(bias)


def _look_up(table_words: tuple[int, ...], data: Tensor) -> Tensor:
    """int8 [..., 2]: what each byte's low nibble and its high one stand for."""
    # Filled in on the device: a copy from the host would wait for it, and could not be captured in a graph.
    table = torch.cat([data.new_full((1,), word, dtype=torch.int32) for word in table_words]).view(torch.int8)
    pairs = torch.stack((table.expand(16, 16), table[:, None].expand(16, 16)), dim=-1).view(torch.int16)
    indices = data.to(torch.int32, memory_format=torch.contiguous_format).flatten()
    return pairs.flatten().index_select(0, indices).view(torch.int8).view(*data.shape, 2)


def _float16(pair: Tensor) -> Tensor:
    return _typed(pair, torch.float16).float()


def _typed(data: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes, which may lie at an odd address."""
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def _half_powers(exponents: Tensor) -> Tensor:
    """2 ** (exponent - 127) / 2."""
    return (exponents.int() << 23).clamp_(min=1 << 22).view(torch.float32) / 2  # 2 ** -127 is subnormal
