"""Gemma 4's config keys and tensor names."""

import re
from dataclasses import replace
from typing import Any

from ...ops import Rope
from ...spec import FFNSpec, MoESpec, NormSpec, Spec
from ...utils.config_reader import ConfigReader
from ...utils.validation import refuse_unknown
from ..config import Config
from ..family import Family
from ..image_text import text_config, text_tensor_name
from ..rope_settings import read_rope
from .specs import Gemma4AttentionSpec, Gemma4LayerSpec, Gemma4Spec, Sharing

_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "rope_theta": 1e4,
}
_UNIFIED_DEFAULTS = _DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024}
_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
# For each image-text type: its text model's type and class.
_TEXT_MODELS = {
    "gemma4": ("gemma4_text", "Gemma4ForCausalLM"),
    "gemma4_unified": ("gemma4_unified_text", "Gemma4UnifiedForCausalLM"),
}
_OTHER_MEDIA = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")


class Gemma4(Family):
    model_types = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
    old_rope_keys = False
    spec: Gemma4Spec

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        unified = config.get("model_type", str) == "gemma4_unified_text"  # it has no per-layer inputs and no experts
        config.defaults = _UNIFIED_DEFAULTS if unified else _DEFAULTS
        del config.fixed["use_bidirectional_attention"]
        if config.get("use_bidirectional_attention", str, "vision") != "vision":  # which leaves text causal
            raise ValueError("unsupported setting: use_bidirectional_attention makes text attend both ways")

        norm = NormSpec(eps=config.get("rms_norm_eps", float))
        ffn = FFNSpec(inner=config.size("intermediate_size"), activation=config.activation("hidden_activation"))
        wide_ffn = replace(ffn, inner=2 * ffn.inner) if config.get("use_double_wide_mlp", bool, False) else ffn
        mixture = None if unified else _mixture(config, ffn)
        input_width = None if unified else config.get("hidden_size_per_layer_input", int, None) or None

        windows = config.windows(lambda index: (index + 1) % 6 != 0)
        windows[-1] = None  # whatever layer_types says
        layers = [
            Gemma4LayerSpec(
                attention=_attention(config, index, window, norm, sharing),
                ffn=wide_ffn if sharing == "borrows" else ffn,
                mixture=mixture,
                input_width=input_width,
            )
            for index, (window, sharing) in enumerate(zip(windows, _sharing(config, windows), strict=True))
        ]
        return config.spec(
            list(layers),
            norm,
            kind=Gemma4Spec,
            embedding_scale=config.size("hidden_size") ** 0.5,
            logit_softcap=config.get("final_logit_softcapping", float, None),
            input_vocab_size=config.size("vocab_size_per_layer_input") if input_width else 0,
        )

    @classmethod
    def respell_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        if config["model_type"] not in _TEXT_MODELS:
            return config
        model_type, class_name = _TEXT_MODELS[config["model_type"]]
        return text_config(config, tied=True) | {"model_type": model_type, "architectures": [class_name]}

    @classmethod
    def tensor_name(cls, stored: str) -> str | None:
        return text_tensor_name(stored, *_OTHER_MEDIA)

    def ignores_tensor(self, name: str) -> bool:
        """Published files keep the weights for keys and values in the layers that borrow theirs."""
        found = re.match(r"model\.layers\.(\d+)\.self_attn\.(k_proj|v_proj|k_norm)\.", name)
        layers = self.spec.layers
        return bool(found and int(found[1]) < len(layers) and layers[int(found[1])].attention.sharing == "borrows")


def _sharing(config: Config, windows: list[int | None]) -> list[Sharing]:
    """The last layers borrow, each from the last one before them that is of its kind."""
    borrowers = config.get("num_kv_shared_layers", int, 0)
    if not 0 <= borrowers < len(windows):
        raise ValueError(f"num_kv_shared_layers must be from 0 to {len(windows) - 1}, not {borrowers}")
    first = len(windows) - borrowers
    lenders = {window: index for index, window in enumerate(windows[:first]) if window in windows[first:]}
    sharing: list[Sharing] = ["lends" if index in lenders.values() else "none" for index in range(first)]
    return sharing + ["borrows"] * borrowers


def _attention(config: Config, index: int, window: int | None, norm: NormSpec, sharing: Sharing) -> Gemma4AttentionSpec:
    keys_as_values = config.get("attention_k_eq_v", bool, False) and window is None
    own = _own_settings(config, index, window, keys_as_values)
    head_dim = own.size("head_dim", config.size("head_dim"))
    bias = config.get("attention_bias", bool, False)
    return Gemma4AttentionSpec(
        heads=config.size("num_attention_heads"),
        kv_heads=own.size("num_key_value_heads", config.size("num_key_value_heads")),
        head_dim=head_dim,
        rope=_rope(config, "sliding_attention" if window else "full_attention", head_dim),
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=norm,
        window=window,
        scale=1.0,
        keys_as_values=keys_as_values,
        sharing=sharing,
    )


def _own_settings(config: Config, index: int, window: int | None, keys_as_values: bool) -> ConfigReader:
    """Where a layer's heads differ from the others'. transformers saves these by layer, and Google by kind."""
    by_layer = config.get("per_layer_config", dict, None)
    if by_layer is not None:
        key = next((key for key in by_layer if key.isdecimal() and int(key) == index), str(index))
        own = config.table("per_layer_config").table(key)
        refuse_unknown(own.values, ("head_dim", "num_key_value_heads"))
        return own
    if window:
        return ConfigReader({})
    kv_heads = config.size("num_global_key_value_heads", None) if keys_as_values else None
    return ConfigReader({"head_dim": config.size("global_head_dim"), "num_key_value_heads": kv_heads})


def _rope(config: Config, kind: str, dim: int) -> Rope:
    """In "proportional" RoPE the frequencies are the whole head's, and the slower pairs stand still."""
    settings = ConfigReader(config.get("rope_parameters", dict, _ROPES), "rope_parameters.").table(kind)
    if not settings.values:
        raise ValueError(f"rope_parameters has no settings for {kind}")
    if settings.get("rope_type", str, "default") != "proportional":
        settings.require(config.fixed)
        return read_rope(config, settings, dim)
    factor = settings.get("factor", float, 1.0)
    turning = settings.get("partial_rotary_factor", float, 1.0)
    return Rope(dim, settings.get("rope_theta", float), "default" if factor == 1 else "linear", factor, turning=turning)


def _mixture(config: Config, dense: FFNSpec) -> MoESpec | None:
    if not config.get("enable_moe_block", bool, False):
        return None
    return MoESpec(
        expert=replace(dense, inner=config.size("moe_intermediate_size")),
        experts=config.size("num_experts"),
        k=config.size("top_k_experts"),
        renormalize=True,
    )
