"""The back end that torch.compile sees.

Element-wise primitives and plain matmuls stay torch operators, which the compiler fuses. Whatever reads data on the
host, loops over a length or is better left to a kernel is a custom op, which calls the real back end when it runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from ..attention.scoring import AttentionInputs, Scoring
from ..core.dtypes import wide_dtype
from ..core.places import KeyValues, Places
from ..core.precision import Rounding, as_rounding
from ..core.recurrence import NgramHash
from ..quant.formats import WIDENED
from ..quant.packed import Matrix, Packed, format_of, matrix_from, storage_of
from . import Backend, running
from .portable import DeltaInputs


class Compiled(Backend):
    def checked_indices(self, indices: Tensor, size: int, what: str, lowest: int = 0) -> Tensor:
        return _checked_indices(indices, size, what, lowest)

    def gather_rows(self, table: Matrix, ids: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
        if isinstance(table, Packed) and table.format in WIDENED:  # the compiler cannot trace how a codebook is made
            return _gather_rows(*storage_of(table), table.format, ids, dtype, scale)
        return super().gather_rows(table, ids, dtype, scale)

    def gather_shards(self, shards: Sequence[Matrix], ids: Tensor, dtype: torch.dtype) -> Tensor:
        data, scales = zip(*[storage_of(shard) for shard in shards], strict=True)
        formats = " ".join([format_of(shard) or "dense" for shard in shards])
        return _gather_shards(list(data), list(scales), formats, ids, shards[0].shape[1], dtype)

    def scatter_rows(self, grad: Tensor, ids: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
        return _scatter_rows(grad, ids, rows, dtype)  # the compiler's atomic adds have no fixed order

    def matmul(
        self,
        x: Tensor,
        matrix: Matrix,
        offsets: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        scale: float = 1.0,
        into: Tensor | None = None,
        rounding: Rounding = "none",
    ) -> Tensor:
        plain = offsets is None and not _is_rounded(x, rounding)
        if plain and isinstance(matrix, Tensor) and matrix.element_size() >= x.element_size():
            y = super().matmul(x, matrix.to(x.dtype), bias=bias, scale=scale)
        else:
            transposed = isinstance(matrix, Packed) and matrix.transposed
            y = _matmul(x, *storage_of(matrix), format_of(matrix), transposed, offsets, bias, scale, rounding)
        return y if into is None else into + y

    def outer(
        self,
        grad: Tensor,
        x: Tensor,
        offsets: Tensor | None = None,
        *,
        into: Tensor | None = None,
        rounding: Rounding = "none",
    ) -> Tensor:
        if offsets is None and not _is_rounded(grad, rounding):
            return super().outer(grad, x, into=into)
        total = _outer(grad, x, offsets, rounding)
        return total if into is None else into + total

    def group(self, experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        return _group(experts, count)

    def attention(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        q, k, v, sinks, starts, mask, scoring, rounding = inputs
        return _attention([q, k, v, sinks, starts, mask], *scoring, rounding)

    def attention_backward(self, grad: Tensor, inputs: AttentionInputs, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
        q, k, v, sinks, starts, mask, scoring, rounding = inputs
        return _attention_backward(grad, out, lse, [q, k, v, sinks, starts, mask], *scoring, rounding)

    def store(self, k: Tensor, v: Tensor, held: KeyValues, places: Places) -> None:
        _store(k, v, held.keys, held.values, held.table, places.positions, places.rows)

    def cached_attention(
        self, q: Tensor, held: KeyValues, places: Places, sinks: Tensor | None, scoring: Scoring, rounding: Rounding
    ) -> Tensor:
        return _cached_attention(q, held.keys, held.values, held.table, *_plain(places), sinks, *scoring, rounding)

    def store_keys(self, k: Tensor, held: KeyValues, places: Places, block: int = 1) -> None:
        _store_keys(k, held.keys, held.table, places.positions, places.rows, block)

    def choose_keys(self, q: Tensor, weights: Tensor | None, index: KeyValues, places: Places, *others: Any) -> Tensor:
        return _choose_keys(q, weights, index.keys, index.table, *_plain(places), *others)

    def listed_attention(self, q: Tensor, held: KeyValues, places: Places, *others: Any) -> tuple[Tensor, Tensor]:
        listed, sinks, scoring, rounding = others
        cache = held.keys, held.values, held.table, *_plain(places)
        return _listed_attention(q, *cache, listed, sinks, scoring.scale, scoring.softcap, rounding)

    def causal_conv(
        self, x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None, dilation: int = 1
    ) -> Tensor:
        return _causal_conv(x, weight, starts, mask, dilation)

    def causal_conv_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None, dilation: int = 1
    ) -> tuple[Tensor, Tensor]:
        return _causal_conv_backward(grad, x, weight, starts, mask, dilation)

    def cached_causal_conv(
        self, x: Tensor, weight: Tensor, windows: Tensor, places: Places, dilation: int = 1
    ) -> Tensor:
        return _cached_causal_conv(x, weight, windows, *places.grid, dilation)

    def cached_hash_ngrams(self, ids: Tensor, hashing: NgramHash, windows: Tensor, places: Places) -> Tensor:
        return _cached_hash_ngrams(ids, *hashing, windows, *places.grid)

    def gated_delta(self, inputs: DeltaInputs, starts: Tensor | None, mask: Tensor | None) -> Tensor:
        return _gated_delta(*inputs, starts, mask)

    def gated_delta_backward(
        self, grad: Tensor, inputs: DeltaInputs, starts: Tensor | None, mask: Tensor | None
    ) -> list[Tensor]:
        return _gated_delta_backward(grad, *inputs, starts, mask)

    def cached_gated_delta(self, inputs: DeltaInputs, states: Tensor, places: Places) -> Tensor:
        return _cached_gated_delta(*inputs, states, *places.grid)


COMPILED = Compiled()


def _real(x: Tensor) -> Backend:
    return running(x.device, x.dtype)


def _is_rounded(x: Tensor, rounding: Rounding) -> bool:
    """Whether the real back end may round a plain matmul's input, which torch's operator would not."""
    return rounding == "fast" and x.is_cpu


def _attention_inputs(tensors: Sequence[Any], scoring: Scoring, rounding: str) -> AttentionInputs:
    """From the plain arguments that a custom op can take."""
    q, k, v, sinks, starts, mask = tensors
    if starts is not None:  # back ends remember what they read from it, and compiled code reuses its buffers
        starts = starts.clone()
    return AttentionInputs(q, k, v, sinks, starts, mask, scoring, as_rounding(rounding))


def _plain(places: Places) -> tuple[Tensor, Tensor, list[int]]:
    return places.positions, places.rows, [size for shape in places.shapes for size in shape]


def _places(positions: Tensor, rows: Tensor, sizes: list[int]) -> Places:
    return Places(positions, rows, list(zip(sizes[::2], sizes[1::2], strict=True)))


# Every result is contiguous and new, as the fake forms at the end promise.


@custom_op("fakmodels::checked_indices", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _checked_indices(indices: Tensor, size: int, what: str, lowest: int) -> Tensor:
    return Backend().checked_indices(indices, size, what, lowest).clone(memory_format=torch.contiguous_format)


@custom_op("fakmodels::gather_rows", mutates_args=())
def _gather_rows(
    data: Tensor, scales: Tensor | None, format: str, ids: Tensor, dtype: torch.dtype, scale: float
) -> Tensor:
    return running(data.device, dtype).gather_rows(matrix_from(data, scales, format), ids, dtype, scale).contiguous()


@custom_op("fakmodels::gather_shards", mutates_args=())
def _gather_shards(
    data: list[Tensor], scales: list[Tensor | None], formats: str, ids: Tensor, width: int, dtype: torch.dtype
) -> Tensor:
    shards = list(map(matrix_from, data, scales, [None if each == "dense" else each for each in formats.split()]))
    return running(ids.device, dtype).gather_shards(shards, ids, dtype).contiguous()


@custom_op("fakmodels::scatter_rows", mutates_args=())
def _scatter_rows(grad: Tensor, ids: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    return _real(grad).scatter_rows(grad, ids, rows, dtype).contiguous()


@custom_op("fakmodels::matmul", mutates_args=())
def _matmul(
    x: Tensor,
    data: Tensor,
    scales: Tensor | None,
    format: str | None,
    transposed: bool,
    offsets: Tensor | None,
    bias: Tensor | None,
    scale: float,
    rounding: str,
) -> Tensor:
    matrix = matrix_from(data, scales, format, transposed)
    return _real(x).matmul(x, matrix, offsets, bias=bias, scale=scale, rounding=as_rounding(rounding)).contiguous()


@custom_op("fakmodels::outer", mutates_args=())
def _outer(grad: Tensor, x: Tensor, offsets: Tensor | None, rounding: str) -> Tensor:
    return _real(grad).outer(grad, x, offsets, rounding=as_rounding(rounding)).to(grad.dtype).contiguous()


@custom_op("fakmodels::group", mutates_args=())
def _group(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    return Backend().group(experts, count)


@custom_op("fakmodels::attention", mutates_args=())
def _attention(
    tensors: list[Tensor | None], scale: float, softcap: float | None, window: int | None, rounding: str
) -> tuple[Tensor, Tensor]:
    inputs = _attention_inputs(tensors, Scoring(scale, softcap, window), rounding)
    out, lse = _real(inputs.q).attention(inputs)
    return out.contiguous(), lse.contiguous()


@custom_op("fakmodels::attention_backward", mutates_args=())
def _attention_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    tensors: list[Tensor | None],
    scale: float,
    softcap: float | None,
    window: int | None,
    rounding: str,
) -> list[Tensor]:
    inputs = _attention_inputs(tensors, Scoring(scale, softcap, window), rounding)
    return [x.to(inputs.q.dtype).contiguous() for x in _real(inputs.q).attention_backward(grad, inputs, out, lse)]


@custom_op("fakmodels::store", mutates_args=("keys", "values"))
def _store(
    k: Tensor, v: Tensor, keys: Tensor, values: Tensor, table: Tensor | None, positions: Tensor, rows: Tensor
) -> None:
    _real(k).store(k, v, KeyValues(keys, values, table), Places(positions, rows, [(len(k), 1)]))


@custom_op("fakmodels::cached_attention", mutates_args=())
def _cached_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor | None,
    positions: Tensor,
    rows: Tensor,
    sizes: list[int],
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
    window: int | None,
    rounding: str,
) -> Tensor:
    held = KeyValues(keys, values, table)
    places = _places(positions, rows, sizes)
    scoring = Scoring(scale, softcap, window)
    return _real(q).cached_attention(q, held, places, sinks, scoring, as_rounding(rounding)).contiguous()


@custom_op("fakmodels::store_keys", mutates_args=("keys",))
def _store_keys(k: Tensor, keys: Tensor, table: Tensor | None, positions: Tensor, rows: Tensor, block: int) -> None:
    _real(k).store_keys(k, KeyValues(keys, keys, table), Places(positions, rows, [(len(k), 1)]), block)


@custom_op("fakmodels::choose_keys", mutates_args=())
def _choose_keys(
    q: Tensor,
    weights: Tensor | None,
    keys: Tensor,
    table: Tensor | None,
    positions: Tensor,
    rows: Tensor,
    sizes: list[int],
    firsts: Tensor | None,
    budget: int,
    block: int,
) -> Tensor:
    places = _places(positions, rows, sizes)
    return _real(q).choose_keys(q, weights, KeyValues(keys, keys, table), places, firsts, budget, block)


@custom_op("fakmodels::listed_attention", mutates_args=())
def _listed_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor | None,
    positions: Tensor,
    rows: Tensor,
    sizes: list[int],
    listed: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
    rounding: str,
) -> tuple[Tensor, Tensor]:
    cache = KeyValues(keys, values, table), _places(positions, rows, sizes)
    return _real(q).listed_attention(q, *cache, listed, sinks, Scoring(scale, softcap, None), as_rounding(rounding))


@custom_op("fakmodels::causal_conv", mutates_args=())
def _causal_conv(x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None, dilation: int) -> Tensor:
    return _real(x).causal_conv(x, weight, starts, mask, dilation).contiguous()


@custom_op("fakmodels::causal_conv_backward", mutates_args=())
def _causal_conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None, dilation: int
) -> tuple[Tensor, Tensor]:
    dx, dweight = _real(grad).causal_conv_backward(grad, x, weight, starts, mask, dilation)
    return dx.contiguous(), dweight.contiguous()


@custom_op("fakmodels::cached_causal_conv", mutates_args=("windows",))
def _cached_causal_conv(
    x: Tensor, weight: Tensor, windows: Tensor, positions: Tensor, rows: Tensor | None, dilation: int
) -> Tensor:
    return _real(x).cached_causal_conv(x, weight, windows, Places.of_block(positions, rows), dilation).contiguous()


@custom_op("fakmodels::cached_hash_ngrams", mutates_args=("windows",))
def _cached_hash_ngrams(
    ids: Tensor,
    multipliers: Tensor,
    sizes: Tensor,
    offsets: Tensor,
    end: int,
    windows: Tensor,
    positions: Tensor,
    rows: Tensor,
) -> Tensor:
    hashing = NgramHash(multipliers, sizes, offsets, end)
    return _real(ids).cached_hash_ngrams(ids, hashing, windows, Places.of_block(positions, rows)).contiguous()


@custom_op("fakmodels::gated_delta", mutates_args=())
def _gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    normalize: bool,
    starts: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    return _real(q).gated_delta(DeltaInputs(q, k, v, g, beta, normalize), starts, mask).contiguous()


@custom_op("fakmodels::gated_delta_backward", mutates_args=())
def _gated_delta_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    normalize: bool,
    starts: Tensor | None,
    mask: Tensor | None,
) -> list[Tensor]:
    grads = _real(grad).gated_delta_backward(grad, DeltaInputs(q, k, v, g, beta, normalize), starts, mask)
    return [x.to(wide_dtype(grad.dtype)).contiguous() for x in grads]


@custom_op("fakmodels::cached_gated_delta", mutates_args=("states",))
def _cached_gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    normalize: bool,
    states: Tensor,
    positions: Tensor,
    rows: Tensor | None,
) -> Tensor:
    inputs = DeltaInputs(q, k, v, g, beta, normalize)
    return _real(q).cached_gated_delta(inputs, states, Places.of_block(positions, rows)).contiguous()


@_attention.register_fake
def _(tensors: list[Tensor], *_: object) -> tuple[Tensor, Tensor]:
    q, _k, v, *_others = tensors
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[:3], dtype=wide_dtype(q.dtype))


@_listed_attention.register_fake
def _(q: Tensor, keys: Tensor, values: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:2], values.shape[3]), q.new_empty(q.shape[:2], dtype=wide_dtype(q.dtype))


@_choose_keys.register_fake
def _(q: Tensor, *others: Any) -> Tensor:
    *_, budget, block = others
    return q.new_empty((q.shape[0], budget + block - 1), dtype=torch.int32)


@_gated_delta_backward.register_fake
def _(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *_: object) -> list[Tensor]:
    return [grad.new_empty(x.shape, dtype=wide_dtype(grad.dtype)) for x in (q, k, v, g, beta)]


@_gather_rows.register_fake
def _(data: Tensor, scales: Tensor | None, format: str, ids: Tensor, dtype: torch.dtype, *_: object) -> Tensor:
    return data.new_empty(len(ids), matrix_from(data, scales, format).shape[1], dtype=dtype)


@_matmul.register_fake
def _(x: Tensor, data: Tensor, scales: Tensor | None, format: str | None, transposed: bool, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], matrix_from(data, scales, format, transposed).shape[-2])


@_outer.register_fake
def _(grad: Tensor, x: Tensor, offsets: Tensor | None, rounding: str) -> Tensor:
    stack = () if offsets is None else (offsets.shape[0] - 1,)
    return grad.new_empty(*stack, grad.shape[1], x.shape[1])


_checked_indices.register_fake(lambda indices, *_: indices.new_empty(indices.shape))
_scatter_rows.register_fake(lambda grad, ids, rows, dtype: grad.new_empty(rows, grad.shape[1], dtype=dtype))
_gather_shards.register_fake(lambda _, __, ___, ids, width, dtype: ids.new_empty(ids.shape[0], width, dtype=dtype))
_cached_hash_ngrams.register_fake(lambda ids, _, sizes, *__: ids.new_empty(*ids.shape, len(sizes), dtype=torch.int64))
_group.register_fake(Backend().group)
_attention_backward.register_fake(lambda grad, out, lse, tensors, *_: [grad.new_empty(x.shape) for x in tensors[:3]])
_cached_attention.register_fake(lambda q, keys, values, *_: q.new_empty(*q.shape[:2], values.shape[3]))
_causal_conv.register_fake(lambda x, *_: x.new_empty(x.shape))
_causal_conv_backward.register_fake(lambda grad, x, w, *_: (grad.new_empty(x.shape), w.new_empty(w.shape)))
_cached_causal_conv.register_fake(lambda x, *_: x.new_empty(x.shape))
_gated_delta.register_fake(lambda q, k, v, *_: v.new_empty(v.shape))
_cached_gated_delta.register_fake(lambda q, k, v, *_: v.new_empty(v.shape))
