"""The gated feed-forward block, dense or as a mixture of experts."""

from dataclasses import replace
from types import MappingProxyType
from typing import Any, cast

import torch
from torch import Tensor, nn

from .. import ops
from ..spec import FFNSpec, MoESpec
from .branch import Branch, Input, finished, normed
from .context import Context
from .division import Division, Share
from .halves import Joined, halves_of, joined
from .hooks import built_in
from .linear import Linear, fusable_weight, project, router
from .matrices import Matrices
from .registry import implements
from .routing import Routing, routing_of_wrapper

_HALVES = ("gate_proj", "up_proj")


def gating(spec: FFNSpec) -> dict[str, Any]:
    """The arguments that choose a gated op's activation. `alpha` and `limit` matter only to clamped SwiGLU."""
    return {"activation": spec.activation, "alpha": spec.alpha, "limit": spec.limit}


def fused_ffn(x: Branch, gate: ops.Weight, up: ops.Weight | None, down: ops.Weight, spec: FFNSpec) -> Tensor:
    return ops.fusion.gated_ffn(x.x, gate, up, down, ops.fusion.Gating(**gating(spec)), x.norm, x.residual)


@built_in
@implements(FFNSpec)
class GatedFFN(nn.Module):
    def __init__(self, width: int, spec: FFNSpec) -> None:
        super().__init__()
        self.spec = spec
        self.gate_proj = Linear(width, spec.inner, bias=spec.bias)
        self.up_proj = Linear(width, spec.inner, bias=spec.bias)
        self.down_proj = Linear(spec.inner, width, bias=spec.bias)

    def forward(self, x: Input) -> Tensor:
        gate = fusable_weight(self.gate_proj)
        up = fusable_weight(self.up_proj)
        down = fusable_weight(self.down_proj)
        if gate is None or up is None or down is None:
            rows = normed(x)
            hidden = ops.gated_activation(self.gate_proj(rows), self.up_proj(rows), **gating(self.spec))
            return finished(x, self.down_proj(hidden))
        if isinstance(x, Branch):
            return fused_ffn(x, gate, up, down, self.spec)
        return ops.gated_ffn(x, gate, up, down, **gating(self.spec))

    def divide(self, share: Share) -> Division:
        inner = share.channels(self.spec.inner)
        return Division(replace(self.spec, inner=inner.count), dict.fromkeys(_HALVES, inner), {"down_proj": inner})


