"""Attention over a cache of pages or rings, in torch.

torch's kernels want each text's keys side by side. A text whose pages are neighbours is read where it lies. Otherwise
the keys that its queries see are gathered, for several texts at once. Which slots those are is worked out once for all
layers: on the host if it knows the positions, and otherwise, as in a CUDA graph, on the device and with no shape that
depends on them.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...attention.scoring import Scoring
from ...core.dtypes import wide_dtype
from ...core.host import upload
from ...core.places import KeyValues, Places
from . import attention, fused, matmul

_MOST_GATHERED = {"cpu": 2**12}  # slots at once, by device: few enough to stay in a processor's cache
_MOST_GATHERED_ELSEWHERE = 2**16
_SPAN_MULTIPLE = 64  # of gathered slots, off the CPU. MPS compiles, and keeps, a graph for each shape that it meets.
_MPS_VECTOR_DIMS = (64, 96, 128)  # for which it has a kernel instead, up to eight queries


def store(k: Tensor, v: Tensor | None, held: KeyValues, places: Places) -> None:
    if held.keys.dtype == torch.float16 and k.dtype != torch.float16:
        # A key that overflows must show in the logits, and a soft cap or a score of -inf would hide an infinity.
        k = k.half().nan_to_num_(torch.nan, torch.nan, torch.nan)
        if v is not None:  # its value too: torch's CPU kernel takes NaN scores for hidden ones
            v = v + 0 * k.amax(dim=2, keepdim=True)
    slots, tokens, any_real = places.once(("targets", _layout(held)), lambda: _targets(held, places))
    for new, pages in [(k, held.keys)] if v is None else [(k, held.keys), (v, held.values)]:
        stored = _flat(pages)
        written = (new if tokens is None else new[tokens]).to(stored.dtype)
        stored[slots] = written if any_real is None else torch.where(any_real, written, stored[slots])


def block_ends(places: Places, block: int) -> Places:
    """The same pass, in which every token that does not end a block is padding."""

    def find() -> Places:
        positions = places.positions.where((places.positions + 1) % block == 0, -1)
        return Places(positions, places.rows, places.shapes)

    return places if block == 1 else places.once(("block ends", block), find)


def attend(q: Tensor, held: KeyValues, places: Places, sinks: Tensor | None, scoring: Scoring) -> Tensor:
    window = min(scoring.window or held.capacity, held.capacity)
    group = q.shape[1] // held.keys.shape[1]
    value_dim = held.values.shape[3]
    has_kernel = sinks is None and scoring.softcap is None and q.shape[2] in _MPS_VECTOR_DIMS
    most_unpadded = len(q) if not q.is_mps else 8 // group if has_kernel else 0
    key = "readings", _layout(held), window, most_unpadded
    readings = places.once(key, lambda: list(_readings(held, places, window, most_unpadded)))

    is_whole = len(readings) == 1 and isinstance(readings[0].tokens, slice) and not places.may_pad
    out = q if is_whole else q.new_zeros(*q.shape[:2], value_dim)
    for reading in readings:
        queries = q[reading.tokens].unflatten(0, reading.positions.shape).transpose(1, 2)
        method = _chunk if reading.is_chunk else _step
        keys = reading.read(held.keys)
        values = keys[..., :value_dim] if held.is_latent else reading.read(held.values)
        mixed = method(queries, keys, values, reading, sinks, scoring)
        mixed = mixed.transpose(1, 2).flatten(0, 1)
        if is_whole:
            return mixed.to(q.dtype).contiguous()
        out[reading.tokens] = mixed.to(q.dtype)
    return out.masked_fill_(places.positions[:, None, None] < 0, 0) if places.may_pad else out


class _Reading(NamedTuple):
    """Some texts' queries, and for each text the `span` keys that end at its last query."""

    tokens: slice | Tensor  # of the pass: [texts * queries]
    positions: Tensor  # [texts, queries]
    key_positions: Tensor  # [texts, span], below 0 where a text has fewer keys
    slots: int | Tensor  # the first of one text's, if they are neighbours, or else [texts * kv_heads * span]
    window: int
    is_chunk: bool
    is_dense: bool  # each text's queries are known to be its last positions, with no padding
    sees_all: bool
    masks: dict[Hashable, Tensor]

    def read(self, stored: Tensor) -> Tensor:
        """[texts, kv_heads, span, dim]"""
        texts, span = self.key_positions.shape
        _, heads, _, dim = stored.shape
        if isinstance(self.slots, Tensor):
            return _flat(stored).index_select(0, self.slots).view(texts, heads, span, dim)
        strides = heads * stored.stride(1), stored.stride(1), dim, 1
        return stored.as_strided((1, heads, span, dim), strides, stored.storage_offset() + self.slots * dim)

    def visible(self, queries: slice = slice(None), keys: slice = slice(None)) -> Tensor:
        """[texts, 1, queries, keys]"""
        last = self.positions[:, None, queries, None]
        key_positions = self.key_positions[:, None, None, keys]
        return (key_positions <= last) & (key_positions >= (last - self.window + 1).clamp(min=0))


