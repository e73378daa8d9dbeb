"""The files in Ollama's library, respelt as llama.cpp's converter would have written them.

Ollama's converter names some keys and tensors in its own way, and leaves out what its engine knows about a family.
The differences are those that Ollama itself patches when it hands such a file to llama.cpp (its llama/compat/).
Nothing here changes a file of llama.cpp's.
"""

import re
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from ...utils.config_reader import ConfigReader
from .container import GgufTensor

ARCHITECTURES = {"gptoss": "gpt-oss"}
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_FOR_IMAGES = re.compile(r"(rope\.)?mrope_\w+|(image|video|vision_start|vision_end)_token_id")
_TENSORS = {
    "ssm_dt": "ssm_dt.bias",
    "attn_sinks": "attn_sinks.weight",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
}
_GPT_OSS_TENSORS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "ffn_norm.weight": "post_attention_norm.weight",
}
_PRE = "tokenizer.ggml.pre"
_PRE_TOKENIZERS = {"gptoss": "gpt-4o", "mistral3": "tekken"}


def respell_tensors(architecture: str, tensors: dict[str, GgufTensor]) -> dict[str, GgufTensor]:
    names = _TENSORS | (_GPT_OSS_TENSORS if architecture == "gptoss" else {})
    respelt = {}
    for name, tensor in tensors.items():
        within = re.fullmatch(r"(blk\.\d+\.)(.+)", name)
        usual = within[1] + names.get(within[2], within[2]) if within else name
        respelt[name if usual in tensors else usual] = tensor  # one that is there twice is refused by its own name
    return respelt


def respell_keys(architecture: str, keys: dict[str, Any], tensors: Mapping[str, GgufTensor]) -> dict[str, Any]:
    """`keys` are those under the architecture's name."""
    usual = {_KEYS.get(key, key): value for key, value in keys.items() if not _FOR_IMAGES.fullmatch(key)}
    if architecture == "gemma3":
        return _gemma3_defaults(keys) | usual
    if architecture == "gptoss" and (gate := tensors.get("blk.0.ffn_gate_exps.weight")) and len(gate.shape) == 3:
        return {"rope.scaling.type": "yarn", "expert_feed_forward_length": gate.shape[1]} | usual
    if architecture.startswith("qwen35"):
        ConfigReader(usual, f"{architecture}.").require({"ssm.v_head_reordered": True})
        usual.pop("ssm.v_head_reordered", None)
        if usual.get("feed_forward_length") == 0:  # of a model that has only experts
            del usual["feed_forward_length"]
        counts = usual.get("attention.head_count_kv")
        if isinstance(counts, list) and len(nonzero := set(counts) - {0}) == 1:  # a recurrent layer's is 0
            usual["attention.head_count_kv"] = nonzero.pop()
    return usual


def _gemma3_defaults(keys: dict[str, Any]) -> dict[str, Any]:
    """What all the published models share. Those with the long context stretch RoPE."""
    epsilon = "attention.layer_norm_rms_epsilon"
    defaults: dict[str, Any] = {"rope.freq_base": 1e6, epsilon: 1e-6}
    is_ollamas = epsilon not in keys or keys.keys() & {*_KEYS, "mm.tokens_per_image"}
    if is_ollamas and ConfigReader(keys).size("context_length") >= 131072:
        defaults |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return defaults


def respell_vocabulary(architecture: str, metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    known: dict[str, Any] = {}
    if architecture.startswith("gemma") and "tokenizer.ggml.add_space_prefix" not in metadata:
        known["tokenizer.ggml.add_space_prefix"] = False
    if metadata.get(_PRE, "default") in ("", "default") and metadata.get("tokenizer.ggml.model") == "gpt2":
        tokens = metadata.get("tokenizer.ggml.tokens")
        if architecture in _PRE_TOKENIZERS:
            known[_PRE] = _PRE_TOKENIZERS[architecture]
        elif architecture == "llama" and isinstance(tokens, list) and "<|start_header_id|>" in tokens:
            known[_PRE] = "llama-bpe"
    return ChainMap(known, metadata)  # type: ignore[arg-type]
