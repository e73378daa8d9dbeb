"""How a kernel reads a matrix, dense or packed, where it lies. ../../quant/formats.py describes the formats.

A row is read in chunks of 16 bytes: four words, which hold 32 codes of four bits or 16 of eight. Codes are decoded in
pairs that lie 16 bits apart, so that one instruction works on two bfloat16. A weight is code * scale + offset, and each
half of a chunk, 16 neighbouring inputs, has one scale and one offset.

Most formats keep their codes in the order of the inputs. GGUF's of four to six bits are split instead: a chunk's low
nibbles are one half, and its high nibbles are the half that lies `APART` inputs further. The kernels follow that order
when they read x, so nothing is repacked. They know a format only through `Stored` and the functions here.
"""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...quant import formats
from ...quant.packed import Matrix
from .common import INTERPRETED

# For each format with kernels: the inputs in a chunk, APART, and the bytes of a block that come before its codes.
FORMATS = {
    **dict.fromkeys(("int4", "mxfp4", "nvfp4", "affine4"), (32, 0, 0)),
    **dict.fromkeys(("int8", "fp8", "affine8"), (16, 0, 0)),
    "q8_0": (16, 0, 2),
    "q4_0": (32, 16, 2),
    "q4_k": (32, 32, 16),
    "q5_k": (32, 32, 48),
    "q6_k": (32, 64, 0),
}
_MOST_BYTES = 2**31  # of a packed matrix, whose indices have 32 bits


class Stored(NamedTuple):
    """A matrix as an argument of a kernel. The experts of a stack lie one below the other."""

    data: Tensor
    scales: Tensor | None
    FORMAT: Any  # this and those below are constexpr
    OUTPUTS: Any  # of one expert
    INPUTS: Any
    CHUNK: Any
    APART: Any = tl.constexpr(0)
    START: Any = tl.constexpr(0)
    GROUP: Any = tl.constexpr(0)  # the inputs of a block, or those that share an entry of `scales`
    BYTES: Any = tl.constexpr(0)  # of a block

    @property
    def variant(self) -> tuple[Any, ...]:
        return self.data.dtype, self.FORMAT.value, self.OUTPUTS.value, self.INPUTS.value, self.GROUP.value

    @property
    def order(self) -> tuple[int, int]:
        """Matrices that agree in this meet x in the same chunks."""
        return self.CHUNK.value, self.APART.value


def stored(matrix: Matrix) -> Stored | None:
    """None if no kernel can read it."""
    *_, outputs, inputs = matrix.shape
    if 0 in matrix.shape:
        return None
    if isinstance(matrix, Tensor):
        is_readable = matrix.is_contiguous() and inputs % 8 == 0
        return Stored(matrix, None, *_constants("dense", outputs, inputs, 8)) if is_readable else None
    if matrix.format not in FORMATS or matrix.transposed or matrix.nbytes >= _MOST_BYTES:
        return None
    if matrix.format == "nvfp4" and inputs % 64:  # each row's float32 must be aligned
        return None
    tensors = matrix.blocks, matrix.scales
    if not all(each is None or (each.is_contiguous() and each.data_ptr() % 16 == 0) for each in tensors):
        return None
    layout = *FORMATS[matrix.format], matrix.group, formats.FORMATS[matrix.format].block_bytes
    return Stored(*tensors, *_constants(matrix.format, outputs, inputs, *layout))


@functools.cache
def _constants(*values: Any) -> tuple[Any, ...]:
    return tuple(map(tl.constexpr, values))


# Loads. `live` is a mask, or None if everything is inside the row. What is not live is read as zeros.
# For one token a tile is R rows by C chunks, and each thread must have whole chunks. There the loads are FLAT, since
# Triton's versions differ in how they spread several axes over the threads.


@triton.jit
def _load(plane, at, live):
    return tl.load(plane + at) if live is None else tl.load(plane + at, live, 0)


@triton.jit
def singles(plane, at, live):
    """One entry from each of `at` [R, C], read by the thread that has the chunk."""
    if live is not None:
        live = live.broadcast_to(at.shape).reshape(at.numel, 1)
    return _load(plane, tl.max_contiguous(at.reshape(at.numel, 1), (1, 1)), live).reshape(at.shape)