def _chunk(q: Tensor, k: Tensor, v: Tensor, reading: _Reading, sinks: Tensor | None, scoring: Scoring) -> Tensor:
    """Many queries [texts, heads, length, dim], a tile of them at a time."""
    earlier = k.shape[2] - q.shape[2]  # keys before the first query's own
    out = torch.empty_like(q[..., : v.shape[3]])
    for queries in attention.query_tiles(q, k.shape[2]):
        keys = slice(None)
        if reading.is_dense:
            keys = slice(max(0, earlier + queries.start - reading.window + 1), earlier + queries.stop)
        tile = q[:, :, queries], k[:, :, keys], v[:, :, keys]
        out[:, :, queries], _ = attention.attend(*tile, reading.visible(queries, keys), sinks, scoring)
    return out


def _step(q: Tensor, k: Tensor, v: Tensor, reading: _Reading, sinks: Tensor | None, scoring: Scoring) -> Tensor:
    """The few queries of a decoding step, [texts, heads, queries, dim], in few calls. Padding may give NaN."""
    kv_heads = k.shape[1]
    group = q.shape[1] // kv_heads
    stacked = attention.stacked(q, kv_heads)
    masks = reading.masks
    is_plain = sinks is None and scoring.softcap is None and k.shape[2] <= (matmul.most_terms(q) or k.shape[2])
    if is_plain and v.shape == k.shape and _suits_public_kernel(q, is_masked=not reading.sees_all):
        # Before torch 2.13, MPS gives every text the first one's mask if that is broadcast over the heads.
        if not reading.sees_all and group not in masks:
            masks[group] = reading.visible().repeat(1, kv_heads, group, 1)
        dtype = torch.promote_types(q.dtype, k.dtype)
        inputs = stacked.to(dtype), k.to(dtype), v.to(dtype)
        return F.scaled_dot_product_attention(*inputs, masks.get(group), scale=scoring.scale).reshape(q.shape)

    dtype = wide_dtype(q.dtype)
    scores = (stacked.to(dtype) @ k.to(dtype).mT).view(*q.shape[:3], -1)
    if scoring.softcap is None:
        scores *= scoring.scale
    else:
        scores.mul_(scoring.scale / scoring.softcap).tanh_().mul_(scoring.softcap)
    if not reading.sees_all:
        if "hidden" not in masks:
            masks["hidden"] = ~reading.visible()
        scores.masked_fill_(masks["hidden"], -torch.inf)
    weights = fused.softmax_with_sinks(scores, sinks)
    return matmul.product(attention.stacked(weights, kv_heads), v.to(dtype)).view(*q.shape[:3], -1)


def _suits_public_kernel(q: Tensor, is_masked: bool) -> bool:
    """On a CPU, a hidden key that overflows would give NaN."""
    return not (q.is_cpu and is_masked)


# What follows from the places alone


