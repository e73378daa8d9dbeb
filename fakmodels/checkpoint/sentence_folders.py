"""Folders of sentence-transformers: a trunk, often with no head, and settings that say how its states are pooled."""

from typing import NoReturn

import torch
from torch import Tensor

from ..decoder import Decoder
from ..layers.linear import Linear
from ..origin import Origin
from .safetensors.names import HEAD, TABLE
from .safetensors.reading import Stored

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = "sentence_bert_config.json"
SENTENCE_FILES = (MODULES, MODEL_SETTINGS, TRANSFORMER_SETTINGS, "*Pooling/config.json")


def under_the_trunk(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """A trunk that was saved by itself lacks the `model.` before its names."""
    if TABLE.removeprefix("model.") not in tensors:
        return tensors
    return {name if name == HEAD else f"model.{name}": stored for name, stored in tensors.items()}


def is_headless(origin: Origin, tensors: dict[str, Stored]) -> bool:
    has_head = any(name.startswith("lm_head.") for name in tensors)
    return not has_head and origin.folder is not None and (origin.folder / MODULES).is_file()


def disable_head(model: Decoder) -> None:
    """It was loaded as tied, to have weights for a head, but those would give wrong logits."""
    with torch.device("meta"):
        model.lm_head = _MissingHead(model.spec.width, model.spec.vocab_size, bias=False)
    model.tie_weights()


class _MissingHead(Linear):
    def forward(self, input: Tensor) -> NoReturn:
        raise ValueError("this model was published without a head, so it gives embeddings and cannot write text")
