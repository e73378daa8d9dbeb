"""From the projections to the cache in one launch: norm and turn q and k, and store k and v.

A program serves one key/value head of one token, with the queries of its group. It rounds wherever the separate ops
would, so a text's keys are the same whichever way they were made.
"""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Hashable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...attention.preparation import Preparation, Turn
from ...core.fusion import Norm
from ...core.places import KeyValues, Places
from ..guard import Draw
from .common import block, get, launch_dependent, program, put, rounded, span, strided, wait_for_inputs
from .guarded import Guarded
from .pages import CHANGING, cache_arguments, cache_variant, scratch_cache, scratch_places, slot_offsets

_CHANNELS_PER_WARP = 512
_SCRATCH_SHAPE = 2, 3  # entries and their length


class Heads(Guarded):
    def store(self, k: Tensor, v: Tensor, held: KeyValues, places: Places) -> None:
        self.run(store, super().store, _scratch_to_store, (k.dtype, cache_variant(held)), k, v, held, places)

    def prepare_heads(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, preparation: Preparation, held: KeyValues, places: Places
    ) -> Tensor:
        variant = q.shape[1], q.dtype, k is None, cache_variant(held), *map(_variant, preparation)
        return self.run(prepare, super().prepare_heads, _scratch, variant, q, k, v, preparation, held, places)


@triton.jit
def _weighted(normed, norm, channel, mask, dtype: tl.constexpr):
    weight, _eps, offset, round_first = norm
    if weight is not None:
        if round_first:
            normed = rounded(normed, dtype).to(tl.float32)
        normed *= get(weight + channel, mask) + offset
    return rounded(normed, dtype).to(tl.float32)


@triton.jit
def _prepared(x, xs, entry, column, head, real, norm, turn, PAIRS: tl.constexpr, DIM: tl.constexpr, channel):
    """These heads of one token, [heads, channels], in float32 but with the precision of x."""
    dtype: tl.constexpr = x.dtype.element_ty
    x += entry * xs[0] + head * xs[1] + column * xs[2]
    own = get(x + channel * xs[3], real & (channel < DIM))
    if norm is not None:
        inverse_rms = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / DIM + norm[1])
        own = _weighted(own * inverse_rms, norm, channel, channel < DIM, dtype)
    if turn is not None:
        cos, cs, sin, ss = turn
        turns = channel < 2 * PAIRS
        pair = channel % PAIRS
        partner = tl.where(channel < PAIRS, channel + PAIRS, channel - PAIRS)
        other = get(x + partner * xs[3], real & turns)
        if norm is not None:
            other = _weighted(other * inverse_rms, norm, partner, turns, dtype)
        c = get(cos + entry * cs[0] + column * cs[1] + pair * cs[2], turns)
        s = get(sin + entry * ss[0] + column * ss[1] + pair * ss[2], turns)
        turned = own * c + other * tl.where(channel < PAIRS, -s, s)
        own = tl.where(turns, rounded(turned, dtype).to(tl.float32), own)
    return own


