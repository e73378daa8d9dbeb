"""Dividing an engine's memory between its rows, its snapshots and its pools."""

import math
from bisect import bisect_right
from collections.abc import Sequence

from .. import ops
from ..cache import Cache
from ..cache.cache import LEAST_SLOTS
from ..cache.pages import PAGE, pages_for

_SLOTS_FOR_DRAFTS = 5  # of a recurrent layer's ring
_SNAPSHOTS_A_ROW = 3
_MOST_SNAPSHOTS = 64
_RECURRENT_SHARE = 0.5  # of the memory, at most, unless one row takes more


def fit(
    caches: Sequence[Cache],
    *,
    rows: int,
    context: int,
    pass_tokens: int,
    drafts: bool,
    most_bytes: int | None,
    group: ops.Group,
) -> tuple[int, int]:
    """Arrange the model's cache and any draft model's. Returns the rows and the context that the memory allows.

    Processes that share a model must come to the same numbers, so all go by the least memory and the largest pages.
    """
    most_bytes = None if most_bytes is None else -group.largest(-most_bytes)
    slots = max(_SLOTS_FOR_DRAFTS if drafts else LEAST_SLOTS, *(cache.slots for cache in caches))
    state_bytes = group.largest(sum(cache.state_bytes for cache in caches))

    def snapshots(rows: int) -> int:
        return min(_SNAPSHOTS_A_ROW * rows, _MOST_SNAPSHOTS)

    def recurrent_bytes(rows: int) -> int:
        return (rows * slots + snapshots(rows)) * state_bytes

    if most_bytes is not None:
        rows = max(1, bisect_right(range(1, rows + 1), _RECURRENT_SHARE * most_bytes, key=recurrent_bytes))
    for cache in caches:
        has_rows = rows <= len(cache.rows) and (most_bytes is None or not state_bytes)  # and recordings made on them
        cache.arrange(len(cache.rows) if has_rows else rows, slots, pass_tokens)
        cache.snapshots.most = snapshots(rows)

    pools = [(cache, pool) for cache in caches for pool in cache.pools]
    if most_bytes is None:
        for _, pool in pools:
            pool.limit = math.inf
        return rows, context

    # Every pool gets the same number of pages, or as many as its rows could ever use.
    columns = pages_for(context)
    usable = [cache.most_pages(pool, rows, columns) for cache, pool in pools]
    page_bytes = [group.largest(pool.page_bytes) for _, pool in pools]

    def total_bytes(pages: int) -> int:
        paged = sum(min(pages, most) * size for size, most in zip(page_bytes, usable, strict=True))
        return paged + recurrent_bytes(rows)

    pages = bisect_right(range(1, rows * columns + 1), most_bytes, key=total_bytes)
    if not pages:
        raise ValueError(f"cache_bytes must be at least {total_bytes(1):,}, which the first {PAGE} tokens take")
    for (cache, pool), most in zip(pools, usable, strict=True):
        pool.limit = min(pages, most)
        if pool.pages.size > pool.limit:  # an earlier engine left it
            pool.compact(0)
        if pool.limit < cache.most_pages(pool, 1, columns):
            context = min(context, pages * PAGE)
    return rows, context
