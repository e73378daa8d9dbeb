"""Small random checkpoints of every family, written by transformers, with stand-in tokenizers."""

import copy
import json
import re

import pytest
import safetensors.torch
import torch

from tests.models import new_families
from tests.standins import write_tokenizer

AWKWARD = {
    "vocab_size": 419,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 14,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": None,
}
BLOCKS_OF_32 = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}  # sizes that can be packed
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1500.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "truncate": False,
}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
GEMMA = {"pad_token_id": 0, "sliding_window": 8, "query_pre_attn_scalar": 21}
# model_type: the tokenizer's style, and the config
FAMILIES = {
    "llama": ("llama3", {"rope_parameters": LLAMA3_ROPE}),
    "qwen2": ("qwen2.5", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": (
        "qwen3",
        {
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "num_experts": 5,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 37,
            "norm_topk_prob": True,
        },
    ),
    "gemma": ("gemma", {"pad_token_id": 0}),
    "gemma2": ("gemma", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma3_text": ("gemma", GEMMA | {"sliding_window_pattern": 2, "rope_parameters": GEMMA3_ROPE}),
    "gpt_oss": (
        "gpt-oss",
        {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 8, "rope_parameters": YARN_ROPE},
    ),
}
EVERY_FAMILY = [*FAMILIES, *new_families.TINY]
# These have only parts that other families of the list have too.
_LOOKALIKES = {
    "qwen2",
    "gemma",
    "gemma4_unified_text",
    "mistral",
    "ministral",
    "olmo2",
    "phi3",
    "qwen4_text",
    "qwen4_exp_text",
}


def tier(family):
    """The marks for a costly test of what families share. Each one's own arithmetic is compared by default."""
    return [pytest.mark.release] if family in _LOOKALIKES else []


def tiered(families):
    return [pytest.param(family, marks=tier(family)) for family in families]


def write(folder, family, **changes):
    """Any family, or any image-text model of `new_families.WRAPPED`, with a tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    if family in FAMILIES:
        _write_awkward(folder, family, **changes)
    else:
        write_tokenizer(folder, "qwen3")
        new_families.write(folder, family, **changes)
    return folder


def _write_awkward(folder, family, *, dtype=torch.float32, save_options=None, **changes):
    """Weights are drawn large (biases, norms and sinks too), so that a fault would move the output."""
    import transformers

    style, settings = FAMILIES[family]
    stop_ids = write_tokenizer(folder, style)
    settings = copy.deepcopy(AWKWARD | settings | {"eos_token_id": stop_ids} | changes)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
        for name, parameter in model.named_parameters():
            parameter.data.normal_(float("norm" in name and not family.startswith("gemma")), 0.2)
    model.to(dtype).save_pretrained(folder, **(save_options or {}))


def edit_config(folder, *removed, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in removed}))
    return folder


def edit_tensors(folder, edit):
    """`edit` changes the dict of tensors in place."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    edit(tensors)
    path.unlink()
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    return folder


def write_mxfp4(folder, **changes):
    """gpt-oss as it is published: bfloat16, with experts in MXFP4."""

    def pack(tensors):
        generator = torch.Generator().manual_seed(2)
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = experts, outputs, inputs // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator).byte()
            tensors[f"{name}_scales"] = torch.randint(121, 125, shape, generator=generator).byte()

    write(folder, "gpt_oss", dtype=torch.bfloat16, **BLOCKS_OF_32 | changes)
    unpacked = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": unpacked})
    return edit_tensors(folder, pack)


def oracle(folder, dtype=torch.float32, auto_class=None):
    """The same folder in transformers, which must find exactly the tensors that it expects."""
    import transformers

    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    if hasattr(transformers.AutoConfig.from_pretrained(folder), "quantization_config"):
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)  # or it would fetch kernels
    auto_class = auto_class or transformers.AutoModelForCausalLM
    model, report = auto_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    for parameter in model.parameters():  # MXFP4 experts are unpacked to bfloat16, whatever was asked for
        parameter.data = parameter.data.to(dtype)
    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            module.__class__ = with_stable_topk(type(module))
    return model


class StableTopk(torch.overrides.TorchFunctionMode):
    """Ties go to the lower index, where torch breaks them anyhow."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        def topk(input, k, dim=-1, largest=True, sorted=True):
            ranked = input.sort(dim=dim, descending=largest, stable=True)
            return torch.return_types.topk([each.narrow(dim, 0, k) for each in ranked])

        return (topk if function in (torch.topk, torch.Tensor.topk) else function)(*arguments, **options or {})


def with_stable_topk(cls):
    class Stable(cls):
        def forward(self, *arguments, **options):
            with StableTopk():
                return super().forward(*arguments, **options)

    return Stable


def gradients(model, loss):
    """An indexer's weights must get none. A table's shards are joined, as transformers holds them."""
    names, parameters = zip(*model.named_parameters(), strict=True)
    found = {}
    for name, gradient in zip(names, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True):
        assert (gradient is None) == (".indexer." in name), name
        if gradient is not None:
            whole = re.sub(r"\.shard_\d+", "", name)
            found[whole] = torch.cat([found[whole], gradient]) if whole in found else gradient
    return found


def gradient_error(actual, expected):
    """For two dicts of gradients: the mean of each one's distance over its norm, so that small tensors count too."""
    assert actual.keys() == expected.keys()
    return torch.stack([(actual[name] - grad).norm() / grad.norm() for name, grad in expected.items()]).mean().item()


def relative_error(actual, expected):
    """The largest difference, relative to the largest expected value."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    if not expected.numel():
        return 0.0
    return ((actual - expected).abs().max() / expected.abs().max().clamp(min=1e-30)).item()
