"""Training data: files become rows, rows become texts or chats, and those become labelled token ids."""

from .dataset import Dataset, load_examples
from .example import Example, labelled_tokens, show

__all__ = ["Dataset", "Example", "labelled_tokens", "load_examples", "show"]