@built_in
class Experts(Matrices):
    """Every expert's matrices in two stacks, laid out as in transformers."""

    matrix_names = ("gate_up_proj", "down_proj")
    projections = MappingProxyType({"gate_up_proj": _HALVES, "down_proj": ("down_proj",)})  # of one expert, in each

    def __init__(self, width: int, spec: MoESpec) -> None:
        super().__init__()
        self.spec = spec
        self.inputs_first = spec.interleaved
        self.saved_stacked = spec.interleaved  # or else as its `expert_tensors`
        inner = spec.expert.inner
        for name, outputs, inputs in (("gate_up_proj", 2 * inner, width), ("down_proj", width, inner)):
            shape = (inputs, outputs) if self.inputs_first else (outputs, inputs)
            bias = nn.Parameter(torch.empty(spec.experts, outputs)) if spec.expert.bias else None
            self.register_parameter(name, nn.Parameter(torch.empty(spec.experts, *shape)))
            self.register_parameter(f"{name}_bias", bias)
        self.reset_parameters()

    def forward(
        self, x: Tensor, weights: Tensor, experts: Tensor, residual: ops.fusion.Residual | None = None
    ) -> Tensor:
        down = self.as_weight("down_proj", self.bias_of("down_proj"))
        options = {"check_experts": False, "residual": residual, **gating(self.spec.expert)}
        if self.is_apart:
            gate, up = self._halves()
            return ops.moe(x, weights, experts, gate, up, down, **options)
        gate_up = self.as_weight("gate_up_proj", self.bias_of("gate_up_proj"))
        return ops.moe(x, weights, experts, gate_up, None, down, interleaved=self.spec.interleaved, **options)

    def divide(self, share: Share) -> Division:
        """A process holds a slice of every expert, so all have the same work whichever are chosen."""
        inner = share.channels(self.spec.expert.inner)
        spec = replace(self.spec, expert=replace(self.spec.expert, inner=inner.count))
        return Division(spec, {"gate_up_proj": inner * 2 if spec.interleaved else inner + inner}, {"down_proj": inner})

    def hold_apart(self, gate: ops.Packed, up: ops.Packed) -> None:
        """Keep `gate_up_proj` as `gate_proj` and `up_proj`, so that both stay in a GGUF file's mapping.

        `matrix`, `bias_of` and the adapter still speak of the one stack.
        """
        bias = self.bias_of("gate_up_proj")
        for name in ("gate_up_proj", "gate_up_proj_blocks", "gate_up_proj_scales", "gate_up_proj_bias"):
            if hasattr(self, name):
                delattr(self, name)
        biases = (None, None) if bias is None else halves_of(bias.detach(), self.spec.interleaved)
        for name, half, its_bias in zip(_HALVES, (gate, up), biases, strict=True):
            self.pack(name, half)
            self.register_parameter(f"{name}_bias", None if its_bias is None else nn.Parameter(its_bias.contiguous()))

    @property
    def is_apart(self) -> bool:
        return "up_proj" in self.packed_formats

    def matrix(self, name: str = "weight") -> Tensor | ops.Packed:
        if name == "gate_up_proj" and self.is_apart:
            gate, up = (cast(ops.Packed, self.matrix(half)) for half in _HALVES)
            return Joined(gate, up, self.spec.interleaved)
        return super().matrix(name)

    def expert_tensors(self, path: str, name: str) -> list[str]:
        parts = () if self.inputs_first else self.projections.get(name, ())
        return [f"{path}.{expert}.{part}.weight" for expert in range(self.spec.experts) for part in parts]

    def bias_of(self, name: str = "weight") -> Tensor | None:
        if not self.spec.expert.bias:
            return None
        if name == "gate_up_proj" and self.is_apart:
            gate, up = (getattr(self, f"{half}_bias") for half in _HALVES)
            return joined(gate, up, self.spec.interleaved)
        return getattr(self, f"{name}_bias")

    def _halves(self) -> list[ops.Weight]:
        """They share the adapter's A, and each has its own rows of B."""
        pairs: list[Any] = [None, None]
        if whole := self.pair("gate_up_proj"):
            a, b, scale = whole
            pairs = [(a, half, scale) for half in halves_of(b, self.spec.interleaved)]
        return [
            ops.Weight(self.matrix(name), bias=self.bias_of(name), lora=pair, banked=self.banked.get(name))
            for name, pair in zip(_HALVES, pairs, strict=True)
        ]


@built_in
@implements(MoESpec)
class MoE(nn.Module):
    def __init__(self, width: int, spec: MoESpec) -> None:
        super().__init__()
        self.spec = spec
        self.add_module(spec.router_name, router(width, spec.experts, bias=spec.router_bias))
        self.experts = Experts(width, spec)

    def forward(self, x: Input, context: Context | None = None) -> Tensor:
        rows = normed(x)  # once, for the router and the experts
        tokens = rows.reshape(-1, rows.shape[-1])
        weights, choices = self.route(Branch(tokens) if isinstance(x, Branch) else tokens)
        experts = choices.chosen
        routing = routing_of_wrapper() if context is None else context.routing
        if routing is not None:
            routing.append(choices)
        if isinstance(x, Branch) and x.residual is not None and type(self.experts) is Experts:
            residual = x.residual._replace(stream=x.residual.stream.reshape(tokens.shape))
            return self.experts(tokens, weights, experts, residual).view(rows.shape)
        return finished(x, self.experts(tokens, weights, experts).view(rows.shape))

    def route(self, tokens: Input) -> tuple[Tensor, Routing]:
        """The weights [tokens, k], and whose they are."""
        (logits,) = project(tokens, getattr(self, self.spec.router_name))
        weights, experts = ops.route(logits, self.spec.k, renormalize=self.spec.renormalize)
        return weights, Routing(logits, experts)
