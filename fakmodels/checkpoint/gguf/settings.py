"""From a file's keys to an architecture, and from a model to the keys, by the family's table."""

import math
from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from typing import Any

import torch

from ...ops import Rope
from ...spec import MAX_LAYERS, Spec
from ...utils.config_reader import ConfigReader
from ..architecture import Architecture, read_architecture
from .layout import Contents, GgufLayout, rope
from .layouts import BY_MODEL_TYPE, BY_NAME

_STILL = 1e30  # the divisor of a pair of channels that RoPE does not turn
_NOT_ARITHMETIC = ("padding_idx", "context")
_OTHER_MEDIA = ("vision.", "audio.", "mm.")  # Ollama keeps these towers' keys with the text model's
_HARMLESS = ("rope.scaling.finetuned", "pooling_type")
_NEUTRAL = {  # settings that we do not implement, with the values at which they do nothing
    "rope.scaling.attn_factor": (1.0,),
    "rope.scaling.mscale": (1.0,),
    "rope.scaling.yarn_ext_factor": (-1.0, 1.0),
    "rope.scaling.yarn_log_multiplier": (0.0,),
}


def layout_named(name: str) -> GgufLayout:
    if name not in BY_NAME:
        raise ValueError(f"unsupported GGUF architecture {name!r:.60}: supported are {', '.join(BY_NAME)}")
    return BY_NAME[name]


def layout_for(config: Mapping[str, Any] | None) -> GgufLayout:
    model_type = (config or {}).get("model_type")
    if model_type not in BY_MODEL_TYPE:
        raise ValueError(f"{model_type or 'custom'} models cannot be written as GGUF, only {', '.join(BY_MODEL_TYPE)}")
    return BY_MODEL_TYPE[model_type]


def read_settings(layout: GgufLayout, contents: Contents) -> Architecture:
    keys, shapes, divisors = contents
    if "token_embd.weight" not in shapes:
        raise ValueError("it holds no model: token_embd.weight is missing")
    count = keys.size("block_count")
    if count > MAX_LAYERS or f"blk.{count - 1}.attn_norm.weight" not in shapes:
        raise ValueError(f"it claims {count:,} layers, but lacks the last")

    heads = keys.size("attention.head_count")
    config: dict[str, Any] = {
        "model_type": layout.model_types[0],
        "architectures": [layout.model_class],
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": "blk.0.attn_output.bias" in shapes,
        "num_key_value_heads": heads,
        "head_dim": keys.size("embedding_length") // heads,
    }
    for key in layout.keys:
        if key.config and (value := keys.get(key.name, key.kind, key.default)) is not None:
            table, _, name = key.config.rpartition(".")
            value = round(value / key.unit, 6) if key.unit else value
            (config.setdefault(table, {}) if table else config)[name] = value
    config |= layout.implied(contents)
    if "rope_scaling" in config:
        config["rope_scaling"] = _scaling(config["rope_scaling"])

    architecture = read_architecture(config)
    if divisors and layout.has_still_pairs:
        _check_still_pairs(rope(architecture.spec), divisors)
    elif divisors:
        architecture = _with_divisors(architecture, divisors)
    _check_derived(layout, keys, architecture.spec)
    unread = [key for key in keys.values if key not in keys.asked and not key.startswith(_OTHER_MEDIA + _HARMLESS)]
    for name in unread:
        if name.startswith("rope.") and keys.values[name] not in _NEUTRAL.get(name, ()):
            raise ValueError(f"unsupported setting {keys.within}{name} = {keys.values[name]!s:.60}")
    unread = [key for key in unread if key not in _NEUTRAL]
    return architecture._replace(ignored=tuple(keys.within + key for key in unread))


def _scaling(settings: dict[str, Any]) -> dict[str, Any]:
    """A file says "none" for no scaling, means linear scaling by a factor alone, and pads the sections to four."""
    kind = settings.get("rope_type", "linear" if settings.get("factor") else "none")
    settings = settings | {"rope_type": "default" if kind == "none" else kind}
    if "mscale_all_dim" in settings:
        settings.setdefault("mscale", 1.0)
    if "mrope_section" in settings:
        settings |= {"mrope_section": settings["mrope_section"][:3], "mrope_interleaved": True}
    return settings


