"""Gemma 4's layer again, in the naive arithmetic that `verify` compares with."""

from typing import Any

import torch
from torch import Tensor

from ...spec import MoESpec, NormSpec
from ..reference import ReferenceModel, reference_for
from .specs import Gemma4LayerSpec, Gemma4Spec


@reference_for.register
def block(spec: Gemma4LayerSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    x = ref.rounded(x + _norm(_attention(spec, module, x, ref), module.post_attention_layernorm, ref))
    branch = reference_for(spec.ffn, module.mlp, _norm(x, module.pre_feedforward_layernorm, ref), ref)
    if spec.mixture:
        mixed = _norm(_mixture(spec.mixture, module, x, ref), module.post_feedforward_layernorm_2, ref)
        branch = ref.rounded(_norm(branch, module.post_feedforward_layernorm_1, ref) + mixed)
    x = ref.rounded(x + _norm(branch, module.post_feedforward_layernorm, ref))
    if spec.input_width:
        gated = ref.gated(ref.linear(x, module.per_layer_input_gate), _own_input(spec.input_width, ref), spec.ffn)
        x = ref.rounded(
            x + _norm(ref.linear(gated, module.per_layer_projection), module.post_per_layer_input_norm, ref)
        )
    return x * module.layer_scalar.cpu().float()


def _norm(x: Tensor, module: Any, ref: ReferenceModel) -> Tensor:
    return ref.norm(x, module.weight, ref.spec.norm)


def _attention(spec: Gemma4LayerSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    assert isinstance(ref.spec, Gemma4Spec)
    attention = spec.attention
    q = ref.heads(ref.linear(_norm(x, module.input_layernorm, ref), module.self_attn.q_proj), attention.head_dim)
    q = ref.rope(ref.norm(q, module.self_attn.q_norm.weight, attention.qk_norm), attention.rope)
    k, v = _keys_and_values(ref.spec.lender(ref.index) if attention.sharing == "borrows" else ref.index, ref)
    return ref.linear(ref.attend(q, k, v, attention, module.self_attn.sinks), module.self_attn.o_proj)


def _keys_and_values(index: int, ref: ReferenceModel) -> tuple[Tensor, Tensor]:
    layer: Any = ref.model.model.layers[index]
    module = layer.self_attn
    spec = layer.spec.attention
    x = _norm(ref.inputs(index), layer.input_layernorm, ref)
    k = ref.heads(ref.linear(x, module.k_proj), spec.head_dim)
    v = k if spec.keys_as_values else ref.heads(ref.linear(x, module.v_proj), spec.head_dim)
    k = ref.rope(ref.norm(k, module.k_norm.weight, spec.qk_norm), spec.rope)
    return k, ref.norm(v, torch.ones(spec.head_dim), NormSpec(eps=spec.qk_norm.eps))


def _mixture(spec: MoESpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    normed = ref.norm(x, module.router.scale, NormSpec(eps=ref.spec.norm.eps))
    weights, experts = ref.route(ref.linear(ref.rounded(normed / ref.spec.width**0.5), module.router.proj), spec)
    weights = weights * module.router.per_expert_scale.cpu().float()[experts]
    return ref.experts(_norm(x, module.pre_feedforward_layernorm_2, ref), weights, experts, module.experts, spec)


def _own_input(width: int, ref: ReferenceModel) -> Tensor:
    trunk: Any = ref.model.model
    piece = slice(ref.index * width, (ref.index + 1) * width)
    projected = ref.linear(ref.inputs(0), trunk.per_layer_model_projection)[..., piece]
    projected = _norm(ref.rounded(projected / ref.spec.width**0.5), trunk.per_layer_projection_norm, ref)
    looked_up = ref.lookup(trunk.embed_tokens_per_layer, width**0.5)[..., piece]
    return ref.rounded(ref.rounded(projected + looked_up) / 2**0.5)
