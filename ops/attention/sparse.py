"""Top-k attention: each query reads only the keys listed for it, so the work is in proportion to k.

choosing.py makes such lists from an index, and `top_k_keys` from any scores.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import Backend
from ..core.checks import check_float
from ..core.function import Gradients, Op, apply, manual_backward
from ..core.places import KeyValues, Places
from .lists import NO_KEY, in_rising_order
from .preparation import by_token
from .scoring import AttentionInputs, Scoring
from .softmax import in_view, sink_gradient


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
    return F.pad(best.masked_fill(best > queries, -1), (0, k - best.shape[-1]), value=-1)


def sparse_attention(inputs: AttentionInputs, indices: Tensor) -> Tensor:
    """For `attention`, which has checked the arguments."""
    q, k, v, sinks, starts, mask, scoring, _ = inputs
    batch, heads, length, _ = q.shape
    positions = torch.arange(k.shape[2] - length, k.shape[2], device=q.device).expand(batch, length)
    listed = _visible(by_token(indices if indices.dim() == 4 else indices[:, None]), positions, starts, mask, scoring)
    out = apply(SparseAttention, by_token(q), k, v, sinks, positions, listed, scoring)
    return out.view(batch, length, heads, v.shape[3]).transpose(1, 2)


def _visible(
    indices: Tensor, positions: Tensor, starts: Tensor | None, mask: Tensor | None, scoring: Scoring
) -> Tensor:
    """Lists [tokens, heads or 1, k] of only those indices that each query sees, and each once."""
    keys = F.pad(indices.int(), (0, int(indices.shape[2] == 0)), value=-1).sort(dim=2).values
    visible = in_view(keys, positions.reshape(-1, 1, 1), None if starts is None else starts.reshape(-1, 1, 1), scoring)
    visible &= keys > F.pad(keys[..., :-1], (1, 0), value=-1)  # neither -1 nor a repeat
    if mask is not None:
        visible &= mask.gather(1, keys.clamp(min=0).long().unflatten(0, positions.shape).flatten(1)).view_as(keys)
    return in_rising_order(keys.where(visible, NO_KEY))


class SparseAttention(Op):
    """`Attention`, where each query's softmax runs over the keys in its list alone.

    q and the output are [tokens, heads, dim]. k and v [batch, kv_heads, keys, dim] are read as a cache with one page
    for each row, so the forward pass is that of a decoding step.
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        positions: Tensor,
        listed: Tensor,
        scoring: Scoring,
    ) -> Tensor:
        places = Places.of_block(positions)
        out, lse = backend.listed_attention(q, KeyValues(k, v), places, listed, sinks, scoring, "none")
        ctx.backend = backend
        ctx.scoring = scoring
        ctx.save_for_backward(q, k, v, sinks, positions, listed, out, lse)
        return out

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        q, k, v, sinks, positions, listed, out, lse = ctx.saved_tensors
        _backend, _q, _k, _v, needs_dsinks, *_ = ctx.needs_input_grad
        backend: Backend = ctx.backend
        places = Places.of_block(positions)
        dq, dk, dv = backend.listed_attention_backward(grad, q, KeyValues(k, v), places, listed, out, lse, ctx.scoring)
        dsinks = sink_gradient(grad[:, :, None], sinks, out[:, :, None], lse[:, :, None]) if needs_dsinks else None
        return None, dq, dk, dv, dsinks, None, None, None
