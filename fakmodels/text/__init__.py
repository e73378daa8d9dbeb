"""Text to token ids and back: tokenizers, chat templates and streamed replies. Nothing here imports torch."""

from .reader import ReplyReader
from .reply import Piece, Reply
from .tokenizer import TOKENIZER_FILES, Tokenizer

__all__ = ["TOKENIZER_FILES", "Piece", "Reply", "ReplyReader", "Tokenizer"]
