"""Hashing each token, together with those just before it, to rows of a table. Nothing here has a gradient."""

import torch
from torch import Tensor

from . import backends
from .core.checks import check_devices, check_integer, check_shape
from .core.places import Places
from .core.recurrence import NgramHash
from .core.segments import Segments, checked_starts


def hash_ngrams(
    ids: Tensor, hashing: NgramHash, *, mask: Tensor | None = None, segments: Tensor | Segments | None = None
) -> Tensor:
    """From ids [batch, length] to each head's row, [batch, length, heads].

    With t₀ the token, tⱼ the one j before it and μ the multipliers, an n-gram's hash is t₀μ₀ xor ... xor tₙ₋₁μₙ₋₁ in
    int64. Pairs serve the first heads, triples as many more, and so on. A head's row is hash % size + offset.

    A token from before an example's start, or before an earlier end token, counts as the end token. Padding, which
    `mask` marks with False, is stepped over and gives zeros.
    """
    _check(ids, hashing)
    starts = checked_starts(ids, ids.shape[0], ids.shape[1], mask, segments)
    return backends.select(ids.device, torch.float32).hash_ngrams(ids, hashing, starts, mask)


def cached_hash_ngrams(ids: Tensor, hashing: NgramHash, windows: Tensor, places: Places) -> Tensor:
    """Go on from the ids before, and store the latest.

    windows [rows, slots, n - 1] is a ring of states in int64, as `cached_gated_delta` describes. It holds each id less
    the end token's, oldest first, so that zeros begin a text.
    """
    _check(ids, hashing)
    check_shape("positions", places.grid[0].shape, *ids.shape)
    check_shape("windows", windows.shape, "rows", "slots", len(hashing.multipliers) - 1)
    check_devices(ids, windows, places.positions, places.rows)
    if windows.dtype != torch.int64 or not windows.is_contiguous() or not windows.numel():
        raise ValueError("windows must be a contiguous int64 tensor, with at least one row and one slot")
    return backends.select(ids.device, torch.float32).cached_hash_ngrams(ids, hashing, windows, places)


def _check(ids: Tensor, hashing: NgramHash) -> None:
    multipliers, sizes, offsets, _ = hashing
    for name, tensor in (("ids", ids), ("multipliers", multipliers), ("sizes", sizes), ("offsets", offsets)):
        check_integer(name, tensor)
    check_shape("ids", ids.shape, "batch", "length")
    check_shape("multipliers", multipliers.shape, "n")
    check_shape("sizes", sizes.shape, "heads")
    check_shape("offsets", offsets.shape, len(sizes))
    check_devices(ids, multipliers, sizes, offsets)
    if len(multipliers) < 2 or len(sizes) % (len(multipliers) - 1):
        raise ValueError(f"{len(sizes)} heads cannot be shared evenly by n-grams of 2 to {len(multipliers)} tokens")
