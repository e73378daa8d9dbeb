"""`save_adapter`: a model's LoRA pairs, in PEFT's format."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..decoder import Decoder
from ..files import read_settings, write_json
from ..layers.feed_forward import Experts
from ..layers.matrices import named_matrices
from .adapter import ADAPTER_NOTES, ADAPTER_WEIGHTS, NOTES_VERSION, PREFIX, quantization
from .architecture import read_architecture
from .peft_config import ADAPTER_CONFIG
from .safetensors_io import write_tensors


def save_adapter(model: Decoder, folder: str | Path) -> None:
    """Write the adapter alone. The folder names the base that the model was loaded from, so `load` takes it."""
    folder, trunk = Path(folder).expanduser(), _trunk_name(model)
    if (folder / "config.json").exists():
        raise FileExistsError(f"{folder} holds a whole model: save the adapter to a folder of its own")
    tensors, sizes, dropout = {}, {}, 0.0
    targets: dict[str, bool] = {}  # every matrix by PEFT's name, and whether it is adapted
    for path, module, name in named_matrices(model):
        path = re.sub(r"^model\.", trunk, path)
        # In transformers, experts and routers are bare parameters and not Linear modules.
        target = f"{path}.{name}" if isinstance(module, Experts) or path.endswith((".gate", ".router")) else path
        targets[target] = (lora := module.adapter(name)) is not None
        if lora is None:
            continue
        a, b, rank = lora.a.detach(), lora.b.detach(), lora.a.shape[-2]
        if isinstance(module, Experts):
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
            path += ".base_layer" if name == "gate_up_proj" and module.adapter("down_proj") else ""
        tensors[f"{PREFIX}{path}.lora_A.weight"] = a.cpu().contiguous()
        tensors[f"{PREFIX}{path}.lora_B.weight"] = b.cpu().contiguous()
        alpha = round(lora.scale * rank, 12)
        sizes[target], dropout = (rank, int(alpha) if alpha == int(alpha) else alpha), max(dropout, lora.dropout)
    if not tensors:
        raise ValueError("this model has no adapter: add one with add_lora")

    rank, alpha = Counter(sizes.values()).most_common(1)[0][0]
    endings = _endings(targets, short=trunk == "model.")
    parameters = [name for name in endings if name.endswith(".weight") or "experts." in name]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **_base(model),
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0 if parameters else dropout,  # PEFT refuses dropout on parameters
        "rank_pattern": {re.escape(name): size[0] for name, size in sizes.items() if size[0] != rank},
        "alpha_pattern": {re.escape(name): size[1] for name, size in sizes.items() if size[1] != alpha},
        "target_modules": [name for name in endings if name not in parameters],
        "target_parameters": parameters or None,
        "bias": "none",
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / ADAPTER_WEIGHTS, tensors)
    write_json(folder / ADAPTER_NOTES, {"format_version": NOTES_VERSION, "quantize": quantization(model)})
    write_json(folder / ADAPTER_CONFIG, config)


def _trunk_name(model: Decoder) -> str:
    """transformers opens an image-text base whole, with the text model one level down."""
    path = (model.origin.folder or Path()) / "config.json"
    nested = model.origin.folder and path.is_file() and "text_config" in read_settings(path)
    return "model.language_model." if nested else "model."


def _endings(targets: dict[str, bool], short: bool) -> list[str]:
    """A matrix that is adapted in every layer is named once, and any other by its full path.

    So is a dense FFN's in a model with experts, where PEFT would take the short name for the experts'.
    """
    has_experts = any(".experts." in name for name in targets)
    groups = defaultdict(list)
    for name in targets:
        groups[re.sub(r"^.*\.\d+\.(self_attn\.|mlp\.(?=\w+$))?", "", name)].append(name)
    endings = []
    for ending, names in groups.items():
        ambiguous = has_experts and ending in ("gate_proj", "up_proj", "down_proj")
        adapted = [name for name in names if targets[name]]
        endings += [ending] if short and adapted == names and not ambiguous else adapted
    return endings


def _base(model: Decoder) -> dict[str, Any]:
    """A model that was built, retrained or changed by a config file cannot be had again from its source alone."""
    origin = model.origin
    named = origin.source is not None and origin.folder is not None and not model.retrained
    if named and origin.folder and (origin.folder / "config.json").is_file():
        stored = read_architecture(read_settings(origin.folder / "config.json")).spec
        named = replace(stored, tied=model.spec.tied) == model.spec
    return {"base_model_name_or_path": origin.source if named else None, "revision": origin.revision}
