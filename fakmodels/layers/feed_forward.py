"""The gated feed-forward block, dense or as a mixture of experts."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..spec import FFNSpec, MoESpec
from .context import Context
from .kinds import implements
from .linear import Linear, fusable_weight, router
from .matrices import Matrices
from .plain import built_in
from .routing import Routing, routing_of_wrapper


def gating(spec: FFNSpec) -> dict[str, Any]:
    """The arguments that choose a gated op's activation. `alpha` and `limit` matter only to clamped SwiGLU."""
    return {"activation": spec.activation, "alpha": spec.alpha, "limit": spec.limit}


@built_in
@implements(FFNSpec)
class GatedFFN(nn.Module):
    def __init__(self, width: int, spec: FFNSpec) -> None:
        super().__init__()
        self.spec = spec
        self.gate_proj = Linear(width, spec.inner, bias=spec.bias)
        self.up_proj = Linear(width, spec.inner, bias=spec.bias)
        self.down_proj = Linear(spec.inner, width, bias=spec.bias)

    def forward(self, x: Tensor) -> Tensor:
        gate = fusable_weight(self.gate_proj)
        up = fusable_weight(self.up_proj)
        down = fusable_weight(self.down_proj)
        if gate is None or up is None or down is None:
            return self.down_proj(ops.gated_activation(self.gate_proj(x), self.up_proj(x), **gating(self.spec)))
        return ops.gated_ffn(x, gate, up, down, **gating(self.spec))


@built_in
class Experts(Matrices):
    """Every expert's matrices in two stacks, laid out as in transformers."""

    matrix_names = ("gate_up_proj", "down_proj")

    def __init__(self, width: int, spec: MoESpec) -> None:
        super().__init__()
        self.spec = spec
        self.inputs_first = spec.interleaved
        self.saved_stacked = spec.interleaved  # or else each expert's matrices are saved apart
        inner = spec.expert.inner
        for name, outputs, inputs in (("gate_up_proj", 2 * inner, width), ("down_proj", width, inner)):
            shape = (inputs, outputs) if self.inputs_first else (outputs, inputs)
            bias = nn.Parameter(torch.empty(spec.experts, outputs)) if spec.expert.bias else None
            self.register_parameter(name, nn.Parameter(torch.empty(spec.experts, *shape)))
            self.register_parameter(f"{name}_bias", bias)
        self.reset_parameters()

    def forward(self, x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        gate_up, down = (self.as_weight(name, getattr(self, f"{name}_bias")) for name in self.matrix_names)
        options = {"interleaved": self.spec.interleaved, "check_experts": False, **gating(self.spec.expert)}
        return ops.moe(x, weights, experts, gate_up, None, down, **options)


@built_in
@implements(MoESpec)
class MoE(nn.Module):
    def __init__(self, width: int, spec: MoESpec) -> None:
        super().__init__()
        self.spec = spec
        self.add_module(spec.router_name, router(width, spec.experts, bias=spec.router_bias))
        self.experts = Experts(width, spec)

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        logits = getattr(self, self.spec.router_name)(tokens)
        weights, experts = ops.route(logits, self.spec.k, renormalize=self.spec.renormalize)
        routing = routing_of_wrapper() if context is None else context.routing
        if routing is not None:
            routing.append(Routing(logits, experts))
        return self.experts(tokens, weights, experts).view(x.shape)
