"""Qwen3, which norms each head of q and k, and Qwen2.5, which instead has biases on q, k and v."""

from dataclasses import replace

from ..spec import FFNSpec, LayerSpec, NormSpec, Spec
from .config import Config
from .family import Family

QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "hidden_act": "silu",
    "sliding_window": 4096,
    "max_window_layers": 28,
}


class Qwen3(Family):
    model_types = ("qwen3", "qwen2")

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        is_qwen3 = config.get("model_type", str) == "qwen3"
        config.defaults = QWEN_DEFAULTS | ({"head_dim": 128} if is_qwen3 else {})
        norm = NormSpec(eps=config.get("rms_norm_eps", float), round_first=True)
        if is_qwen3:
            bias = config.get("attention_bias", bool, False)
            attention = config.attention(qkv_bias=bias, out_bias=bias, qk_norm=norm)
        else:
            attention = config.attention(qkv_bias=True)
        ffn = FFNSpec(inner=config.size("intermediate_size"), activation=config.activation("hidden_act"))

        sliding = config.get("use_sliding_window", bool, False)
        first_sliding = config.get("max_window_layers", int, 0)
        windows = config.windows(lambda index: sliding and index >= first_sliding)
        if any(windows) and not sliding:
            raise ValueError("layer_types has sliding layers, but use_sliding_window is false")
        layers = [LayerSpec(attention=replace(attention, window=window), ffn=ffn) for window in windows]
        return config.spec(layers, norm)
