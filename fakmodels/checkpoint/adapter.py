"""Reading LoRA adapters in PEFT's format. Every tensor is accounted for, and a refused adapter changes nothing."""

import logging
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..decoder import Decoder
from ..families import Family
from ..files import read_settings
from ..layers.feed_forward import Experts
from ..layers.matrices import Linear, LoRA, Matrices, named_matrices
from .peft_config import PeftConfig
from .safetensors_io import open_file

log = logging.getLogger("fakmodels")
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_NOTES = "adapter_notes.json"  # what PEFT's config has no key for
NOTES_VERSION = 1
PREFIX = "base_model.model."


class Pair(NamedTuple):
    name: str  # of the module, as PEFT spells it
    a: Tensor
    b: Tensor


def quantization(model: Decoder) -> str | None:
    """int8 or int4, if the model holds such matrices."""
    matrices = (module.matrix(name) for _, module, name in named_matrices(model))
    return next((each.format for each in matrices if isinstance(each, ops.Packed) and each.format != "mxfp4"), None)


def load_adapter(model: Decoder, folder: Path) -> None:
    """Give the model the adapter, in float32, and freeze everything else."""
    try:
        config = PeftConfig(folder)
        adapters = _adapters(model, config, _read_pairs(model, folder / ADAPTER_WEIGHTS))
    except ValueError as error:
        raise ValueError(f"the adapter in {folder}: {error}") from None
    notes = read_settings(folder / ADAPTER_NOTES) if (folder / ADAPTER_NOTES).exists() else {}
    if (version := notes.get("format_version", NOTES_VERSION)) != NOTES_VERSION:
        raise ValueError(f"the adapter in {folder} has format_version {version!r}; this release reads {NOTES_VERSION}")
    if (trained_on := notes.get("quantize")) and trained_on != quantization(model):
        log.warning("This adapter was trained on %s weights, and is used here on others", trained_on)
    model.requires_grad_(False)
    for (module, name), lora in adapters.items():
        module.adapt(name, lora.to(model.device))


def _read_pairs(model: Decoder, path: Path) -> dict[str, Pair]:
    """By our name for the module."""
    rename = model.tensor_name if isinstance(model, Family) else Family.tensor_name
    halves: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, stored in open_file(path).items():
        if rename(key.removeprefix(PREFIX)) is None:
            continue
        if stored.dtype is None or not stored.dtype.is_floating_point or len(stored.shape) != 2 or 0 in stored.shape:
            raise ValueError(f"{key} is not a LoRA matrix")
        if found := re.fullmatch(r"(.+)\.lora_([AB])\.weight", key.removeprefix(PREFIX)):
            halves[found[1]][found[2]] = stored.map().to(torch.float32, copy=True)
        elif "embed" in key:
            raise ValueError(f"it changes the embedding ({key}), which is not implemented")
        elif key != f"{PREFIX}lm_head.base_layer.weight" or not _is_head(model, stored.map()):
            raise ValueError(f"{key} is neither part of a LoRA pair nor a copy of the model's own head")
    pairs = {}
    for name, half in halves.items():
        if len(half) == 1:
            raise ValueError(f"it lacks {name}.lora_{'B' if 'A' in half else 'A'}.weight")
        if not all(matrix.isfinite().all() for matrix in half.values()):
            raise ValueError(f"{name} holds values that are not finite")
        pairs[str(rename(name))] = Pair(name, half["A"], half["B"])
    if not pairs:
        raise ValueError("it holds no LoRA pair for the text model")
    return pairs


def _is_head(model: Decoder, stored: Tensor) -> bool:
    """PEFT stores the head beside an adapter on it."""
    head = model.lm_head.matrix()
    return isinstance(head, Tensor) and torch.equal(head, stored.to(head))


def _adapters(model: Decoder, config: PeftConfig, pairs: dict[str, Pair]) -> dict[tuple[Matrices, str], LoRA]:
    if model.spec.tied and "lm_head" in pairs:
        raise ValueError("it changes lm_head, which is tied to the embedding; that is not implemented")
    adapters: dict[tuple[Matrices, str], LoRA | None] = {}
    for path, module, name in named_matrices(model):
        if isinstance(module, Experts):
            adapters[module, name] = _stacked(config, pairs, path, module, name) or _apart(
                config, pairs, path, module, name
            )
        elif isinstance(module, Linear) and (pair := pairs.pop(path, None)):
            as_parameter = any(f"{pair.name}.weight".endswith(target) for target in config.parameters)  # a router
            rank, scale = config.rank_and_scale(pair.name + ".weight" * as_parameter)
            _check_shapes(pair, rank, *module.matrix().shape)
            adapters[module, name] = LoRA(pair.a, pair.b, scale, config.dropout)
    if pairs:
        raise ValueError(f"this model has no {min(pairs)}: was the adapter trained on another?")
    return {place: lora for place, lora in adapters.items() if lora}


def _stacked(config: PeftConfig, pairs: dict[str, Pair], path: str, experts: Experts, name: str) -> LoRA | None:
    """One pair per stack. Its name omits the matrix: the inner wrapper is gate_up's, and sizes tell a lone one."""
    count, outputs, inputs = experts.matrix(name).shape
    key = f"{path}.base_layer" if name == "gate_up_proj" and f"{path}.base_layer" in pairs else path
    if key not in pairs:
        return None
    pair = pairs[key]
    if key == path and name == "gate_up_proj" and {pair.a.shape[1], len(pair.b)} != {outputs, inputs}:
        return None
    del pairs[key]
    rank, scale = config.rank_and_scale(f"{pair.name.removesuffix('.base_layer')}.{name}")
    exchanged = config.stacks_inputs_first and not experts.inputs_first
    _check_shapes(pair, count * rank, *((inputs, outputs) if exchanged else (outputs, inputs)))
    # Rank j of expert e is row e·rank + j of A, but column j·count + e of B.
    a, b = pair.a.view(count, rank, -1), pair.b.view(-1, rank, count).permute(2, 0, 1)
    return LoRA(b.mT.contiguous(), a.mT.contiguous(), scale) if exchanged else LoRA(a, b.contiguous(), scale)


def _apart(config: PeftConfig, pairs: dict[str, Pair], path: str, experts: Experts, name: str) -> LoRA | None:
    """A pair per expert and projection, as under transformers 4. Gate's and up's join into one of both their ranks."""
    count, outputs, inputs = experts.matrix(name).shape
    parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else ("down_proj",)
    keys = {(expert, at): f"{path}.{expert}.{part}" for expert in range(count) for at, part in enumerate(parts)}
    found = {place: pairs.pop(key) for place, key in keys.items() if key in pairs and not experts.inputs_first}
    if not found:
        return None
    widest, rows = max(len(pair.a) for pair in found.values()), outputs // len(parts)
    a, b = torch.zeros(count, len(parts), widest, inputs), torch.zeros(count, len(parts), rows, len(parts), widest)
    for (expert, at), pair in found.items():
        rank, scale = config.rank_and_scale(pair.name)
        _check_shapes(pair, rank, rows, inputs)
        a[expert, at, :rank], b[expert, at, :, at, :rank] = pair.a, pair.b * scale
    return LoRA(a.flatten(1, 2), b.view(count, outputs, -1), 1.0)


def _check_shapes(pair: Pair, rank: int, outputs: int, inputs: int) -> None:
    if (pair.a.shape, pair.b.shape) != ((rank, inputs), (outputs, rank)):
        raise ValueError(
            f"{pair.name} has A {list(pair.a.shape)} and B {list(pair.b.shape)}, "
            f"but its rank and this model imply {[rank, inputs]} and {[outputs, rank]}"
        )
