"""Attention to the keys that a list names, and to a latent.

No two tokens read the same list, so a program serves one token. Its rows are M of the heads that share a key, of which
these models have many. Otherwise it works as paged_attention.py does: N keys at a time with a running softmax, and
with the keys split among several programs when the tokens are few. Without a list, a token reads its whole text.

A latent's 576 channels are no power of two. So a key is read in two parts, and the first is then the value too.
"""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Hashable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...attention.scoring import Scoring
from ...core.places import KeyValues, Places
from ...core.precision import Rounding
from ..guard import Draw
from .common import block, capability, capped, dot, launch_dependent, put, wait_for_inputs
from .guarded import Guarded
from .paged_attention import KEYS_PER_SPLIT, LOG2_E, merge, softmax_start, softmax_step, split_count
from .pages import (
    CHANGING,
    cache_arguments,
    cache_variant,
    dense_slots,
    scratch_cache,
    scratch_places,
    shares_channels,
    slot_offsets,
)

UNSPILLED = {"num_stages": 1, "maxnreg": 255}  # left to itself, the assembler spills a little so that more programs fit
_WIDEST_KEY = 576
_WIDEST_VALUE = 512


class ListedAttention(Guarded):
    def cached_attention(self, q: Tensor, held: KeyValues, *arguments: Any) -> Tensor:
        _places, sinks, scoring, _rounding = arguments
        if not (held.is_latent and _fits(held)) or held.table is None or scoring.window is not None:
            return super().cached_attention(q, held, *arguments)
        variant = _variant(q, held, held.capacity, sinks, scoring)
        return self.run(attend_to_all, super().cached_attention, _scratch_without_lists, variant, q, held, *arguments)

    def listed_attention(self, q: Tensor, held: KeyValues, *arguments: Any) -> tuple[Tensor, Tensor]:
        _places, listed, sinks, scoring, _rounding = arguments
        if listed.shape[1] > 1 or not _fits(held):  # a list for each head leaves a program only one row
            return super().listed_attention(q, held, *arguments)
        variant = _variant(q, held, listed.shape[2], sinks, scoring)
        return self.run(attend, super().listed_attention, _scratch, variant, q, held, *arguments)


