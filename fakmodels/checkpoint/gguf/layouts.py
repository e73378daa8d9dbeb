"""Each family's table: its settings and its tensors, under GGUF's names and ours."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ...families.qwen3_5.gated_delta import GatedDeltaSpec
from ...spec import AttentionSpec, Spec
from ...utils.config_reader import REQUIRED
from .latent_layouts import DEEPSEEK2, GLM_DSA
from .layout import (
    COMMON,
    DENSE,
    LOCAL_ROPE,
    LOGIT_CAP,
    SIZES,
    TENSORS,
    WINDOW,
    Contents,
    GgufLayout,
    Key,
    attention,
    ffn,
    rope,
)

# Llama and Mistral


def _rope_pairs_adjacent(spec: AttentionSpec, rows: Tensor) -> Tensor:
    """We turn channel i of a head with i + dim/2, and llama.cpp turns Llama's 2i with 2i + 1."""
    return rearrange(rows, "(head half pair) -> (head pair half)", half=2, pair=spec.head_dim // 2)


def _llama(contents: Contents) -> dict[str, Any]:
    if contents.keys.get("expert_count", int, 0):
        raise ValueError("it is a Llama with experts, such as Mixtral, which is not supported")
    return {"mlp_bias": "blk.0.ffn_up.bias" in contents.shapes}


def _growth(spec: Spec) -> float | None:
    mixer = attention(spec)
    return mixer.query_rope.growth if hasattr(mixer, "query_rope") else None


def _mistral3(contents: Contents) -> dict[str, Any]:
    """Mistral Small 3 has this architecture's name too, and the first Mistral's arithmetic."""
    if "attention.temperature_scale" in contents.keys.values:
        return {"sliding_window": None, "pad_token_id": None}
    return {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": None}


LLAMA = GgufLayout(
    name="llama",
    model_types=("llama", "mistral", "ministral"),
    model_class="LlamaForCausalLM",
    keys=DENSE,
    tensors=TENSORS,
    rows=dict.fromkeys(("self_attn.q_proj", "self_attn.k_proj"), _rope_pairs_adjacent),
    implied=_llama,
)
MISTRAL3 = GgufLayout(
    name="mistral3",
    model_types=("ministral3",),
    model_class="Ministral3ForCausalLM",
    keys=(
        *DENSE,
        Key("attention.temperature_scale", float, "rope_scaling.llama_4_scaling_beta", _growth),
        Key("rope.scaling.yarn_log_multiplier", float, "rope_scaling.mscale_all_dim", None),
    ),
    tensors=TENSORS,
    rows=LLAMA.rows,
    implied=_mistral3,
)

# Qwen

_EXPERTS = (
    Key("feed_forward_length", int, "intermediate_size", None),
    Key("expert_count", int, "num_experts", lambda spec: ffn(spec).experts, REQUIRED),
    Key("expert_used_count", int, "num_experts_per_tok", lambda spec: ffn(spec).k, REQUIRED),
    Key("expert_feed_forward_length", int, "moe_intermediate_size", lambda spec: ffn(spec).expert.inner, REQUIRED),
)
QWEN2 = GgufLayout(name="qwen2", model_types=("qwen2",), model_class="Qwen2ForCausalLM", keys=DENSE, tensors=TENSORS)
QWEN3 = GgufLayout(name="qwen3", model_types=("qwen3",), model_class="Qwen3ForCausalLM", keys=DENSE, tensors=TENSORS)
QWEN3_MOE = GgufLayout(
    name="qwen3moe",
    model_types=("qwen3_moe",),
    model_class="Qwen3MoeForCausalLM",
    keys=(*COMMON, *_EXPERTS),
    tensors=TENSORS,
    implied=lambda contents: {"norm_topk_prob": True},
)

# Qwen3.5


def _delta(spec: Spec) -> GatedDeltaSpec:
    for layer in spec.layers:
        if isinstance(layer.attention, GatedDeltaSpec):
            return layer.attention
    raise ValueError("it has no recurrent layer")


def _recurrent_layers(spec: Spec) -> list[bool]:
    return [isinstance(layer.attention, GatedDeltaSpec) for layer in spec.layers]


def _value_heads_tiled(spec: GatedDeltaSpec, rows: Tensor) -> Tensor:
    """Our value heads that share a key head are neighbours. llama.cpp's take the key heads in turn."""
    group = spec.value_heads // spec.key_heads
    return rearrange(rows, "(key group channel) -> (group key channel)", key=spec.key_heads, group=group)


def _value_heads_tiled_after_q_and_k(spec: GatedDeltaSpec, rows: Tensor) -> Tensor:
    q, k, v = rows.split(spec.widths)
    return torch.cat([q, k, _value_heads_tiled(spec, v)])


def _qwen35(contents: Contents) -> dict[str, Any]:
    keys = contents.keys
    count = contents.own_layers
    recurrent = [f"blk.{index}.ssm_a" in contents.shapes for index in range(count)]
    return {
        "num_hidden_layers": count,
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_value_head_dim": keys.size("ssm.inner_size") // keys.size("ssm.time_step_rank"),
        "partial_rotary_factor": keys.size("rope.dimension_count") / keys.size("attention.key_length"),
    }


_DELTA = (
    Key("ssm.conv_kernel", int, "linear_conv_kernel_dim", lambda spec: _delta(spec).taps, REQUIRED),
    Key("ssm.state_size", int, "linear_key_head_dim", lambda spec: _delta(spec).key_dim, REQUIRED),
    Key("ssm.group_count", int, "linear_num_key_heads", lambda spec: _delta(spec).key_heads, REQUIRED),
    Key("ssm.time_step_rank", int, "linear_num_value_heads", lambda spec: _delta(spec).value_heads, REQUIRED),
    Key("ssm.inner_size", int, None, lambda spec: _delta(spec).widths[-1]),
    Key("attention.recurrent_layers", list, None, _recurrent_layers),
    Key("full_attention_interval", int, "full_attention_interval", None, 4),
    Key("rope.dimension_sections", list, "rope_scaling.mrope_section", None, [11, 11, 10]),
)
_DELTA_TENSORS = TENSORS | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
QWEN35 = GgufLayout(
    name="qwen35",
    model_types=("qwen3_5_text",),
    model_class="Qwen3_5ForCausalLM",
    keys=(*DENSE, *_DELTA),
    tensors=_DELTA_TENSORS,
    rows={
        "linear_attn.in_proj_qkv": _value_heads_tiled_after_q_and_k,
        "linear_attn.conv1d": _value_heads_tiled_after_q_and_k,
        "linear_attn.in_proj_z": _value_heads_tiled,
        "linear_attn.in_proj_a": _value_heads_tiled,
        "linear_attn.in_proj_b": _value_heads_tiled,
        "linear_attn.A_log": _value_heads_tiled,
        "linear_attn.dt_bias": _value_heads_tiled,
    },
    columns={"linear_attn.out_proj": _value_heads_tiled},
    implied=_qwen35,
)
QWEN35_MOE = GgufLayout(
    name="qwen35moe",
    model_types=("qwen3_5_moe_text",),
    model_class="Qwen3_5MoeForCausalLM",
    keys=(
        *COMMON,
        *_DELTA,
        *_EXPERTS,
        Key(
            "expert_shared_feed_forward_length",
            int,
            "shared_expert_intermediate_size",
            lambda spec: ffn(spec).shared.inner,
            REQUIRED,
        ),
    ),
    tensors=_DELTA_TENSORS,
    rows=QWEN35.rows,
    columns=QWEN35.columns,
    implied=_qwen35,
)

# Gemma 1, 2 and 3

_PATTERN = "attention.sliding_window_pattern"


def _sliding(spec: Spec) -> list[bool]:
    return [bool(getattr(layer.attention, "window", None)) for layer in spec.layers]


def _every(period: int, count: int) -> list[bool]:
    """Which layers slide, if each `period`th does not."""
    return [(index + 1) % period != 0 for index in range(count)]


def _pattern_unless(period: int) -> Key:
    def unusual(spec: Spec) -> list[bool] | None:
        return None if _sliding(spec) == _every(period, len(spec.layers)) else _sliding(spec)

    return Key(_PATTERN, list, None, unusual)


def _layer_types(contents: Contents, period: int) -> dict[str, Any]:
    """The file may list the layers that slide, or give another period. Without a window, none does."""
    keys = contents.keys
    count = keys.size("block_count")
    is_listed = isinstance(keys.values.get(_PATTERN), list)
    sliding = keys.get(_PATTERN, list) if is_listed else _every(keys.size(_PATTERN, period), count)
    has_window = WINDOW.name in keys.values
    return {"layer_types": ["sliding_attention" if each and has_window else "full_attention" for each in sliding]}


def _query_scalar(contents: Contents, layers_of_27b: int) -> dict[str, Any]:
    """No key holds it. llama.cpp knows the one model whose scale is not its head's by the number of its layers."""
    keys = contents.keys
    per_head = keys.size("embedding_length") // keys.size("attention.head_count")
    is_27b = keys.size("block_count") == layers_of_27b
    return {"query_pre_attn_scalar": per_head if is_27b else keys.size("attention.key_length", per_head)}


_SANDWICH = TENSORS | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_TIED = {"tie_word_embeddings": True}  # llama.cpp reads no head of theirs
GEMMA = GgufLayout(
    name="gemma",
    model_types=("gemma",),
    model_class="GemmaForCausalLM",
    keys=DENSE,
    tensors=TENSORS,
    implied=lambda contents: _TIED,
)
GEMMA2 = GgufLayout(
    name="gemma2",
    model_types=("gemma2",),
    model_class="Gemma2ForCausalLM",
    keys=(
        *DENSE,
        WINDOW._replace(default=REQUIRED),
        _pattern_unless(2),
        LOCAL_ROPE,
        LOGIT_CAP._replace(default=30.0),
        Key("attn_logit_softcapping", float, "attn_logit_softcapping", lambda spec: attention(spec).softcap, 50.0),
    ),
    tensors=_SANDWICH,
    implied=lambda contents: _TIED | _layer_types(contents, 2) | _query_scalar(contents, 46),
    has_windows=True,
)
GEMMA3 = GgufLayout(
    name="gemma3",
    model_types=("gemma3_text",),
    model_class="Gemma3ForCausalLM",
    keys=(*DENSE, WINDOW, _pattern_unless(6), LOGIT_CAP, LOCAL_ROPE._replace(config="rope_local_base_freq")),
    tensors=_SANDWICH,
    implied=lambda contents: _layer_types(contents, 6) | _query_scalar(contents, 62),
    has_windows=True,
)

# Gemma 4


def _by_layer(contents: Contents, key: str) -> list[Any]:
    keys = contents.keys
    count = keys.size("block_count")
    values = keys.get(key, list) if isinstance(keys.values.get(key), list) else [keys.size(key)] * count
    if len(values) != count:
        raise ValueError(f"{keys.within}{key} must have a value for each of {count} layers")
    return values


def _gemma4(contents: Contents) -> dict[str, Any]:
    keys, shapes, divisors = contents
    sliding = _by_layer(contents, _PATTERN)
    inner = _by_layer(contents, "feed_forward_length")
    kv_heads = _by_layer(contents, "attention.head_count_kv")
    full = next((index for index, slides in enumerate(sliding) if not slides), 0)
    turning = divisors.count(1.0) / len(divisors) if divisors else 1.0  # the pairs that stand still are divided by 1e30
    return _layer_types(contents, 6) | {
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_k.weight" in shapes and f"blk.{full}.attn_v.weight" not in shapes,
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in shapes,
        "vocab_size_per_layer_input": shapes.get("per_layer_token_embd.weight", shapes["token_embd.weight"])[0],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": keys.get("rope.freq_base", float),
                "partial_rotary_factor": turning,
            },
        },
    }


