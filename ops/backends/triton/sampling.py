"""`ops.sample` in two launches, with no sort.

The first kernel reads the vocabulary once, and sums up each block of it: its peak, and its mass of weight. The second
has one program for each row. A greedy choice or a plain draw needs only those sums and one block. A filter is a
threshold, which is found by halving a range of logits, in at most as many steps as a logit has bits. Each step reads
only the blocks whose peaks are high enough to matter, which for the usual settings are a few dozen.
"""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...core import draws as definition
from ...core.host import upload
from ..guard import Draw
from ..portable import sampling as portable
from .common import block, launch_dependent, program, wait_for_inputs
from .guarded import Guarded

_BLOCK = tl.constexpr(definition.BLOCK)
_SUMMED_BLOCKS = tl.constexpr(16)  # per program of the first kernel
_READ_BLOCKS = tl.constexpr(32)  # at a time, in the second
_LARGEST_VOCABULARY = 2**19  # whose blocks' sums fit a program
_UNUSED_BITS = {torch.float32: 0, torch.float16: 13, torch.bfloat16: 16}  # the lowest of a logit, as a float32

# A DRAW is read as 32-bit words.
_WORDS = tl.constexpr(definition.DRAW.itemsize // 4)
_KEY, _TEMPERATURE, _TOP_P, _MIN_P, _TOP_K = (
    tl.constexpr(definition.DRAW.fields[name][1] // 4)  # type: ignore[index]
    for name in ("key", "temperature", "top_p", "min_p", "top_k")
)


class Sampling(Guarded):
    def sample(self, logits: Tensor, draws: np.ndarray) -> Tensor:
        if logits.shape[1] > _LARGEST_VOCABULARY:
            return super().sample(logits, draws)
        return self.run(sample, super().sample, _scratch, (logits.shape[1], logits.dtype), logits, draws)


@triton.jit
def _setting(draw, WORD: tl.constexpr):
    return tl.load(draw + WORD).to(tl.float32, bitcast=True)


@triton.jit
def _sharpness(draw):
    """1 / temperature, kept finite and above 0."""
    return 1 / tl.minimum(tl.maximum(_setting(draw, _TEMPERATURE), 2e-38), 1e37)


@triton.jit
def _read(row, ids, mask, VOCABULARY: tl.constexpr):
    return tl.load(row + ids, mask & (ids < VOCABULARY), -float("inf")).to(tl.float32)


@triton.jit
def summarize_kernel(logits, stride, draws, sums, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, PDL: tl.constexpr):
    """`sums` is [rows, 2, BLOCKS]: the peaks, where NaN counts as infinity, and the masses, each by its own peak."""
    blocks = tl.program_id(1) * _SUMMED_BLOCKS + tl.arange(0, _SUMMED_BLOCKS)
    ids = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    wait_for_inputs(PDL)
    values = _read(logits + program(0) * stride, ids, True, VOCABULARY)
    peaks = tl.max(tl.where(values == values, values, float("inf")), 1)
    shifts = tl.where(peaks == -float("inf"), 0.0, peaks)
    masses = tl.sum(tl.exp((values - shifts[:, None]) * _sharpness(draws + program(0) * _WORDS)), 1)
    tl.store(sums + 2 * program(0) * BLOCKS + blocks, peaks)
    tl.store(sums + (2 * program(0) + 1) * BLOCKS + blocks, masses)


@triton.jit
def _rank(logit, UNUSED_BITS: tl.constexpr):
    """Its place among all the values of its dtype, counted from zero."""
    size = ((logit.to(tl.int32, bitcast=True) & 0x7FFFFFFF) >> UNUSED_BITS).to(tl.int64)
    return tl.where(logit < 0, -size, size)


@triton.jit
def _of_rank(rank, UNUSED_BITS: tl.constexpr):
    size = (tl.abs(rank).to(tl.int32) << UNUSED_BITS).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -size, size)


@triton.jit
def _nth_peak(peaks, n, UNUSED_BITS: tl.constexpr):
    """-inf if there are fewer."""
    low = _rank(tl.min(peaks, 0), UNUSED_BITS)
    high = _rank(tl.max(peaks, 0), UNUSED_BITS)
    while low < high:
        middle = (low + high + 1) >> 1
        is_enough = tl.sum((peaks >= _of_rank(middle, UNUSED_BITS)).to(tl.int32), 0) >= n
        low = tl.where(is_enough, middle, low)
        high = tl.where(is_enough, high, middle - 1)
    return tl.where(n > peaks.shape[0], -float("inf"), _of_rank(low, UNUSED_BITS))


@triton.jit
def _shortlist(listed, peaks, floor):
    """Write down the blocks that reach the floor, and count them."""
    reaches = (peaks >= floor) & (peaks > -float("inf"))
    flags = reaches.to(tl.int32)
    tl.debug_barrier()  # every thread has finished with the list before
    tl.store(listed + tl.cumsum(flags, 0) - 1, tl.arange(0, peaks.shape[0]), reaches)
    tl.debug_barrier()
    return tl.sum(flags, 0)


@triton.jit
def _read_listed(row, listed, start, count, VOCABULARY: tl.constexpr):
    """Some blocks of the list, and their logits [blocks, BLOCK]."""
    places = start + tl.arange(0, _READ_BLOCKS)
    blocks = tl.load(listed + places, places < count, 0)
    ids = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    return blocks, _read(row, ids, (places < count)[:, None], VOCABULARY)


@triton.jit
def _mass_from(floor, row, listed, count, top, sharpness, VOCABULARY: tl.constexpr):
    """The weight of the listed tokens that reach the floor. With no sharpness, each counts as 1."""
    mass = tl.zeros((_READ_BLOCKS, _BLOCK), tl.float32)
    for start in range(0, count, _READ_BLOCKS):
        _, values = _read_listed(row, listed, start, count, VOCABULARY)
        weights = 1.0 if sharpness is None else tl.exp((values - top) * sharpness)
        mass += tl.where(values >= floor, weights, 0.0)
    return tl.sum(tl.sum(mass, 1), 0)


@triton.jit
def _threshold(wanted, floor, row, listed, count, top, sharpness, VOCABULARY: tl.constexpr, UNUSED_BITS: tl.constexpr):
    """The highest logit from which the mass is `wanted` or more, or else the floor."""
    low = _rank(floor, UNUSED_BITS)
    high = _rank(top, UNUSED_BITS)
    while low < high:
        middle = (low + high + 1) >> 1
        is_enough = _mass_from(_of_rank(middle, UNUSED_BITS), row, listed, count, top, sharpness, VOCABULARY) >= wanted
        low = tl.where(is_enough, middle, low)
        high = tl.where(is_enough, high, middle - 1)
    return _of_rank(low, UNUSED_BITS)


@triton.jit
def _mix32(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _noise(draw, numbers):
    """As `noise` in core/draws.py."""
    low = tl.load(draw + _KEY).to(tl.uint32, bitcast=True)
    high = tl.load(draw + _KEY + 1).to(tl.uint32, bitcast=True)
    bits = _mix32(_mix32(numbers.to(tl.uint32) + low) ^ high)
    return -tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2**-23)


@triton.jit
def _kept(values, floor, lightest, top, sharpness):
    """Their weights, with 0 for those that a filter drops."""
    weights = tl.exp((values - top) * sharpness)
    return tl.where((values >= floor) & (weights >= lightest), weights, 0.0)


@triton.jit(do_not_specialize=["row_count"])
def choose_kernel(
    logits, stride, draws, sums, lists, out, row_count,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, UNUSED_BITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = logits + program(0) * stride
    draw = draws + program(0) * _WORDS
    listed = lists + program(0) * BLOCKS
    sums += 2 * program(0) * BLOCKS
    blocks = tl.arange(0, BLOCKS)
    lanes = tl.arange(0, _BLOCK)
    wait_for_inputs(PDL)
    peaks = tl.load(sums + blocks, blocks * _BLOCK < VOCABULARY, -float("inf"))
    top, winner = tl.max(peaks, 0, return_indices=True)
    is_finite = tl.abs(top) < float("inf")

    if is_finite & (_setting(draw, _TEMPERATURE) > 0):
        sharpness = _sharpness(draw)
        top_k = tl.load(draw + _TOP_K)
        top_p = _setting(draw, _TOP_P)
        masses = tl.load(sums + BLOCKS + blocks, blocks * _BLOCK < VOCABULARY, 0.0) * tl.exp((peaks - top) * sharpness)
        has_top_k = (top_k > 0) & (top_k < VOCABULARY)
        floor = tl.full((), -float("inf"), tl.float32)  # top-k drops the logits below this,
        lightest = _setting(draw, _MIN_P)  # and the other filters the weights below this
        count = tl.zeros((), tl.int32)
        if has_top_k:  # the k likeliest tokens lie in the k blocks with the highest peaks
            floor = _nth_peak(peaks, top_k, UNUSED_BITS)
            count = _shortlist(listed, peaks, floor)
            floor = _threshold(top_k.to(tl.float32), floor, row, listed, count, top, None, VOCABULARY, UNUSED_BITS)
        if top_p < 1:
            lowest = floor
            if has_top_k:
                nucleus = top_p * _mass_from(floor, row, listed, count, top, sharpness, VOCABULARY)
            else:  # list more and more blocks, until they hold the nucleus
                nucleus = top_p * tl.sum(masses, 0)
                n = tl.full((), _READ_BLOCKS, tl.int32)
                while n > 0:
                    lowest = _nth_peak(peaks, n, UNUSED_BITS)
                    count = _shortlist(listed, peaks, lowest)
                    mass = _mass_from(lowest, row, listed, count, top, sharpness, VOCABULARY)
                    n = tl.where((mass >= nucleus) | (lowest == -float("inf")), 0, 4 * n)
            lowest = _threshold(nucleus, lowest, row, listed, count, top, sharpness, VOCABULARY, UNUSED_BITS)
            lightest = tl.maximum(lightest, tl.exp((lowest - top) * sharpness))

        if has_top_k | (lightest > 0):
            count = _shortlist(listed, _kept(peaks, floor, lightest, top, sharpness), 2e-38)
            best = tl.zeros((), tl.float32)
            for start in range(0, count, _READ_BLOCKS):
                racers, values = _read_listed(row, listed, start, count, VOCABULARY)
                speeds = tl.sum(_kept(values, floor, lightest, top, sharpness), 1) / _noise(draw, racers + _BLOCK)
                fastest = tl.max(speeds, 0)
                winner = tl.where(fastest > best, tl.min(tl.where(speeds == fastest, racers, BLOCKS), 0), winner)
                best = tl.maximum(best, fastest)
        else:
            winner = tl.argmax(masses / _noise(draw, blocks + _BLOCK), 0)
        weights = _kept(_read(row, winner * _BLOCK + lanes, True, VOCABULARY), floor, lightest, top, sharpness)
        lane = tl.argmax(weights / _noise(draw, lanes), 0)
    else:
        lane = tl.argmax(_read(row, winner * _BLOCK + lanes, True, VOCABULARY), 0)
    tl.store(out + program(0), tl.minimum(winner * _BLOCK + lane, VOCABULARY - 1))
    tl.store(out + row_count + program(0), is_finite)


def sample(logits: Tensor, draws: np.ndarray) -> Tensor:
    rows, vocabulary = logits.shape
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    blocks = block(cdiv(vocabulary, definition.BLOCK))
    sums = logits.new_empty((rows, 2, blocks), dtype=torch.float32)
    lists = logits.new_empty((rows, blocks), dtype=torch.int32)
    out = logits.new_empty((2, rows), dtype=torch.long)
    shared = logits, logits.stride(0), upload(draws.copy().view(np.int32), logits.device), sums
    grid = rows, cdiv(vocabulary, definition.BLOCK * _SUMMED_BLOCKS.value)
    launch_dependent(summarize_kernel, grid, *shared, vocabulary, blocks)
    constants = vocabulary, blocks, _UNUSED_BITS[logits.dtype]
    launch_dependent(choose_kernel, (rows,), *shared, lists, out, rows, *constants, num_warps=8)
    return out


def _scratch(draw: Draw, logits: Tensor, draws: np.ndarray) -> tuple[Any, ...]:
    """A row for each way to choose. One whose draw hangs on a near tie, which rounding may turn, is made greedy."""
    settings = [(0, 1, 0, 0), (1, 1, 0, 0), (2, 1, 0, 20), (2, 0.8, 0, 300), (0.7, 0.9, 0, 0), (2, 1, 0.05, 0)]
    seeds = np.arange(len(settings), dtype=np.uint64)
    keys = definition.draw_keys(seeds, seeds)
    draws = np.array([(key, *each) for key, each in zip(keys, settings, strict=True)], definition.DRAW)
    logits = 3 * draw.like(logits, len(draws))
    tokens, _ = portable.sample(logits, draws)
    for factor in (0.999, 1.001):
        nudged = draws.copy()
        nudged["temperature"] *= factor
        nudged["top_p"][draws["top_p"] < 1] *= factor
        draws["temperature"][(portable.sample(logits, nudged)[0] != tokens).tolist()] = 0
    return logits, draws
