"""Attention whose output is gated, channel by channel. `q_proj` makes each head's query, and then its gate."""

from dataclasses import dataclass, replace
from typing import Any

from einops import rearrange
from torch import Tensor

from ... import ops
from ...cache.keys import KVPages
from ...layers import Attention, Linear
from ...layers.branch import Input, tensor_of
from ...layers.context import Context
from ...layers.division import Division, Share
from ...layers.hooks import built_in
from ...layers.linear import project_back
from ...layers.registry import implements
from ...spec import AttentionSpec
from ..reference import ReferenceModel, reference_for


@dataclass(frozen=True, kw_only=True)
class GatedAttentionSpec(AttentionSpec):
    def saved_values(self, copies: bool) -> int:
        return super().saved_values(copies) + 3 * self.heads * self.head_dim  # the gate, its sigmoid and the product


@built_in
@implements(GatedAttentionSpec)
class GatedAttention(Attention):
    def __init__(self, width: int, spec: GatedAttentionSpec) -> None:
        super().__init__(width, spec)
        self.q_proj = Linear(width, 2 * spec.heads * spec.head_dim, bias=spec.qkv_bias)

    def forward(self, x: Input, context: Context | None = None, cache: KVPages | None = None) -> Tensor:
        context = context or Context.counting_from_zero(tensor_of(x))
        q_and_gate, k, v = self.projections(x)
        q, gate = q_and_gate.unflatten(2, (self.spec.heads, -1)).chunk(2, dim=3)
        indices = self.chosen_keys(x, context, cache)
        options = {} if indices is None else {"indices": indices}
        if self.is_one_op(x, context, cache):
            out = self.in_one_op(q, k, v, context, cache, **options)
        else:
            out = self.in_stages(*self.into_heads(q, k, v), context, cache, **options)
        return project_back(x, ops.multiply(out, ops.sigmoid(gate).flatten(2)), self.o_proj)

    def divide(self, share: Share) -> Division:
        division = super().divide(share)
        return replace(division, outputs={**division.outputs, "q_proj": division.outputs["q_proj"] * 2})

    def chosen_keys(self, x: Input, context: Context, cache: KVPages | None) -> Tensor | None:
        """For a subclass in which a token sees only some of the keys."""
        return None


@reference_for.register
def gated_attention(
    spec: GatedAttentionSpec, module: Any, x: Tensor, ref: ReferenceModel, indices: Tensor | None = None
) -> Tensor:
    layout = "copy token (head half dim) -> half copy head token dim"
    q, gate = rearrange(ref.linear(x, module.q_proj), layout, half=2, dim=spec.head_dim)
    k = ref.heads(ref.linear(x, module.k_proj), spec.head_dim)
    v = ref.heads(ref.linear(x, module.v_proj), spec.head_dim)
    if spec.qk_norm:
        q = ref.norm(q, module.q_norm.weight, spec.qk_norm)
        k = ref.norm(k, module.k_norm.weight, spec.qk_norm)
    out = ref.attend(ref.rope(q, spec.rope), ref.rope(k, spec.rope), v, spec, module.sinks, indices)
    gate = rearrange(gate, "copy head token dim -> copy token (head dim)")
    return ref.linear(ref.rounded(out * gate.sigmoid()), module.o_proj)
