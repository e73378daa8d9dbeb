"""Models to start from that no checkpoint holds: one with random weights, and one with none, for a dry run."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .. import ops
from ..checkpoint import build
from ..checkpoint.architecture import Architecture
from ..checkpoint.catalog import config_file, read_entry
from ..checkpoint.load_weights import packed_formats
from ..decoder import Decoder
from ..devices import DTYPES
from ..origin import Origin
from ..text import Tokenizer

log = logging.getLogger("fakmodels")


def is_config_only(source: str) -> bool:
    """Whether a source describes a model, but names no weights."""
    path = config_file(source)
    if path is None or (Path(source) / "config.json").is_file():
        return Path(source).suffix.lower() == ".json"
    return read_entry(path).repository is None


def fitted_to(tokenizer: Tokenizer, architecture: Architecture) -> Architecture:
    """With room for every token, and the tokenizer's stop ids."""
    size = max(architecture.spec.vocab_size, tokenizer.vocab_size)
    if size > architecture.spec.vocab_size:
        log.warning("Growing the vocabulary from %d to the tokenizer's %d", architecture.spec.vocab_size, size)
    changes = {"vocab_size": size, "eos_token_id": list(tokenizer.end_of_turn_ids) or None}
    return architecture._replace(
        spec=replace(architecture.spec, vocab_size=size), config=architecture.config and architecture.config | changes
    )


def random_model(architecture: Architecture, seed: int, device: torch.device, dtype: str | None) -> Decoder:
    torch.manual_seed(seed)
    model = build(architecture.spec, dtype=dtype).to(device)
    model.origin = Origin(architecture.config)
    return model


def outline(architecture: Architecture, dtype: str | None, quantize: str | None) -> Decoder:
    """On the meta device, with the dtypes and packing that loading would give."""
    config = architecture.config or {}
    stored = dtype or config.get("dtype") or config.get("torch_dtype") or ""
    model = architecture.on_meta().to(DTYPES.get(stored, torch.bfloat16))
    for name, format in packed_formats(model, quantize).items():
        path, _, leaf = name.rpartition(".")
        module: Any = model.get_submodule(path)
        module.pack(leaf, ops.Packed.empty(module.matrix(leaf).shape, format, torch.device("meta")))
    if model.spec.tied:
        model.tie_weights()
    return model
