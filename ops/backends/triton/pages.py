"""Finding a position's slot in a cache of pages or rings (see ops/core/places.py), and a small cache for the guard."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Hashable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...core.places import KeyValues, Places
from ..guard import Draw

# These change from pass to pass, and Triton would compile again for each alignment that it met.
CHANGING = ["positions", "rows", "columns", "length"]


def cache_arguments(held: KeyValues, places: Places) -> dict[str, Any]:
    keys, values, table, _ = held
    _, kv_heads, page_size, dim = keys.shape
    return {
        "keys": keys,
        "values": values,
        "page_stride": keys.stride(0),
        "head_stride": keys.stride(1),
        "table": table,
        "columns": page_size if table is None else table.stride(0),  # of a ring, or of the table
        "positions": places.positions.contiguous(),
        "rows": places.rows.contiguous(),
        "KV_HEADS": kv_heads,
        "DIM": dim,
        "PAGE": None if table is None else page_size,
    }


def cache_variant(held: KeyValues) -> Hashable:
    _, kv_heads, page_size, dim = held.keys.shape
    return kv_heads, dim, held.keys.dtype, None if held.table is None else page_size


def shares_channels(held: KeyValues) -> bool:
    """Whether the values are a view of the keys' first channels."""
    keys, values = held.keys, held.values
    return held.is_latent and (keys.data_ptr(), keys.stride()) == (values.data_ptr(), values.stride())


def dense_slots(held: KeyValues) -> KeyValues:
    """A cache's own layout, for the keys of a pass that has no cache."""
    if held.table is not None:
        return held
    keys = held.keys.contiguous()
    return KeyValues(keys, keys[..., : held.values.shape[3]] if shares_channels(held) else held.values.contiguous())


@triton.jit
def slot_offsets(table, columns, page_stride, row, position, DIM: tl.constexpr, PAGE: tl.constexpr):
    """In elements, within one head."""
    if table is None:
        offsets = row * page_stride + (position % columns).to(tl.int64) * DIM
    else:
        page = tl.load(table + row * columns + position // PAGE)
        offsets = page.to(tl.int64) * page_stride + position % PAGE * DIM
    return offsets


def scratch_cache(draw: Draw, held: KeyValues, rows: int, slots: int) -> KeyValues:
    """With at least so many slots in each row. Pages are listed backwards."""
    _, kv_heads, page_size, _ = held.keys.shape
    columns = triton.cdiv(slots, page_size)
    shape = (rows, kv_heads, slots) if held.table is None else (rows * columns, kv_heads, page_size)
    keys = draw.like(held.keys, *shape).contiguous()
    values = keys[..., : held.values.shape[3]] if shares_channels(held) else draw.like(held.values, *shape).contiguous()
    if held.table is None:
        return KeyValues(keys, values)
    return KeyValues(keys, values, draw.arange(0, rows * columns).flip(0).int().view(rows, columns))


def scratch_places(draw: Draw, shapes: Sequence[tuple[int, int]], end: int) -> Places:
    """Entry i is in row i, and stops at `end` - i. The very first token is padding."""
    lengths = [length for entries, length in shapes for _ in range(entries)]
    positions = torch.cat([draw.arange(end - length, end) - row for row, length in enumerate(lengths)])
    positions[0] = -1
    rows = torch.cat([positions.new_full((length,), row) for row, length in enumerate(lengths)])
    return Places(positions, rows, shapes)
