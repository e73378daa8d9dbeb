"""Gemma 1, 2 and 3. Gemma 2 adds sandwich norms, windows and soft caps; Gemma 3 trades the caps for q and k norms."""

from dataclasses import replace
from typing import Any

from ..ops import Rope
from ..spec import FFNSpec, LayerSpec, NormSpec, Spec
from .config import Config
from .family import Family
from .image_text import text_tensor_name
from .rope_settings import with_old_rope_keys

_GEMMA_1 = {
    "vocab_size": 256000,
    "hidden_size": 3072,
    "intermediate_size": 24576,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_activation": "gelu_pytorch_tanh",
}
_GEMMA_2 = _GEMMA_1 | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "sliding_window": 4096,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA_3 = _GEMMA_2 | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "final_logit_softcapping": None,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
}


class Gemma(Family):
    model_types = ("gemma", "gemma2", "gemma3_text", "gemma3")

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        version = config.get("model_type", str)
        config.defaults = {"gemma": _GEMMA_1, "gemma2": _GEMMA_2, "gemma3_text": _GEMMA_3}[version]
        norm = NormSpec(eps=config.get("rms_norm_eps", float), offset=1.0)
        scale = config.size("hidden_size") ** 0.5
        bias = config.get("attention_bias", bool, False)
        attention = config.attention(qkv_bias=bias, out_bias=bias)
        activation = config.activation("hidden_act" if version == "gemma" else "hidden_activation")
        ffn = FFNSpec(inner=config.size("intermediate_size"), activation=activation)
        if version == "gemma":
            layer = LayerSpec(attention=attention, ffn=ffn)
            return config.spec([layer] * config.layer_count(), norm, embedding_scale=scale)

        attention = replace(attention, scale=config.size("query_pre_attn_scalar") ** -0.5)
        if version == "gemma2":
            period = 2
            attention = replace(attention, softcap=config.get("attn_logit_softcapping", float, None))
            local = attention
        else:
            period = config.size("sliding_window_pattern")
            attention = replace(attention, qk_norm=norm)
            local = replace(attention, rope=Rope(attention.head_dim, config.get("rope_local_base_freq", float)))
        layers = [
            LayerSpec(attention=replace(local, window=window) if window else attention, ffn=ffn, residual="sandwich")
            for window in config.windows(lambda index: (index + 1) % period != 0)
        ]
        cap = config.get("final_logit_softcapping", float, None)
        return config.spec(layers, norm, embedding_scale=scale, logit_softcap=cap)

    @classmethod
    def respell_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        if config["model_type"] == "gemma" and config.get("hidden_act") == "gelu":  # it has always meant the tanh form
            return config | {"hidden_act": "gelu_pytorch_tanh"}
        if config["model_type"] == "gemma3":  # the text model of an image-text one, which applies no final cap
            outer = {key: config[key] for key in ("eos_token_id", "quantization_config") if config.get(key)}
            config = Config(config).get("text_config", dict) | outer | {"final_logit_softcapping": None}
            config |= {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
        ropes = Config(config).table("rope_parameters")
        if local := ropes.get("sliding_attention", dict, None):
            if local.get("rope_type", "default") != "default":
                raise ValueError("unsupported setting: rope_parameters.sliding_attention is scaled")
            config = with_old_rope_keys(config | {"rope_parameters": ropes.get("full_attention", dict, {})})
            config["rope_local_base_freq"] = local.get("rope_theta", config.get("rope_local_base_freq", 1e4))
        return config

    @classmethod
    def tensor_name(cls, stored: str) -> str | None:
        name = text_tensor_name(stored, "vision_tower", "multi_modal_projector")
        return name and super().tensor_name(name)
