"""Mistral, with a window in every layer; Ministral, in some; and Ministral 3, whose queries grow with the position."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..layers import Attention
from ..layers.context import Context
from ..layers.hooks import built_in
from ..layers.registry import implements
from ..spec import AttentionSpec, FFNSpec, LayerSpec, NormSpec, Spec
from .config import Config
from .family import Family
from .image_text import text_config, text_tensor_name
from .reference import ReferenceModel, reference_for

_MISTRAL = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "hidden_act": "silu",
    "sliding_window": 4096,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384}
_MINISTRAL_3 = _MISTRAL | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_scaling": _YARN | {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1},
    "sliding_window": None,
    "pad_token_id": 11,
}
_TEXT_CLASSES = {"mistral": "MistralForCausalLM", "ministral3": "Ministral3ForCausalLM"}


class Mistral(Family):
    model_types = ("mistral", "ministral", "ministral3", "mistral3")

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        if config.get("model_type", str) == "ministral3":
            config.defaults = _MINISTRAL_3
            mixers = [_with_growing_queries(config)] * config.layer_count()
        else:
            config.defaults = _MISTRAL
            attention = config.attention()
            mixers = [replace(attention, window=window) for window in config.windows(lambda index: True)]
        ffn = FFNSpec(inner=config.size("intermediate_size"), activation=config.activation("hidden_act"))
        norm = NormSpec(eps=config.get("rms_norm_eps", float), round_first=True)
        return config.spec([LayerSpec(attention=mixer, ffn=ffn) for mixer in mixers], norm)

    @classmethod
    def respell_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        if config["model_type"] != "mistral3":
            return config
        text = text_config(config, tied=True)
        inner = Config(text, "text_config.").get("model_type", str, "mistral")
        if inner not in _TEXT_CLASSES:
            raise ValueError(f"unsupported text_config.model_type {inner!r}: supported are {', '.join(_TEXT_CLASSES)}")
        return text | {"model_type": inner, "architectures": [_TEXT_CLASSES[inner]]}

    @classmethod
    def tensor_name(cls, stored: str) -> str | None:
        name = text_tensor_name(stored, "vision_tower", "multi_modal_projector")
        return name and super().tensor_name(name)


def _with_growing_queries(config: Config) -> AttentionSpec:
    growth = config.rope_scaling.get("llama_4_scaling_beta", float)
    period = config.rope_scaling.size("original_max_position_embeddings")
    config.rope_scaling.asked.add("max_position_embeddings")  # transformers writes it here too
    query_rope = replace(config.rope(), growth=growth, original_context=period)
    window = config.size("sliding_window", None)
    return config.attention(kind=GrowingAttentionSpec, query_rope=query_rope, window=window)


@dataclass(frozen=True, kw_only=True)
class GrowingAttentionSpec(AttentionSpec):
    query_rope: ops.Rope  # the keys' `rope`, with a growth

    @property
    def ropes(self) -> tuple[ops.Rope, ...]:
        return *super().ropes, self.query_rope


@built_in
@implements(GrowingAttentionSpec)
class GrowingAttention(Attention):
    spec: GrowingAttentionSpec
    divide = Attention.divide

    def turns(self, context: Context, dtype: torch.dtype) -> tuple[ops.Turn | None, ops.Turn | None]:
        _, k_turn = super().turns(context, dtype)
        return ops.Turn(*context.rope_table(self.spec.query_rope, dtype)), k_turn


@reference_for.register
def _reference(spec: GrowingAttentionSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    q, k, v = (ref.heads(ref.linear(x, each), spec.head_dim) for each in (module.q_proj, module.k_proj, module.v_proj))
    periods = torch.arange(x.shape[1])[:, None] // spec.query_rope.original_context
    q = ref.rope(q, spec.rope) * (1 + spec.query_rope.growth * periods.log1p())
    return ref.linear(ref.attend(q, ref.rope(k, spec.rope), v, spec), module.o_proj)
