"""Which calls of a fused step have kernels, and the inputs on which the guard tries them.

One token has kernels of its own (one_token.py). More tokens take the portable composition, whose parts are this back
end's, but their last matmul adds to the residual stream where it may.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ...core.activation import Gating
from ...core.flat_weight import FlatWeight, WeightTensors
from ...core.fusion import Fusion, Norm, Residual
from ..guard import Draw
from . import elementwise, one_token, routing
from .common import WIDEST
from .guarded import PORTABLE, Guarded
from .scratch import Arguments, by_rows, drawn_matrix, drawn_norm


class Steps(Guarded):
    def fused_project(self, x: Tensor, weights: Sequence[FlatWeight], fusion: Fusion) -> list[Tensor]:
        norm, gating, residual = fusion
        if residual is not None and residual.norm is not None:  # that norm needs every program's result
            (y,) = self.fused_project(x, weights, Fusion(norm, gating))
            return [self.join(y, residual)]
        gated = 0 if gating is None else len(weights)
        of_weights = one_token.variant(weights, gated) if len(x) == 1 and _is_readable(norm) else None
        if of_weights is not None:
            variant = x.dtype, of_weights, _of_norm(norm), gating and gating.activation, residual is None
            return self.run(one_token.project, PORTABLE.fused_project, _project_scratch, variant, x, weights, fusion)
        if residual is not None and residual.is_spare and norm is None and _is_bare(weights[0]):
            return [self.matmul(x, weights[0].matrix, scale=residual.scale, into=residual.stream)]
        return super().fused_project(x, weights, fusion)

    def mix(
        self,
        x: Tensor,
        shares: Tensor,
        experts: Tensor,
        weights: Sequence[FlatWeight],
        gating: Gating,
        interleaved: bool,
        residual: Residual | None,
    ) -> Tensor:
        if residual is not None and residual.norm is not None:
            return self.join(self.mix(x, shares, experts, weights, gating, interleaved, None), residual)
        arguments = x, shares, experts, weights, gating, interleaved, residual
        k = experts.shape[1]
        is_one = len(x) == 1 and 0 < k <= routing.MOST_CHOSEN
        of_weights = one_token.variant(weights, len(weights) - 1) if is_one else None
        if of_weights is None:
            return super().mix(*arguments)
        variant = x.dtype, shares.dtype, k, of_weights, gating.activation, interleaved, residual is None
        return self.run(one_token.mix, PORTABLE.mix, _mix_scratch, variant, *arguments)

    def join(self, y: Tensor, residual: Residual) -> Tensor:
        if not 0 < y.shape[1] <= WIDEST or not _is_readable(residual.norm):
            return super().join(y, residual)
        variant = y.shape[1], y.dtype, _of_norm(residual.norm)
        return self.run(elementwise.join, PORTABLE.join, _join_scratch, variant, y, residual)

    def route(self, logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        if k > routing.MOST_CHOSEN or logits.shape[1] > WIDEST:
            return super().route(logits, k, renormalize)
        variant = logits.shape[1], logits.dtype, k, renormalize
        return self.run(routing.route, super().route, by_rows, variant, logits, k, renormalize)

    def group(self, experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        if not experts.numel() or not count:
            return super().group(experts, count)
        return self.run(routing.group, super().group, _group_scratch, (experts.shape[1], count), experts, count)

    def multiply(self, x: Tensor, y: Tensor | float) -> Tensor:
        """One of torch's launches, which works in float32 by itself unless y is a tensor with no axes."""
        if isinstance(y, Tensor) and not y.dim():
            return super().multiply(x, y)
        return torch.mul(x, y, out=x.new_empty(x.shape))

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        return self.run(elementwise.softcap, super().softcap, _softcap_scratch, x.dtype, x, cap)


def _is_readable(norm: Norm | None) -> bool:
    return norm is None or (norm.weight is not None and norm.weight.is_contiguous())


def _is_bare(weight: FlatWeight) -> bool:
    return weight.tensors.bias is None and weight.tensors.lora_a is None


def _of_norm(norm: Norm | None) -> Hashable:
    return None if norm is None or norm.weight is None else (norm.weight.dtype, norm.round_first)


def _project_scratch(draw: Draw, x: Tensor, weights: Sequence[FlatWeight], fusion: Fusion) -> Arguments:
    fusion = Fusion(drawn_norm(draw, fusion.norm), fusion.gating, _drawn_residual(draw, fusion.residual, 1))
    return draw.like(x), _drawn_weights(draw, weights), fusion


def _mix_scratch(
    draw: Draw,
    x: Tensor,
    shares: Tensor,
    experts: Tensor,
    weights: Sequence[FlatWeight],
    gating: Gating,
    interleaved: bool,
    residual: Residual | None,
) -> Arguments:
    chosen = draw.indices(weights[0].meta.shape[0], *experts.shape).to(experts.dtype)
    weights = _drawn_weights(draw, weights)
    return draw.like(x), draw.like(shares), chosen, weights, gating, interleaved, _drawn_residual(draw, residual, 1)


def _join_scratch(draw: Draw, y: Tensor, residual: Residual) -> Arguments:
    return draw.like(y, 4), _drawn_residual(draw, residual, 4)


def _group_scratch(draw: Draw, experts: Tensor, count: int) -> Arguments:
    return draw.indices(count, 2100, experts.shape[1]).to(experts.dtype), count  # more than one step of a program


def _softcap_scratch(draw: Draw, x: Tensor, cap: float) -> Arguments:
    return draw.like(x.new_empty(4, 512)), 2.0


def _drawn_weights(draw: Draw, weights: Sequence[FlatWeight]) -> list[FlatWeight]:
    drawn = []
    for meta, (base, scales, bias, lora_a, lora_b) in weights:
        base = base if meta.format else drawn_matrix(draw, base)
        tensors = WeightTensors(base, scales, draw.like(bias), drawn_matrix(draw, lora_a), drawn_matrix(draw, lora_b))
        drawn.append(FlatWeight(meta._replace(lora_scale=0.5), tensors))
    return drawn


def _drawn_residual(draw: Draw, residual: Residual | None, rows: int) -> Residual | None:
    """A small stream, which hides no fault of what is added to it."""
    if residual is None:
        return None
    return Residual(draw.like(residual.stream, rows) / 8, drawn_norm(draw, residual.norm), 0.5)
