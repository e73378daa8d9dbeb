"""Folders of sentence-transformers: a trunk, often with no head, and settings that say how its states are pooled."""

from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from ..decoder import Decoder
from ..layers.linear import Linear
from ..origin import Origin
from ..utils.files import written_aside
from .safetensors.names import HEAD, TABLE
from .safetensors.reading import Stored

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = "sentence_bert_config.json"
SENTENCE_FILES = (MODULES, MODEL_SETTINGS, TRANSFORMER_SETTINGS, "*Pooling/config.json")


def copy_sentence_files(source: Path | None, folder: Path) -> None:
    """In place of any others in `folder`, which may be the source."""
    found = [path for pattern in SENTENCE_FILES for path in source.glob(pattern)] if source else []
    contents = {folder / path.relative_to(source or ""): path.read_bytes() for path in found}
    for stale in {path for pattern in SENTENCE_FILES for path in folder.glob(pattern)} - contents.keys():
        stale.unlink()
    for path, content in contents.items():
        path.parent.mkdir(exist_ok=True)
        with written_aside(path) as aside:
            aside.write_bytes(content)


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


def has_head(model: Decoder) -> bool:
    return not isinstance(model.lm_head, _MissingHead)


class _MissingHead(Linear):
    def forward(self, input: Tensor) -> NoReturn:
        raise ValueError("this model was published without a head, so it gives embeddings and cannot write text")
