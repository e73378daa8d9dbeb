"""Attention over a cache of pages or rings.

A program serves one key/value head for one tile, which is some neighbouring tokens of one text. Its rows are the
queries of all GROUP heads that share those keys: row r is token r // GROUP. It goes through the keys N at a time, and
keeps a running softmax, as flash attention does. It reads only the keys that one of its queries sees.

The single tokens of a pass are a tile each. Those are too few to fill a card, so each one's keys are split among
several programs, and a second kernel merges their results. All the chunks of a pass are one more launch. The host
chooses every grid from shapes alone, so it waits for nothing, and a graph serves texts of any length.
"""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...attention.scoring import Scoring
from ...core.host import upload
from ...core.places import KeyValues, Places
from ...core.precision import Rounding
from ..guard import Draw
from .common import block, capability, capped, dot, get, launch_dependent, program, put, wait_for_inputs
from .guarded import Guarded
from .pages import CHANGING, cache_arguments, cache_variant, scratch_cache, scratch_places, slot_offsets

LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in base 2, whose powers are the card's own instruction
_WIDEST_HEAD = 512
_LARGEST_GROUP = 2**14  # channels of all the queries that share a key
_BUSY_PROGRAMS = 128  # about one for each multiprocessor
_MOST_SPLITS = 32
KEYS_PER_SPLIT = 128  # at the least, when the cache is full
_MERGED_CHANNELS = 128  # per program

_Shapes = Sequence[tuple[int, int]]


