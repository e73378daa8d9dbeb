"""Packed matrices and more than one token. A few tokens get a kernel. For many, the matrix is unpacked for cuBLAS."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...quant.packed import Packed
from .common import INTERPRETED, block, capability, dot, get, launch, launch_dependent, put, wait_for_inputs
from .matmul import tile_of_group
from .stored import (
    Stored,
    both,
    chunk_words,
    codes,
    each_pair,
    factors,
    first_input,
    fma,
    paired,
    sides,
    stored,
    words_of,
)

MOST_ROWS = 64  # of x for each matrix, in `few_tokens`
_MOST_SPLITS = tl.constexpr(8)
_MULTIPROCESSORS = 132  # of an H100. On a smaller card, the inputs are split a little more than they need be.
# The compiler passes these formats' decoded weights through shared memory, as it does every format's on other cards.
_THROUGH_SHARED_MEMORY = "q4_0", "q8_0", "q5_k", "q6_k"


# A few tokens. The weights are the left factor of tl.dot, so they go from `codes` to the tensor core in registers.
# There, four threads share a row. Each takes 32 of every 128 inputs, and x is put in the same order.


@triton.jit
def _words(w, n, start, K: tl.constexpr):
    """Those of K inputs, and their high bits. Words that are not aligned take the fewest loads by whole chunks."""
    EACH: tl.constexpr = w.CHUNK if w.BYTES % 4 else w.CHUNK // 4
    i = start // EACH + tl.arange(0, K // EACH)[None, :]
    live = i < w.INPUTS // EACH if w.INPUTS % K else None
    if w.BYTES % 4:
        words, high = chunk_words(w, n, i, live, False)
        return _in_a_row(words), _in_a_row(high)
    else:
        return words_of(w, n, i, live)


@triton.jit
def _in_a_row(four):
    a, b, c, d = four
    return tl.join(tl.join(a, c), tl.join(b, d)).reshape(a.shape[0], 4 * a.shape[1])


@triton.jit
def _weights(w, n, start, K: tl.constexpr, dtype: tl.constexpr):
    """[R, K] of the rows n, in the order of `_reordered`. For bfloat16 the scales are rounded, and then the weights."""
    R: tl.constexpr = n.numel
    G: tl.constexpr = K // 32
    words, high = _words(w, n, start, K)
    group = start // 32 + tl.arange(0, G)[None, :]
    live = group < w.INPUTS // 32 if w.INPUTS % K else None
    first, last, first_offset, last_offset = factors(w, n, group * (32 // w.CHUNK), live, False)
    pairs = each_pair(w, words, high)
    pairs = pairs.reshape(R, G, 8, 2) if w.APART else pairs.reshape(R, G, 2, 8)
    if dtype == tl.bfloat16:
        offsets = both(0x8000)
        if len(first_offset.shape):
            offsets = _by_half(w, paired(first_offset, first_offset), paired(last_offset, last_offset))
        pairs = _by_lane(fma(pairs, _by_half(w, paired(first, first), paired(last, last)), offsets))
        if INTERPRETED:
            a, b = sides(pairs)
        else:
            a, b = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.bfloat16,) * 2, True, 1)
    else:
        a, b = sides(pairs)
        scales = _by_half(w, first, last)
        offsets = _by_half(w, first_offset, last_offset) if len(first_offset.shape) else 0.0
        a, b = _by_lane((a * scales + offsets).to(dtype)), _by_lane((b * scales + offsets).to(dtype))
    return tl.join(a, b).reshape(R, K)


@triton.jit
def _by_half(w, first, last):
    """From [R, G] for each half, to a tensor that broadcasts over a group's pairs."""
    if w.APART:
        return tl.join(first, last)[:, :, None, :]
    elif w.FORMAT == "nvfp4":
        return tl.join(first, last)[:, :, :, None]
    else:
        return first[:, :, None, None]


