"""Sparse attention in torch: choosing keys by their index, and attending to those that are listed.

Both work on a tile of tokens at a time. Attention gathers each token's keys once for all the heads that share them,
and the backward pass adds their gradients back by index. No shape depends on a value that only the device knows.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...attention.lists import NO_KEY, in_rising_order
from ...attention.preparation import by_token
from ...attention.scoring import AttentionInputs, Scoring
from ...attention.softmax import tile_backward, tile_weights
from ...core.dtypes import wide_dtype, widen
from ...core.places import KeyValues, Places
from . import attention

_CPU_TILE = 2**22  # elements that are gathered or scored at once
_GPU_TILE = 2**27
_GATHERING = 48  # heads, whose products with a key cost as much as gathering it and adding its gradient back


def _tiles(count: int, elements_each: int, like: Tensor) -> list[slice]:
    size = max(1, (_CPU_TILE if like.is_cpu else _GPU_TILE) // max(1, elements_each))
    return [slice(start, start + size) for start in range(0, count, size)]


def _located(held: KeyValues, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The pages and the slots of these positions. The arguments broadcast."""
    size = held.keys.shape[2]
    return rows if held.table is None else held.table[rows, positions // size].long(), positions % size


def _index_keys(index: KeyValues, rows: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
    pages, slots = _located(index, rows, positions)
    return index.keys[:, 0][pages, slots].to(wide_dtype(dtype))


def block_means(
    index: KeyValues, places: Places, positions: Tensor, block: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    is_end = (places.positions >= 0) & ((places.positions + 1) % block == 0)
    members = places.positions[:, None] - torch.arange(block, device=positions.device)
    means = _index_keys(index, places.rows[:, None], members.clamp(min=0), dtype).mean(dim=1)
    return means.where(is_end[:, None], 0).to(dtype), (positions - (block - 1)).where(is_end, 0)


def choose(
    q: Tensor, weights: Tensor | None, index: KeyValues, places: Places, firsts: Tensor | None, budget: int, block: int
) -> Tensor:
    _, heads, dim = q.shape
    weights = q.new_ones(q.shape[:2]) if weights is None else weights
    step = block if firsts is None else 1  # in a packed row, a block may end anywhere
    firsts = torch.zeros_like(places.positions) if firsts is None else firsts
    chosen = q.new_empty((len(q), budget + block - 1), dtype=torch.int32)
    for tokens, part in places.blocks:
        positions, rows = part.grid
        entries, length = positions.shape
        reach = index.capacity if part.host is None else int(part.host[0].max()) + 1
        ends = torch.arange(reach // step, device=q.device) * step + step - 1
        grids = [x[tokens].unflatten(0, positions.shape) for x in (q, weights, firsts, chosen)]
        for texts in _tiles(entries, len(ends) * max(dim, heads * length), q):
            keys = _index_keys(index, rows[texts, None], ends[None], q.dtype)
            for queries in _tiles(length, len(keys) * len(ends) * heads, q):
                query, weight, first, out = (grid[texts, queries] for grid in grids)
                products = (widen(query).flatten(1, 2) @ keys.mT).unflatten(1, query.shape[1:3])
                scores = products.relu_().mul_(weight[..., None]).sum(dim=2)
                out.copy_(_best(scores, ends, first[..., None], positions[texts, queries, None], budget, block))
    return chosen


def _best(scores: Tensor, ends: Tensor, first: Tensor, last: Tensor, budget: int, block: int) -> Tensor:
    """From the scores [..., ends] of the blocks that end at `ends`, for queries that see the keys `first` to `last`."""
    is_block = (ends >= first) & (ends <= last) & ((ends + 1 - first) % block == 0)
    scores = scores.nan_to_num(torch.inf, torch.inf).masked_fill_(~is_block, -torch.inf)
    best = scores.argsort(dim=-1, descending=True, stable=True)[..., : budget // block]
    back = torch.arange(block, device=scores.device)
    finished = (ends[best][..., None] - back).where(is_block.gather(-1, best)[..., None], NO_KEY).flatten(-2)
    unfinished = (last - back[:-1]).where((back[:-1] < (last + 1 - first) % block) & (last >= 0), NO_KEY)
    listed = in_rising_order(torch.cat((finished, unfinished), dim=-1))
    return F.pad(listed, (0, budget + block - 1 - listed.shape[-1]), value=-1)


class _Tile(NamedTuple):
    """Some tokens' keys. A group is the heads that share both a key/value head and a list."""

    tokens: slice
    where: tuple[Tensor, Tensor, Tensor]  # the page, head and slot of each key: they broadcast to [tokens, groups, k]
    visible: Tensor  # [tokens, heads or 1, 1, k]
    keys: Tensor  # [tokens, groups, k, dim]
    values: Tensor

    def by_group(self, x: Tensor) -> Tensor:
        """[tokens, heads, ...] as [tokens, groups, heads in each, last axis]"""
        return widen(x).reshape(*self.keys.shape[:2], -1, x.shape[-1])


def _by_head(x: Tensor) -> Tensor:
    """[tokens, groups, heads in each, k] as softmax.py takes it: [tokens, heads, 1, k]."""
    return x.flatten(1, 2)[:, :, None]


def _gathered(q: Tensor, held: KeyValues, places: Places, listed: Tensor) -> Iterator[_Tile]:
    tokens, heads, dim = q.shape
    _, lists, count = listed.shape
    kv_heads = held.keys.shape[1]
    groups = max(kv_heads, lists)
    head = torch.arange(groups, device=q.device)[:, None] // (groups // kv_heads)
    for tile in _tiles(tokens, count * max(groups * dim, heads), q):
        visible = listed[tile] >= 0
        own = places.positions[tile, None, None].clamp(min=0)  # for an empty place, so that no hidden NaN is read
        pages, slots = _located(held, places.rows[tile, None, None], listed[tile].long().where(visible, own))
        keys, values = (x[pages, head, slots].to(wide_dtype(q.dtype)) for x in (held.keys, held.values))
        yield _Tile(tile, (pages, head, slots), visible[:, :, None], keys, values)


def attend(
    q: Tensor, held: KeyValues, places: Places, listed: Tensor, sinks: Tensor | None, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    out = q.new_empty(*q.shape[:2], held.values.shape[3])
    lse = q.new_empty(q.shape[:2], dtype=wide_dtype(q.dtype))
    for tile in _gathered(q, held, places, listed):
        products = _by_head(tile.by_group(q[tile.tokens]) @ tile.keys.mT)
        weights, lse[tile.tokens, :, None] = tile_weights(products, tile.visible, sinks, scoring)
        out[tile.tokens] = (tile.by_group(weights) @ tile.values).flatten(1, 2)
    return out.masked_fill_(listed[..., :1] < 0, 0), lse


def attend_backward(
    grad: Tensor, q: Tensor, held: KeyValues, places: Places, listed: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
) -> Sequence[Tensor]:
    _, kv_heads, size, _ = held.keys.shape
    _, lists, count = listed.shape
    group = q.shape[1] // kv_heads
    if lists == 1 and size * group <= count * (group + _GATHERING):
        return _masked_backward(grad, q, held, places, listed, out, lse, scoring)
    dq = torch.empty_like(q)
    dk = lse.new_zeros(held.keys.shape)
    dv = lse.new_zeros(held.values.shape)
    for tile in _gathered(q, held, places, listed):
        query, dout = (tile.by_group(x[tile.tokens]) for x in (q, grad))
        products = _by_head(query @ tile.keys.mT)
        weight_grads = _by_head(dout @ tile.values.mT)
        delta = (widen(grad[tile.tokens]) * out[tile.tokens]).sum(dim=2, keepdim=True)
        softmax = tile_backward(products, tile.visible, lse[tile.tokens, :, None], weight_grads, delta, scoring)
        weights, dproducts = map(tile.by_group, softmax)
        dq[tile.tokens] = (dproducts @ tile.keys).flatten(1, 2)
        pages, head, slots = tile.where
        rows = ((pages * kv_heads + head) * size + slots).flatten()
        dk.flatten(0, 2).index_add_(0, rows, (dproducts.mT @ query).flatten(0, 2))
        dv.flatten(0, 2).index_add_(0, rows, (weights.mT @ dout).flatten(0, 2))
    return dq, dk, dv


def _masked_backward(
    grad: Tensor, q: Tensor, held: KeyValues, places: Places, listed: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
) -> Sequence[Tensor]:
    """Dense attention's backward pass under the lists' mask, which is quicker while they hold many of the keys."""
    (shape,) = places.shapes
    grad, q, listed, out, lse = (x.unflatten(0, shape).transpose(1, 2) for x in (grad, q, listed, out, lse))
    k, v = (x.nan_to_num(0, 0, 0) for x in (held.keys, held.values))  # whoever saw such a key has no finite output
    dq, dk, dv = attention.tiled_backward(grad, AttentionInputs(q, k, v, None, None, None, scoring), out, lse, listed)
    return by_token(dq), dk, dv