@triton.jit
def _read(plane, at, live, FLAT: tl.constexpr):
    return singles(plane, at, live) if FLAT else _load(plane, at, live)


@triton.jit
def _neighbours(plane, at, live, COUNT: tl.constexpr, EVICTION: tl.constexpr):
    """A tuple of the four or eight entries from each of `at` [R, C] on, by one flat load."""
    R: tl.constexpr = at.shape[0]
    C: tl.constexpr = at.shape[1]
    flat = (at[:, :, None] + tl.arange(0, COUNT)).reshape(R * C * COUNT)
    flat = tl.max_contiguous(tl.multiple_of(flat, COUNT), COUNT)
    plane += flat[None, :] if COUNT == 8 else flat  # Triton would give loads of one shape the same count for a thread
    if live is None:
        values = tl.load(plane, eviction_policy=EVICTION)
    else:
        mask = tl.max_constancy(live[:, :, None].broadcast_to(R, C, COUNT).reshape(R * C * COUNT), COUNT)
        values = tl.load(plane, mask[None, :] if COUNT == 8 else mask, 0, eviction_policy=EVICTION)
    if COUNT == 4:
        return _four(values.reshape(R, C, 4))
    else:
        even, odd = values.reshape(R, C, 4, 2).split()
        a, c, e, g = _four(even)
        b, d, f, h = _four(odd)
        return a, b, c, d, e, f, g, h


@triton.jit
def _four(values):
    even, odd = values.reshape(values.shape[0], values.shape[1], 2, 2).split()
    a, c = even.split()
    b, d = odd.split()
    return a, b, c, d


@triton.jit
def _eight(plane, at, live, EVICTION: tl.constexpr):
    """Eight float32 take two loads, so that they too stay with one thread."""
    if plane.dtype.element_ty.primitive_bitwidth == 32:
        return _neighbours(plane, at, live, 4, EVICTION) + _neighbours(plane, at + 4, live, 4, EVICTION)
    else:
        return _neighbours(plane, at, live, 8, EVICTION)


# Words. A block of Q4_0, Q8_0 or Q6_K may begin in the middle of one, and then each of its words is cut from two that
# are aligned. The last of those may end two bytes after the matrix does, which stays inside any allocation.


@triton.jit
def _as(tensor, dtype: tl.constexpr):
    return tensor.to(tl.pointer_type(dtype))