def _check_derived(layout: GgufLayout, keys: ConfigReader, spec: Spec) -> None:
    """The keys that follow from others, in the arithmetic that we implement. A list may have a value for each layer."""
    for key in layout.keys:
        keys.asked.add(key.name)
        if key.config or key.of is None or key.name not in keys.values:
            continue
        stated = keys.values[key.name]
        implied = key.of(spec)
        if key.kind is list:
            agree = not isinstance(stated, list) or implied in (None, stated[: len(spec.layers)])
        else:
            agree = stated in (implied, [implied] * len(spec.layers))
        if not agree:
            raise ValueError(
                f"unsupported setting {keys.within}{key.name} = {stated!s:.60}: it must be {implied!s:.60}"
            )


def _check_still_pairs(turns: Rope, divisors: list[float]) -> None:
    stated = [1.0 if each == 1 else 0.0 if each > _STILL / 2 else None for each in divisors]
    if stated != (turns.frequencies() > 0).float().tolist():
        raise ValueError("rope_freqs.weight must keep the first of RoPE's pairs as they are, and stop the others")


def _with_divisors(architecture: Architecture, divisors: list[float]) -> Architecture:
    """A file keeps Llama 3's scaling only as its result. Where the usual settings give that, the config gets them."""
    given = replace(rope(architecture.spec), divisors=tuple(divisors))
    usual = {"rope_type": "llama3", "factor": max(divisors), "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    for context in (2**power for power in range(4, 20)):
        candidate = Rope(given.dim, given.theta, "llama3", max(divisors), context, slow_turns=1.0, fast_turns=4.0)
        if architecture.config and _same_rope(candidate, given):
            scaling = usual | {"original_max_position_embeddings": context}
            return read_architecture(architecture.config | {"rope_scaling": scaling})
    layers = []
    for layer in architecture.spec.layers:
        if layer.attention.ropes != (rope(architecture.spec),):
            raise ValueError("it holds rope_freqs.weight, which this architecture does not have")
        layers.append(replace(layer, attention=replace(layer.attention, rope=given)))  # type: ignore[call-arg]
    return architecture._replace(spec=replace(architecture.spec, layers=tuple(layers)))


def write_settings(layout: GgufLayout, spec: Spec, config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys, without the architecture's name before them."""
    values = {}
    for key in layout.keys:
        if key.of:
            value = key.of(spec)
        else:
            table, _, name = str(key.config).rpartition(".")
            value = (config.get(table) or {} if table else config).get(name, key.default)
        if value is not None:
            value = value * key.unit if key.unit else value
            values[key.name] = list(value) if isinstance(value, list) else key.kind(value)
    if "rope.dimension_sections" in values:
        values["rope.dimension_sections"] = [*values["rope.dimension_sections"], 0][:4]
    return values


def rope_divisors(layout: GgufLayout, spec: Spec) -> list[float] | None:
    """The tensor rope_freqs, for frequencies that no key describes."""
    turns = rope(spec)
    if turns.scaling != "llama3" and not turns.divisors and not layout.has_still_pairs:
        return None
    plain = Rope(turns.dim, turns.theta).frequencies()
    return (plain / turns.frequencies()).nan_to_num(posinf=_STILL).tolist()


def difference(ours: Any, theirs: Any, path: str = "") -> str | None:
    """The first place where two specs compute differently, beyond the float32 in which a file keeps its numbers."""
    if isinstance(ours, Rope) and isinstance(theirs, Rope):
        return None if _same_rope(ours, theirs) else path
    if is_dataclass(ours) and type(ours) is type(theirs):
        names = [name for name in vars(ours) if name not in _NOT_ARITHMETIC]
        parts = [(getattr(ours, name), getattr(theirs, name), f"{path}.{name}".lstrip(".")) for name in names]
    elif isinstance(ours, tuple) and len(ours) == len(theirs):
        parts = [(*pair, f"{path}[{index}]") for index, pair in enumerate(zip(ours, theirs, strict=True))]
    elif isinstance(ours, float) and isinstance(theirs, float):
        return None if math.isclose(ours, theirs, rel_tol=1e-6) else path
    else:
        return None if ours == theirs else path
    return next(filter(None, (difference(*part) for part in parts)), None)


def _same_rope(ours: Rope, theirs: Rope) -> bool:
    if ours.dim != theirs.dim or difference((ours.amplitude, ours.growth), (theirs.amplitude, theirs.growth), "rope"):
        return False
    return torch.allclose(ours.frequencies(), theirs.frequencies(), rtol=1e-5, atol=0)
