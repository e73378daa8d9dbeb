"""Attention over rings of keys and values [rows, kv_heads, capacity, dim], where position p is in slot p % capacity."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...attention.scoring import Scoring
from ...core.dtypes import wide_dtype
from . import attention, fused
from .places import Grid, Places

_DEVICE_SPAN_MULTIPLE = 64  # slots. MPS compiles, and keeps, a graph for each shape that it meets.


def store(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, positions: Tensor, rows: Tensor | None) -> None:
    if not k.numel():
        return
    if keys.dtype == torch.float16 and k.dtype != torch.float16:
        # A key that overflows must show in the logits, and a soft cap or a score of -inf would hide an infinity.
        k = k.half().nan_to_num_(torch.nan, torch.nan, torch.nan)
        v = v + 0 * k.amax(dim=3, keepdim=True)  # its value too: torch's CPU kernel takes NaN scores for hidden ones
    places = Places.of(positions, rows)
    if places.may_pad:
        entries, columns, ring_rows, slots, any_real = places.once(_real_targets, keys.shape[2])
        for new, ring in ((k, keys), (v, values)):
            written = new[entries, :, columns].to(ring.dtype)  # [tokens, kv_heads, dim]
            if any_real is not None:
                written = torch.where(any_real, written, ring[ring_rows, :, slots])
            ring[ring_rows, :, slots] = written
    elif (run := places.once(_one_run, keys.shape[2])) is not None:
        keys[run] = k
        values[run] = v
    else:
        targets = places.once(_targets, keys.shape[1], keys.shape[2])
        keys[targets] = k.to(keys.dtype)
        values[targets] = v.to(values.dtype)


def _one_run(places: Places, capacity: int) -> tuple[slice, ...] | None:
    """Where in a ring the tokens go, if they lie side by side."""
    assert places.host is not None
    positions, rows = places.host
    batch, length = positions.shape
    row = int(rows[0])
    start = int(positions[0, 0]) % capacity
    if batch > 1 or start + length > capacity:
        return None
    return slice(row, row + 1), slice(None), slice(start, start + length)


def _targets(places: Places, kv_heads: int, capacity: int) -> tuple[Tensor, ...]:
    """An index into a ring that gives [batch, kv_heads, length, dim]."""
    heads = torch.arange(kv_heads, device=places.positions.device)
    return places.ring_rows()[:, None, None], heads[:, None], places.positions[:, None] % capacity


def _real_targets(places: Places, capacity: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Selecting the real tokens could make the host wait. Instead each padding token repeats the first real one.

    The last result says whether there is one, and is None if the host knows that there is.
    """
    positions = places.positions
    batch, length = positions.shape
    real = positions.flatten() >= 0
    tokens = torch.where(real, torch.arange(batch * length, device=real.device), real.int().argmax())
    entries = tokens // length
    columns = tokens % length
    ring_rows = entries if places.rows is None else places.rows[entries]
    any_real = None if places.host is not None and places.host.positions.max() >= 0 else real.any()
    return entries, columns, ring_rows, positions[entries, columns] % capacity, any_real


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    rows: Tensor | None,
    sinks: Tensor | None,
    scoring: Scoring,
) -> Tensor:
    if not q.numel():
        return torch.empty_like(q)
    places = Places.of(positions, rows)
    grid = places.once(Grid.of)
    capacity = keys.shape[2]
    span = places.once(_span, capacity)
    keys = keys[grid.rows, :, :span]
    values = values[grid.rows, :, :span]
    if q.shape[2] > 1:
        return _chunk(q, keys, values, places, capacity, sinks, scoring)
    out = grid.restored(_step(grid.arranged(q), keys, values, places, capacity, sinks, scoring), 1)
    return out.masked_fill(places.once(_padding), 0) if places.may_pad else out


