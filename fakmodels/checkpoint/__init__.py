"""Models on disk and on the hub: finding, loading, building and saving them."""

from .building import build
from .loading import load
from .peft.saving import save_adapter
from .saving import save
from .sources.tokenizer_choice import adapters_tokenizer, load_tokenizer, own_tokenizer

__all__ = ["adapters_tokenizer", "build", "load", "load_tokenizer", "own_tokenizer", "save", "save_adapter"]