def _flat(stored: Tensor) -> Tensor:
    """[slots of all pages and heads, dim], in the order of memory."""
    dim = stored.shape[3]
    return stored.as_strided((stored.numel() // dim, dim), (dim, 1))


def _layout(held: KeyValues) -> Hashable:
    """Layers that agree in this have their keys in the same slots."""
    return id(held.table), held.keys.shape, held.keys.stride()


def _nearest(held: KeyValues, places: Places) -> tuple[Tensor, Tensor, Tensor | None]:
    """The positions, the rows and the table: on the host if it knows them."""
    if places.host is None:
        return places.positions, places.rows, held.table
    positions, rows = torch.from_numpy(places.host)
    if held.table is None or held.host_table is None:
        return positions, rows, held.table
    return positions, rows, torch.from_numpy(held.host_table)


def _slots(held: KeyValues, table: Tensor | None, rows: Tensor, positions: Tensor) -> Tensor:
    """[texts, kv_heads, count]: indices into `_flat`, for rows [texts] and positions [texts, count]."""
    _, heads, page_size, dim = held.keys.shape
    page_stride, head_stride = (stride // dim for stride in held.keys.stride()[:2])
    pages = rows[:, None] if table is None else table[rows[:, None], positions // page_size].long()
    first_head = pages * page_stride + positions % page_size
    return first_head[:, None] + torch.arange(heads, device=rows.device)[:, None] * head_stride


def _targets(held: KeyValues, places: Places) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The slots [tokens, kv_heads] to write, the tokens that go there, and whether any is real, if that is in doubt.

    Selecting the real tokens could make the host wait. Instead each padding token repeats the first real one.
    """
    device = held.keys.device
    positions, rows, table = _nearest(held, places)
    if not places.may_pad:
        return _on(device, _slots(held, table, rows, positions[:, None])[..., 0]), None, None
    real = positions >= 0
    tokens = torch.where(real, torch.arange(len(real), device=real.device), real.int().argmax())
    slots = _slots(held, table, rows[tokens], positions[tokens, None].clamp(min=0))[..., 0]
    any_real = None if places.host is not None and real.any() else _on(device, real.any())
    return _on(device, slots), _on(device, tokens), any_real


def _readings(held: KeyValues, places: Places, window: int, most_unpadded: int) -> Iterator[_Reading]:
    """Off the CPU, a step with more than `most_unpadded` queries of one text has its span padded."""
    device = held.keys.device
    all_positions, all_rows, table = _nearest(held, places)
    for tokens, shape, is_chunk in _grids(places, window):
        positions = all_positions[tokens].view(shape)
        last = positions.amax(dim=1, keepdim=True)
        earliest = torch.where(positions < 0, last, positions).amin(dim=1, keepdim=True)
        first = (earliest - window + 1).clamp(min=0)
        texts, queries = shape

        is_known = places.host is not None
        span = max(1, int((last - first).max()) + 1) if is_known else min(held.capacity, window + queries - 1)
        is_exact = is_known and (device.type == "cpu" or (texts == 1 and (is_chunk or queries <= most_unpadded)))
        if is_known and not is_exact:
            span += -span % _SPAN_MULTIPLE
        key_positions = last + torch.arange(1 - span, 1, device=last.device)
        # In place of a key that it lacks, a text reads its first again: an unwritten slot could hold NaN.
        slots = _slots(held, table, all_rows[tokens][::queries], torch.maximum(key_positions, first))
        are_neighbours = is_exact and texts == 1 and bool((slots[0, 0].diff() == 1).all())
        yield _Reading(
            tokens if isinstance(tokens, slice) else _on(device, tokens),
            _on(device, positions),
            _on(device, key_positions),
            int(slots[0, 0, 0]) if are_neighbours else _on(device, slots.flatten()),
            window,
            is_chunk,
            is_dense=is_known and bool((positions >= 0).all()),
            sees_all=is_known and queries == 1 and bool((key_positions[:, :1] == first).all()),
            masks={},
        )


class _Grid(NamedTuple):
    """Tokens that are read together."""

    tokens: slice | Tensor
    shape: tuple[int, int]  # texts and queries
    is_chunk: bool


def _grids(places: Places, window: int) -> Iterator[_Grid]:
    start = 0
    for entries, length in places.shapes:
        stop = start + entries * length
        if length > 1 or places.host is None:
            yield _Grid(slice(start, stop), (entries, length), is_chunk=length > 1)
        else:
            yield from _by_text(places, range(start, stop), window)
        start = stop


def _by_text(places: Places, tokens: range, window: int) -> Iterator[_Grid]:
    """Single tokens, with a line for each text, so that a token and its draft read their keys once."""
    assert places.host is not None
    positions, rows = places.host.tolist()
    by_row = defaultdict(list)
    for token in tokens:
        if positions[token] >= 0:
            by_row[rows[token]].append(token)
    lines = list(by_row.values())

    def span(line: list[int]) -> int:
        return min(window, positions[line[-1]] + 1)

    most = _MOST_GATHERED.get(places.positions.device.type, _MOST_GATHERED_ELSEWHERE)
    if lines and len(lines) * max(map(span, lines)) > most:
        lines.sort(key=span, reverse=True)  # so that texts of like length are padded together
    while lines:
        count = max(1, most // max(map(span, lines)))
        taken, lines = lines[:count], lines[count:]
        width = max(map(len, taken))
        cells = [token for line in taken for token in line + line[-1:] * (width - len(line))]
        run = range(cells[0], cells[0] + len(cells))
        chosen = slice(run.start, run.stop) if cells == list(run) else torch.tensor(cells, device="cpu")
        yield _Grid(chosen, (len(taken), width), is_chunk=False)


def _on(device: torch.device, values: Tensor) -> Tensor:
    return values if values.device == device else upload(values, device)
