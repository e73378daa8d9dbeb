"""Launching the kernels for attention over a cache, once for each block of a pass."""

from torch import Tensor

from ...attention.scoring import Scoring
from ...core.places import KeyValues, Places
from .arguments import ceil_div, empty, heads, integers
from .attention import shared_arguments
from .launch import Kernels
from .layout import Fields


def store(kernels: Kernels, k: Tensor, v: Tensor, held: KeyValues, places: Places) -> None:
    tokens, kv_heads, dim = k.shape
    kernels.launch(
        "store",
        k=heads(k.float()[:, :, None]),
        v=heads(v.float()[:, :, None]),
        keys=heads(held.keys),
        values=heads(held.values),
        positions=integers(places.positions),
        pages=_pages(held, places.rows),
        tokens=tokens,
        kv_heads=kv_heads,
        dim=dim,
    )


def attend(
    kernels: Kernels, q: Tensor, held: KeyValues, places: Places, sinks: Tensor | None, scoring: Scoring, pairs: bool
) -> Tensor:
    """With `pairs`, a chunk's matmuls are rounded to bfloat16."""
    out = empty(*q.shape)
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


def _decode(kernels: Kernels, shared: Fields) -> None:
    """Attention for one query per entry."""
    splits = ceil_div(min(shared["keys"], shared["window"] or shared["keys"]), kernels.constant("split_keys"))
    partials = empty(shared["batch"], shared["heads"], splits, 2 + shared["dim"])
    kernels.launch("attend_splits", attention=shared, partials=partials, most_splits=splits)
    kernels.launch("merge_splits", attention=shared, partials=partials, most_splits=splits)


def _pages(held: KeyValues, rows: Tensor) -> Fields:
    """`Pages` in attention.h."""
    count, width = (len(held.keys), 0) if held.table is None else held.table.shape
    cache = {"rows": integers(rows), "count": count}
    return {"cache": cache, "table": held.table, "width": width, "size": held.keys.shape[2]}
