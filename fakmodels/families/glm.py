"""GLM-4.7-Flash and GLM-5, whose layers are DeepSeek's. From GLM-5.2 on, most reuse an earlier layer's chosen keys."""

from typing import Any, ClassVar

from .config import Config
from .deepseek import V3, V3_2, Deepseek

_GLM = {
    "vocab_size": 154880,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
}
_FLASH = {
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "q_lora_rank": 768,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
}
_GLM_5 = {
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "index_n_heads": 32,
    "indexer_rope_interleave": True,
}


class Glm(Deepseek):
    model_types = ("glm4_moe_lite", "glm_moe_dsa")
    defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "glm4_moe_lite": V3 | _GLM | _FLASH,
        "glm_moe_dsa": V3_2 | _GLM | _GLM_5,
    }

    @classmethod
    def choosers(cls, config: Config) -> list[bool]:
        """A list comes before a pattern such as "FSSF", and that before a period."""
        count = config.layer_count()
        period = max(config.get("index_topk_freq", int, 1), 1)
        offset = config.get("index_skip_topk_offset", int, 2)
        kinds = ["shared" if max(index - offset + 1, 0) % period else "full" for index in range(count)]
        if isinstance(config.values.get("index_topk_pattern"), str):
            kinds = [{"F": "full", "S": "shared"}.get(each, each) for each in config.get("index_topk_pattern", str)]
        else:
            kinds = config.get("index_topk_pattern", list, kinds)
        kinds = config.get("indexer_types", list, kinds)
        if len(kinds) != count or any(kind not in ("full", "shared") for kind in kinds):
            raise ValueError(f"indexer_types or index_topk_pattern must name full or shared for each of {count} layers")
        return [kind == "full" for kind in kinds]
