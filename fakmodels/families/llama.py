"""Llama 3.1 and 3.2, and models of their shape such as SmolLM2."""

from ..spec import FFNSpec, LayerSpec, NormSpec, Spec
from .config import Config
from .family import Family

LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "hidden_act": "silu",
}


class Llama(Family):
    model_types = ("llama",)

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        config.defaults = LLAMA_DEFAULTS
        bias = config.get("attention_bias", bool, False)
        ffn = llama_ffn(config)
        layer = LayerSpec(attention=config.attention(qkv_bias=bias, out_bias=bias), ffn=ffn)
        norm = NormSpec(eps=config.get("rms_norm_eps", float), round_first=True)
        return config.spec([layer] * config.layer_count(), norm)


def llama_ffn(config: Config) -> FFNSpec:
    return FFNSpec(
        inner=config.size("intermediate_size"),
        activation=config.activation("hidden_act"),
        bias=config.get("mlp_bias", bool, False),
    )
