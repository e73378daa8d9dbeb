"""Training data: files become rows, rows become texts or chats, and those become labelled token ids."""

from .dataset import Dataset, load_examples
from .example import Example, Item, Pair, Prompt, labelled_tokens, sequences_of, show, token_count

__all__ = [
    "Dataset",
    "Example",
    "Item",
    "Pair",
    "Prompt",
    "labelled_tokens",
    "load_examples",
    "sequences_of",
    "show",
    "token_count",
]
