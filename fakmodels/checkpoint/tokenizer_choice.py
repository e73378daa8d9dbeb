"""Which tokenizer a model has: its adapter's, which was trained with it, and otherwise its base's."""

from pathlib import Path

from ..decoder import Decoder
from ..text import TOKENIZER_FILES, Tokenizer
from .sources import Source, find_model


def load_tokenizer(source: str | Path, *, adapter: str | Path | None = None, revision: str | None = None) -> Tokenizer:
    """The tokenizer and chat template of the model that `load` gives for the same arguments."""
    return Tokenizer(_tokenizer_folder(*find_model(source, adapter, revision)))


def own_tokenizer(model: Decoder) -> Tokenizer | None:
    """None for a model that was built, or that came without one."""
    origin = model.origin
    if origin.source is None:
        return None
    adapter = Source(str(origin.adapter)) if origin.adapter else None
    folder = _tokenizer_folder(Source(origin.source, origin.revision), adapter)
    return Tokenizer(folder) if _has_tokenizer(folder) else None


def adapters_tokenizer(model: Decoder) -> Tokenizer | None:
    """The model's own, if it came with the adapter. It must then be saved with the adapter too."""
    folder = model.origin.adapter
    return own_tokenizer(model) if folder and _has_tokenizer(folder) else None


def _tokenizer_folder(base: Source, adapter: Source | None) -> Path:
    if adapter and _has_tokenizer(folder := _fetch(adapter)):
        return folder
    return _fetch(base)


def _fetch(source: Source) -> Path:
    return source.fetch("tokenizer.json", optional=tuple(TOKENIZER_FILES))


def _has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists()
