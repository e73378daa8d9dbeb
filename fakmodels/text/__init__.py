"""Text to token ids and back: tokenizers, chat templates, labels and streamed replies. Nothing here imports torch."""

from .folder import TOKENIZER_FILES
from .labels import LabelledChat, label_chat
from .markup import Markup, reply_markup
from .reader import ReplyReader
from .reply import Piece, Reply
from .tokenizer import Tokenizer

__all__ = [
    "TOKENIZER_FILES",
    "LabelledChat",
    "Markup",
    "Piece",
    "Reply",
    "ReplyReader",
    "Tokenizer",
    "label_chat",
    "reply_markup",
]