def _one_or_each(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]


def _of_mixture(value: Any) -> Any:
    return lambda spec: spec.layers[0].mixture and value(spec.layers[0].mixture)


GEMMA4 = GgufLayout(
    name="gemma4",
    model_types=("gemma4_text", "gemma4_unified_text"),
    model_class="Gemma4ForCausalLM",
    keys=(
        *SIZES,
        WINDOW._replace(default=REQUIRED),
        LOCAL_ROPE,
        LOGIT_CAP,
        Key(_PATTERN, list, None, _sliding),
        Key("feed_forward_length", int, None, lambda spec: _one_or_each([each.ffn.inner for each in spec.layers])),
        Key(
            "attention.head_count_kv",
            int,
            None,
            lambda spec: _one_or_each([each.attention.kv_heads for each in spec.layers]),
        ),
        Key("attention.key_length", int, "global_head_dim", lambda spec: attention(spec, False).head_dim, REQUIRED),
        Key("attention.value_length", int, None, lambda spec: attention(spec, False).head_dim),
        Key("attention.key_length_swa", int, "head_dim", lambda spec: attention(spec, True).head_dim, REQUIRED),
        Key("attention.value_length_swa", int, None, lambda spec: attention(spec, True).head_dim),
        Key("rope.dimension_count", int, None, lambda spec: rope(spec).dim),
        Key("rope.dimension_count_swa", int, None, lambda spec: attention(spec, True).rope.dim),
        Key("rope.freq_base", float, None, lambda spec: rope(spec).theta),
        Key(
            "attention.shared_kv_layers",
            int,
            "num_kv_shared_layers",
            lambda spec: sum(each.attention.sharing == "borrows" for each in spec.layers),
        ),
        Key("embedding_length_per_layer_input", int, "hidden_size_per_layer_input", lambda s: s.input_width or 0, 0),
        Key("expert_count", int, "num_experts", _of_mixture(lambda mixture: mixture.experts)),
        Key("expert_used_count", int, "top_k_experts", _of_mixture(lambda mixture: mixture.k)),
        Key("expert_feed_forward_length", int, "moe_intermediate_size", _of_mixture(lambda each: each.expert.inner)),
    ),
    tensors=_SANDWICH
    | {
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    },
    implied=_gemma4,
    has_windows=True,
    has_still_pairs=True,
    lists_merges=True,
)

