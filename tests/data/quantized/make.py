"""Write the tiny checkpoints in this folder, each with its format's own writer. README.md says how to run this.

Nothing here uses fakmodels. `logits.npy` holds the float32 logits of transformers for IDS, with the weights that the
writer's own dequantiser gives.
"""

import copy
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
IDS = torch.arange(3, 43)[None] * 7 % 64
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1, "tie_word_embeddings": False}
SIZES |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
MIXTURE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = MIXTURE | {"num_hidden_layers": 2, "full_attention_interval": 2, "shared_expert_intermediate_size": 32}
HYBRID |= {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
KEPT = ("config.json", "model.safetensors", "hf_quant_config.json", "quantize_config.json")


def original(folder, model_type, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(64)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def logits_with(source, written, marker, dequantize):
    """Each layer that has the tensor `marker` goes through `dequantize`, which gets its name and its tensors."""
    tensors = load_file(written / "model.safetensors")
    for layer in [name.removesuffix(f".{marker}") for name in tensors if name.endswith(f".{marker}")]:
        own = {
            name.removeprefix(f"{layer}."): tensors.pop(name) for name in list(tensors) if name.startswith(f"{layer}.")
        }
        tensors[f"{layer}.weight"] = dequantize(layer, own).float().contiguous()
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model(IDS).logits[0].detach().numpy()


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes, indent=2))


def by_llmcompressor(source, written, groups, model_type="llama", **sizes):
    """`groups` maps a target to a preset scheme, and to changes in its weights' settings."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model, tokenizer = original(source, model_type, **sizes)
    schemes = {}
    for index, (target, (preset, changes)) in enumerate(groups.items()):
        scheme = schemes[f"group_{index}"] = preset_name_to_scheme(preset, [target])
        scheme.weights = scheme.weights.model_copy(update=changes)
    recipe = QuantizationModifier(config_groups=schemes, ignore=["lm_head", "re:.*mlp.gate$"])
    model = oneshot(model=str(source), processor=tokenizer, recipe=recipe)
    model.save_pretrained(written, save_compressed=True)

    def by_scheme(layer, own):
        scheme = model.get_submodule(layer).quantization_scheme
        own["weight_scale"] = own["weight_scale"].float()
        if "weight_global_scale" not in own:
            return BaseCompressor.get_value_from_registry(scheme.format).decompress(own, scheme)["weight"]
        rows, pairs = own["weight_packed"].shape  # `decompress` would round these to bfloat16
        codes = unpack_fp4_from_uint8(own["weight_packed"], rows, 2 * pairs, torch.float32)
        return dequantize(codes, own["weight_scale"], args=scheme.weights, global_scale=own["weight_global_scale"])

    return logits_with(source, written, "weight_scale", by_scheme)


def block_fp8(source, written):
    """llmcompressor's blocks, under Qwen's names and config. transformers then dequantises the folder itself."""
    by_llmcompressor(source, written, {"Linear": ("FP8_BLOCK", {"block_structure": [32, 32]})})
    tensors = load_file(written / "model.safetensors")
    renamed = {name.replace("weight_scale", "weight_scale_inv"): tensor for name, tensor in tensors.items()}
    save_file(renamed, written / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    edit_config(written, quantization_config=settings)
    wide = {name: tensor.float() if "scale" in name else tensor for name, tensor in renamed.items()}
    save_file(wide, source / "model.safetensors", {"format": "pt"})
    edit_config(source, quantization_config=settings | {"dequantize": True})
    return (
        transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(IDS).logits[0].detach().numpy()
    )


def by_modelopt(source, written, preset, attention=None):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    original(source, "llama")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    settings = copy.deepcopy(getattr(mtq, preset))
    for entry in getattr(mtq, attention)["quant_cfg"] if attention else ():
        if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            settings["quant_cfg"].append(dict(entry) | {"quantizer_name": f"*self_attn{entry['quantizer_name']}"})
    mtq.quantize(model, settings, lambda model: model(IDS))
    export_hf_checkpoint(model, export_dir=written)

    def dequantize(layer, own):
        rows, columns = own["weight"].shape
        if "weight_scale_2" not in own:
            return FP8QTensor((rows, columns), torch.float32, own["weight"]).dequantize(scale=own["weight_scale"])
        scales = {"scale": own["weight_scale"], "double_scale": own["weight_scale_2"], "block_sizes": {-1: 16}}
        return NVFP4QTensor((rows, 2 * columns), torch.float32, own["weight"]).dequantize(**scales)

    return logits_with(source, written, "weight_scale", dequantize)


def by_auto_round(source, written, format, shuffled=False, bits=4, **options):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    model, tokenizer = original(source, "llama")
    rounder = AutoRound(model, tokenizer, bits=bits, group_size=32, iters=0, disable_opt_rtn=True, **options)
    rounder.quantize_and_save(str(written / "run"), format=format)
    shutil.copytree(next((written / "run").rglob("config.json")).parent, written, dirs_exist_ok=True)
    if shuffled:  # it does not reorder groups as it writes, but it does read them so
        tensors = load_file(written / "model.safetensors")
        tensors |= {name: each[torch.randperm(len(each))] for name, each in tensors.items() if name.endswith("g_idx")}
        save_file(tensors, written / "model.safetensors", {"format": "pt"})
        settings = json.loads((written / "config.json").read_text())["quantization_config"]
        edit_config(written, quantization_config=settings | {"desc_act": True})

    def dequantize(layer, own):
        scales = own["scales"].float()
        if format == "auto_awq":
            return dequantize_gemm(own["qweight"], own["qzeros"], scales, bits, 32).T
        inputs, rows = 32 * len(scales), []
        for start in range(0, scales.shape[1], 32):  # with g_idx, it takes no more outputs than inputs
            linear = QuantLinear(bits, 32, inputs, 32, bias=False, g_idx="g_idx" in own)
            part = {name: own[name][:, start : start + 32] for name in ("qweight", "scales")}
            linear.load_state_dict(own | part | {"qzeros": own["qzeros"].narrow(1, start * bits // 32, bits)})
            rows.append(linear.float()(torch.eye(inputs)).T)
        return torch.cat(rows)

    return logits_with(source, written, "qweight", dequantize)


def by_bitsandbytes(source, written, **options):
    from bitsandbytes.functional import QuantState, dequantize_4bit

    original(source, "llama")
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=settings).save_pretrained(written)

    def dequantize(layer, own):
        codes = own.pop("weight")
        state = QuantState.from_dict(own, "cpu")
        state.dtype = torch.float32
        return dequantize_4bit(codes, state)

    return logits_with(source, written, "weight.absmax", dequantize)


def by_mlx(source, written, model_type="llama", widths=None, **sizes):
    """`widths` gives some layers other bits. Where MLX rewrites a model, the logits are MLX's own, in float32."""
    import mlx.core as mx
    import mlx_lm

    original(source, model_type, **sizes)
    if model_type == "qwen3_5_moe_text":  # as it is published
        text = json.loads((source / "config.json").read_text()) | sizes
        (source / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text}))
        tensors = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**text)).state_dict()
        stored = load_file(source / "model.safetensors")
        stored = {name.replace("model.language_model.", "model."): tensor for name, tensor in stored.items()}
        tensors = {name: stored.get(name, tensor).bfloat16() for name, tensor in tensors.items()}
        nested = {name.replace("model.", "model.language_model."): tensor for name, tensor in tensors.items()}
        save_file(nested, source / "model.safetensors", {"format": "pt"})

    def bits_of(path):
        return widths.get(path.rpartition(".")[2], 4)

    choose = widths and (lambda path, module: {"bits": bits_of(path), "group_size": 32})
    mlx_lm.convert(str(source), str(written), quantize=True, q_group_size=32, quant_predicate=choose)
    if model_type != "llama":
        model, _ = mlx_lm.load(str(written))
        model.set_dtype(mx.float32)
        return np.array(model(mx.array(IDS.numpy()))[0])

    def dequantize(layer, own):
        parts = own["weight"], own["scales"].float(), own["biases"].float()
        values = mx.dequantize(*(mx.array(part.numpy()) for part in parts), group_size=32, bits=bits_of(layer))
        return torch.from_numpy(np.array(values))

    return logits_with(source, written, "scales", dequantize)