def _chunk(
    q: Tensor, keys: Tensor, values: Tensor, places: Places, capacity: int, sinks: Tensor | None, scoring: Scoring
) -> Tensor:
    """Several tokens of each row, a tile of them at a time."""
    tiles = attention.query_tiles(q, keys.shape[2])
    out = torch.empty_like(q)
    for queries in tiles:
        if len(tiles) == 1:  # the masks of many tiles would together take memory quadratic in the length
            visible = places.once(_visible, capacity, scoring.window)
        else:
            visible = _visible(places, capacity, scoring.window, queries)
        span = visible.shape[3]
        tile = q[:, :, queries], keys[:, :, :span], values[:, :, :span]
        out[:, :, queries], _ = attention.attend(*tile, visible, sinks, scoring)
    return out


def _step(
    q: Tensor, keys: Tensor, values: Tensor, places: Places, capacity: int, sinks: Tensor | None, scoring: Scoring
) -> Tensor:
    """The few queries of a decode step, [rows, heads, queries, dim], in few calls. Padding may give NaN."""
    heads = q.shape[1]
    kv_heads = keys.shape[1]
    view = capacity, scoring.window
    if fused.applies(q, values, scoring):
        splits = places.once(_splits, *view, kv_heads, heads // kv_heads, q.dtype)
        return fused.efficient_in_splits(q, keys, values, splits, sinks, scoring)

    stacked = attention.stacked(q, kv_heads)
    sees_all = places.once(_sees_all, *view)
    if sinks is None and scoring.softcap is None and fused.suits_public_kernel(q, is_masked=not sees_all):
        mask = None if sees_all else places.once(_stacked_visible, *view, kv_heads, heads // kv_heads)
        dtype = torch.promote_types(q.dtype, keys.dtype)
        inputs = stacked.to(dtype), keys.to(dtype), values.to(dtype)
        return F.scaled_dot_product_attention(*inputs, mask, scale=scoring.scale).reshape(q.shape).to(q.dtype)

    dtype = wide_dtype(q.dtype)
    scores = (stacked.to(dtype) @ keys.to(dtype).mT).view(*q.shape[:3], -1)
    if scoring.softcap is None:
        scores *= scoring.scale
    else:
        scores.mul_(scoring.scale / scoring.softcap).tanh_().mul_(scoring.softcap)
    if not sees_all:
        scores.masked_fill_(places.once(_hidden, *view), -torch.inf)
    weights = fused.softmax_with_sinks(scores, sinks)
    return (attention.stacked(weights, kv_heads) @ values.to(dtype)).view(q.shape).to(q.dtype)


# What follows from the places alone. A mask's queries are arranged as in the grid.


def _span(places: Places, capacity: int, queries: slice = slice(None)) -> int:
    """How many of the first slots to read. Those past the last position are empty, or in the future."""
    if places.host is None:
        return capacity
    span = max(0, int(places.host.positions[:, queries].max())) + 1
    multiple = 1 if places.positions.is_cpu else _DEVICE_SPAN_MULTIPLE
    return min(capacity, span + -span % multiple)


def _sees_all(places: Places, capacity: int, window: int | None) -> bool:
    """Whether no query needs a mask."""
    span = _span(places, capacity)
    if places.host is None or (window is not None and window < span):
        return False
    return int(places.host.positions.min()) >= span - 1


def _visible(places: Places, capacity: int, window: int | None, queries: slice = slice(None)) -> Tensor:
    """[rows, 1, queries, span]. A slot's age is how far before the query its key stands."""
    positions = places.once(Grid.of).positions[:, None, queries, None]
    ages = (positions - torch.arange(_span(places, capacity, queries), device=positions.device)) % capacity
    return ages <= (positions if window is None or window >= capacity else positions.clamp(max=window - 1))


def _hidden(places: Places, capacity: int, window: int | None) -> Tensor:
    return ~_visible(places, capacity, window)


def _stacked_visible(places: Places, capacity: int, window: int | None, kv_heads: int, group: int) -> Tensor:
    """Before torch 2.13, MPS gives every row the first row's mask if that is broadcast over the heads."""
    return _visible(places, capacity, window).repeat(1, kv_heads, group, 1)


def _splits(
    places: Places, capacity: int, window: int | None, kv_heads: int, group: int, dtype: torch.dtype
) -> fused.Splits:
    return fused.Splits.of(_visible(places, capacity, window), kv_heads, group, dtype)


def _padding(places: Places) -> Tensor:
    return places.positions[:, None, :, None] < 0
