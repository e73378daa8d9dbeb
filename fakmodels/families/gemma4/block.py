"""Gemma 4's layer: Gemma 3's sandwich, then the layer's own input, and a scalar on the whole stream."""

from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...cache.keys import KVPages, new_state
from ...layers import Attention, GatedFFN, Linear, RMSNorm
from ...layers.branch import Input, branched, entering, joined, tensor_of
from ...layers.context import Context
from ...layers.feed_forward import Experts
from ...layers.hooks import built_in
from ...layers.linear import project, project_back, router
from ...layers.registry import implements
from ...layers.routing import Routing
from ...spec import MoESpec, NormSpec
from .specs import Gemma4AttentionSpec, Gemma4LayerSpec


@built_in
@implements(Gemma4AttentionSpec)
class Gemma4Attention(Attention):
    spec: Gemma4AttentionSpec
    divide = Attention.divide  # a borrower gets the key/value heads that its lender gets

    def __init__(self, width: int, spec: Gemma4AttentionSpec) -> None:
        super().__init__(width, spec)
        self.value_eps = spec.qk_norm.eps
        if spec.sharing == "borrows":
            del self.k_proj, self.v_proj, self.k_norm
        elif spec.keys_as_values:
            del self.v_proj

    def forward(self, x: Input, context: Context | None = None, cache: KVPages | None = None) -> Tensor:
        context = context or Context.counting_from_zero(tensor_of(x))
        if self.spec.sharing == "borrows":
            return project_back(x, self._attend_to_borrowed(x, context), self.o_proj)
        if self.spec.sharing == "lends" and cache is not None and context.batch is not None:
            context.lent_keys[self.spec.window] = cache
        return super().forward(x, context, cache)

    def projections(self, x: Input) -> tuple[Tensor, Tensor, Tensor]:
        if not self.spec.keys_as_values:
            return super().projections(x)
        q, k = project(x, self.q_proj, self.k_proj)
        return q, k, k

    def attend_without_cache(self, q: Tensor, k: Tensor, v: Tensor, context: Context, **options: Any) -> Tensor:
        if self.spec.sharing == "lends":
            context.lent_keys[self.spec.window] = k, v
        return super().attend_without_cache(q, k, v, context, **options)

    def _attend_to_borrowed(self, x: Input, context: Context) -> Tensor:
        if self.spec.window not in context.lent_keys:
            raise ValueError("this layer reads the keys and values of an earlier one, so it cannot run without that")
        lent = context.lent_keys[self.spec.window]
        (q,) = project(x, self.q_proj)
        if self.is_one_op(x, context, lent):
            return self.in_one_op(q, None, None, context, lent)
        q = context.rotated(self.q_norm(self.split(q)).transpose(1, 2), self.spec.rope)
        if context.batch is None:
            keys, values = lent
            return self.attend_without_cache(q, keys, values, context)
        return lent.attend(q, None, None, context.batch, **self.scoring()).transpose(1, 2).flatten(2)


@new_state.register
def _state(spec: Gemma4AttentionSpec, device: torch.device, dtype: torch.dtype) -> KVPages | None:
    return None if spec.sharing == "borrows" else KVPages(spec, device, dtype)


@built_in
class Router(nn.Module):
    """It has a norm of its own, and a learned scale for each expert's output."""

    def __init__(self, width: int, spec: MoESpec, norm: NormSpec) -> None:
        super().__init__()
        self.spec = spec
        self.eps = norm.eps
        self.proj = router(width, spec.experts)
        self.scale = nn.Parameter(torch.ones(width))
        self.per_expert_scale = nn.Parameter(torch.ones(spec.experts))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.scale)
        nn.init.ones_(self.per_expert_scale)

    def forward(self, tokens: Tensor, context: Context | None = None) -> tuple[Tensor, Tensor]:
        """[tokens, width] to the weights and the experts, each [tokens, k]."""
        normed = ops.rms_norm(tokens, self.scale, eps=self.eps)
        logits = self.proj(ops.multiply(normed, tokens.shape[1] ** -0.5))
        weights, experts = ops.route(logits, self.spec.k, renormalize=self.spec.renormalize)
        if context is not None and context.routing is not None:
            context.routing.append(Routing(logits, experts))
        scales = ops.embedding(experts, self.per_expert_scale[:, None], dtype=weights.dtype, check_ids=False)
        return ops.multiply(weights, scales.view(weights.shape)), experts


@built_in
@implements(Gemma4LayerSpec)
class Gemma4Block(nn.Module):
    layer_scalar: Tensor

    def __init__(self, width: int, spec: Gemma4LayerSpec, norm: NormSpec) -> None:
        super().__init__()

        def new_norm() -> RMSNorm:
            return RMSNorm(width, **vars(norm))

        self.spec = spec
        self.input_layernorm = new_norm()
        self.self_attn = Gemma4Attention(width, spec.attention)
        self.post_attention_layernorm = new_norm()
        self.pre_feedforward_layernorm = new_norm()
        self.mlp = GatedFFN(width, spec.ffn)
        self.post_feedforward_layernorm = new_norm()
        if spec.mixture:
            self.router = Router(width, spec.mixture, norm)
            self.pre_feedforward_layernorm_2 = new_norm()
            self.experts = Experts(width, spec.mixture)
            self.experts.saved_stacked = True
            self.post_feedforward_layernorm_1 = new_norm()
            self.post_feedforward_layernorm_2 = new_norm()
        if spec.input_width:
            self.per_layer_input_gate = Linear(width, spec.input_width, bias=False)
            self.per_layer_projection = Linear(spec.input_width, width, bias=False)
            self.post_per_layer_input_norm = new_norm()
        self.register_buffer("layer_scalar", torch.ones(1))  # stored in checkpoints, and never trained

    def reset_parameters(self) -> None:
        nn.init.ones_(self.layer_scalar)

    def forward(
        self,
        x: Tensor,
        context: Context | None = None,
        cache: KVPages | None = None,
        own_input: Tensor | None = None,
    ) -> Tensor:
        """[batch, length, width] to the same. `own_input` is [batch, length, input_width]."""
        x = branched(x, self.input_layernorm, self.self_attn, self.post_attention_layernorm, context, (context, cache))
        if self.spec.mixture is None:
            x = branched(x, self.pre_feedforward_layernorm, self.mlp, self.post_feedforward_layernorm, context)
        else:
            x = joined(x, self._dense_and_mixture(x, context), self.post_feedforward_layernorm, context)
        if self.spec.input_width:
            if own_input is None:
                raise ValueError("this layer needs its per-layer input")
            gated = ops.gated_activation(self.per_layer_input_gate(x), own_input, activation=self.spec.ffn.activation)
            x = joined(x, self.per_layer_projection(gated), self.post_per_layer_input_norm, context)
        return ops.multiply(x, self.layer_scalar)

    def _dense_and_mixture(self, x: Tensor, context: Context | None) -> Tensor:
        dense = self.mlp(entering(x, self.pre_feedforward_layernorm, self.mlp, context))
        tokens = x.flatten(0, 1)
        weights, experts = self.router(tokens, context)
        mixed = self.experts(self.pre_feedforward_layernorm_2(tokens), weights, experts).view(x.shape)
        return joined(self.post_feedforward_layernorm_1(dense), mixed, self.post_feedforward_layernorm_2, context)
