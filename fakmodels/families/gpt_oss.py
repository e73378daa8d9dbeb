"""gpt-oss: sinks, a short window in every other layer, YaRN, and experts with a clamped activation."""

from typing import Any

from ..spec import FFNSpec, LayerSpec, MoESpec, NormSpec, Spec
from .config import Config
from .family import Family

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_scaling": {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False},
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}


class GptOss(Family):
    model_types = ("gpt_oss",)

    @classmethod
    def respell_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in config.items() if value or key != "rope_scaling"}  # null means YaRN too

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        config.defaults = _DEFAULTS
        expert = FFNSpec(
            inner=config.size("intermediate_size"),
            activation="clamped_swiglu",
            bias=True,
            alpha=config.get("swiglu_alpha", float, 1.702),
            limit=config.get("swiglu_limit", float, 7.0),
        )
        mixture = MoESpec(
            expert=expert,
            experts=config.size("num_local_experts"),
            k=config.size("num_experts_per_tok"),
            renormalize=True,
            router_bias=True,
            router_name="router",
            interleaved=True,
        )
        bias = config.get("attention_bias", bool, True)
        layers = [
            LayerSpec(attention=config.attention(qkv_bias=bias, out_bias=bias, sinks=True, window=window), ffn=mixture)
            for window in config.windows(lambda index: index % 2 == 0)
        ]
        return config.spec(layers, NormSpec(eps=config.get("rms_norm_eps", float)))
