"""Tiny models that GGUF can describe, and files written by the `gguf` package, which shares no code with our reader."""

import json

import gguf
import numpy
import torch

import fakmodels
from fakmodels.exporting import export
from tests import checkpoints
from tests.models import new_families
from tests.standins import write_tokenizer
from tests.training.helpers import edit_json

IDS = torch.randint(1, 300, (2, 19), generator=torch.Generator().manual_seed(3))
_GEMMA = {"query_pre_attn_scalar": 16}  # a file implies the head's size
_WIDE_VALUES = {"linear_value_head_dim": 32}  # so that a head is whole blocks
# A name for each of GGUF's architectures and variants: the tokenizer's style, and changes to the usual tiny config.
MODELS = {
    "llama": (None, {"attention_bias": True}),
    "qwen2": (None, {}),
    "qwen3": (None, {}),
    "qwen3_moe": (None, {"mlp_only_layers": [], "moe_intermediate_size": 64}),
    "gemma": (None, {}),
    "gemma2": (None, _GEMMA),
    "gemma3_text": (None, _GEMMA | {"num_hidden_layers": 6, "sliding_window_pattern": 6}),
    "gpt_oss": (None, {}),
    "mistral": ("llama3", {"sliding_window": None}),
    "ministral3": ("llama3", {}),
    "qwen3_5_text": ("qwen3", _WIDE_VALUES),
    "qwen3_5_moe_text": ("qwen3", _WIDE_VALUES),
    "deepseek_v3": ("qwen3", {}),
    "glm4_moe_lite": ("qwen3", {"first_k_dense_replace": 1}),  # as published, and llama.cpp's converter needs it
    "glm_moe_dsa": ("qwen3", {}),
    "gemma4_text": ("gemma", {}),
    "gemma4_text:moe": ("gemma", {}),
}


def write_model(folder, name, **changes):
    style, usual = MODELS[name]
    if style is None:
        checkpoints.write(folder, name, **checkpoints.BLOCKS_OF_32 | usual | changes)
    else:
        ids = {"eos_token_id": write_tokenizer(folder, style), "bos_token_id": None, "pad_token_id": None}
        if name.startswith("gemma4"):  # llama.cpp's converter takes no padding in this one's table
            size = fakmodels.load_tokenizer(folder).vocab_size
            ids |= {"vocab_size": size, "vocab_size_per_layer_input": size}
        new_families.write(folder, name, **usual | ids | changes)
    if name.startswith("gemma"):
        merge_as_sentencepiece(folder)
    return folder


def add_draft_head(folder):
    """As Qwen3.5 has one: a layer like the last of attention, with its own weights, and four more tensors."""
    generator = torch.Generator().manual_seed(0)

    def add(tensors):
        last = max(name.partition("self_attn")[0] for name in tensors if "self_attn" in name)
        width = len(tensors["model.norm.weight"])
        shapes = {name.replace(last, "layers.0."): each.shape for name, each in tensors.items() if last in name}
        shapes |= {f"{norm}.weight": [width] for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        shapes["fc.weight"] = [width, 2 * width]
        tensors |= {f"mtp.{name}": 0.2 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}

    return checkpoints.edit_config(checkpoints.edit_tensors(folder, add), mtp_num_hidden_layers=1)


def merge_as_sentencepiece(folder):
    """It joins any two tokens that make a third, where the stand-in adds a character at a time."""
    saved = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = saved["model"]["vocab"]
    cuts = [(token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token))]
    saved["model"]["merges"] = [(left, right) for left, right in cuts if left in tokens and right in tokens]
    (folder / "tokenizer.json").write_text(json.dumps(saved, ensure_ascii=False), encoding="utf-8")
    edit_json(
        folder / "tokenizer_config.json", unk_token="<unk>", extra_special_tokens=["<start_of_turn>", "<end_of_turn>"]
    )


def exported(source, path, **options):
    export(source, path, device="cpu", **options)
    return path


def load(source, **options):
    return fakmodels.load(source, "cpu", **options)


@torch.no_grad()
def logits(model):
    with fakmodels.ops.precision("exact"):
        return model(IDS)


def read(path):
    """The keys, and each tensor's type and data."""
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return keys, {tensor.name: (tensor.tensor_type, numpy.array(tensor.data)) for tensor in reader.tensors}


def values(tensor):
    kind, data = tensor
    return torch.from_numpy(gguf.quants.dequantize(data, kind).copy())


def write(path, keys, tensors, **options):
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for key, value in keys.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rewritten(source, path, edit):
    """`edit` changes the keys and the tensors in place."""
    keys, tensors = read(source)
    edit(keys, tensors)
    return write(path, keys, tensors)
