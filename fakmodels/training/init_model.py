"""A model to train from scratch: whether a source asks for one, and its architecture."""

import logging
from dataclasses import replace
from pathlib import Path

from ..checkpoint.architecture import Architecture
from ..checkpoint.sources.catalog import config_file, read_entry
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
