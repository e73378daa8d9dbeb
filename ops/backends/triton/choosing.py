"""Choosing the keys of sparse attention, as ops/attention/choosing.py defines it. No row is ever sorted.

One kernel scores each token's blocks, and leaves the scores as integers in the same order, which are called ranks. A
second finds the least rank that is chosen, two bits at a time, and lists the blocks that reach it. The host chooses
every grid from shapes alone. Two small kernels store keys that have no values, and take the mean of a block's.
"""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...core.places import KeyValues, Places
from ..guard import Draw
from .common import block, dot, get, launch_dependent, program, put, strided, wait_for_inputs
from .guarded import Guarded
from .listed_attention import UNSPILLED
from .pages import CHANGING, cache_arguments, cache_variant, dense_slots, scratch_cache, scratch_places, slot_offsets

_LOWEST = tl.constexpr(-(2**31))  # below the rank of any score
_LARGEST_QUERIES = 2**13  # channels of all of a token's heads
_MOST_RANKS = 2**26  # at once
_BUSY_PROGRAMS = 512  # a few for each multiprocessor
_RANKS_AT_ONCE = 4096  # in the program that chooses among them


class Choosing(Guarded):
    def store_keys(self, k: Tensor, held: KeyValues, places: Places, block: int = 1) -> None:
        variant = k.dtype, cache_variant(held), block
        self.run(store_keys, super().store_keys, _scratch_to_store, variant, k, held, places, block)

    def block_means(self, index: KeyValues, *arguments: Any) -> tuple[Tensor, Tensor]:
        _places, _positions, size, dtype = arguments
        variant = cache_variant(index), size, dtype
        return self.run(block_means, super().block_means, _scratch_for_means, variant, index, *arguments)

    def choose_keys(self, q: Tensor, weights: Tensor | None, index: KeyValues, *arguments: Any) -> Tensor:
        _places, firsts, _budget, size = arguments
        _, heads, dim = q.shape
        if block(heads) * block(dim) > _LARGEST_QUERIES:
            return super().choose_keys(q, weights, index, *arguments)
        weighing = None if weights is None else weights.dtype
        variant = heads, q.dtype, weighing, cache_variant(index), firsts is None, size
        return self.run(choose, super().choose_keys, _scratch, variant, q, weights, index, *arguments)


