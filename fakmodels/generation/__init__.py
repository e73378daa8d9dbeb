"""From prompts to new tokens, and from chats to replies.

functions    generate, complete, chat and stream_chat, as loops over an engine
engine       one step for all requests
prompts      ids, texts and chats into requests, with `settings`
adapters     many of them in one engine
request      one answer being written, with any `constraint`
scheduler    which requests run, and what each pass holds, within the `memory` allowed
speculation  how many tokens to draft, from `drafters` or the `head_drafter`
runner       the model's passes on their `inputs`, through `replay` where it can
sampling     choosing the next tokens, on the device
scoring      reading a text for its log-probabilities, between an engine's steps
"""

from ..text.reply import TokenLogprob
from .engine import Engine, Stats
from .functions import chat, complete, generate, stream_chat
from .request import Event, Request

__all__ = ["Engine", "Event", "Request", "Stats", "TokenLogprob", "chat", "complete", "generate", "stream_chat"]
