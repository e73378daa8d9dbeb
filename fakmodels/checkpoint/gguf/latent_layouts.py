"""The tables of the families with latent attention. llama.cpp describes them as one wide head of keys and values."""

from collections.abc import Callable
from typing import Any

from ...families.deepseek import V3
from ...spec import Spec
from ...utils.config_reader import REQUIRED
from .layout import ROPE, SIZES, TENSORS, Contents, GgufLayout, HeadParts, Key, attention

_SIGMOID = 2  # among llama.cpp's gating functions
_YARN_WEIGHT = "rope.scaling.yarn_log_multiplier"
_GROUPS = "expert_group_count"
_CHOOSERS = "attention.indexer.types"


def _of_attention(value: Callable[[Any], Any]) -> Callable[[Spec], Any]:
    return lambda spec: value(attention(spec))


def _of_mixture(value: Callable[[Any], Any]) -> Callable[[Spec], Any]:
    return lambda spec: value(spec.layers[-1].ffn)


def _dense_layers(spec: Spec) -> int:
    return sum(not layer.has_experts for layer in spec.layers)


def _dense_width(spec: Spec) -> int:
    """The key is required even where every layer has experts."""
    first: Any = spec.layers[0].ffn
    return getattr(first, "expert", first).inner


def _latent(contents: Contents) -> dict[str, Any]:
    keys = contents.keys
    if not any("exp_probs_b" in name for name in contents.shapes):
        raise ValueError("its routers have no bias, as in DeepSeek-V2, which is not supported")
    if "attention.key_length_mla" not in keys.values:
        raise ValueError("it has llama.cpp's first layout of latent attention, with attn_kv_b: take a newer file")
    if keys.get("rope.scaling.type", str, "") == "yarn" and not keys.get(_YARN_WEIGHT, float, 0.0):
        raise ValueError("without mscale_all_dim, llama.cpp and transformers scale its YaRN differently")
    turning = keys.size("rope.dimension_count")
    return {
        "num_hidden_layers": contents.own_layers,
        "num_nextn_predict_layers": 0,
        "q_lora_rank": keys.get("attention.q_lora_rank", int, 0) or None,
        "qk_nope_head_dim": keys.size("attention.key_length_mla") - turning,
        "qk_rope_head_dim": turning,
        "head_dim": turning,
        "attention_bias": False,
    }


def _deepseek2(contents: Contents) -> dict[str, Any]:
    """Files from before October 2025 leave the groups out. Of those, only V3 and its descendants have 256 experts."""
    keys = contents.keys
    lacks_groups = _GROUPS not in keys.values and keys.size("expert_count") == V3["n_routed_experts"]
    return _latent(contents) | ({key: V3[key] for key in ("n_group", "topk_group")} if lacks_groups else {})


def _glm_dsa(contents: Contents) -> dict[str, Any]:
    keys = contents.keys
    has_indexer = [f"blk.{index}.indexer.attn_k.weight" in contents.shapes for index in range(contents.own_layers)]
    if _CHOOSERS not in keys.values and all(has_indexer) and keys.size("context_length") >= 2**20:  # as GLM-5.2's is
        raise ValueError(f"it lacks {keys.within}{_CHOOSERS}, which says what layers share an indexer")
    return _latent(contents) | {"indexer_types": ["full" if each else "shared" for each in has_indexer]}


DEEPSEEK2 = GgufLayout(
    name="deepseek2",
    model_types=("deepseek_v3", "glm4_moe_lite"),
    model_class="DeepseekV3ForCausalLM",
    keys=(
        *SIZES,
        *ROPE,
        Key(_YARN_WEIGHT, float, "rope_scaling.mscale", None, unit=0.1),  # llama.cpp takes the two to be equal
        Key(_YARN_WEIGHT, float, "rope_scaling.mscale_all_dim", None, unit=0.1),
        Key("attention.head_count_kv", int, None, lambda spec: 1),
        Key("attention.key_length", int, None, _of_attention(lambda each: each.latent_dim + each.rope.dim)),
        Key("attention.value_length", int, None, _of_attention(lambda each: each.latent_dim)),
        Key("attention.key_length_mla", int, None, _of_attention(lambda each: each.key_dim)),
        Key("attention.value_length_mla", int, "v_head_dim", _of_attention(lambda each: each.value_dim)),
        Key("attention.q_lora_rank", int, None, _of_attention(lambda each: each.query_rank or 0)),
        Key("attention.kv_lora_rank", int, "kv_lora_rank", _of_attention(lambda each: each.latent_dim), REQUIRED),
        Key("feed_forward_length", int, "intermediate_size", _dense_width, REQUIRED),
        Key("leading_dense_block_count", int, "first_k_dense_replace", _dense_layers, 0),
        Key("expert_count", int, "n_routed_experts", _of_mixture(lambda each: each.experts), REQUIRED),
        Key("expert_used_count", int, "num_experts_per_tok", _of_mixture(lambda each: each.k), REQUIRED),
        Key("expert_feed_forward_length", int, "moe_intermediate_size", _of_mixture(lambda each: each.expert.inner)),
        Key(
            "expert_shared_count",
            int,
            "n_shared_experts",
            _of_mixture(lambda each: each.shared.inner // each.expert.inner),
            REQUIRED,
        ),
        Key(_GROUPS, int, "n_group", _of_mixture(lambda each: each.groups), 1),
        Key("expert_group_used_count", int, "topk_group", _of_mixture(lambda each: each.kept_groups), 1),
        Key("expert_weights_scale", float, "routed_scaling_factor", _of_mixture(lambda each: each.scale), 1.0),
        Key("expert_weights_norm", bool, "norm_topk_prob", _of_mixture(lambda each: each.renormalize), False),
        Key("expert_gating_func", int, None, lambda spec: _SIGMOID),
    ),
    tensors=TENSORS
    | {
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_k_b attn_v_b",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
        "mlp.shared_experts.up_proj": "ffn_up_shexp",
        "mlp.shared_experts.down_proj": "ffn_down_shexp",
    },
    by_head={"self_attn.kv_b_proj": lambda mixer: HeadParts(mixer.heads, mixer.still_dim)},
    implied=_deepseek2,
    reads_drafts=False,
)
GLM_DSA = GgufLayout(
    name="glm-dsa",
    model_types=("glm_moe_dsa",),
    model_class="GlmMoeDsaForCausalLM",
    keys=(
        *DEEPSEEK2.keys,
        Key("attention.indexer.head_count", int, "index_n_heads", _of_attention(lambda each: each.indexer.heads)),
        Key("attention.indexer.key_length", int, "index_head_dim", _of_attention(lambda each: each.indexer.head_dim)),
        Key("attention.indexer.top_k", int, "index_topk", _of_attention(lambda each: each.indexer.budget), REQUIRED),
        Key(_CHOOSERS, list, None, lambda spec: [bool(each.attention.indexer) for each in spec.layers]),
    ),
    tensors={
        **DEEPSEEK2.tensors,
        "self_attn.indexer.wq_b": "indexer.attn_q_b",
        "self_attn.indexer.wk": "indexer.attn_k",
        "self_attn.indexer.k_norm": "indexer.k_norm",
        "self_attn.indexer.weights_proj": "indexer.proj",
    },
    by_head=DEEPSEEK2.by_head,
    implied=_glm_dsa,
    reads_drafts=False,
)