BY_32 = {"group_size": 32}
WRITERS = {
    "block-fp8": block_fp8,
    "compressed-fp8": partial(by_llmcompressor, groups={"Linear": ("FP8_DYNAMIC", {})}),
    "compressed-w4a16": partial(by_llmcompressor, groups={"Linear": ("W4A16", {"group_size": 64})}),
    "compressed-nvfp4": partial(by_llmcompressor, groups={"Linear": ("NVFP4A16", {})}),
    "compressed-mixed": partial(
        by_llmcompressor,
        groups={
            "re:.*[qk]_proj": ("FP8_BLOCK", {"block_structure": [16, 32]}),
            "re:.*v_proj": ("W8A16", BY_32),
            "re:.*o_proj": ("W8A8", {}),
            "re:.*mlp.*_proj": ("W4A16_ASYM", BY_32),
        },
    ),
    "compressed-experts": partial(
        by_llmcompressor, groups={"Linear": ("NVFP4A16", {})}, model_type="qwen3_moe", **MIXTURE
    ),
    "modelopt-fp8": partial(by_modelopt, preset="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(by_modelopt, preset="NVFP4_DEFAULT_CFG"),
    "modelopt-mixed": partial(by_modelopt, preset="NVFP4_DEFAULT_CFG", attention="FP8_DEFAULT_CFG"),
    "awq": partial(by_auto_round, format="auto_awq", sym=False),
    "gptq": partial(by_auto_round, format="auto_gptq", sym=True),
    "gptq-reordered": partial(by_auto_round, format="auto_gptq", sym=False, shuffled=True),
    "auto-round-8-bits": partial(by_auto_round, format="auto_round", sym=True, bits=8),
    "nf4": by_bitsandbytes,
    "nf4-nested": partial(by_bitsandbytes, bnb_4bit_use_double_quant=True, bnb_4bit_quant_storage=torch.bfloat16),
    "mlx": partial(
        by_mlx, tie_word_embeddings=True, widths={"q_proj": 2, "k_proj": 3, "v_proj": 5, "o_proj": 6, "up_proj": 8}
    ),
    "mlx-qwen3.5": partial(by_mlx, model_type="qwen3_5_moe_text", **HYBRID),
}


def make(name):
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch, "written")
        logits = WRITERS[name](Path(scratch, "source"), written)
        (HERE / name).mkdir(exist_ok=True)
        for file in KEPT:
            if (written / file).exists():
                shutil.copyfile(written / file, HERE / name / file)
    np.save(HERE / name / "logits.npy", logits)


if __name__ == "__main__":
    for name in sys.argv[1:] or WRITERS:
        make(name)
