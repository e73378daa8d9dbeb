"""Tiny checkpoints of the families that bring parts of their own, written by transformers. A row adds one."""

import copy

import torch

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
# Sizes differ wherever a swap could go unnoticed, and every matrix can be packed.
BASE = {
    "vocab_size": 419,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
QWEN = {
    "head_dim": 24,
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 300.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 2, 2],
        "mrope_interleaved": True,
    },
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
# Few heads make many of the indexer's scores exactly 0, so that ties must be broken.
QWEN4 = QWEN | {"hc_count": 3, "hc_lowrank": 32, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 20}
QWEN4 |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
QWEN4_MIXTURE = QWEN4 | EXPERTS | {"shared_expert_intermediate_size": 32, "output_gate_type": "sigmoid"}
NGRAMS = {"ple_layer_ids": [2], "ple_embed_dim": 128, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
NGRAMS |= {"make_ngram_vocab_size_divisible_by": 16, "split_ngram_parts": 7}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 8.0, "original_max_position_embeddings": 32}
LONGROPE = {"type": "longrope", "short_factor": [1, 1.2, 1.3, 1.5, 1.6, 2], "long_factor": [1.1, 2, 3, 5, 7, 9]}
GEMMA = {
    "head_dim": 24,
    "global_head_dim": 32,
    "sliding_window": 8,
    "layer_types": [SLIDING, FULL],
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 90.0},
        FULL: {"rope_type": "proportional", "rope_theta": 300.0, "partial_rotary_factor": 0.25},
    },
}
LARGE_GEMMA = GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 24,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 0.6,  # so that one changed choice does not outweigh a step of training
}
DEEPSEEK = LATENT | {
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
INDEXER = {"index_topk": 9, "index_n_heads": 3, "index_head_dim": 16}

# A key is a model_type, with ":variant" where a type has forms that exclude each other.
TINY = {
    "qwen3_5_text": QWEN | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": QWEN | EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen4_text": QWEN4 | {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "tie_word_embeddings": True},
    "qwen4_moe_text": QWEN4_MIXTURE | NGRAMS | {"num_hidden_layers": 2, "layer_types": [FULL, LINEAR]},
    "qwen4_exp_text": QWEN4_MIXTURE
    | NGRAMS
    | {"ple_layer_ids": [1, 3], "norm_topk_prob": False, "eos_token_id": [0, 1]},
    "gemma4_text": GEMMA
    | {
        "num_hidden_layers": 6,
        "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 419,
    },
    "gemma4_text:moe": LARGE_GEMMA
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 96},
    "gemma4_unified_text": LARGE_GEMMA | {"use_bidirectional_attention": "vision"},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": DEEPSEEK | INDEXER,
    "glm4_moe_lite": LATENT | {"rope_theta": 300.0},
    "glm_moe_dsa": LATENT
    | INDEXER
    | {"num_hidden_layers": 4, "first_k_dense_replace": 3, "indexer_types": ["full", "shared", "full", "shared"]},
    "mistral": {"head_dim": 24, "sliding_window": 8},
    "ministral": {"head_dim": 24, "sliding_window": 8, "layer_types": [FULL, SLIDING]},
    "ministral3": {
        "head_dim": 24,
        "tie_word_embeddings": True,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4},
    },
    "smollm3": {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 8},
    "olmo2": {"rope_theta": 300.0},
    "olmo3": {
        "sliding_window": 8,
        "layer_types": [SLIDING, FULL],
        "rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": 90.0}, FULL: YARN},
    },
    "phi3": {"sliding_window": 8},
    "phi3:longrope": {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 32, "rope_scaling": LONGROPE},
    "granite": {
        "tie_word_embeddings": True,
        "embedding_multiplier": 5.0,
        "attention_multiplier": 0.15,
        "residual_multiplier": 0.3,
        "logits_scaling": 1.7,
    },
}

QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "num_position_embeddings": 4}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
# As they are published: the text model inside an image-text one, and the least that its image tower can be.
WRAPPED = {
    "qwen3_5": ("qwen3_5_text", QWEN_TOWER | {"out_hidden_size": 64}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_TOWER | {"out_hidden_size": 64}),
    **{name: (f"{name}_text", QWEN_TOWER | {"out_hidden_size": 64}) for name in ("qwen4", "qwen4_moe", "qwen4_exp")},
    "gemma4": ("gemma4_text", TOWER | {"num_key_value_heads": 1, "position_embedding_size": 4, "patch_size": 2}),
    "gemma4_unified": ("gemma4_unified_text", {"mm_embed_dim": 8, "output_proj_dims": 8, "patch_size": 2}),
    "mistral3": ("ministral3", TOWER | {"model_type": "pixtral", "image_size": 8, "patch_size": 2}),
}


def auto_class(name):
    import transformers

    return transformers.AutoModelForImageTextToText if name in WRAPPED else transformers.AutoModelForCausalLM


def settings_of(name):
    if name in TINY:
        return BASE | TINY[name]
    inner, tower = WRAPPED[name]
    text = settings_of(inner) | {"model_type": inner}
    tied = text.get("tie_word_embeddings", name.startswith("gemma"))
    return {"text_config": text, "vision_config": tower, "tie_word_embeddings": tied}


@torch.no_grad()
def write(folder, name, **changes):
    """Returns transformers' model. No tensor keeps its starting value, which for a norm or a scale hides mistakes."""
    import transformers

    config = transformers.AutoConfig.for_model(name.partition(":")[0], **copy.deepcopy(settings_of(name) | changes))
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = auto_class(name).from_config(config, attn_implementation="eager", experts_implementation="eager")
        for key, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                continue
            if key.endswith("A_log"):  # some heads forget slowly, so that a state lost between chunks shows
                tensor.uniform_(-6, 0)
            elif key.endswith(("q_norm.weight", "k_norm.weight")) and name.startswith("gemma4"):
                tensor.uniform_(0.3, 0.7)  # nothing else scales its scores
            elif tensor.dim() == 1:
                tensor += torch.empty_like(tensor).uniform_(-0.3, 0.3)
            elif tensor.dim() > 1:
                tensor.normal_(std=tensor.shape[-1] ** -0.5)
    keep_scores_from_zero(model)
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def keep_scores_from_zero(model):
    """Qwen4 takes a score's root, whose slope near 0 float32 cannot find to four digits, in transformers either.

    So the streams and the n-grams' keys share a large channel, with the other sign in every second stream.
    """
    weights = dict(model.named_parameters())
    for name, weight in weights.items() if any(".ple." in name for name in weights) else ():
        if "embed_tokens" in name or "ngram_embedding" in name:
            weight[:, 0] = 6 if "embed_tokens" in name else 1
        elif ".ple.key_proj" in name:
            first_channels = weight[:: BASE["hidden_size"], 0]
            first_channels[0::2], first_channels[1::2] = 3, -3
