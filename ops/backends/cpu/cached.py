"""Launching the kernels for attention over a cache, dense or sparse."""

import torch
from torch import Tensor

from ...attention.scoring import Scoring
from ...core.places import KeyValues, Places
from .arguments import ceil_div, empty, heads, integers
from .attention import shared_arguments
from .launch import Kernels
from .layout import Fields

_MOST_SCORES = 2**24  # of an index, at once
_MOST_DECODED = 32  # tokens with lists at once, each of which needs room for its splits


def store(kernels: Kernels, k: Tensor, v: Tensor | None, held: KeyValues, places: Places, block: int = 1) -> None:
    tokens, kv_heads, dim = k.shape
    kernels.launch(
        "store",
        k=heads(k.float()[:, :, None]),
        v=heads(None if v is None else v.float()[:, :, None]),
        keys=heads(held.keys),
        values=heads(held.values),
        positions=integers(places.positions),
        pages=_pages(held, places.rows),
        tokens=tokens,
        kv_heads=kv_heads,
        dim=dim,
        block=block,
    )


def attend(
    kernels: Kernels, q: Tensor, held: KeyValues, places: Places, sinks: Tensor | None, scoring: Scoring, pairs: bool
) -> Tensor:
    """With `pairs`, a chunk's matmuls are rounded to bfloat16."""
    out = empty(*q.shape[:2], held.values.shape[3])
    for tokens, block in places.blocks:
        positions, rows = block.grid
        is_chunk = positions.shape[1] > 1
        queries, results = (x[tokens].unflatten(0, positions.shape).transpose(1, 2) for x in (q, out))
        shared = shared_arguments(
            queries, held.keys, held.values, results, scoring, pairs=pairs and is_chunk, sinks=sinks
        )
        shared = {**shared, "keys": held.capacity, "positions": integers(positions), "pages": _pages(held, rows)}
        if is_chunk:
            kernels.launch("attention", attention=shared, lse=None)
        else:
            _decode(kernels, shared)
    return out


def attend_to_listed(
    kernels: Kernels,
    q: Tensor,
    held: KeyValues,
    places: Places,
    listed: Tensor,
    sinks: Tensor | None,
    scoring: Scoring,
    pairs: bool,
) -> tuple[Tensor, Tensor]:
    """Each token is an entry, with its list [k] for keys. A chunk goes to flash attention if its heads fill a tile."""
    out = empty(*q.shape[:2], held.values.shape[3])
    lse = empty(*q.shape[:2])
    scoring = scoring._replace(window=None)  # the lists have seen to that

    def arguments(tokens: slice, pairs: bool = False) -> Fields:
        queries, results = q[tokens, :, None], out[tokens, :, None]
        shared = shared_arguments(queries, held.keys, held.values, results, scoring, pairs=pairs, sinks=sinks)
        pages = _pages(held, places.rows[tokens])
        return {**shared, "keys": listed.shape[1], "listed": listed[tokens].contiguous(), "pages": pages}

    fills_a_tile = q.shape[1] // held.keys.shape[1] >= kernels.constant("tile_columns")
    for tokens, block in places.blocks:
        if fills_a_tile and block.shapes[0][1] > 1:
            kernels.launch("attention", attention=arguments(tokens, pairs), lse=lse[tokens])
        else:
            for part in _parts(range(len(q))[tokens], _MOST_DECODED):
                _decode(kernels, arguments(part), lse[part])
    return out, lse


def _parts(tokens: range, size: int) -> list[slice]:
    return [slice(start, min(start + size, tokens.stop)) for start in tokens[::size]]


def block_means(
    kernels: Kernels, index: KeyValues, places: Places, positions: Tensor, block: int
) -> tuple[Tensor, Tensor]:
    means = empty(len(positions), index.keys.shape[3])
    firsts = empty(len(positions), dtype=torch.int64)
    fields = _index(index, places, slice(None), None, block)
    kernels.launch("block_means", index=fields, rope_positions=integers(positions), means=means, first_positions=firsts)
    return means, firsts


def choose(
    kernels: Kernels,
    q: Tensor,
    weights: Tensor | None,
    index: KeyValues,
    places: Places,
    firsts: Tensor | None,
    budget: int,
    block: int,
) -> Tensor:
    chosen = empty(len(q), budget + block - 1, dtype=torch.int32)
    step = max(1, _MOST_SCORES * block // index.capacity)
    ranks = empty(min(step, len(q)), index.capacity // block)  # as floats, whose memory the next layer may reuse
    for tokens in _parts(range(len(q)), step):
        choice = {
            "index": _index(index, places, tokens, firsts, block),
            "q": heads(q[tokens, :, None].float()),
            "weights": heads(None if weights is None else weights[tokens, :, None, None].float()),
            "heads": q.shape[1],
            "budget": budget,
            "ranks": ranks,
            "chosen": chosen[tokens],
        }
        kernels.launch("score_blocks", **choice)
        kernels.launch("list_best_blocks", **choice)
    return chosen


def _index(index: KeyValues, places: Places, tokens: slice, firsts: Tensor | None, block: int) -> Fields:
    """`Index` in choose.c."""
    positions = places.positions[tokens]
    return {
        "keys": heads(index.keys),
        "pages": _pages(index, places.rows[tokens]),
        "positions": integers(positions),
        "firsts": None if firsts is None else integers(firsts[tokens]),
        "tokens": len(positions),
        "dim": index.keys.shape[3],
        "block": block,
        "capacity": index.capacity,
    }


def _decode(kernels: Kernels, shared: Fields, lse: Tensor | None = None) -> None:
    """Attention for one query per entry."""
    splits = ceil_div(min(shared["keys"], shared["window"] or shared["keys"]), kernels.constant("split_keys"))
    partials = empty(shared["batch"], shared["heads"], splits, 2 + shared["value_dim"])
    kernels.launch("attend_splits", attention=shared, partials=partials, most_splits=splits, lse=None)
    kernels.launch("merge_splits", attention=shared, partials=partials, most_splits=splits, lse=lse)


def _pages(held: KeyValues, rows: Tensor) -> Fields:
    """`Pages` in attention.h."""
    count, width = (len(held.keys), 0) if held.table is None else held.table.shape
    cache = {"rows": integers(rows), "count": count}
    return {"cache": cache, "table": held.table, "width": width, "size": held.keys.shape[2]}
