"""Projections whose LoRA pairs train. On a GPU, LoRA's cost is its launches and its passes over the activations.

The formulas are `Projection`'s, in another order. The A matrices of projections that share an input are stacked, so x
is read once for all of them. The low-rank term is written first and the base's matmul adds to it, which hides a pass
over the result behind that matmul's arithmetic. Experts, and passes in which no pair trains, do not come here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.activation import Gating
from ...core.projection import Projection
from ..guard import Draw
from ..portable import Backend
from . import gates, low_rank
from .guarded import Guarded
from .scratch import Arguments, by_rows, few


class StackedAdapters(Guarded):
    def project(self, projections: Sequence[Projection], x: Tensor, offsets: Tensor | None = None) -> list[Tensor]:
        if not _trains_pairs(projections, x, offsets):
            return super().project(projections, x, offsets)
        stack = _Stack(self, projections, x.dtype)
        stack.find_low_ranks(x)
        return stack.outputs(x)

    def find_low_rank(self, projection: Projection, x: Tensor) -> None:
        if _trains_pairs([projection], x):
            _Stack(self, [projection], x.dtype).find_low_ranks(x)
        else:
            super().find_low_rank(projection, x)

    def finish_projection(self, projection: Projection, x: Tensor) -> Tensor:
        if not _trains_pairs([projection], x):
            return super().finish_projection(projection, x)
        (y,) = _Stack(self, [projection], x.dtype).outputs(x)
        return y

    def project_backward(
        self,
        projections: Sequence[Projection],
        grads: Sequence[Tensor],
        x: Tensor | None,
        offsets: Tensor | None = None,
        *,
        needs_dx: bool,
    ) -> tuple[Tensor | None, list[Tensor | None]]:
        if not _trains_pairs(projections, grads[0], offsets):
            return super().project_backward(projections, grads, x, offsets, needs_dx=needs_dx)
        stack = _Stack(self, projections, grads[0].dtype)
        thin, *dbs = stack.thin_grads(grads)
        weight_grads = stack.weight_grads(grads, thin, dbs, x)
        return stack.input_grad(grads, thin) if needs_dx else None, weight_grads

    def gated_project_backward(
        self, down: Projection, grad: Tensor, gate: Tensor, up: Tensor, gating: Gating, offsets: Tensor | None
    ) -> tuple[Sequence[Tensor], list[Tensor | None]]:
        if not _trains_pairs([down], grad, offsets):
            return super().gated_project_backward(down, grad, gate, up, gating, offsets)
        stack = _Stack(self, [down], grad.dtype)
        thin, *dbs = stack.thin_grads([grad])
        hidden = stack.input_grad([grad], thin)  # its gradient, until the next kernel overwrites it
        variant = gates.variant(gate, gating)
        grads = self.run(gates.both_ways, self._gate_both_ways, by_rows, variant, hidden, gate, up, gating)
        return grads, stack.weight_grads([grad], thin, dbs, hidden)

    def _gate_both_ways(self, grad: Tensor, gate: Tensor, up: Tensor, gating: Gating) -> tuple[Tensor, Tensor]:
        grads = Backend.gate_backward(self, grad, gate, up, gating)
        grad.copy_(Backend.gate(self, gate, up, gating))
        return grads


def _trains_pairs(projections: Sequence[Projection], rows: Tensor, offsets: Tensor | None = None) -> bool:
    needs = [each.meta.needs_grad for each in projections]
    if offsets is not None or not any(each.lora_a or each.lora_b for each in needs):
        return False
    tensors = rows, *(tensor for each in projections for tensor in each.tensors)
    return all(tensor is None or tensor.numel() for tensor in tensors)


class _Stack:
    """Projections of one input, with the pairs of those that have one in the input's dtype."""

    def __init__(self, backend: StackedAdapters, projections: Sequence[Projection], dtype: torch.dtype) -> None:
        self.backend = backend
        self.projections = projections
        self.adapted = [each for each in projections if _rank(each)]
        self.ranks = [_rank(each) for each in self.adapted]
        firsts: list[Any] = [each.tensors.lora_a for each in self.adapted]
        seconds: list[Any] = [each.tensors.lora_b for each in self.adapted]
        # They are cast afresh in each pass, since a kept copy could go stale.
        tensors = *firsts, *seconds
        variant = dtype, *[(each.numel(), each.dtype) for each in tensors]
        flat = backend.run(low_rank.concatenated, low_rank.plain_concatenated, _cast_scratch, variant, tensors, dtype)
        a, *bs = flat.split([sum(a.numel() for a in firsts), *(b.numel() for b in seconds)])
        self.a = a.view(sum(self.ranks), -1)
        self.bs = {each: b.view(-1, _rank(each)) for each, b in zip(self.adapted, bs, strict=True)}

    def find_low_ranks(self, x: Tensor) -> None:
        for projection, low in zip(self.adapted, (x @ self.a.mT).split(self.ranks, dim=1), strict=True):
            projection.low_rank = low

    def outputs(self, x: Tensor) -> list[Tensor]:
        return [self._output(each, x) if each in self.bs else each.output(x) for each in self.projections]

    def _output(self, projection: Projection, x: Tensor) -> Tensor:
        low = projection.low_rank
        assert low is not None
        b = self.bs[projection]
        bias = projection.tensors.bias
        scale = projection.meta.lora_scale
        if bias is None:
            y = x.new_empty(len(x), len(b)).addmm_(low, b.mT, beta=0, alpha=scale)
        else:
            y = torch.addmm(bias.to(x.dtype), low, b.mT, alpha=scale)
        return self.backend.matmul(x, projection.matrix, into=y)

    def thin_grads(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        """s g B of each pair, side by side, and then each dB."""
        grads = [grad for each, grad in zip(self.projections, grads, strict=True) if each in self.bs]
        lows: list[Any] = [each.low_rank for each in self.adapted]
        arguments = grads, list(self.bs.values()), lows, [each.meta.lora_scale for each in self.adapted]
        if len(set(self.ranks)) > 1 or self.ranks[0] > low_rank.MOST_RANK:
            return low_rank.plain_thin_grads(*arguments)
        variant = self.a.dtype, *[b.shape for b in self.bs.values()]
        return self.backend.run(low_rank.thin_grads, low_rank.plain_thin_grads, _thin_scratch, variant, *arguments)

    def input_grad(self, grads: Sequence[Tensor], thin: Tensor) -> Tensor:
        dx = thin @ self.a
        for projection, grad in zip(self.projections, grads, strict=True):
            dx = self.backend.matmul(grad, projection.matrix.mT, into=dx)
        return dx

    def weight_grads(
        self, grads: Sequence[Tensor], thin: Tensor, dbs: Sequence[Tensor], x: Tensor | None
    ) -> list[Tensor | None]:
        """Of each tensor of each weight. x is None if no A and no base trains."""
        das = [None] * len(dbs) if x is None else low_rank.wide_outer(thin, x.to(thin.dtype)).split(self.ranks)
        pairs = dict(zip(self.adapted, zip(das, dbs, strict=True), strict=True))
        found: list[Tensor | None] = []
        for projection, grad in zip(self.projections, grads, strict=True):
            da, db = pairs.get(projection, (None, None))
            found += projection.base_grads(grad, grad, x)._replace(lora_a=da, lora_b=db)
        return found


def _rank(projection: Projection) -> int:
    return 0 if projection.tensors.lora_a is None else len(projection.tensors.lora_a)


def _cast_scratch(draw: Draw, tensors: Sequence[Tensor], dtype: torch.dtype) -> Arguments:
    return [draw.like(each) for each in tensors], dtype


def _thin_scratch(
    draw: Draw, grads: Sequence[Tensor], seconds: Sequence[Tensor], lows: Sequence[Tensor], scales: Sequence[float]
) -> Arguments:
    rows = few(len(grads[0]), 128)
    drawn_lows = torch.cat([draw.like(low, rows) for low in lows], dim=1).chunk(len(lows), dim=1)
    return [draw.like(g, rows) for g in grads], [draw.like(b) for b in seconds], drawn_lows, [0.5] * len(scales)