@triton.jit
def _by_lane(pairs):
    return pairs.reshape(pairs.shape[0], pairs.shape[1] // 4, 4, 16).permute(0, 1, 3, 2)


@triton.jit
def _reordered(x, w):
    """Every 128 inputs, in the order (word, pair, group, side)."""
    if w.APART:  # from (outer group, half, inner group, word, side, byte). A pair is a byte's nibble for one half.
        INNER: tl.constexpr = w.APART // 16
        return x.reshape(x.numel // 128, 4 // INNER, 2, INNER, 4, 2, 2).permute(0, 4, 6, 2, 1, 3, 5).reshape(x.shape)
    else:  # from (group, word, side, pair)
        return x.reshape(x.numel // 128, 4, 128 // w.CHUNK, 2, w.CHUNK // 8).permute(0, 2, 4, 1, 3).reshape(x.shape)


@triton.jit
def _finished(total):
    """Makes each step wait for its tl.dot. Otherwise, Triton 3.6 reuses registers that the tensor core still reads."""
    return total if INTERPRETED else tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, False, 1)


@triton.jit
def _put_result(y, total, inside, bias, rows, scale, ADD: tl.constexpr):
    total *= scale
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)
    if ADD:
        total += get(y, inside)
    put(y, total, inside)


@triton.jit(do_not_specialize=["count", "steps"])
def few_kernel(
    x, w, bias, y, parts, offsets, count, steps, experts, scale, ADD: tl.constexpr, EXPERTS: tl.constexpr,
    T: tl.constexpr, R: tl.constexpr, K: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """With `parts`, the programs along the last axis each take so many `steps` of the inputs, and leave their sums."""
    wait_for_inputs(PDL)
    n = tl.program_id(0) * R + tl.arange(0, R)[:, None]
    rows = tl.minimum(n, w.OUTPUTS - 1) if w.OUTPUTS % R else n
    if offsets is None:
        t = tl.arange(0, T)
        stop = count
    else:
        expert, first, stop = tile_of_group(offsets, tl.program_id(1), experts, T, EXPERTS)
        if first >= stop:
            return
        rows += expert.to(tl.int32) * w.OUTPUTS
        t = first + tl.arange(0, T)
    split = tl.program_id(2)
    total = tl.zeros((R, T), tl.float32)
    for step in tl.range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(w.INPUTS, K)), num_stages=STAGES):
        weights = _weights(w, rows, step * K, K, x.dtype.element_ty)
        k = step * K + tl.arange(0, K)
        live = (t[:, None] < stop) & (k < w.INPUTS) if w.INPUTS % K else t[:, None] < stop
        inputs = _reordered(tl.load(x + t[:, None] * w.INPUTS + k, live, 0.0), w)
        total = _finished(dot(weights, inputs.T, total, x.dtype.element_ty))
    inside = (t < stop) & (n < w.OUTPUTS)
    if parts is None:
        _put_result(y + t * w.OUTPUTS + n, total, inside, bias, rows, scale, ADD)
    else:
        tl.store(parts + (split * count + t) * w.OUTPUTS + n, total, inside)


