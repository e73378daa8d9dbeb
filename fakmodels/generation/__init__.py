"""From prompts to new tokens, and from chats to replies."""

from .replies import chat, complete, stream_chat
from .tokens import generate

__all__ = ["chat", "complete", "generate", "stream_chat"]
