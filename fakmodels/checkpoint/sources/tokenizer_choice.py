"""Which tokenizer a model has: its adapter's, which was trained with it, and otherwise its base's."""

from pathlib import Path

from ...decoder import Decoder
from ...text import TOKENIZER_FILES, Tokenizer
from ...text.gguf_vocabulary import PRE_TOKENIZERS
from ..gguf.reading import GgufCheckpoint
from .source import Source, find_model

_SAMPLE = " It's 1234.5 km,\n\n\tfrom Zu\u0308rich to \u6771\u4eac.  "


def load_tokenizer(source: str | Path, *, adapter: str | Path | None = None, revision: str | None = None) -> Tokenizer:
    """The tokenizer and chat template of the model that `load` gives for the same arguments."""
    place = _tokenizer_place(*find_model(source, adapter, revision))
    return _from_gguf(place) if place.is_file() else Tokenizer(place)


def named_tokenizer(name: str, source: str | Path, *, revision: str | None = None) -> Tokenizer:
    """What --tokenizer names: another model's, or a pre-tokenizer for the vocabulary in the source's GGUF file."""
    base = find_model(source, revision=revision).base if name in PRE_TOKENIZERS else None
    return _from_gguf(base.fetch_gguf(), name) if base and base.is_gguf else load_tokenizer(name)


def own_tokenizer(model: Decoder) -> Tokenizer | None:
    """None for a model that was built, or that came without one."""
    origin = model.origin
    if origin.source is None:
        return None
    adapter = Source(str(origin.adapter)) if origin.adapter else None
    base = Source(str(origin.file)) if origin.file else Source(origin.source, origin.revision)
    place = _tokenizer_place(base, adapter)
    if place.is_file():
        return GgufCheckpoint(place).tokenizer()
    return Tokenizer(place) if _has_tokenizer(place) else None


def adapters_tokenizer(model: Decoder) -> Tokenizer | None:
    """The model's own, if it came with the adapter. It must then be saved with the adapter too."""
    folder = model.origin.adapter
    return own_tokenizer(model) if folder and _has_tokenizer(folder) else None


def check_same_tokenizer(adapter: Path, tokenizer: Tokenizer) -> None:
    """Trainers save the base's tokenizer beside an adapter in other bytes, so what it does is compared."""
    if not _has_tokenizer(adapter):
        return
    own = Tokenizer(adapter)
    tokens, known = (each.vocabulary.backend.get_vocab().items() for each in (own, tokenizer))
    agreements = {
        "vocabulary": tokens <= known,
        "encoding": own.encode(_SAMPLE) == tokenizer.encode(_SAMPLE),
        "chat template": own.published.templates.items() <= tokenizer.published.templates.items(),
        "end of turn": set(own.end_of_turn_ids) <= set(tokenizer.end_of_turn_ids),
    }
    for what, agrees in agreements.items():
        if not agrees:
            raise ValueError(f"it brings a tokenizer with another {what}: load it by itself, or use that one for all")


def _tokenizer_place(base: Source, adapter: Source | None) -> Path:
    """A folder, or a GGUF file."""
    if adapter and _has_tokenizer(folder := _fetch(adapter)):
        return folder
    return base.fetch_gguf() if base.is_gguf else _fetch(base)


def _from_gguf(path: Path, pre_tokenizer: str | None = None) -> Tokenizer:
    tokenizer = GgufCheckpoint(path).tokenizer(pre_tokenizer)
    if tokenizer is None:
        raise FileNotFoundError(f"{path} has no tokenizer: give --tokenizer the original model")
    return tokenizer


def _fetch(source: Source) -> Path:
    return source.fetch("tokenizer.json", optional=tuple(TOKENIZER_FILES))


def _has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists()
