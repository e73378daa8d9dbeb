"""`save_adapter`: a model's LoRA pairs, in PEFT's format."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from einops import rearrange
from torch import Tensor

from ...decoder import Decoder
from ...layers.feed_forward import Experts
from ...layers.lora import LoRA
from ...layers.matrices import Matrices, named_matrices
from ...lora import has_adapter
from ...utils.files import read_settings, write_json
from ..architecture import CONFIG, read_config_file
from ..notes import ADAPTER_NOTES, notes_of
from ..packing import quantization
from ..replaced import check_matches_spec
from ..safetensors.names import HEAD, TABLE
from ..safetensors.writing import write_tensors
from .config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PREFIX


class _Size(NamedTuple):
    rank: int
    alpha: float

    @classmethod
    def of(cls, lora: LoRA) -> "_Size":
        rank = lora.a.shape[-2]
        alpha = round(lora.scale * rank, 12)
        return cls(rank, int(alpha) if alpha == int(alpha) else alpha)


def save_adapter(model: Decoder, folder: str | Path) -> None:
    """Write the adapter, and any other weights that are trainable. The folder names the base, so `load` takes it.

    Those others go whole, under `modules_to_save`. A frozen weight counts as the base's: after editing one, use `save`.
    """
    folder = Path(folder).expanduser()
    if (folder / CONFIG).exists():
        raise FileExistsError(f"{folder} holds a whole model: save the adapter to a folder of its own")
    if not has_adapter(model):
        raise ValueError("this model has no adapter: add one with add_lora")
    check_matches_spec(model)
    trunk = _trunk_name(model)
    tensors, modules_to_save = _whole_tensors(model, trunk)
    targets: dict[str, LoRA | None] = {}  # every matrix, by PEFT's name
    for path, module, name in named_matrices(model):
        path = _peft_name(path, trunk)
        # In transformers, experts and routers are bare parameters and not Linear modules.
        is_parameter = isinstance(module, Experts) or path.endswith((".gate", ".router"))
        lora = module.adapter(name)
        targets[f"{path}.{name}" if is_parameter else path] = lora
        if lora is not None:
            tensors |= _pair_tensors(path, module, name, lora)

    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none"} | _base(model)
    config |= _lora_settings(targets, short_names=trunk == "model.")
    if modules_to_save:
        config["modules_to_save"] = modules_to_save
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / ADAPTER_WEIGHTS, {PREFIX + key: each.cpu().contiguous() for key, each in tensors.items()})
    notes = notes_of(replace(model.origin.usage, quantize=quantization(model)))
    write_json(folder / ADAPTER_NOTES, notes | {"base_fingerprint": model.origin.fingerprint})
    write_json(folder / ADAPTER_CONFIG, config)


def _pair_tensors(path: str, module: Matrices, name: str, lora: LoRA) -> dict[str, Tensor]:
    a = lora.a.detach()
    b = lora.b.detach()
    if isinstance(module, Experts):
        a = rearrange(a, "expert rank inputs -> (expert rank) inputs")
        b = rearrange(b, "expert outputs rank -> outputs (rank expert)")
        if name == "gate_up_proj" and module.adapter("down_proj"):  # PEFT wraps the module twice, gate_up's first
            path += ".base_layer"
    return {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}


def _whole_tensors(model: Decoder, trunk: str) -> tuple[dict[str, Tensor], list[str]]:
    """Those that are trainable or came with the model's adapter, and the modules_to_save that hold them.

    PEFT keeps a module either whole or adapted. Only the head may be both.
    """
    names = [name for name, each in model.named_parameters() if each.requires_grad and "_lora." not in name]
    names += model.origin.adapter_tensors
    if model.spec.tied and TABLE in names:
        names.append(HEAD)
    paths = {name.rpartition(".")[0] for name in names}
    outermost = sorted(path for path in paths if not any(path.startswith(f"{other}.") for other in paths))
    tensors = {}
    if "lm_head" in outermost and model.lm_head.adapter():
        outermost.remove("lm_head")
        tensors["lm_head.base_layer.weight"] = model.lm_head.weight.detach().clone()
    for path in outermost:
        for name, tensor in model.get_submodule(path).state_dict(prefix=f"{path}.").items():
            if "_lora." in name or name.endswith("_blocks"):
                raise ValueError(
                    f"{path} has trainable weights beside adapted or quantised ones, which an adapter cannot hold: "
                    "write the whole model with fakmodels.save"
                )
            tensors[_peft_name(name, trunk)] = tensor.clone()  # safetensors takes no two that share memory
    return tensors, [_peft_name(path, trunk) for path in outermost]


def _lora_settings(targets: dict[str, LoRA | None], short_names: bool) -> dict[str, Any]:
    sizes = {name: _Size.of(lora) for name, lora in targets.items() if lora}
    [(usual, _)] = Counter(sizes.values()).most_common(1)
    endings = _endings(targets, short_names)
    parameters = [name for name in endings if name.endswith(".weight") or ".experts." in f".{name}"]
    dropout = max(lora.dropout for lora in targets.values() if lora)
    return {
        "r": usual.rank,
        "lora_alpha": usual.alpha,
        "lora_dropout": 0.0 if parameters else dropout,  # PEFT refuses dropout on parameters
        "rank_pattern": {re.escape(name): size.rank for name, size in sizes.items() if size.rank != usual.rank},
        "alpha_pattern": {re.escape(name): size.alpha for name, size in sizes.items() if size.alpha != usual.alpha},
        "target_modules": [name for name in endings if name not in parameters],
        "target_parameters": parameters or None,
    }


def _endings(targets: dict[str, LoRA | None], short_names: bool) -> list[str]:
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
        endings += [ending] if short_names and adapted == names and not ambiguous else adapted
    return endings


def _base_config(model: Decoder) -> Path | None:
    folder = model.origin.folder
    return folder / CONFIG if folder and (folder / CONFIG).is_file() else None


def _trunk_name(model: Decoder) -> str:
    """The class that an image-text base's config names, and that vLLM builds, has the text model one level down."""
    if model.origin.file:
        return "model.language_model." if _was_published_nested(model) else "model."
    config = _base_config(model)
    return "model.language_model." if config and "text_config" in read_settings(config) else "model."


def _was_published_nested(model: Decoder) -> bool:
    """A GGUF file holds the text model alone. Only Mistral's image-text models are read from one as `mistral`."""
    model_type = (model.origin.config or {}).get("model_type")
    is_large_gemma3 = model_type == "gemma3_text" and len(model.spec.layers) > 26  # the 1B's
    return is_large_gemma3 or model_type in ("gemma4_text", "ministral3", "mistral", "qwen3_5_text", "qwen3_5_moe_text")


def _peft_name(name: str, trunk: str) -> str:
    return re.sub(r"^model\.", trunk, name)


def _base(model: Decoder) -> dict[str, Any]:
    """A model that was built, retrained or changed by a config file cannot be had again from its source alone."""
    origin = model.origin
    named = (origin.folder or origin.file) is not None and not model.retrained
    if named and (config := _base_config(model)):
        stored = read_config_file(config).spec
        named = replace(stored, tied=model.spec.tied, vocab_size=model.spec.vocab_size) == model.spec
    return {"base_model_name_or_path": origin.source if named else None, "revision": origin.revision}
