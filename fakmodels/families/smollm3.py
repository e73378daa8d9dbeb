"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from dataclasses import replace

from ..spec import LayerSpec, NormSpec, Spec
from .config import Config
from .family import Family
from .llama import llama_ffn

_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 2e6,
    "hidden_act": "silu",
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
    "pad_token_id": 128004,
}


class SmolLM3(Family):
    model_types = ("smollm3",)

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        config.defaults = _DEFAULTS
        count = config.layer_count()
        period = config.size("no_rope_layer_interval")
        usual = [(index + 1) % period != 0 for index in range(count)]
        has_rope = config.get("no_rope_layers", list, usual)  # in spite of its name, a 1 means that the layer has it
        if len(has_rope) < count or any(flag not in (0, 1) for flag in has_rope):
            raise ValueError(f"no_rope_layers must hold a 0 or a 1 for each of {count} layers")
        sliding = config.get("use_sliding_window", bool, False)
        windows = config.windows(lambda index: sliding and not has_rope[index])

        bias = config.get("attention_bias", bool, False)
        attention = config.attention(qkv_bias=bias, out_bias=bias)
        ffn = llama_ffn(config)
        layers = [
            LayerSpec(attention=replace(attention, window=window, rope=attention.rope if turns else None), ffn=ffn)
            for window, turns in zip(windows, has_rope, strict=False)
        ]
        return config.spec(layers, NormSpec(eps=config.get("rms_norm_eps", float), round_first=True))
