"""Top-k attention: each query reads only the keys listed for it, so the work is in proportion to k.

It is gathers and small products, in torch on every back end.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import Backend
from ..core.checks import check_float
from ..core.dtypes import wide_dtype, widen
from ..core.function import Gradients, Op, manual_backward
from .scoring import Scoring
from .softmax import in_view, sink_gradient, tile_backward, tile_weights

_TILE_ELEMENTS = 2**22  # gathered at once


def top_k_keys(scores: Tensor, k: int) -> Tensor:
    """Each query's k best keys among its own and the earlier ones, as `attention(indices=)` takes them.

    scores is [..., length, keys] and the result [..., length, k], best first, ties to the lower index. A query with
    fewer than k keys to choose from gets -1 in the remaining places.
    """
    check_float("scores", scores)
    if scores.dim() < 2 or scores.shape[-2] > scores.shape[-1]:
        raise ValueError(f"scores must be [..., length, keys] with length <= keys, not {list(scores.shape)}")
    if not isinstance(k, int) or k < 1:
        raise ValueError(f"k must be a positive whole number, not {k}")
    length, keys = scores.shape[-2:]
    positions = torch.arange(keys, device=scores.device)
    queries = positions[keys - length :, None]
    best = scores.masked_fill(positions > queries, -torch.inf).argsort(dim=-1, descending=True, stable=True)[..., :k]
    return torch.nn.functional.pad(best.masked_fill(best > queries, -1), (0, k - best.shape[-1]), value=-1)


class _Tile(NamedTuple):
    queries: slice
    rows: Tensor  # [batch, heads, queries, k]: rows of k and v, each flattened to [batch * kv_heads * keys, dim]
    visible: Tensor


def _tiles(
    q: Tensor, k: Tensor, starts: Tensor | None, mask: Tensor | None, indices: Tensor, scoring: Scoring
) -> Iterator[_Tile]:
    batch, heads, length, dim = q.shape
    kv_heads, keys = k.shape[1:3]
    indices = (indices if indices.dim() == 4 else indices[:, None]).long()
    indices = torch.nn.functional.pad(indices, (0, int(indices.shape[3] == 0)), value=-1)
    first_rows = torch.arange(batch * heads, device=q.device).view(batch, heads, 1, 1) // (heads // kv_heads) * keys
    positions = torch.arange(keys - length, keys, device=q.device)
    step = max(1, _TILE_ELEMENTS // max(1, batch * heads * indices.shape[3] * dim))
    for start in range(0, length, step):
        queries = slice(start, start + step)
        listed = indices[:, :, queries].sort(dim=3).values
        visible = in_view(
            listed, positions[queries, None], None if starts is None else starts[:, None, queries, None], scoring
        )
        visible &= listed > torch.nn.functional.pad(listed[..., :-1], (1, 0), value=-1)  # neither -1 nor a repeat
        if mask is not None:
            visible &= mask.gather(1, listed.clamp(min=0).flatten(1)).view_as(listed)
        listed = listed.where(visible, positions[queries, None])  # so that no hidden token's NaN is read
        yield _Tile(queries, first_rows + listed, visible)


class SparseAttention(Op):
    """`Attention`, where each query's softmax runs over the keys in indices [batch, (heads,) length, k] alone.

    Keys and values are gathered for a tile of queries at a time, and their gradients are added back by index.
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        starts: Tensor | None,
        mask: Tensor | None,
        indices: Tensor,
        scoring: Scoring,
    ) -> Tensor:
        out = q.new_empty(*q.shape[:3], v.shape[3])
        lse = q.new_empty(q.shape[:3], dtype=wide_dtype(q.dtype))
        all_keys = widen(k).flatten(0, 2)
        all_values = widen(v).flatten(0, 2)
        for queries, rows, visible in _tiles(q, k, starts, mask, indices, scoring):
            products = torch.einsum("bhqd,bhqkd->bhqk", widen(q[:, :, queries]), all_keys[rows])
            weights, lse[:, :, queries] = tile_weights(products, visible, sinks, scoring)
            out[:, :, queries] = torch.einsum("bhqk,bhqkd->bhqd", weights, all_values[rows])
        ctx.scoring = scoring
        ctx.save_for_backward(q, k, v, sinks, starts, mask, indices, out, lse)
        return out

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        q, k, v, sinks, starts, mask, indices, out, lse = ctx.saved_tensors
        _backend, _q, _k, _v, needs_dsinks, *_ = ctx.needs_input_grad
        scoring = ctx.scoring
        all_keys = widen(k).flatten(0, 2)
        all_values = widen(v).flatten(0, 2)
        dq = torch.empty_like(q)
        dk = all_keys.new_zeros(all_keys.shape)
        dv = all_values.new_zeros(all_values.shape)
        for queries, rows, visible in _tiles(q, k, starts, mask, indices, scoring):
            query = widen(q[:, :, queries])
            dout = widen(grad[:, :, queries])
            keys = all_keys[rows]
            products = torch.einsum("bhqd,bhqkd->bhqk", query, keys)
            weight_grads = torch.einsum("bhqd,bhqkd->bhqk", dout, all_values[rows])
            delta = (dout * out[:, :, queries]).sum(dim=3)
            weights, dproducts = tile_backward(products, visible, lse[:, :, queries], weight_grads, delta, scoring)
            dq[:, :, queries] = torch.einsum("bhqk,bhqkd->bhqd", dproducts, keys)
            dk.index_add_(0, rows.flatten(), (dproducts[..., None] * query[..., None, :]).flatten(0, 3))
            dv.index_add_(0, rows.flatten(), (weights[..., None] * dout[..., None, :]).flatten(0, 3))
        dsinks = sink_gradient(grad, sinks, out, lse) if needs_dsinks else None
        return None, dq, dk.view(k.shape), dv.view(v.shape), dsinks, None, None, None, None
