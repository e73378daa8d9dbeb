"""Phi's layers. Their projections stay fused as they are published, so that adapters and exports fit as they are."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...layers import Attention, Linear
from ...layers.branch import Branch, Input, finished, normed
from ...layers.context import Context
from ...layers.division import Division, Share
from ...layers.feed_forward import fused_ffn, gating
from ...layers.hooks import built_in
from ...layers.linear import fusable_weight, project
from ...layers.registry import implements
from ...spec import AttentionSpec, FFNSpec
from ..reference import ReferenceModel, reference_for


@dataclass(frozen=True, kw_only=True)
class FusedAttentionSpec(AttentionSpec):
    long_rope: ops.Rope | None = None  # in place of `rope`, for all of a text that is longer than its original context

    @property
    def ropes(self) -> tuple[ops.Rope, ...]:
        return tuple(rope for rope in (self.rope, self.long_rope) if rope)

    @property
    def short_context(self) -> float:
        return self.long_rope.original_context if self.long_rope else math.inf

    @property
    def widths(self) -> list[int]:
        """Of q, k and v."""
        return [heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads)]


@dataclass(frozen=True, kw_only=True)
class FusedFFNSpec(FFNSpec):
    def saved_values(self, width: int) -> int:
        return 3 * self.inner  # down_proj saves its input too


@built_in
@implements(FusedAttentionSpec)
class FusedAttention(Attention):
    spec: FusedAttentionSpec

    def __init__(self, width: int, spec: FusedAttentionSpec) -> None:
        super().__init__(width, spec)
        del self.q_proj, self.k_proj, self.v_proj
        self.qkv_proj = Linear(width, sum(spec.widths), bias=spec.qkv_bias)

    def projections(self, x: Input) -> tuple[Tensor, Tensor, Tensor]:
        (qkv,) = project(x, self.qkv_proj)
        return qkv.split(self.spec.widths, dim=2)

    def turns(self, context: Context, dtype: torch.dtype) -> tuple[ops.Turn | None, ops.Turn | None]:
        if self.spec.rope is None or self.spec.long_rope is None:
            return super().turns(context, dtype)
        if context.batch is None or torch.compiler.is_compiling():
            turn = self._by_length(context, dtype)
        else:
            turn = context.batch.places.once(self.spec.ropes, lambda: self._by_length(context, dtype))
        return turn, turn

    def divide(self, share: Share) -> Division:
        division = super().divide(share)
        q, kv = share.heads(self.spec.heads, self.spec.kv_heads)
        return replace(division, outputs={**division.outputs, "qkv_proj": (q + kv + kv) * self.spec.head_dim})

    def _by_length(self, context: Context, dtype: torch.dtype) -> ops.Turn:
        is_long = context.is_long(self.spec.short_context)[..., None]
        tables = zip(*(context.rope_table(rope, dtype) for rope in self.spec.ropes), strict=True)
        return ops.Turn(*(_where(is_long, long, short) for short, long in tables))


def _where(flags: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`torch.where` for flags of 0 and 1, in ops that can be replayed."""
    chosen, otherwise = (table.expand(len(flags), -1, -1) for table in (chosen, otherwise))
    cancelled = ops.add(otherwise, ops.multiply(ops.multiply(otherwise, flags), -1.0))
    return ops.add(cancelled, ops.multiply(chosen, flags))


@built_in
@implements(FusedFFNSpec)
class FusedFFN(nn.Module):
    def __init__(self, width: int, spec: FusedFFNSpec) -> None:
        super().__init__()
        self.spec = spec
        self.gate_up_proj = Linear(width, 2 * spec.inner, bias=spec.bias)
        self.down_proj = Linear(spec.inner, width, bias=spec.bias)

    def forward(self, x: Input) -> Tensor:
        if isinstance(x, Branch):
            both, down = map(fusable_weight, (self.gate_up_proj, self.down_proj))
            if both and down:
                return fused_ffn(x, both, None, down, self.spec)
        gate, up = self.gate_up_proj(normed(x)).chunk(2, dim=-1)
        return finished(x, self.down_proj(ops.gated_activation(gate, up, **gating(self.spec))))

    def divide(self, share: Share) -> Division:
        inner = share.channels(self.spec.inner)
        return Division(replace(self.spec, inner=inner.count), {"gate_up_proj": inner + inner}, {"down_proj": inner})


@reference_for.register
def _attention(spec: FusedAttentionSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    q, k, v = (ref.heads(part, spec.head_dim) for part in ref.linear(x, module.qkv_proj).split(spec.widths, dim=2))
    rope = spec.long_rope if x.shape[1] > spec.short_context else spec.rope
    return ref.linear(ref.attend(ref.rope(q, rope), ref.rope(k, rope), v, spec), module.o_proj)


@reference_for.register
def _feed_forward(spec: FusedFFNSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    gate, up = ref.linear(x, module.gate_up_proj).chunk(2, dim=2)
    return ref.linear(ref.gated(gate, up, spec), module.down_proj)