@triton.jit
def _locate(w, n, i, START: tl.constexpr, WORDS: tl.constexpr):
    """Word i of the rows n, in a field of WORDS from byte START of each block: its index, and 1 if it is cut."""
    BLOCKS: tl.constexpr = w.INPUTS // w.GROUP
    if w.scales is not None:
        return n * (w.INPUTS * 4 // w.CHUNK) + i, 0
    elif w.BYTES % 4 == 0:
        return (n * BLOCKS + i // WORDS) * (w.BYTES // 4) + (START // 4 + i % WORDS), 0
    else:
        half = (n * BLOCKS + i // WORDS) * (w.BYTES // 2) + START // 2
        return (half >> 1) + i % WORDS, half & 1


@triton.jit
def _cut(low, high, odd):
    both_words = high.to(tl.int64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.int64)
    return (both_words >> 16 * odd).to(tl.int32)


@triton.jit
def _word(w, n, i, live, START: tl.constexpr, WORDS: tl.constexpr):
    at, odd = _locate(w, n, i, START, WORDS)
    word = _load(_as(w.data, tl.int32), at, live)
    return _cut(word, _load(_as(w.data, tl.int32), at + odd, live), odd) if w.BYTES % 4 else word


@triton.jit
def _four_words(w, n, i, live, START: tl.constexpr, WORDS: tl.constexpr, FLAT: tl.constexpr):
    """From word i on, which is a multiple of four. Aligned ones are always read flat."""
    plane = _as(w.data, tl.int32)
    at, odd = _locate(w, n, i, START, WORDS)
    if w.BYTES % 4 == 0:
        return _neighbours(plane, at, live, 4, "")
    else:
        a, b = _read(plane, at, live, FLAT), _read(plane, at + 1, live, FLAT)
        c, d = _read(plane, at + 2, live, FLAT), _read(plane, at + 3, live, FLAT)
        return _cut(a, b, odd), _cut(b, c, odd), _cut(c, d, odd), _cut(d, _read(plane, at + 3 + odd, live, FLAT), odd)


@triton.jit
def _field(w, byte, live, FLAT: tl.constexpr):
    """A word whose lowest bits are one or two bytes of `data`. Loads of less than a word would not be pipelined."""
    return _read(_as(w.data, tl.int32), byte >> 2, live, FLAT) >> 8 * (byte & 3)


@triton.jit
def _high_bits(w, chunk):
    """For Q5_K and Q6_K: the first of a chunk's four words of high bits, and the shift that brings its own down."""
    if w.FORMAT == "q5_k":
        return chunk // 8 * 8 + chunk % 2 * 4, chunk % 8 // 2 * 2
    else:
        return chunk // 4 * 8 + chunk % 2 * 4, chunk % 4 // 2 * 2


@triton.jit
def words_of(w, n, i, live):
    """Word i of the codes of the rows n, and its high bits or a zero."""
    word = _word(w, n, i, live, w.START, w.GROUP * 4 // w.CHUNK)
    if w.FORMAT == "q5_k" or w.FORMAT == "q6_k":
        first, shift = _high_bits(w, i // 4)
        IS_Q5: tl.constexpr = w.FORMAT == "q5_k"
        return word, _word(w, n, first + i % 4, live, 16 if IS_Q5 else 128, 8 if IS_Q5 else 16) >> shift
    else:
        return word, 0


@triton.jit
def chunk_words(w, n, chunk, live, FLAT: tl.constexpr):
    """`words_of` for all four of each chunk, as two tuples."""
    words = _four_words(w, n, 4 * chunk, live, w.START, w.GROUP * 4 // w.CHUNK, FLAT)
    if w.FORMAT == "q5_k" or w.FORMAT == "q6_k":
        first, shift = _high_bits(w, chunk)
        IS_Q5: tl.constexpr = w.FORMAT == "q5_k"
        a, b, c, d = _four_words(w, n, first, live, 16 if IS_Q5 else 128, 8 if IS_Q5 else 16, FLAT)
        return words, (a >> shift, b >> shift, c >> shift, d >> shift)
    else:
        return words, words  # which `codes` does not read


@triton.jit
def first_input(w, chunk):
    if w.APART:
        BESIDE: tl.constexpr = w.APART // 16  # chunks whose first halves are neighbours
        return chunk // BESIDE * (32 * BESIDE) + chunk % BESIDE * 16
    else:
        return chunk * w.CHUNK


# Pairs of bfloat16, each held in an int32


@triton.jit
def both(HALF: tl.constexpr):
    """The same 16 bits in each half."""
    return tl.full((), (HALF * 0x10001 + 2**31) % 2**32 - 2**31, tl.int32)


@triton.jit
def sides(pair):
    """As two float32."""
    return (pair << 16).to(tl.float32, bitcast=True), (pair & -65536).to(tl.float32, bitcast=True)


@triton.jit
def paired(first, second):
    """From two float32, rounded."""
    if INTERPRETED:
        a, b = first.to(tl.int32, bitcast=True), second.to(tl.int32, bitcast=True)
        return (a + 0x7FFF + (a >> 16 & 1)) >> 16 & 65535 | (b + 0x7FFF + (b >> 16 & 1)) & -65536
    else:
        return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [first, second], tl.int32, True, 1)


@triton.jit
def fma(a, b, c):
    """a * b + c. both(0x3F80) is one, and both(0x8000) is the zero that changes nothing."""
    if INTERPRETED:
        a, b, c = sides(a), sides(b), sides(c)
        return paired(a[0] * b[0] + c[0], a[1] * b[1] + c[1])
    else:
        return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def _merged(a, mask, b):
    """a & mask | b, in one instruction even where two of them are constants."""
    if INTERPRETED:
        return a & mask | b
    else:
        return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [a, mask, b], tl.int32, True, 1)


# The formats


@triton.jit
def codes(w, word, high, J: tl.constexpr):
    """Code J of each side of a word, as a pair: exact, and centred on zero."""
    if w.FORMAT == "fp8":  # sign, exponent and mantissa, put in a bfloat16's places, are 2 ** -120 of the value
        word <<= 8 - 8 * J
        return fma(_merged(word >> 4, both(0x07F0), word & both(0x8000)), both(0x7B80), both(0x8000))
    elif w.FORMAT == "mxfp4" or w.FORMAT == "nvfp4":  # likewise 2 ** -126; one product makes both shifts
        nibbles = word >> J // 2 * 8 & both(15 << J % 2 * 4)
        return fma(nibbles * (0x1040 >> J % 2 * 4) & both(0x81C0), both(0x7E80), both(0x8000))
    elif w.CHUNK == 16:  # 0x4300 is 128, whose last seven bits count in ones; the sign bit turns -128 into -256
        word = (word ^ both(0x8080) if w.FORMAT == "affine8" else word) >> 8 * J
        return fma(_merged(word, both(0x7F), both(0x4300)), both(0x3F80), _merged(word, both(0x80), both(0xC300)))
    else:  # (128 + code) - (128 + 8, 16 or 32)
        EXTRA: tl.constexpr = 2 if w.FORMAT == "q6_k" else 1 if w.FORMAT == "q5_k" else 0
        pair = _merged(word >> 4 * J, both(15), both(0x4300))
        if EXTRA:
            AT: tl.constexpr = 4 * J if EXTRA == 2 else J // 2 * 8 + J % 2
            pair = _merged(high >> AT - 4 if AT >= 4 else high << 4 - AT, both((16 << EXTRA) - 16), pair)
        return fma(pair, both(0x3F80), both(0xC300 + (8 << EXTRA)))


@triton.jit
def each_pair(w, words, high):
    """A word's two or four pairs, along more axes."""
    a, b = codes(w, words, high, 0), codes(w, words, high, 1)
    if w.CHUNK == 16:
        return tl.join(a, b)
    else:
        return tl.join(tl.join(a, codes(w, words, high, 2)), tl.join(b, codes(w, words, high, 3)))


@triton.jit
def factors(w, n, chunk, live, FLAT: tl.constexpr):
    """The scales of each chunk's two halves, and then their offsets. A format that has none gets scalar zeros."""
    zero = 0.0
    group = n * (w.INPUTS // w.GROUP) + chunk // (w.GROUP // w.CHUNK)
    if w.FORMAT == "q4_k" or w.FORMAT == "q5_k":
        return _k_factors(w, group * (w.BYTES // 4), chunk % 8 // 2, live, FLAT)
    elif w.FORMAT == "q6_k":  # sixteen int8, and a float16
        d = _float16(_field(w, group * w.BYTES + 208, live, FLAT))
        small = group * w.BYTES + 192 + chunk % 8 // 4 * 8 + chunk % 4
        first, last = _field(w, small, live, FLAT), _field(w, small + 4, live, FLAT)
        return d * first.to(tl.int8).to(tl.float32), d * last.to(tl.int8).to(tl.float32), zero, zero
    elif w.FORMAT == "nvfp4":  # each row's float32, and then two positive E4M3 for each chunk
        row = n * (w.INPUTS // 64 + 1) + 0 * chunk
        factor = 256 * _read(_as(w.scales, tl.float32), row, live, FLAT)
        small = _read(_as(w.scales, tl.int32), row + 1 + chunk // 2, live, FLAT) >> chunk % 2 * 16
        return factor * _float16((small & 127) << 7), factor * _float16((small & 0x7F00) >> 1), zero, zero
    elif w.FORMAT == "affine4" or w.FORMAT == "affine8":
        scale_and_min = _read(_as(w.scales, tl.int64), group, live, FLAT)
        scale = scale_and_min.to(tl.int32).to(tl.float32, bitcast=True)
        offset = (scale_and_min >> 32).to(tl.int32).to(tl.float32, bitcast=True) + scale * (8 if w.CHUNK == 32 else 128)
        return scale, scale, offset, offset
    else:
        if w.FORMAT == "fp8":
            scale = _read(_as(w.scales, tl.float32), group, live, FLAT)
        elif w.FORMAT == "mxfp4":
            exponent = _read(w.scales, group, live, FLAT).to(tl.int32)
            scale = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
        elif w.scales is None:
            scale = _float16(_field(w, group * w.BYTES, live, FLAT))
        else:
            scale = _float16(_read(w.scales, group, live, FLAT))
        return scale, scale, zero, zero


@triton.jit
def _k_factors(w, header, quarter, live, FLAT: tl.constexpr):
    """Two float16, and eight scales and eight minimums of six bits. Each quarter of a block has two of each."""
    plane = _as(w.data, tl.int32)
    if FLAT:
        floats, scales, mins, rest = _neighbours(plane, header, live, 4, "")
    else:
        floats, scales = _load(plane, header, live), _load(plane, header + 1, live)
        mins, rest = _load(plane, header + 2, live), _load(plane, header + 3, live)
    shift = quarter % 2 * 16
    scales = tl.where(quarter < 2, scales & 0x3F3F3F3F, rest & 0x0F0F0F0F | scales >> 2 & 0x30303030) >> shift
    mins = tl.where(quarter < 2, mins & 0x3F3F3F3F, rest >> 4 & 0x0F0F0F0F | mins >> 2 & 0x30303030) >> shift
    d, m = _float16(floats), _float16(floats >> 16)
    first, last = d * (scales & 255).to(tl.float32), d * (scales >> 8 & 255).to(tl.float32)
    CENTRE: tl.constexpr = 8 if w.FORMAT == "q4_k" else 16
    first_min, last_min = m * (mins & 255).to(tl.float32), m * (mins >> 8 & 255).to(tl.float32)
    return first, last, CENTRE * first - first_min, CENTRE * last - last_min


@triton.jit
def _float16(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


# One token. A thread takes a chunk from each of R rows, so that it converts its part of x only once.


@triton.jit
def fetch_weights(w, n, chunk, live):
    """Those chunks [1, C] of the rows n, for `chunk_sums`."""
    if w.FORMAT == "dense":
        return _eight(w.data, n.to(tl.int64) * w.INPUTS + 8 * chunk, live, "evict_first")
    else:
        words, highs = chunk_words(w, n, chunk, live, True)
        return words + highs + factors(w, n, chunk, live, True)


@triton.jit
def fetch_inputs(x, w, chunk, live):
    """The entries of a vector that those chunks of w meet: a tuple of w.CHUNK tensors [1, C]."""
    start = first_input(w, chunk)
    values = ()
    for i in tl.static_range(0, w.CHUNK, 8):
        values += _eight(x, start + (i // 16 * w.APART + i % 16 if w.APART else i), live, "")
    return values


@triton.jit
def chunk_sums(weights, inputs, w):
    """[R, C]: the products of each chunk with its float32 inputs."""
    total = 0.0
    if w.FORMAT == "dense":
        for i in tl.static_range(8):
            total = total + weights[i].to(tl.float32) * inputs[i]
    else:
        values = ()
        for word in tl.static_range(4):
            for j in tl.static_range(w.CHUNK // 8):
                values += sides(codes(w, weights[word], weights[4 + word], j))
        for half in tl.static_range(w.CHUNK // 16):
            part, x_sum = 0.0, 0.0
            for i in tl.static_range(16 * half, 16 * half + 16):
                part = part + inputs[i] * values[_decoded_as(i, w.CHUNK, w.APART)]
                x_sum = x_sum + inputs[i]
            total = total + part * weights[8 + half]
            if len(weights[10].shape):
                total += weights[10 + half] * x_sum
    return total


@triton.constexpr_function
def _decoded_as(i, chunk, apart):
    """The place of a chunk's input i among its values, which are decoded word by word, pair by pair, side by side."""
    pairs = chunk // 8
    if apart:
        word, byte = divmod(i % 16, 4)
        pair, side = byte % 2 * 2 + i // 16, byte // 2
    else:
        word, code = divmod(i, 2 * pairs)
        side, pair = divmod(code, pairs)
    return (word * pairs + pair) * 2 + side
