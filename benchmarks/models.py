"""The checkpoints that benchmarks run: the real SmolLM2, and random weights in published shapes and layouts."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch

import fakmodels
from fakmodels.checkpoint.loading import find_architecture

from . import tiled
from .harness import WORK

MODELS = ("qwen3-0.6b", "smollm2-1.7b")  # those of the main tables
REAL = {f"smollm2-{size.lower()}": f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
# A name here: the named config that it begins as, and what is changed.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3-0.6b": ("qwen3-0.6b", {}),
    "qwen3-30b-a3b-4-layers": ("qwen3-30b-a3b", {"num_hidden_layers": 4, "vocab_size": 8192}),
    "gpt-oss-20b": ("gpt-oss-20b", {}),
    "gpt-oss-20b-2-layers": ("gpt-oss-20b", {"num_hidden_layers": 2, "vocab_size": 8192, "pad_token_id": None}),
}


def folder_of(name: str) -> Path:
    if name in REAL:
        patterns = ["*.json", "model.safetensors"]
        return Path(huggingface_hub.snapshot_download(REAL[name], allow_patterns=patterns))
    if name not in SHAPES and name not in tiled.TILED:
        raise ValueError(f"unknown model {name!r}: choose from {', '.join([*REAL, *SHAPES, *tiled.TILED])}")
    folder = WORK / name
    if name in tiled.TILED:
        if not (folder / "config.json").exists():
            tiled.write_checkpoint(name, folder)
    elif not (folder / "model.safetensors.index.json").exists():
        _write_random(folder, *SHAPES[name])
    return folder


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def _write_random(folder: Path, name: str, changes: dict[str, Any]) -> None:
    """A shard for each layer, so that a model of any size can be written."""
    config = (find_architecture(name).config or {}) | changes | {"torch_dtype": "bfloat16", "eos_token_id": None}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    shards: dict[str, dict[str, torch.Size]] = defaultdict(dict)
    for key, tensor in fakmodels.build(folder, device="meta").state_dict().items():
        layer = re.search(r"layers\.(\d+)", key)
        shards[f"model-{layer[1] if layer else 'ends'}.safetensors"][key] = tensor.shape
    torch.manual_seed(0)
    weight_map = {}
    for file, shapes in shards.items():
        tensors = {}
        for key, shape in shapes.items():
            if "quantization_config" in config and key.endswith(("gate_up_proj", "down_proj")):
                experts, inputs, outputs = shape
                blocks = experts, outputs, inputs // 32
                tensors[f"{key}_blocks"] = torch.randint(-(2**63), 2**63 - 1, (*blocks, 2)).view(torch.uint8)
                tensors[f"{key}_scales"] = torch.randint(118, 121, blocks, dtype=torch.uint8)
            else:
                tensors[key] = _normal(shape) + (1 if "norm" in key else 0)
        if config.get("tie_word_embeddings") and "lm_head.weight" in tensors:  # Qwen3-0.6B does store it twice
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        safetensors.torch.save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _normal(shape: torch.Size) -> torch.Tensor:
    """Drawing is slow, so a large tensor repeats itself, with a period that no row's length divides."""
    drawn = (torch.randn(min(shape.numel(), 10_000_019)) * 0.02).bfloat16()
    return drawn.repeat(-(-shape.numel() // len(drawn)))[: shape.numel()].view(shape)
