"""From prompts to new tokens, and from chats to replies.

functions    generate, complete, chat and stream_chat, as loops over an engine
engine       one step for all requests
prompts      ids, texts and chats into requests, with `settings`
request      one answer being written, with `sampling` and any `constraint` from a `grammar` and its `schemas`
scheduler    rows, shared prefixes and memory
speculation  how many tokens to draft, from `drafters`
runner       the model's passes, through `replay` where it can
"""

from ..text.reply import TokenLogprob
from .engine import Engine, Stats
from .functions import chat, complete, generate, stream_chat
from .request import Event, Request

__all__ = ["Engine", "Event", "Request", "Stats", "TokenLogprob", "chat", "complete", "generate", "stream_chat"]
