"""How a folder's texts become vectors, as sentence-transformers reads it from the files beside the weights.

modules.json lists the steps: the model, a pooling of its hidden states, and mostly a norm. Whatever else would change
the vectors is refused by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from ..checkpoint.notes import read_optional
from ..checkpoint.sentence_folders import MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS
from ..decoder import Decoder
from ..text import Tokenizer
from ..utils.config_reader import ConfigReader
from ..utils.files import read_settings

# Each way to pool, and its switch in older folders. Several are joined in this order.
_POOLINGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# Settings of the first step, with the values that are implemented.
_USUAL: dict[str, list[Any]] = {
    "transformer_task": ["feature-extraction"],
    "module_output_name": ["token_embeddings"],
    **{key: [{}] for key in ("processing_kwargs", "model_args", "tokenizer_args", "config_args")},
    **{key: [{}] for key in ("model_kwargs", "processor_kwargs", "config_kwargs")},
    **{key: [] for key in ("query_length", "document_length", "query_expansion")},
}


class _Module(pydantic.BaseModel):
    path: str
    type: str


@dataclass(frozen=True, kw_only=True)
class Settings:
    poolings: list[str]
    pools_prompt: bool
    normalizes: bool
    width: int | None  # vectors are cut to this, after the norm
    most_tokens: int
    keeps_end: bool  # of a text that is too long
    lowers_case: bool
    is_chat: bool  # a text is a user's message, and the prompt the system's
    prompts: Mapping[str, str]
    default_prompt_name: str | None

    def prompt(self, name: str | None) -> str:
        """What goes before each text."""
        name = name or self.default_prompt_name
        if name is not None and name not in self.prompts:
            raise ValueError(f"prompt_name must be one of {', '.join(self.prompts)}, not {name!r:.60}")
        return self.prompts[name] or "" if name else ""


def read_embedding_settings(model: Decoder, tokenizer: Tokenizer) -> Settings:
    folder = model.origin.folder
    name = model.origin.source or "this model"
    if folder is None or not (folder / MODULES).is_file():
        raise ValueError(f"{name} is not an embedding model: it has no {MODULES} to say how its states are pooled")
    try:
        modules = pydantic.TypeAdapter(list[_Module]).validate_json((folder / MODULES).read_bytes())
    except pydantic.ValidationError:
        raise ValueError(f"{folder / MODULES} must be a list of modules, each with a path and a type") from None
    steps = [
        each.type.rpartition(".")[2] if each.type.startswith("sentence_transformers.") else each.type
        for each in modules
    ]
    if steps not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]) or modules[0].path:
        raise ValueError(
            f"{name} has the modules {', '.join(steps):.200}; supported are Transformer, Pooling, Normalize"
        )
    _check_attention(name, model.origin.config or {})

    pooling = read_settings(folder / modules[1].path / "config.json")
    given = read_optional(folder / TRANSFORMER_SETTINGS)
    for key, usual in _USUAL.items():
        if given.get(key) not in (None, *usual):
            raise ValueError(f"{folder / TRANSFORMER_SETTINGS} sets {key}, which is not supported")
    transformer = ConfigReader(given, f"{TRANSFORMER_SETTINGS}: ")
    whole = _reader(folder / MODEL_SETTINGS)
    if (kind := whole.get("model_type", str, "SentenceTransformer")) != "SentenceTransformer":
        raise ValueError(f"{name} is a {kind}, and not an embedding model")
    tokenizing = _reader(tokenizer.folder / "tokenizer_config.json")
    most_tokens = transformer.get("max_seq_length", int, None) or tokenizing.get("model_max_length", float, None)
    return Settings(
        poolings=_poolings(pooling),
        pools_prompt=pooling.get("include_prompt") is not False,
        normalizes="Normalize" in steps,
        width=whole.get("truncate_dim", int, None),
        most_tokens=int(min(most_tokens or model.spec.context, model.spec.context)),
        keeps_end=tokenizing.get("truncation_side", str, "right") == "left",
        lowers_case=transformer.get("do_lower_case", bool, False),
        is_chat="message" in transformer.get("modality_config", dict, {}),
        prompts={"query": "", "document": ""} | whole.get("prompts", dict, {}),
        default_prompt_name=whole.get("default_prompt_name", str, None),
    )


def _reader(path: Path) -> ConfigReader:
    return ConfigReader(read_optional(path), f"{path.name}: ")


def _check_attention(name: str, config: Mapping[str, Any]) -> None:
    """Some embedding models let each token see the later ones too, by a setting or through code of their own."""
    if config.get("is_causal") is False or config.get("use_bidirectional_attention") in (True, "all"):
        raise ValueError(f"{name} attends in both directions, which is not supported")
    if "AutoModel" in (config.get("auto_map") or {}):
        raise ValueError(f"{name} computes its states with code of its own, which is never run")


def _poolings(config: Mapping[str, Any]) -> list[str]:
    named = config.get("pooling_mode") or [mode for mode, switch in _POOLINGS.items() if config.get(switch)] or "mean"
    modes = named if isinstance(named, list) else [named]
    for mode in modes:
        if mode not in list(_POOLINGS):
            raise ValueError(f"pooling_mode must be one of {', '.join(_POOLINGS)}, not {mode!r:.60}")
    return modes
