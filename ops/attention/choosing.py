"""Choosing the keys that sparse attention reads, with a small index.

Each token has one index key and a few index queries, and gives a key the score Σ weight * relu(q · k) over those
queries. Keys are chosen in blocks of neighbours, which may be of one. A finished block has the index key of its last
token. A query takes its best finished blocks, with ties to the earlier, and the block that is still unfinished. So a
choice depends only on the text up to the query, and holds for any text that starts alike. Nothing has a gradient.

A cache has one slot for each token's index key. Where a block's key is made from the mean of its tokens' raw keys,
those wait in their slots, and the finished key then takes the last one's. No slot depends on a later token, so a text
can be cut back anywhere.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import select
from ..core.checks import check_devices, check_float, check_integer, check_shape
from ..core.dtypes import widen
from ..core.function import without_autocast
from ..core.places import KeyValues, Places
from ..core.segments import Segments, checked_starts
from .preparation import by_token


def choose_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor | None = None,
    *,
    budget: int,
    block: int = 1,
    mask: Tensor | None = None,
    segments: Tensor | Segments | None = None,
) -> Tensor:
    """The keys of each query's best budget / block blocks and of its unfinished one, for `attention(indices=)`.

    q is [batch, heads, length, dim], k [batch, length, dim], and weights [batch, length, heads] or None for ones. The
    result is int32 [batch, length, budget + block - 1], in rising order and then -1. Blocks count from the start of
    each example, and skip padding, which chooses nothing.
    """
    _check_choice(q, k, weights, budget, block)
    batch, length, _ = k.shape
    columns, ranks, firsts = _without_padding(k, mask, segments)
    keys = (k if mask is None else k.take_along_dim(columns[..., None], dim=1)).detach()[:, None]
    firsts_by_token = None if segments is None else firsts.flatten()
    chosen = _choose(q, weights, KeyValues(keys, keys), Places.of_block(ranks), firsts_by_token, budget, block)
    if mask is None:
        return chosen
    listed = columns.int().gather(1, chosen.clamp(min=0).long().flatten(1))
    return listed.view(batch, length, chosen.shape[2]).where(chosen >= 0, -1)


def paged_choose_keys(
    q: Tensor, k: Tensor, weights: Tensor | None, index: KeyValues, places: Places, *, budget: int, block: int = 1
) -> Tensor:
    """`choose_keys` for a pass through a cache. It stores k in `index`, and gives positions in each token's text."""
    _check_choice(q, k, weights, budget, block)
    store_index(k, index, places, block)
    return _choose(q, weights, index, places, None, budget, block)


def store_index(k: Tensor, index: KeyValues, places: Places, block: int = 1) -> None:
    """Store k [batch, length, dim] for each token that ends a block. A pass that need not choose calls only this."""
    _check_keys(k, block)
    batch, length, dim = k.shape
    check_shape("the index", index.keys.shape, "pages", 1, "page_size", dim)
    check_shape("positions", places.positions.shape, batch * length)
    check_devices(k, index.keys, places.positions)
    if k.numel():
        with without_autocast(k):
            select(k.device, k.dtype).store_keys(k.detach().flatten(0, 1)[:, None], index, places, block)


def block_means(
    k: Tensor,
    positions: Tensor,
    block: int,
    *,
    mask: Tensor | None = None,
    segments: Tensor | Segments | None = None,
) -> tuple[Tensor, Tensor]:
    """At each token that ends a block, the block's mean of k [batch, length, dim], and its first token's position.

    positions is [batch or 1, length]. Other tokens get zeros. The blocks are those of `choose_keys`.
    """
    positions = _checked_positions(k, positions, block)
    columns, ranks, firsts = _without_padding(k, mask, segments)
    is_end = (ranks >= 0) & ((ranks - firsts + 1) % block == 0)
    members = [columns.gather(1, (ranks - back).clamp(min=0)) for back in reversed(range(block))]
    wide = widen(k.detach())
    means = torch.stack([wide.take_along_dim(member[..., None], dim=1) for member in members]).mean(dim=0)
    return means.where(is_end[..., None], 0).to(k.dtype), positions.gather(1, members[0]).where(is_end, 0)


def paged_block_means(
    k: Tensor, positions: Tensor, index: KeyValues, places: Places, block: int
) -> tuple[Tensor, Tensor]:
    """`block_means` for a pass through a cache, which keeps the raw keys of unfinished blocks."""
    positions = _checked_positions(k, positions, block)
    store_index(k, index, places)
    with without_autocast(k):
        means, firsts = select(k.device, k.dtype).block_means(index, places, positions.flatten(), block, k.dtype)
    return means.view(k.shape), firsts.view(positions.shape)


def _choose(
    q: Tensor, weights: Tensor | None, index: KeyValues, places: Places, firsts: Tensor | None, budget: int, block: int
) -> Tensor:
    batch, _, length, _ = q.shape
    shape = batch, length, budget + block - 1
    if not q.numel():
        return q.new_empty(shape, dtype=torch.int32)
    weights = None if weights is None else weights.detach().flatten(0, 1)
    with without_autocast(q):
        backend = select(q.device, q.dtype)
        return backend.choose_keys(by_token(q.detach()), weights, index, places, firsts, budget, block).view(shape)


class _RealTokens(NamedTuple):
    """A row's real tokens, counted from 0. Each part is [batch, length]."""

    columns: Tensor  # of the token with each rank
    ranks: Tensor  # of the token in each column, or -1 for padding
    firsts: Tensor  # the rank at which its example begins


def _without_padding(k: Tensor, mask: Tensor | None, segments: Tensor | Segments | None) -> _RealTokens:
    batch, length, _ = k.shape
    starts = checked_starts(k, batch, length, mask, segments)
    is_real = torch.ones(batch, length, dtype=torch.long, device=k.device) if mask is None else mask.long()
    earlier = is_real.cumsum(dim=1) - is_real
    firsts = torch.zeros_like(earlier) if starts is None else earlier.gather(1, starts)
    return _RealTokens(is_real.argsort(dim=1, descending=True, stable=True), earlier.where(is_real > 0, -1), firsts)


def _check_keys(k: Tensor, block: int) -> None:
    check_shape("k", check_float("k", k).shape, "batch", "length", "dim")
    if not isinstance(block, int) or block < 1:
        raise ValueError(f"block must be a positive whole number, not {block}")


def _checked_positions(k: Tensor, positions: Tensor, block: int) -> Tensor:
    _check_keys(k, block)
    check_integer("positions", positions)
    check_shape("positions", positions.shape, 1 if positions.shape[:1] == (1,) else len(k), k.shape[1])
    check_devices(k, positions)
    return positions.long().expand(k.shape[:2])


def _check_choice(q: Tensor, k: Tensor, weights: Tensor | None, budget: int, block: int) -> None:
    _check_keys(k, block)
    batch, length, dim = k.shape
    check_shape("q", check_float("q", q).shape, batch, "heads", length, dim)
    if 0 in (q.shape[1], dim):
        raise ValueError("an index needs at least one head and one channel")
    if weights is not None:
        check_shape("weights", check_float("weights", weights).shape, batch, length, q.shape[1])
    check_devices(q, k, weights)
    if k.dtype == torch.float64 and q.dtype != torch.float64:
        raise TypeError(f"float64 keys need float64 queries, not {q.dtype}")
    if not isinstance(budget, int) or budget < 1 or budget % block:
        raise ValueError(f"budget must be a positive multiple of the block's {block} keys, not {budget}")