@triton.jit(do_not_specialize=["count", "splits"])
def add_parts(parts, bias, y, count, splits, scale, OUTPUTS: tl.constexpr, ADD: tl.constexpr, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    size = count * OUTPUTS
    total = tl.zeros((512,), tl.float32)
    for split in tl.static_range(_MOST_SPLITS):
        total += tl.load(parts + split * size + i, i < tl.where(split < splits, size, 0), 0.0)
    _put_result(y + i, total, i < size, bias, i % OUTPUTS, scale, ADD)


class Tile(NamedTuple):
    tokens: int
    rows: int
    inputs: int
    warps: int
    stages: int
    programs: int  # that the card holds at once; the inputs are split until there are about so many


def tile(x: Tensor, w: Stored, experts: int) -> Tile:
    count = cdiv(len(x), experts)
    is_small = w.order == (32, 0)  # one more program then fits in a multiprocessor
    if capability(x.device) != (9, 0) or w.FORMAT.value in _THROUGH_SHARED_MEMORY:
        return Tile(block(count), 64, 128, 4, 3, _MULTIPROCESSORS * 2)
    if count > 32:
        return Tile(64, 128, 128, 8, 4, _MULTIPROCESSORS * (1 + is_small))
    return Tile(block(count), 64, 256, 4, 4 if count <= 16 else 3, _MULTIPROCESSORS * (2 + is_small))


def few_tokens(
    x: Tensor, matrix: Packed, offsets: Tensor | None, bias: Tensor | None, scale: float, into: Tensor | None
) -> Tensor:
    """`Backend.matmul` for 16-bit x, and a contiguous `into`."""
    w = _stored(matrix)
    count = len(x)
    outputs, inputs = matrix.shape[-2:]
    experts = 1 if offsets is None else matrix.shape[0]
    shape = tile(x, w, experts)
    columns = cdiv(outputs, shape.rows)
    tiles = 1 if offsets is None else min(count, count // shape.tokens + experts)
    all_steps = cdiv(inputs, shape.inputs)
    most_splits = min(max(shape.programs // columns, 1), _MOST_SPLITS.value) if offsets is None else 1
    steps = cdiv(all_steps, most_splits)
    splits = cdiv(all_steps, steps)

    y = x.new_empty(count, outputs) if into is None else into
    parts = x.new_empty(splits, count, outputs, dtype=torch.float32) if splits > 1 else None
    bias = None if bias is None else bias.contiguous()
    adds = into is not None
    launch_dependent(
        few_kernel, (columns, tiles, splits), x.contiguous(), w, bias, y, parts, offsets, count, steps, experts,
        float(scale), adds, block(experts), tl.constexpr(shape.tokens), tl.constexpr(shape.rows),
        tl.constexpr(shape.inputs), shape.stages, num_warps=shape.warps, num_stages=1,
    )  # fmt: skip
    if parts is not None:
        launch_dependent(add_parts, (cdiv(y.numel(), 512),), parts, bias, y, count, splits, float(scale), outputs, adds)
    return y


# Many tokens, in both directions, and the rows of an embedding


@triton.jit(do_not_specialize=["size"])
def unpack_kernel(out, w, ids, size, WORDS: tl.constexpr):
    CODES: tl.constexpr = w.CHUNK // 4
    at = tl.max_contiguous(tl.program_id(0) * WORDS + tl.arange(0, WORDS), 1)  # a thread takes one word at a time
    live = at < size
    row, i = at // (w.INPUTS // CODES), at % (w.INPUTS // CODES)
    n = row if ids is None else tl.load(ids + row, live, 0).to(tl.int32)
    word, high = words_of(w, n, i, live)
    halves = factors(w, n, i // 4, live, False)
    if w.APART:  # each half has four neighbours in this word
        out += row.to(tl.int64) * w.INPUTS + (first_input(w, i // 4) + i % 4 * 4)
        for half in tl.static_range(2):
            a, c = sides(codes(w, word, high, half))
            b, d = sides(codes(w, word, high, 2 + half))
            four = tl.join(tl.join(a, c), tl.join(b, d)).reshape(WORDS, 4)
            _put_values(out + half * w.APART, four, halves[half], halves[2 + half], live)
    else:
        a, b = sides(each_pair(w, word, high).reshape(WORDS, CODES // 2))
        values = tl.join(a, b).permute(0, 2, 1).reshape(WORDS, CODES)
        _put_values(out + at.to(tl.int64) * CODES, values, tl.where(i % 4 < 2, halves[0], halves[1]), halves[2], live)


@triton.jit
def _put_values(out, values, scale, offset, live):
    values *= scale[:, None]
    if len(offset.shape):
        values += offset[:, None]
    put(out[:, None] + tl.arange(0, values.shape[1]), values, live[:, None])


def unpack(matrix: Packed, ids: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The matrix, or these rows of it. Each value is computed in float32, and rounded once as it is written."""
    w = _stored(matrix)._replace(OUTPUTS=tl.constexpr(0))  # so that matrices of one width share a kernel
    out = w.data.new_empty(matrix.shape if ids is None else (len(ids), matrix.shape[1]), dtype=dtype)
    words = out.numel() * 4 // w.CHUNK.value
    launch(unpack_kernel, (cdiv(words, 1024),), out, w, None if ids is None else ids.contiguous(), words, 1024)
    return out


def _stored(matrix: Packed) -> Stored:
    w = stored(matrix)
    assert w is not None
    return w