@triton.jit(do_not_specialize=[*CHANGING, "reach"])
def listed_kernel(
    q, qs, out, lse, sinks, listed, reach, scale, softcap, value_page_stride, value_head_stride,
    keys, values, page_stride, head_stride, table, columns, positions, rows,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, GROUP: tl.constexpr, VALUE_DIM: tl.constexpr,
    VALUE_PITCH: tl.constexpr, FIRST: tl.constexpr, REST: tl.constexpr, VALUES: tl.constexpr, IS_SPLIT: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`listed` is [tokens, reach]. A key is FIRST channels and then up to REST. With no `values`, FIRST are those.

    If it IS_SPLIT, `out` is [tokens, heads, splits, value_dim], and `lse` stays in base 2 for the merge.
    """
    PARTS: tl.constexpr = (GROUP + M - 1) // M
    token = ((tl.num_programs(0) - 1 - tl.program_id(0)) // (KV_HEADS * PARTS)).to(tl.int64)  # the longest first
    kv_head = (tl.program_id(0) // PARTS % KV_HEADS).to(tl.int64)
    member = tl.program_id(0) % PARTS * M + tl.arange(0, M)
    head = kv_head * GROUP + member
    real = member < GROUP
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    dtype: tl.constexpr = q.dtype.element_ty
    channel = tl.arange(0, FIRST)[None, :]
    value_channel = tl.arange(0, VALUES)[None, :]
    wait_for_inputs(PDL)
    row = tl.load(rows + token).to(tl.int64)
    end = tl.minimum(tl.load(positions + token).to(tl.int32) + 1, reach)  # no list is longer than its text
    q += token * qs[0] + head * qs[1]
    query = tl.load(q[:, None] + channel * qs[2], real[:, None] & (channel < DIM), 0.0)
    if REST > 0:
        later = FIRST + tl.arange(0, REST)[None, :]
        query_rest = tl.load(q[:, None] + later * qs[2], real[:, None] & (later < DIM), 0.0)

    share = tl.cdiv(end, N * splits) * N
    begin = split * share
    end = tl.minimum(end, begin + share)
    peak, total = softmax_start(sinks, head, real, split, M)
    mixed = tl.zeros((M, VALUES), tl.float32)
    keys += kv_head * head_stride
    for start in range(begin, end, N):
        number = start + tl.arange(0, N)
        if listed is None:
            position = tl.where(number < end, number, -1)
        else:
            position = tl.load(listed + token * reach + number, number < end, -1)
        exists = position[:, None] >= 0
        read = tl.maximum(position, 0)
        slots = keys + slot_offsets(table, columns, page_stride, row, read, DIM, PAGE)[:, None]
        key = tl.load(slots + channel, exists & (channel < DIM), 0.0)
        scores = dot(query, tl.trans(key), None, dtype)
        if REST > 0:
            scores = dot(query_rest, tl.trans(tl.load(slots + later, exists & (later < DIM), 0.0)), scores, dtype)
        scores *= scale
        if softcap is not None:
            scores = capped(scores, softcap)
        scores = tl.where(position[None, :] >= 0, scores, -float("inf"))
        peak, weights, decay = softmax_step(peak, scores)
        if values is None:
            value = key
        else:
            offsets = slot_offsets(table, columns, value_page_stride, row, read, VALUE_PITCH, PAGE)[:, None]
            offsets += kv_head * value_head_stride
            value = tl.load(values + offsets + value_channel, exists & (value_channel < VALUE_DIM), 0.0)
        mixed = dot(weights, value, mixed * decay[:, None], dtype)
        total = total * decay + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)
    logs = peak + tl.log2(total)
    place = (token * (KV_HEADS * GROUP) + head) * splits + split
    inside = real[:, None] & (value_channel < VALUE_DIM)
    put(out + place[:, None] * VALUE_DIM + value_channel, mixed / total[:, None], inside)
    tl.store(lse + place, logs if IS_SPLIT else tl.where(logs == -float("inf"), 0.0, logs / LOG2_E), real)


def attend(
    q: Tensor,
    held: KeyValues,
    places: Places,
    listed: Tensor | None,
    sinks: Tensor | None,
    scoring: Scoring,
    rounding: Rounding,
) -> tuple[Tensor, Tensor]:
    tokens, heads, dim = q.shape
    held = dense_slots(held)
    value_dim = held.values.shape[3]
    first = block(dim // 2 + 1)  # the largest power of two within it
    reach = held.capacity if listed is None else listed.shape[2]
    tiling = _tiling(q, held)
    programs = _programs(q, held)
    splits = split_count(programs, reach)

    out = q.new_empty((tokens, heads, value_dim))
    lse = q.new_empty((tokens, heads), dtype=torch.float32)
    parts = out if splits == 1 else lse.new_empty((tokens * heads, splits, value_dim))
    part_lse = lse if splits == 1 else lse.new_empty((tokens * heads, splits))
    cache = cache_arguments(held, places)
    if value_dim == first and shares_channels(held):
        cache["values"] = None
    launch_dependent(
        listed_kernel,
        (programs, splits),
        q,
        q.stride(),
        parts,
        part_lse,
        *(None if x is None else x.contiguous() for x in (sinks, listed)),
        reach,
        scoring.scale * LOG2_E.value,
        scoring.softcap and scoring.softcap * LOG2_E.value,
        *held.values.stride()[:2],
        **cache,
        GROUP=heads // held.keys.shape[1],
        VALUE_DIM=value_dim,
        VALUE_PITCH=dim if shares_channels(held) else value_dim,
        FIRST=first,
        REST=block(dim - first) if dim > first else 0,
        VALUES=block(value_dim),
        IS_SPLIT=splits > 1,
        **tiling,
    )
    if splits > 1:
        merge(parts, part_lse, out, lse)
    return out, lse


def attend_to_all(q: Tensor, held: KeyValues, places: Places, *scoring: Any) -> Tensor:
    out, _ = attend(q, held, places, None, *scoring)
    return out


def _fits(held: KeyValues) -> bool:
    return held.keys.shape[3] <= _WIDEST_KEY and held.values.shape[3] <= _WIDEST_VALUE


def _tiling(q: Tensor, held: KeyValues) -> dict[str, int]:
    """Tiles shrink as heads widen, so that the sums fit in registers and the keys in shared memory."""
    channels = block(max(held.values.shape[3], min(q.shape[2], _WIDEST_VALUE)))
    if 4 in (q.element_size(), held.keys.element_size()):  # float32 products do not use the tensor cores
        return {"M": 16, "N": 16, "num_warps": 8, **UNSPILLED}
    heads = block(q.shape[1] // held.keys.shape[1], most=32)
    keys = block((2**14 if capability(q.device)[0] == 9 else 2**13) // channels, most=64)
    return {"M": heads, "N": keys, "num_warps": 4 if channels <= 128 else 8, **UNSPILLED}


def _programs(q: Tensor, held: KeyValues) -> int:
    """Before any split."""
    kv_heads = held.keys.shape[1]
    return len(q) * kv_heads * cdiv(q.shape[1] // kv_heads, _tiling(q, held)["M"])


def _variant(q: Tensor, held: KeyValues, reach: int, sinks: Tensor | None, scoring: Scoring) -> Hashable:
    values = held.values.shape[3], shares_channels(held)
    options = None if sinks is None else sinks.dtype, scoring.softcap is None
    return q.shape[1], q.dtype, cache_variant(held), values, options, split_count(_programs(q, held), reach) > 1


def _scratch_pass(draw: Draw, q: Tensor, held: KeyValues, reach: int) -> tuple[Tensor, KeyValues, Places]:
    """Three texts, with enough keys for a split only if the real call has one."""
    slots = KEYS_PER_SPLIT * (3 if split_count(_programs(q, held), reach) > 1 else 1)
    return draw.like(q, 3), scratch_cache(draw, held, 3, slots), scratch_places(draw, [(3, 1)], end=slots - 9)


def _scratch_scoring(draw: Draw, q: Tensor, sinks: Tensor | None, scoring: Scoring, *rest: Any) -> tuple[Any, ...]:
    return draw.like(sinks), Scoring(q.shape[2] ** -0.5, scoring.softcap and 2.0, None), *rest


def _scratch_without_lists(draw: Draw, q: Tensor, held: KeyValues, places: Places, *scoring: Any) -> tuple[Any, ...]:
    return *_scratch_pass(draw, q, held, held.capacity), *_scratch_scoring(draw, q, *scoring)


def _scratch(draw: Draw, q: Tensor, held: KeyValues, places: Places, listed: Tensor, *scoring: Any) -> tuple[Any, ...]:
    """Each token lists one of every two keys."""
    q, held, places = _scratch_pass(draw, q, held, listed.shape[2])
    count = held.capacity // 2
    keys = 2 * draw.arange(0, count) + draw.indices(2, 3, count)
    listed = keys.where(keys <= places.positions[:, None], -1).int()[:, None]
    return q, held, places, listed, *_scratch_scoring(draw, q, *scoring)
