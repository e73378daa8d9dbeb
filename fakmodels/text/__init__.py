"""Text to token ids and back: tokenizers, chat templates, labels and streamed replies. Nothing here imports torch."""

from .folder import TOKENIZER_FILES
from .labels import label_chat
from .markup import reply_markup
from .reader import ReplyReader
from .reply import Piece, Reply
from .tokenizer import Tokenizer

__all__ = ["TOKENIZER_FILES", "Piece", "Reply", "ReplyReader", "Tokenizer", "label_chat", "reply_markup"]
