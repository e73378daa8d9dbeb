"""Attention's softmax and its derivative over one tile of scores [batch, heads, queries, keys], in torch."""

import torch
from torch import Tensor

from ..core.dtypes import widen
from .scoring import Scoring


def tile_weights(products: Tensor, visible: Tensor, sinks: Tensor | None, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """The weights for products q·k, and each row's log-sum-exp, sink included (0 for a row that sees nothing)."""
    scores = _scores(products, scoring).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)), dim=3)
    peak = scores.amax(dim=3, keepdim=True)
    peak = peak.masked_fill(peak == -torch.inf, 0)
    weights = (scores - peak).exp()
    total = weights.sum(dim=3, keepdim=True).clamp(min=1)  # the peak's own term is 1, unless nothing is visible
    return weights[..., : products.shape[3]] / total, (peak + total.log()).squeeze(3)


def tile_backward(
    products: Tensor, visible: Tensor, lse: Tensor, weight_grads: Tensor, delta: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """The weights again, and the gradient of the products. weight_grads is do·v, and delta is do·o."""
    scores = _scores(products, scoring)
    weights = (scores - lse[..., None]).exp().masked_fill(~visible, 0)
    grads = weights * (weight_grads - delta[..., None]) * scoring.scale
    if scoring.softcap is not None:
        grads = grads * (1 - (scores / scoring.softcap).square())
    return weights, grads.masked_fill(~visible, 0)


def sink_gradient(grad: Tensor, sinks: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """[heads]. A sink is a key whose value is 0, so its score's gradient is -(its weight) * (grad · out)."""
    sink_weights = (sinks[:, None] - lse).exp()
    return -(sink_weights * (widen(grad) * out).sum(dim=3)).sum(dim=(0, 2))


def _scores(products: Tensor, scoring: Scoring) -> Tensor:
    scores = products * scoring.scale
    return scores if scoring.softcap is None else (scores / scoring.softcap).tanh() * scoring.softcap


def in_view(keys: Tensor, queries: Tensor, starts: Tensor | None, scoring: Scoring) -> Tensor:
    """Whether each key position is causal, inside the window and inside the example. The arguments broadcast."""
    visible = keys <= queries
    if scoring.window is not None:
        visible = visible & (keys > queries - scoring.window)
    return visible if starts is None else visible & (keys >= starts)
