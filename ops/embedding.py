"""Rows of a table, by id."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import backends
from .backends import Backend
from .core.checks import FLOATS, check_devices, check_float, check_integer, check_shape, check_size
from .core.function import Gradients, Op, manual_backward, needs_grad
from .quant.packed import Matrix, Packed, format_of, matrix_from, storage_of


def embedding(
    ids: Tensor,
    weight: Matrix,
    *,
    scale: float = 1.0,
    padding_idx: int | None = None,
    dtype: torch.dtype | None = None,
    check_ids: bool = True,
) -> Tensor:
    """weight[ids] * scale, in `dtype` (the weight's by default, float32 for a packed one).

    An id outside the table raises IndexError. Row `padding_idx` is read like any other but gets no gradient.
    On a GPU that check waits for the device: `check_ids=False` skips it, for ids that come from `route`.
    """
    backend, dtype = _checked(ids, weight, dtype)
    data, scales = storage_of(weight)
    vocabulary, width = weight.shape
    if padding_idx is not None and not 0 <= padding_idx < vocabulary:
        raise ValueError(f"padding_idx {padding_idx} is outside the table of {vocabulary} rows")
    flat = ids.reshape(-1)
    if check_ids:
        flat = backend.checked_indices(flat, vocabulary, "token id")
    rows = Embedding.apply(backend, flat, data, scales, format_of(weight), scale, padding_idx, dtype)
    return rows.view(*ids.shape, width)


def sharded_embedding(ids: Tensor, shards: Sequence[Matrix], *, dtype: torch.dtype | None = None) -> Tensor:
    """`embedding` in the table that the shards would make if their rows were joined. Only the last may be shorter."""
    if not shards:
        raise ValueError("a table needs at least one shard")
    backend, dtype = _checked(ids, shards[0], dtype)
    rows, width = shards[0].shape
    *others, last = shapes = [shard.shape for shard in shards]
    if any(shape != (rows, width) for shape in others) or last[1:] != (width,) or not 0 < last[0] <= rows:
        raise ValueError(f"each shard must have shape [{rows}, {width}], and only the last may have fewer rows")
    data = [storage_of(shard)[0] for shard in shards]
    check_devices(ids, *data)
    flat = backend.checked_indices(ids.reshape(-1), sum(shape[0] for shape in shapes), "row")
    if not needs_grad(*data):
        return backend.gather_shards(shards, flat, dtype).view(*ids.shape, width)
    dense = [check_float("each shard of a table that learns", shard) for shard in shards]
    return ShardedEmbedding.apply(backend, flat, dtype, *dense).view(*ids.shape, width)


def _checked(ids: Tensor, weight: Matrix, dtype: torch.dtype | None) -> tuple[Backend, torch.dtype]:
    """The back end, and the result's dtype."""
    check_integer("ids", ids)
    if not isinstance(weight, Packed):
        check_float("weight", weight)
    elif weight.transposed:
        raise ValueError("weight must be packed along its width")
    check_shape("weight", weight.shape, "vocabulary", "width")
    data, _ = storage_of(weight)
    check_devices(ids, data)
    check_size("the output", ids.numel(), weight.shape[1])
    dtype = dtype or (torch.float32 if isinstance(weight, Packed) else data.dtype)
    if dtype not in FLOATS:
        raise TypeError(f"dtype must be a floating-point one, not {dtype}")
    return backends.select(ids.device, data.dtype if data.dtype == torch.float64 else dtype), dtype


class Embedding(Op):
    """y[i] = scale * table[ids[i]], for a table [vocabulary, width].

    The gradient of row r is scale * Σ g[i] over the places i where ids[i] = r.
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        ids: Tensor,
        data: Tensor,
        scales: Tensor | None,
        format: str | None,
        scale: float,
        padding_idx: int | None,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.backend = backend
        ctx.scale = scale
        ctx.padding_idx = padding_idx
        ctx.rows = data.shape[0]
        ctx.dtype = data.dtype
        ctx.save_for_backward(ids)
        return backend.gather_rows(matrix_from(data, scales, format), ids, dtype, scale)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (ids,) = ctx.saved_tensors
        table_grad = ctx.backend.scatter_rows(grad * ctx.scale, ids, ctx.rows, ctx.dtype)
        if ctx.padding_idx is not None:
            table_grad[ctx.padding_idx].zero_()
        return None, None, table_grad, None, None, None, None, None


class ShardedEmbedding(Op):
    """As `Embedding`. Each shard has its own rows of the table's gradient."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, ids: Tensor, dtype: torch.dtype, *shards: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.rows = [len(shard) for shard in shards]
        ctx.dtype = shards[0].dtype
        ctx.save_for_backward(ids)
        return backend.gather_shards(shards, ids, dtype)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (ids,) = ctx.saved_tensors
        return None, None, None, *ctx.backend.scatter_rows(grad, ids, sum(ctx.rows), ctx.dtype).split(ctx.rows)
