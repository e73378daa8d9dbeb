"""A mixture whose router scores each expert with a sigmoid, beside one more expert that every token goes through."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ... import ops
from ...layers import GatedFFN, Linear, MoE
from ...layers.branch import Input, entering, finished, normed
from ...layers.context import Context
from ...layers.hooks import built_in
from ...layers.registry import implements
from ...layers.routing import Routing
from ...ops import reference
from ...spec import FFNSpec, MoESpec, Size
from ...utils.validation import Positive
from ..reference import ReferenceModel, reference_for, tolerance


@dataclass(frozen=True, kw_only=True)
class SigmoidMoESpec(MoESpec):
    shared: FFNSpec
    scale: Positive = 1.0  # these three are as in `ops.sigmoid_route`
    groups: Size = 1
    kept_groups: Size = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        ops.Selection(self.k, self.groups, self.kept_groups).check(self.experts)

    @property
    def routing(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("k", "renormalize", "scale", "groups", "kept_groups")}

    def saved_values(self, width: int) -> int:
        return super().saved_values(width) + self.shared.saved_values(width)


@built_in
class BiasedRouter(Linear):
    """Pre-training left a bias that evens out the experts' load. It sways the choice alone, and does not learn.

    The bias may be far larger than the gaps between the scores, so it stays in float32 whatever the model's dtype.
    """

    is_router = True
    float32_buffers = ("e_score_correction_bias",)
    e_score_correction_bias: Tensor

    def __init__(self, width: int, experts: int) -> None:
        super().__init__(width, experts, bias=False)
        self.register_buffer("e_score_correction_bias", torch.zeros(experts, dtype=torch.float32))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for buffer in self.buffers():
            buffer.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        bias = self.e_score_correction_bias
        super()._apply(fn, recurse)
        if self.e_score_correction_bias.dtype != bias.dtype:
            self.e_score_correction_bias = bias.to(self.e_score_correction_bias.device)
        return self


@built_in
@implements(SigmoidMoESpec)
class SigmoidMoE(MoE):
    spec: SigmoidMoESpec

    def __init__(self, width: int, spec: SigmoidMoESpec) -> None:
        super().__init__(width, spec)
        self.gate = BiasedRouter(width, spec.experts)
        self.shared_experts = GatedFFN(width, spec.shared)

    def forward(self, x: Input, context: Context | None = None) -> Tensor:
        own = entering(normed(x), None, self.shared_experts, context)
        return finished(x, ops.add(super().forward(own, context), self.shared_experts(own)))

    def route(self, tokens: Input) -> tuple[Tensor, Routing]:
        rows = normed(tokens)
        with ops.without_autocast(rows):  # 16 bits would change the choice for many tokens
            logits = self.gate(ops.widened(rows))
        bias = getattr(self.gate, "base_layer", self.gate).e_score_correction_bias  # inside one of PEFT's layers
        weights, experts = ops.sigmoid_route(logits, bias, **self.spec.routing)
        return weights, Routing(logits, experts, is_sigmoid=True)


@reference_for.register
def _reference(spec: SigmoidMoESpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    logits = ref.linear(x, module.gate)
    bias = module.gate.e_score_correction_bias.cpu()
    chosen = []
    for trace, row in zip(ref.traces, logits.detach(), strict=False):
        lead = tolerance(trace) * row.abs().amax(dim=1, keepdim=True)
        favour = _favour(row.sigmoid() + bias, trace.experts[ref.index]) if ref.index in trace.experts else 0
        chosen.append(reference.sigmoid_route(row, bias + lead * favour, **spec.routing)[1])
    experts = torch.stack(chosen * 2)
    weights = logits.sigmoid().gather(2, experts)
    weights = spec.scale * (weights / weights.sum(dim=2, keepdim=True) if spec.renormalize else weights)
    shared = reference_for(spec.shared, module.shared_experts, x, ref)
    return ref.experts(x, weights, experts, module.experts, spec) + shared


def _favour(scores: Tensor, chosen: Tensor) -> Tensor:
    """Rounding may settle a near tie either way, of experts or of groups. So the run's own choices get a head start,
    and any better expert that it passed over gets a handicap.
    """
    is_better = scores > scores.gather(1, chosen).amin(dim=1, keepdim=True)
    return (-is_better.float()).scatter(1, chosen, 1.0)
