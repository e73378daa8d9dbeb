"""Phi-3, 3.5, 4 and 4-mini: Llama with fused projections, and in some a RoPE that changes for long texts."""

import math
from typing import Any

from ...ops import Rope
from ...spec import LayerSpec, NormSpec, Spec
from ...utils.validation import validated
from ..config import Config
from ..family import Family
from .fused import FusedAttentionSpec, FusedFFNSpec

_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "hidden_act": "silu",
    "pad_token_id": 32000,
}


class Phi3(Family):
    model_types = ("phi3",)

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        config.defaults = _DEFAULTS
        del config.fixed["partial_rotary_factor"]
        window = config.size("sliding_window", None)
        attention = config.attention(kind=FusedAttentionSpec, window=window, **_ropes(config))
        ffn = FusedFFNSpec(inner=config.size("intermediate_size"), activation=config.activation("hidden_act"))
        norm = NormSpec(eps=config.get("rms_norm_eps", float), round_first=True)
        return config.spec([LayerSpec(attention=attention, ffn=ffn)] * config.layer_count(), norm)


def _ropes(config: Config) -> dict[str, Any]:
    """LongRoPE has a divisor for each frequency: one set for texts within the original context, and one for others."""
    scaling = config.rope_scaling
    original_context = config.size("original_max_position_embeddings")
    if scaling.get("rope_type", str, scaling.get("type", str, "default")) not in ("longrope", "su", "yarn"):
        return {}
    if "original_max_position_embeddings" not in config.values:
        original_context = scaling.size("original_max_position_embeddings", original_context)
    scaling.asked.add("original_max_position_embeddings")
    stretch = scaling.get("factor", float, config.size("max_position_embeddings") / original_context)
    usual_amplitude = math.sqrt(1 + math.log(max(stretch, 1), max(original_context, 2)))

    def rope(key: str) -> Rope:
        return Rope(
            config.rotary_dim(),
            scaling.get("rope_theta", float, config.get("rope_theta", float)),
            original_context=original_context,
            amplitude=scaling.get("attention_factor", float, usual_amplitude),
            divisors=validated(tuple[float, ...], scaling.get(key, list), scaling.within + key),
        )

    return {"rope": rope("short_factor"), "long_rope": rope("long_factor")}
