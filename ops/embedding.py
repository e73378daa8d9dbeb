"""Rows of a table, by id."""

from typing import Any

import torch
from torch import Tensor

from . import backends
from .backends import Backend
from .core.checks import FLOATS, check_devices, check_float, check_integer, check_shape, check_size
from .core.function import Gradients, Op, manual_backward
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
    check_integer("ids", ids)
    if not isinstance(weight, Packed):
        check_float("weight", weight)
    elif weight.transposed:
        raise ValueError("weight must be packed along its width")
    check_shape("weight", weight.shape, "vocabulary", "width")
    data, scales = storage_of(weight)
    check_devices(ids, data)
    vocabulary, width = weight.shape
    check_size("the output", ids.numel(), width)
    if padding_idx is not None and not 0 <= padding_idx < vocabulary:
        raise ValueError(f"padding_idx {padding_idx} is outside the table of {vocabulary} rows")
    dtype = dtype or (torch.float32 if isinstance(weight, Packed) else data.dtype)
    if dtype not in FLOATS:
        raise TypeError(f"dtype must be a floating-point one, not {dtype}")
    backend = backends.select(ids.device, data.dtype if data.dtype == torch.float64 else dtype)
    flat = ids.reshape(-1)
    if check_ids:
        flat = backend.checked_indices(flat, vocabulary, "token id")
    rows = Embedding.apply(backend, flat, data, scales, format_of(weight), scale, padding_idx, dtype)
    return rows.view(*ids.shape, width)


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
