"""The router: which experts a token goes to, and with what weights."""

from typing import Any

import torch
from torch import Tensor

from .backends import Backend
from .core.checks import check_float, check_shape
from .core.dtypes import widen
from .core.function import Gradients, Op, apply, manual_backward


def route(logits: Tensor, k: int, *, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Weights and experts, each [tokens, k], best first. Ties go to the lower index.

    The weights are the softmax over all experts, or with `renormalize` over the chosen ones alone.
    """
    check_float("logits", logits)
    check_shape("logits", logits.shape, "tokens", "experts")
    if not isinstance(k, int) or not 1 <= k <= logits.shape[1]:
        raise ValueError(f"k must be a whole number from 1 to the {logits.shape[1]} experts, not {k}")
    return apply(Route, logits, k, renormalize)


class Route(Op):
    """weights [tokens, k] = p at the k largest of the logits [tokens, experts], where p is their softmax.

    dlogits = p * (g - Σ p g) over whichever experts share the denominator: all of them, or only the chosen.
    """

    @staticmethod
    def forward(ctx: Any, backend: Backend, logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        weights, experts = backend.route(logits, k, renormalize)
        ctx.renormalize = renormalize
        ctx.mark_non_differentiable(experts)
        ctx.save_for_backward(logits, weights, experts)
        return weights, experts

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Gradients:
        logits, weights, experts = ctx.saved_tensors
        logits = widen(logits)
        weights = widen(weights)
        zeros = torch.zeros_like(logits)
        shares = zeros.scatter(1, experts, weights) if ctx.renormalize else logits.softmax(dim=1)
        weighted = weights * grad
        dlogits = zeros.scatter(1, experts, weighted) - shares * weighted.sum(dim=1, keepdim=True)
        return None, dlogits, None, None
