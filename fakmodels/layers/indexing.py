"""What an indexer calls to choose the keys of sparse attention, with or without a cache.

ops/attention/choosing.py says how keys are chosen, and gives the shapes.
"""

from torch import Tensor

from .. import ops
from ..cache.keys import KVPages
from .context import Context


def choose_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor | None,
    context: Context,
    cache: KVPages | None,
    *,
    budget: int,
    block: int = 1,
) -> Tensor | None:
    """The `indices` for attention: None if every query is known to choose all its keys. A cache stores k."""
    most_chosen = budget + block - 1
    batch = context.batch
    if cache is None or batch is None:
        if k.shape[1] <= most_chosen:
            return None
        return ops.choose_keys(q, k, weights, budget=budget, block=block, mask=context.mask, segments=context.segments)
    index = cache.index_for(k, batch)
    host = None if batch.is_recorded else batch.places.host
    if (index.capacity if host is None else host[0].max() + 1) <= most_chosen:
        ops.store_index(k, index, batch.places, block)
        return None
    return ops.paged_choose_keys(q, k, weights, index, batch.places, budget=budget, block=block)


def block_means(k: Tensor, context: Context, cache: KVPages | None, *, block: int) -> tuple[Tensor, Tensor]:
    """At each token that ends a block, the mean of the block's raw keys and the position of its first."""
    batch = context.batch
    if cache is None or batch is None:
        return ops.block_means(k, context.positions, block, mask=context.mask, segments=context.segments)
    return ops.paged_block_means(k, context.positions, cache.index_for(k, batch), batch.places, block)