# gpt-oss

GPT_OSS = GgufLayout(
    name="gpt-oss",
    model_types=("gpt_oss",),
    model_class="GptOssForCausalLM",
    keys=(
        # Published files are older than the key for `truncate`, which this family turns off.
        *(key._replace(default=False) if key.config == "rope_scaling.truncate" else key for key in COMMON),
        WINDOW._replace(default=REQUIRED),
        _pattern_unless(2),
        LOCAL_ROPE,
        Key("feed_forward_length", int, None, lambda spec: ffn(spec).expert.inner),
        Key("expert_feed_forward_length", int, "intermediate_size", lambda spec: ffn(spec).expert.inner, REQUIRED),
        Key("expert_count", int, "num_local_experts", lambda spec: ffn(spec).experts, REQUIRED),
        Key("expert_used_count", int, "num_experts_per_tok", lambda spec: ffn(spec).k, REQUIRED),
    ),
    tensors=TENSORS
    | {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_up_proj_bias": "ffn_gate_exps.bias ffn_up_exps.bias",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    },
    implied=lambda contents: {"tie_word_embeddings": False} | _layer_types(contents, 2),
    has_windows=True,
)

_ALL = (
    LLAMA,
    MISTRAL3,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
    QWEN35,
    QWEN35_MOE,
    GEMMA,
    GEMMA2,
    GEMMA3,
    GEMMA4,
    GPT_OSS,
    DEEPSEEK2,
    GLM_DSA,
)
BY_NAME = {layout.name: layout for layout in _ALL}
BY_MODEL_TYPE = {model_type: layout for layout in _ALL for model_type in layout.model_types}
