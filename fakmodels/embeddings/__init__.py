"""One vector for each text, from a decoder that was published for sentence-transformers."""

from .embedder import Embedder, Text, embed

__all__ = ["Embedder", "Text", "embed"]
