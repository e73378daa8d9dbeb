"""Qwen3-MoE: Qwen3's attention, with a mixture of experts in some or all layers."""

from dataclasses import replace
from typing import Any

from ..spec import FFNSpec, LayerSpec, MoESpec, NormSpec, Spec
from ..utils.validation import validated
from .config import Config
from .family import Family
from .qwen3 import QWEN_DEFAULTS

_DEFAULTS = QWEN_DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


class Qwen3Moe(Family):
    model_types = ("qwen3_moe",)

    @classmethod
    def respell_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {"num_experts" if key == "num_local_experts" else key: value for key, value in config.items()}

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        config.defaults = _DEFAULTS
        norm = NormSpec(eps=config.get("rms_norm_eps", float), round_first=True)
        bias = config.get("attention_bias", bool, False)
        window = config.size("sliding_window", None)
        window = window if config.get("use_sliding_window", bool, False) else None
        attention = config.attention(qkv_bias=bias, out_bias=bias, qk_norm=norm, window=window)

        dense = FFNSpec(inner=config.size("intermediate_size"), activation=config.activation("hidden_act"))
        mixture = MoESpec(
            expert=replace(dense, inner=config.size("moe_intermediate_size")),
            experts=config.size("num_experts"),
            k=config.size("num_experts_per_tok"),
            renormalize=config.get("norm_topk_prob", bool, False),
        )
        step = config.size("decoder_sparse_step", 1)
        listed = config.get("mlp_only_layers", list, [])
        dense_layers = set(validated(list[int], listed, "mlp_only_layers", strict=True))
        layers = [
            LayerSpec(attention=attention, ffn=dense if (index + 1) % step or index in dense_layers else mixture)
            for index in range(config.layer_count())
        ]
        return config.spec(layers, norm)