@triton.jit(do_not_specialize=CHANGING)
def prepare_kernel(
    keys, q, qs, k, ks, v, vs, out, length, q_norm, k_norm, v_norm, q_turn, k_turn,
    values, page_stride, head_stride, table, columns, positions, rows,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, GROUP: tl.constexpr, Q_PAIRS: tl.constexpr,
    K_PAIRS: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Either q, or k and v, may be None. `out` is [tokens, heads, dim]."""
    token = program(0)
    kv_head = program(1)
    entry = token // length
    column = token % length
    channel = tl.arange(0, CHANNELS)[None, :]
    wait_for_inputs(PDL)
    if k is not None:
        position = tl.load(positions + token)
        row = tl.load(rows + token).to(tl.int64)
        slot = slot_offsets(table, columns, page_stride, row, tl.maximum(position, 0), DIM, PAGE)
        key = _prepared(k, ks, entry, column, kv_head, True, k_norm, k_turn, K_PAIRS, DIM, channel)
        value = _prepared(v, vs, entry, column, kv_head, True, v_norm, None, 0, DIM, channel)
        if keys.dtype.element_ty == tl.float16 and k.dtype.element_ty != tl.float16:
            # A key that overflows must show in the logits, and a soft cap or a score of -inf would hide an infinity.
            key = tl.where(tl.abs(key.to(tl.float16).to(tl.float32)) == float("inf"), float("nan"), key)
    if q is not None:
        head = span(kv_head * GROUP, HEADS)[:, None]
        exists = tl.arange(0, HEADS)[:, None] < GROUP
        query = _prepared(q, qs, entry, column, head, exists, q_norm, q_turn, Q_PAIRS, DIM, channel)
        put(out + (token * (KV_HEADS * GROUP) + head) * DIM + channel, query, exists & (channel < DIM))
    if k is not None:  # last, since no load may be moved ahead of a store
        inside = channel < tl.where(position < 0, 0, DIM)
        put(keys + kv_head * head_stride + slot + channel, key, inside)
        put(values + kv_head * head_stride + slot + channel, value, inside)


def store(k: Tensor, v: Tensor, held: KeyValues, places: Places) -> None:
    _launch(None, k[:, :, None], v[:, :, None], None, Preparation(), held, places)


def prepare(
    q: Tensor, k: Tensor | None, v: Tensor | None, preparation: Preparation, held: KeyValues, places: Places
) -> Tensor:
    batch, heads, length, dim = q.shape
    out = q.new_empty((batch, length, heads, dim))
    _launch(q, k, v, out, preparation, held, places)
    return out.transpose(1, 2)


def _launch(q: Any, k: Any, v: Any, out: Any, preparation: Preparation, held: KeyValues, places: Places) -> None:
    batch, heads, length, dim = (k if q is None else q).shape
    kv_heads = held.keys.shape[1]
    group = heads // kv_heads
    *norms, q_turn, k_turn = preparation
    cache = cache_arguments(held, places)
    launch_dependent(
        prepare_kernel,
        (batch * length, kv_heads),
        cache.pop("keys"),
        *strided(q, k, v),
        out,
        length,
        *map(_norm_argument, norms),
        *(turn and tuple(strided(*(table.expand(batch, -1, -1) for table in turn))) for turn in (q_turn, k_turn)),
        **cache,
        GROUP=group,
        Q_PAIRS=_variant(q_turn),
        K_PAIRS=_variant(k_turn),
        HEADS=block(group, least=1),
        CHANNELS=block(dim),
        num_warps=block(block(group, least=1) * block(dim) // _CHANNELS_PER_WARP or 1, least=1, most=8),
    )


def _norm_argument(norm: Any) -> tuple[Any, ...] | None:
    if norm is None:
        return None
    weight = None if norm.weight is None else norm.weight.contiguous()
    return weight, float(norm.eps), float(norm.offset), int(norm.round_first)


def _variant(part: Norm | Turn | None) -> Hashable:
    """For a turn, that is its count of pairs."""
    if isinstance(part, Norm):
        return None if part.weight is None else part.weight.dtype, part.round_first
    return None if part is None else part.cos.shape[2]


def _scratch_to_store(draw: Draw, k: Tensor, v: Tensor, held: KeyValues, places: Places) -> tuple[Any, ...]:
    entries, length = _SCRATCH_SHAPE
    return draw.like(k, entries * length), draw.like(v, entries * length), *_scratch_target(draw, held)


def _scratch(
    draw: Draw, q: Tensor, k: Any, v: Any, preparation: Preparation, held: KeyValues, places: Places
) -> tuple[Any, ...]:
    entries, length = _SCRATCH_SHAPE

    def drawn(part: Any) -> Any:
        if isinstance(part, Norm):
            return part._replace(weight=draw.like(part.weight))
        return part and Turn(*(draw.like(table, entries, length).contiguous() for table in part))

    heads = [x if x is None else draw.like(x.transpose(1, 2), entries, length).transpose(1, 2) for x in (q, k, v)]
    return *heads, Preparation(*map(drawn, preparation)), *_scratch_target(draw, held)


def _scratch_target(draw: Draw, held: KeyValues) -> tuple[KeyValues, Places]:
    return scratch_cache(draw, held, _SCRATCH_SHAPE[0], slots=32), scratch_places(draw, [_SCRATCH_SHAPE], end=18)
