"""From prompts to new tokens, and from chats to replies."""

from .chat import chat, complete, stream_chat
from .engine import generate

__all__ = ["chat", "complete", "generate", "stream_chat"]
