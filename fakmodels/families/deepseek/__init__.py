"""DeepSeek-V3, with R1 and V3.1, and V3.2: latent attention, which V3.2 makes sparse, and experts chosen by a sigmoid.

GLM is built from the same parts, and so is a subclass in ../glm.py.
"""

import re
from dataclasses import replace
from typing import Any, ClassVar

from ...spec import FFNSpec, LayerSpec, NormSpec, Spec
from ...utils.config_reader import ConfigReader
from ..config import Config
from ..family import Family
from ..rope_settings import read_rope, score_gain
from .attention import LatentAttentionSpec
from .experts import SigmoidMoESpec
from .indexer import IndexerSpec

V3 = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "hidden_act": "silu",
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "rope_interleave": True,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
}
V3_2 = V3 | {
    "max_position_embeddings": 163840,
    "index_topk": 2048,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "indexer_rope_interleave": False,
}
# transformers ignores these, and other engines do not.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "mlp_bias": False}
_NEXT_TOKEN_LAYERS = "num_nextn_predict_layers"
_INNER_NORM = NormSpec(eps=1e-6, round_first=True)  # in transformers, whatever rms_norm_eps is


class Deepseek(Family):
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3", "deepseek_v32")
    defaults: ClassVar[dict[str, dict[str, Any]]] = {"deepseek_v3": V3, "deepseek_v32": V3_2}

    @classmethod
    def respell_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        published = {"num_local_experts": "n_routed_experts", "num_mtp_layers": _NEXT_TOKEN_LAYERS}
        return {published.get(key, key): value for key, value in config.items()}

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        config.defaults = cls.defaults[config.get("model_type", str)]
        config.require(_FIXED)
        config.get(_NEXT_TOKEN_LAYERS, int, 1)
        attention = _attention(config)
        mixers = [attention] * config.layer_count()
        if "index_topk" in config.defaults:
            mixers = _sparse(config, attention, cls.choosers(config))
        layers = [LayerSpec(attention=mixer, ffn=ffn) for mixer, ffn in zip(mixers, _ffns(config), strict=True)]
        return config.spec(layers, NormSpec(eps=config.get("rms_norm_eps", float), round_first=True))

    @classmethod
    def choosers(cls, config: Config) -> list[bool]:
        """Which layers of a sparse model choose their keys. Any other takes those of the latest that does."""
        return [True] * config.layer_count()

    def ignores_tensor(self, name: str) -> bool:
        """After the model's layers come those that were trained to predict further tokens."""
        extra = ConfigReader(self.origin.config or {}).get(_NEXT_TOKEN_LAYERS, int, 1)
        layer = re.match(r"model\.layers\.(\d{1,4})\.", name)
        return layer is not None and 0 <= int(layer[1]) - len(self.spec.layers) < extra


def _attention(config: Config) -> LatentAttentionSpec:
    heads = config.size("num_attention_heads")
    config.require({"num_key_value_heads": heads})
    config.rope_scaling.require(config.fixed)
    rope = read_rope(config, config.rope_scaling, config.size("qk_rope_head_dim"))
    still_dim = config.size("qk_nope_head_dim")
    scale = (still_dim + rope.dim) ** -0.5 * score_gain(config.rope_scaling, rope)
    config.note_unread_rope_keys()
    return LatentAttentionSpec(
        heads=heads,
        query_rank=config.size("q_lora_rank", None),
        latent_dim=config.size("kv_lora_rank"),
        still_dim=still_dim,
        value_dim=config.size("v_head_dim"),
        rope=rope,
        interleaved=config.get("rope_interleave", bool, False),
        scale=scale,
        bias=config.get("attention_bias", bool, False),
        norm=_INNER_NORM,
    )


def _sparse(config: Config, dense: LatentAttentionSpec, choosers: list[bool]) -> list[LatentAttentionSpec]:
    interleaved = config.defaults["indexer_rope_interleave"]
    config.require({"rope_interleave": True, "indexer_rope_interleave": interleaved})  # transformers reads neither
    indexer = IndexerSpec(
        heads=config.size("index_n_heads"),
        head_dim=config.size("index_head_dim"),
        budget=config.size("index_topk"),
        interleaved=interleaved,
    )
    if not choosers[0]:
        raise ValueError("the first layer cannot share an earlier one's indexer")
    mixers = []
    latest = 0
    for index, chooses in enumerate(choosers):
        latest = index if chooses else latest
        is_shared = not all(choosers[index : index + 2])
        mixers.append(replace(dense, indexer=indexer if chooses else None, chooser=latest if is_shared else None))
    return mixers


def _ffns(config: Config) -> list[FFNSpec | SigmoidMoESpec]:
    dense = FFNSpec(inner=config.size("intermediate_size"), activation=config.activation("hidden_act"))
    expert = replace(dense, inner=config.size("moe_intermediate_size"))
    mixture = SigmoidMoESpec(
        expert=expert,
        shared=replace(expert, inner=expert.inner * config.size("n_shared_experts")),
        experts=config.size("n_routed_experts"),
        k=config.size("num_experts_per_tok"),
        renormalize=config.get("norm_topk_prob", bool, False),
        scale=config.get("routed_scaling_factor", float),
        groups=config.size("n_group", 1),
        kept_groups=config.size("topk_group", 1),
    )
    count = config.layer_count()
    leading = config.get("first_k_dense_replace", int)
    kinds = config.get("mlp_layer_types", list, ["dense" if index < leading else "sparse" for index in range(count)])
    if len(kinds) != count or any(kind not in ("dense", "sparse") for kind in kinds):
        raise ValueError(f"mlp_layer_types must name dense or sparse for each of {count} layers")
    return [dense if kind == "dense" else mixture for kind in kinds]
