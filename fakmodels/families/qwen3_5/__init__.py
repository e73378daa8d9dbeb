"""Qwen3.5, 3.6 and 3.8, dense and mixture: three gated delta layers for each of gated attention."""

from typing import Any

from ...spec import AttentionSpec, FFNSpec, LayerSpec, MixerSpec, NormSpec, Spec
from ..config import Config
from ..family import Family
from ..image_text import text_config, text_tensor_name
from .gated_attention import GatedAttentionSpec
from .gated_delta import GatedDeltaSpec
from .shared_expert import SharedExpertSpec

_DENSE = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "hidden_act": "silu",
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
MIXTURE_DEFAULTS = _DENSE | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_TEXT_CLASSES = {"qwen3_5": "Qwen3_5ForCausalLM", "qwen3_5_moe": "Qwen3_5MoeForCausalLM"}


class Qwen35(Family):
    model_types = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        is_mixture = config.get("model_type", str) == "qwen3_5_moe_text"
        config.defaults = MIXTURE_DEFAULTS if is_mixture else _DENSE
        config.require({"hidden_act": "silu"})  # it is the convolution's too
        norm = NormSpec(eps=config.get("rms_norm_eps", float), offset=1.0)
        ffn = read_mixture(config) if is_mixture else FFNSpec(inner=config.size("intermediate_size"), activation="silu")
        by_name = {"linear_attention": read_delta(config, norm), "full_attention": read_attention(config, norm)}
        return config.spec([LayerSpec(attention=mixer, ffn=ffn) for mixer in read_mixers(config, by_name)], norm)

    @classmethod
    def respell_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        outer = config["model_type"]
        if outer not in _TEXT_CLASSES:
            return config
        return text_config(config, tied=False) | {
            "model_type": f"{outer}_text",
            "architectures": [_TEXT_CLASSES[outer]],
        }

    @classmethod
    def tensor_name(cls, stored: str) -> str | None:
        return text_tensor_name(stored, "visual", "vision_tower")


def read_attention(
    config: Config, norm: NormSpec, kind: type[AttentionSpec] = GatedAttentionSpec, **features: Any
) -> MixerSpec:
    del config.fixed["partial_rotary_factor"]
    config.rope_scaling.asked |= {"mrope_section", "mrope_interleaved"}  # in text, all three axes of a position agree
    bias = config.get("attention_bias", bool, False)
    return config.attention(kind=kind, qkv_bias=bias, out_bias=bias, qk_norm=norm, **features)


def read_delta(config: Config, norm: NormSpec) -> GatedDeltaSpec:
    return GatedDeltaSpec(
        key_heads=config.size("linear_num_key_heads"),
        value_heads=config.size("linear_num_value_heads"),
        key_dim=config.size("linear_key_head_dim"),
        value_dim=config.size("linear_value_head_dim"),
        taps=config.size("linear_conv_kernel_dim"),
        norm=NormSpec(eps=norm.eps, round_first=True),
    )


def read_mixers(config: Config, by_name: dict[str, MixerSpec]) -> list[MixerSpec]:
    count = config.layer_count()
    period = config.size("full_attention_interval")
    usual = ["linear_attention" if (index + 1) % period else "full_attention" for index in range(count)]
    names = config.get("layer_types", list, usual)
    if len(names) != count or any(name not in tuple(by_name) for name in names):
        raise ValueError(f"layer_types must name {' or '.join(by_name)} for each of {count} layers")
    return [by_name[name] for name in names]


def read_mixture(config: Config) -> SharedExpertSpec:
    return SharedExpertSpec(
        expert=FFNSpec(inner=config.size("moe_intermediate_size"), activation="silu"),
        shared=FFNSpec(inner=config.size("shared_expert_intermediate_size"), activation="silu"),
        experts=config.size("num_experts"),
        k=config.size("num_experts_per_tok"),
        renormalize=True,
    )
