"""Models on disk and on the hub: finding, loading, building and saving them."""

from .adapter_saving import save_adapter
from .loading import build, load, load_tokenizer
from .saving import save

__all__ = ["build", "load", "load_tokenizer", "save", "save_adapter"]