@triton.jit(do_not_specialize=CHANGING)
def store_keys_kernel(
    k, ks, keys, page_stride, head_stride, table, columns, positions, rows,
    DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, CHANNELS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = program(0)
    head = program(1)
    channel = tl.arange(0, CHANNELS)
    wait_for_inputs(PDL)
    position = tl.load(positions + token)
    row = tl.load(rows + token).to(tl.int64)
    slot = slot_offsets(table, columns, page_stride, row, tl.maximum(position, 0), DIM, PAGE)
    key = get(k + token * ks[0] + head * ks[1] + channel * ks[2], channel < DIM)
    if keys.dtype.element_ty == tl.float16 and k.dtype.element_ty != tl.float16:  # an overflow must show
        key = tl.where(tl.abs(key.to(tl.float16).to(tl.float32)) == float("inf"), float("nan"), key)
    is_end = (position >= 0) & ((position + 1) % BLOCK == 0)
    put(keys + head * head_stride + slot + channel, key, channel < tl.where(is_end, DIM, 0))


@triton.jit(do_not_specialize=[*CHANGING, "rope_positions"])
def block_means_kernel(
    means, first_positions, rope_positions, keys, page_stride, table, columns, positions, rows,
    DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, CHANNELS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = program(0)
    channel = tl.arange(0, CHANNELS)
    wait_for_inputs(PDL)
    position = tl.load(positions + token)
    row = tl.load(rows + token).to(tl.int64)
    is_end = (position >= 0) & ((position + 1) % BLOCK == 0)
    total = tl.zeros((CHANNELS,), tl.float32)
    for back in range(BLOCK):
        slot = slot_offsets(table, columns, page_stride, row, tl.maximum(position - back, 0), DIM, PAGE)
        total += get(keys + slot + channel, channel < tl.where(is_end, DIM, 0))
    first = tl.load(rope_positions + token) - (BLOCK - 1)
    put(means + token * DIM + channel, total / BLOCK, channel < DIM)
    tl.store(first_positions + token, tl.where(is_end, first, 0))


@triton.jit
def _view_of(token, positions, firsts, capacity, budget, BLOCK: tl.constexpr):
    """The token's first key, how many it sees, and how many blocks it must score: none if it can take them all."""
    first = 0 if firsts is None else tl.load(firsts + token).to(tl.int32)
    seen = tl.maximum(tl.minimum(tl.load(positions + token).to(tl.int32) + 1, capacity) - first, 0)
    return first, seen, tl.where(seen // BLOCK * BLOCK > budget, seen // BLOCK, 0)


@triton.jit(do_not_specialize=[*CHANGING, "firsts", "capacity", "budget"])
def score_kernel(
    ranks, q, qs, weights, ws, firsts, capacity, budget, keys, page_stride, table, columns, positions, rows,
    DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, CHANNELS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A token's programs take turns at N of its blocks. `ranks` is [tokens, capacity // BLOCK]."""
    token = program(0)
    head = tl.arange(0, M)
    channel = tl.arange(0, CHANNELS)[None, :]
    wait_for_inputs(PDL)
    first, _, blocks = _view_of(token, positions, firsts, capacity, budget, BLOCK)
    row = tl.load(rows + token).to(tl.int64)
    q += token * qs[0] + head.to(tl.int64) * qs[1]
    query = tl.load(q[:, None] + channel * qs[2], (head[:, None] < HEADS) & (channel < DIM), 0.0)
    if weights is not None:
        weight = get(weights + token * ws[0] + head * ws[1], head < HEADS)
    ranks += token * (capacity // BLOCK)
    for start in range(tl.program_id(1) * N, blocks, tl.num_programs(1) * N):
        number = start + tl.arange(0, N)
        end = first + tl.minimum(number + 1, blocks) * BLOCK - 1
        offsets = slot_offsets(table, columns, page_stride, row, end, DIM, PAGE)[:, None] + channel
        products = dot(query, tl.trans(tl.load(keys + offsets, channel < DIM, 0.0)), None, q.dtype.element_ty)
        products = tl.where(products < 0, 0.0, products)
        if weights is not None:
            products *= weight[:, None]
        scores = tl.sum(products, 0)
        bits = tl.where(scores == scores, scores, float("inf")).to(tl.int32, bitcast=True)
        tl.store(ranks + number, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), number < blocks)


@triton.jit
def _least_chosen(ranks, blocks, wanted, N: tl.constexpr):
    """The largest rank that `wanted` of them reach, and how many lie above it."""
    least = tl.full((), _LOWEST, tl.int64)
    step = tl.full((), 2**30, tl.int64)
    above = tl.zeros((), tl.int32)  # how many reach least + 4 * step
    for _ in range(16):
        reach_one = tl.zeros((N,), tl.int32)
        reach_two = tl.zeros((N,), tl.int32)
        reach_three = tl.zeros((N,), tl.int32)
        for start in range(0, blocks, N):
            number = start + tl.arange(0, N)
            rank = tl.load(ranks + number, number < blocks, _LOWEST)
            reach_one += (rank >= (least + step).to(tl.int32)).to(tl.int32)
            reach_two += (rank >= (least + 2 * step).to(tl.int32)).to(tl.int32)
            reach_three += (rank >= (least + 3 * step).to(tl.int32)).to(tl.int32)
        one, two, three = tl.sum(reach_one, 0), tl.sum(reach_two, 0), tl.sum(reach_three, 0)
        above = tl.where(one < wanted, one, tl.where(two < wanted, two, tl.where(three < wanted, three, above)))
        least += step * tl.where(one < wanted, 0, tl.where(two < wanted, 1, tl.where(three < wanted, 2, 3)))
        step //= 4
    return least.to(tl.int32), above


@triton.jit(do_not_specialize=["positions", "firsts", "capacity", "budget"])
def list_kernel(
    ranks, chosen, positions, firsts, capacity, budget, BLOCK: tl.constexpr, N: tl.constexpr, PDL: tl.constexpr
):
    """`chosen` is [tokens, budget + BLOCK - 1]."""
    token = program(0)
    width = budget + BLOCK - 1
    ranks += token * (capacity // BLOCK)
    chosen += token * width
    wait_for_inputs(PDL)
    first, seen, blocks = _view_of(token, positions, firsts, capacity, budget, BLOCK)
    listed = tl.zeros((), tl.int32)  # blocks
    if blocks > 0:
        least, above = _least_chosen(ranks, blocks, budget // BLOCK, N)
        ties = budget // BLOCK - above  # that there is still room for
        for start in range(0, blocks, N):
            number = start + tl.arange(0, N)
            rank = tl.load(ranks + number, number < blocks, _LOWEST)
            is_tied = (rank == least).to(tl.int32)
            is_taken = (rank > least) | ((rank == least) & (tl.cumsum(is_tied, 0) <= ties))
            place = listed + tl.cumsum(is_taken.to(tl.int32), 0) - 1
            for member in range(BLOCK):
                tl.store(chosen + place * BLOCK + member, first + number * BLOCK + member, is_taken)
            listed += tl.sum(is_taken.to(tl.int32), 0)
            ties -= tl.sum(is_tied, 0)
    for start in range(listed * BLOCK, width, N):  # every key after the scored ones is taken
        spot = start + tl.arange(0, N)
        key = spot + (blocks - listed) * BLOCK
        tl.store(chosen + spot, tl.where(key < seen, first + key, -1), spot < width)


def _key_arguments(held: KeyValues, places: Places, size: int) -> dict[str, Any]:
    """For kernels that meet one head's keys, in blocks of this size."""
    cache = cache_arguments(held, places)
    del cache["values"], cache["head_stride"], cache["KV_HEADS"]
    return cache | {"BLOCK": size, "CHANNELS": block(cache["DIM"])}


def store_keys(k: Tensor, held: KeyValues, places: Places, size: int) -> None:
    cache = _key_arguments(held, places, size)
    launch_dependent(store_keys_kernel, k.shape[:2], *strided(k), head_stride=held.keys.stride(1), **cache)


def block_means(
    index: KeyValues, places: Places, positions: Tensor, size: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    means = positions.new_empty((len(positions), index.keys.shape[3]), dtype=dtype)
    firsts = positions.new_empty(len(positions))
    cache = _key_arguments(index, places, size)
    launch_dependent(block_means_kernel, (len(means),), means, firsts, positions.contiguous(), **cache)
    return means, firsts


def choose(
    q: Tensor, weights: Tensor | None, index: KeyValues, places: Places, firsts: Tensor | None, budget: int, size: int
) -> Tensor:
    count, heads, dim = q.shape
    cache = _key_arguments(dense_slots(index), places, size)
    positions, rows = cache.pop("positions"), cache.pop("rows")
    most_blocks = max(index.capacity // size, 1)
    step = max(16, _MOST_RANKS // most_blocks // 16 * 16)  # so that each part is aligned as the first is
    ranks = q.new_empty((min(step, count), most_blocks), dtype=torch.int32)
    chosen = q.new_empty((count, budget + size - 1), dtype=torch.int32)
    keys_at_once = 16 if 4 in (q.element_size(), index.keys.element_size()) else block(2**13 // block(dim), most=64)
    scoring = {"HEADS": heads, "M": block(heads), "N": keys_at_once, "num_warps": 4, **UNSPILLED}
    listing = {"BLOCK": size, "N": _RANKS_AT_ONCE, "num_warps": 8}
    for tokens in (slice(start, start + step) for start in range(0, count, step)):
        part, part_weights, part_firsts = (None if x is None else x[tokens] for x in (q, weights, firsts))
        view = {"positions": positions[tokens], "firsts": part_firsts, "capacity": index.capacity, "budget": budget}
        grid = len(q[tokens]), min(cdiv(_BUSY_PROGRAMS, count), cdiv(most_blocks, keys_at_once))
        queries = strided(part, part_weights)
        launch_dependent(score_kernel, grid, ranks, *queries, rows=rows[tokens], **view, **cache, **scoring)
        launch_dependent(list_kernel, grid[:1], ranks, chosen[tokens], **view, **listing)
    return chosen


def _scratch_to_store(draw: Draw, k: Tensor, held: KeyValues, places: Places, size: int) -> tuple[Any, ...]:
    return draw.like(k, 10), scratch_cache(draw, held, 2, slots=32), scratch_places(draw, [(2, 5)], end=18), size


def _scratch_for_means(
    draw: Draw, index: KeyValues, places: Places, positions: Tensor, size: int, dtype: torch.dtype
) -> tuple[Any, ...]:
    places = scratch_places(draw, [(2, 5)], end=size + 18)
    return scratch_cache(draw, index, 2, slots=size + 18), places, places.positions + 7, size, dtype


def _scratch(
    draw: Draw,
    q: Tensor,
    weights: Tensor | None,
    index: KeyValues,
    places: Places,
    firsts: Tensor | None,
    budget: int,
    size: int,
) -> tuple[Any, ...]:
    """Whole numbers, so that both sides find the very same scores. One token is too early to have any choice."""
    slots = (_RANKS_AT_ONCE + 100) * size
    places = scratch_places(draw, [(2, 3)], end=slots)
    places.positions[1] = 9
    index = scratch_cache(draw, index, 2, slots)
    index.keys.round_()
    queries = (None if x is None else draw.like(x, 6).round_() for x in (q, weights))
    return *queries, index, places, None if firsts is None else draw.indices(7, 6), 70 * size, size