class PagedAttention(Guarded):
    def cached_attention(self, q: Tensor, held: KeyValues, *arguments: Any) -> Tensor:
        places, sinks, scoring, _ = arguments
        _, heads, dim = q.shape
        if held.is_latent or dim > _WIDEST_HEAD or block(heads // held.keys.shape[1]) * block(dim) > _LARGEST_GROUP:
            return super().cached_attention(q, held, *arguments)
        singles, chunks = _parts(places.shapes)
        launches = singles > 0, _splits(singles, held, scoring) > 1, min(len(chunks), 2)
        options = None if sinks is None else sinks.dtype, scoring.softcap is None, scoring.window is None
        variant = heads, q.dtype, cache_variant(held), launches, options
        return self.run(attend, super().cached_attention, _scratch, variant, q, held, *arguments)


@triton.jit
def softmax_start(sinks, head, real, split, M: tl.constexpr):
    """Each row's highest score and its sum of weights, before any key."""
    peak = tl.full((M,), -float("inf"), tl.float32)
    if sinks is not None:  # a key that the first split has seen already
        peak = tl.where(split == 0, get(sinks + head, real) * LOG2_E, peak)
    total = tl.where(peak == -float("inf"), 0.0, 1.0)
    return peak, total


@triton.jit
def softmax_step(peak, scores):
    """The new peak, the weights of these scores, and the factor by which the earlier weights shrink."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    shift = tl.where(higher == -float("inf"), 0.0, higher)
    return higher, tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)


@triton.jit
def _fold_keys(
    query, peak, total, mixed, keys, values, page_stride, table, columns, row, begin, end, last, window, scale, softcap,
    DIM: tl.constexpr, PAGE: tl.constexpr, N: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Take the keys from `begin` to `end` into the running softmax. Unless MASKED, every query sees them all."""
    channel = tl.arange(0, mixed.shape[1])[None, :]
    dtype: tl.constexpr = query.dtype
    for start in range(begin, end, N):
        position = start + tl.arange(0, N)
        read = tl.minimum(position, end - 1) if MASKED else position  # a slot past the end may hold anything
        offsets = slot_offsets(table, columns, page_stride, row, read, DIM, PAGE)[:, None] + channel
        scores = dot(query, tl.trans(tl.load(keys + offsets, channel < DIM, 0.0)), None, dtype) * scale
        if softcap is not None:
            scores = capped(scores, softcap)
        if MASKED:
            visible = position[None, :] <= last[:, None]
            if window is not None:
                visible &= position[None, :] > (last - window)[:, None]
            scores = tl.where(visible, scores, -float("inf"))
        peak, weights, decay = softmax_step(peak, scores)
        mixed = dot(weights, tl.load(values + offsets, channel < DIM, 0.0), mixed * decay[:, None], dtype)
        total = total * decay + tl.sum(weights, 1)
    return peak, total, mixed


@triton.jit(do_not_specialize=[*CHANGING, "skipped", "window"])
def attend_kernel(
    q, qs, out, lse, sinks, tiles, skipped, length, window, scale, softcap,
    keys, values, page_stride, head_stride, table, columns, positions, rows,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, GROUP: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, CHANNELS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`tiles` has each one's first token and count. Without it, entries of one `length` follow `skipped` tokens.

    With `lse`, the keys are split, and `out` is [tokens, heads, splits, dim].
    """
    kv_head = tl.program_id(0) % KV_HEADS
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS  # later tiles have more keys, so they start first
    split = tl.program_id(1)
    splits = 1 if lse is None else tl.num_programs(1)
    wait_for_inputs(PDL)
    if tiles is None:
        per_entry = tl.cdiv(length, M // GROUP)
        column = tile % per_entry * (M // GROUP)
        first = skipped + tile // per_entry * length + column
        count = tl.minimum(length - column, M // GROUP)
    else:
        first = tl.load(tiles + 2 * tile)
        count = tl.load(tiles + 2 * tile + 1)
    token = first + tl.arange(0, M) // GROUP
    head = kv_head * GROUP + tl.arange(0, M) % GROUP
    real = tl.arange(0, M) // GROUP < count
    channel = tl.arange(0, CHANNELS)[None, :]
    inside = real[:, None] & (channel < DIM)
    row = tl.load(rows + first).to(tl.int64)
    last = tl.load(positions + token, real, -1).to(tl.int32)  # the last key that each query sees
    q += token.to(tl.int64) * qs[0] + head.to(tl.int64) * qs[1]
    query = tl.load(q[:, None] + channel * qs[2], inside, 0.0)

    end = tl.max(last, 0) + 1
    earliest = tl.min(tl.where(last < 0, end, last), 0)
    begin = 0 if window is None else tl.maximum(earliest - window + 1, 0)
    share = tl.cdiv(tl.maximum(end - begin, 0), N * splits) * N
    begin += split * share
    end = tl.minimum(end, begin + share)

    peak, total = softmax_start(sinks, head, real, split, M)
    mixed = tl.zeros((M, CHANNELS), tl.float32)
    keys += kv_head.to(tl.int64) * head_stride
    values += kv_head.to(tl.int64) * head_stride
    if window is None:
        seen_by_all = tl.maximum(begin, tl.minimum(end, earliest + 1) // N * N)
        peak, total, mixed = _fold_keys(
            query, peak, total, mixed, keys, values, page_stride, table, columns, row, begin, seen_by_all, last, window,
            scale, softcap, DIM, PAGE, N, False,
        )  # fmt: skip
        begin = seen_by_all
    peak, total, mixed = _fold_keys(
        query, peak, total, mixed, keys, values, page_stride, table, columns, row, begin, end, last, window,
        scale, softcap, DIM, PAGE, N, True,
    )  # fmt: skip

    total = tl.where(total == 0, 1.0, total)
    place = (token.to(tl.int64) * (KV_HEADS * GROUP) + head) * splits + split
    put(out + place[:, None] * DIM + channel, tl.where(last[:, None] < 0, 0.0, mixed / total[:, None]), inside)
    if lse is not None:
        tl.store(lse + place, tl.where(last < 0, -float("inf"), peak + tl.log2(total)), real)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    parts, lse, out, out_lse, splits,
    DIM: tl.constexpr, SPLITS: tl.constexpr, CHANNELS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One head of one token: the mean of its parts, each weighted by its share of the softmax."""
    place = program(0) * splits + tl.arange(0, SPLITS)[:, None]
    exists = tl.arange(0, SPLITS)[:, None] < splits
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    wait_for_inputs(PDL)
    logs = tl.load(lse + place, exists, -float("inf"))
    mixed = tl.load(parts + place * DIM + channel[None, :], exists & (channel[None, :] < DIM), 0.0)
    peak = tl.max(logs)
    shares = tl.exp2(logs - tl.where(peak == -float("inf"), 0.0, peak))
    total = tl.sum(shares)
    put(out + program(0) * DIM + channel, tl.sum(mixed * shares, 0) / tl.where(total == 0, 1.0, total), channel < DIM)
    if out_lse is not None:
        tl.store(out_lse + program(0), tl.where(total == 0, 0.0, (peak + tl.log2(total)) / LOG2_E))


def merge(parts: Tensor, lse: Tensor, out: Tensor, out_lse: Tensor | None = None) -> None:
    """parts [rows, splits, dim] into the first rows of `out`. Their `lse` is in base 2, and `out_lse` in base e."""
    rows, splits, dim = parts.shape
    channels = block(dim, most=_MERGED_CHANNELS)
    grid = rows, cdiv(dim, channels)
    launch_dependent(merge_kernel, grid, parts, lse, out, out_lse, splits, dim, _MOST_SPLITS, channels)


def attend(
    q: Tensor, held: KeyValues, places: Places, sinks: Tensor | None, scoring: Scoring, rounding: Rounding
) -> Tensor:
    _, heads, dim = q.shape
    kv_heads = held.keys.shape[1]
    group = heads // kv_heads
    is_unbounded = scoring.window is None and held.table is not None
    shared = cache_arguments(held, places) | {
        "sinks": None if sinks is None else sinks.contiguous(),
        "window": None if is_unbounded else _reach(held, scoring),
        "scale": scoring.scale * LOG2_E.value,
        "softcap": scoring.softcap and scoring.softcap * LOG2_E.value,
        "GROUP": group,
        "CHANNELS": block(dim),
    }

    def launch(grid: tuple[int, int], tiling: _Tiling, out: Tensor, lse: Tensor | None, **tokens: Any) -> None:
        launch_dependent(attend_kernel, grid, q, q.stride(), out, lse, **tokens, **shared, **tiling._asdict())

    out = q.new_empty(q.shape)
    singles, chunks = _parts(places.shapes)
    if singles:
        splits = _splits(singles, held, scoring)
        lse = q.new_empty((singles * heads, splits), dtype=torch.float32) if splits > 1 else None
        parts = out if lse is None else lse.new_empty((*lse.shape, dim))
        tiling = _tiling(q, held, is_chunk=False)
        launch((singles * kv_heads, splits), tiling, parts, lse, tiles=None, skipped=0, length=1)
        if lse is not None:
            merge(parts, lse, out)
    if chunks:
        tiling = _tiling(q, held, is_chunk=True)
        size = tiling.M // group
        entries, length = chunks[0]
        tiles = None
        if len(chunks) > 1:
            tiles = places.once(("tiles", size), lambda: upload(_tiles(singles, chunks, size), q.device))
        count = entries * cdiv(length, size) if tiles is None else len(tiles)
        launch((count * kv_heads, 1), tiling, out, None, tiles=tiles, skipped=singles, length=length)
    return out


def _parts(shapes: _Shapes) -> tuple[int, _Shapes]:
    """How many single tokens a pass starts with, and the blocks after them."""
    entries, length = shapes[0]
    return (entries, shapes[1:]) if length == 1 else (0, shapes)


def _reach(held: KeyValues, scoring: Scoring) -> int:
    return min(scoring.window or held.capacity, held.capacity)


def _splits(singles: int, held: KeyValues, scoring: Scoring) -> int:
    return split_count(max(singles, 1) * held.keys.shape[1], _reach(held, scoring))


def split_count(programs: int, keys: int) -> int:
    """Into how many parts to split each program's keys, so as to fill the card."""
    return min(cdiv(_BUSY_PROGRAMS, max(programs, 1)), cdiv(keys, KEYS_PER_SPLIT), _MOST_SPLITS)


def _tiles(start: int, chunks: _Shapes, size: int) -> np.ndarray:
    """[tiles, 2]: each one's first token and count."""
    tiles = []
    for entries, length in chunks:
        for _ in range(entries):
            tiles += [(start + column, min(size, length - column)) for column in range(0, length, size)]
            start += length
    return np.array(tiles, np.int32)


class _Tiling(NamedTuple):
    M: int  # queries
    N: int  # keys
    num_warps: int
    num_stages: int


def _tiling(q: Tensor, held: KeyValues, is_chunk: bool) -> _Tiling:
    """Tiles shrink as heads widen, so that the sums fit in registers and the keys in shared memory."""
    channels = block(q.shape[2])
    least = block(q.shape[1] // held.keys.shape[1])
    if 4 in (q.element_size(), held.keys.element_size()):  # float32 products do not use the tensor cores
        return _Tiling(max(least, block(2**12 // channels, most=64) if is_chunk else 0), 16, 8, 1)
    keys = block(2**13 // channels, most=64)
    if not is_chunk:
        return _Tiling(least, keys, 4 if channels <= 128 else 8, 1)
    if channels == 128 and capability(q.device)[0] != 9:  # other cards pass both factors of a product through registers
        keys = 32
    return _Tiling(max(least, block(2**14 // channels, most=128)), keys, 8, 2)  # with four warps, the sums spill


def _scratch(
    draw: Draw, q: Tensor, held: KeyValues, places: Places, sinks: Tensor | None, scoring: Scoring, rounding: Rounding
) -> tuple[Any, ...]:
    """A pass with the same launches, and a cap and a window that its few small scores meet."""
    singles, chunks = _parts(places.shapes)
    shapes = [(3, 1)] * (singles > 0) + [(1, 70), (1, 5)][: len(chunks)]
    slots = KEYS_PER_SPLIT * (3 if singles and _splits(singles, held, scoring) > 1 else 1)
    places = scratch_places(draw, shapes, end=slots - 9)
    held = scratch_cache(draw, held, sum(entries for entries, _ in shapes), slots)
    scoring = Scoring(q.shape[2] ** -0.5, scoring.softcap and 2.0, scoring.window and slots // 2)
    return draw.like(q, len(places.positions)), held, places, draw.like(sinks), scoring, rounding
