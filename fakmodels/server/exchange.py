"""What each API does for one request: read it into a `Body`, and write the response, whole or as a stream."""

import json
import re
import secrets
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from ..generation import Event, Request
from ..text import Tokenizer
from .errors import ApiError
from .parts import Change, Parts
from .protocol import Body, ChatBody
from .spellings import Json, without_idle

KEEP_ALIVE = ": keep-alive\n\n"  # a comment


class Exchange:
    """`changes`, `keep_alive` and `failure` run on the event loop. The others may be slow, and run in a thread.

    JSON is written in ASCII, as some clients take U+2028 for the end of a line.
    """

    # The server sets each of these once it is known.
    body: Body
    model: str
    requests: Sequence[Request] = ()  # one for each choice

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.id = secrets.token_hex(24)
        self.created = int(time.time())
        self.left_out: set[str] = set()  # for the log

    def read(self, given: Json) -> Body:
        raise NotImplementedError

    def whole(self) -> str:
        raise NotImplementedError

    def opening(self) -> str:
        """This and the methods below give server-sent events."""
        return ""

    def changes(self, index: int, event: Event) -> Iterator[str]:
        raise NotImplementedError

    def keep_alive(self) -> str:
        return KEEP_ALIVE

    def closing(self) -> str:
        raise NotImplementedError

    def failure(self, error: ApiError) -> str:
        raise NotImplementedError

    def token_counts(self) -> tuple[int, int, int]:
        """Of the prompts, of their cached starts, and of the answers. A prompt counts once for all its samples."""
        firsts = self.requests[:: self.body.n]
        return (
            sum(len(request.prompt) for request in firsts),
            sum(request.cached_tokens for request in firsts),
            sum(len(request.tokens) - len(request.prompt) for request in self.requests),
        )


class Translation(Exchange):
    """An API that has its own words for a chat with one choice, and whose stream has named events."""

    NAMES: ClassVar[Mapping[str, str]]  # its names for the fields of a `ChatBody`, where they differ
    HINTS: ClassVar[Collection[str]]  # options that have no bearing on the answer
    EXTRAS: ClassVar[Collection[str]]  # options that ask for a hosted service, without which there is still an answer
    UNSUPPORTED: ClassVar[Mapping[str, list[Any]]]  # other options, each with the values that ask for nothing
    # These mean what they do in a chat completion, whether or not the API's makers have them.
    SHARED = frozenset({"model", "stream", "seed", "temperature", "top_k", "top_p", "min_p", "cache_salt"})
    SHARED |= {"frequency_penalty", "presence_penalty", "repetition_penalty", "chat_template_kwargs"}

    def read(self, given: Json) -> Body:
        options = without_idle(given, self.HINTS, self.UNSUPPORTED)
        self.left_out |= {key for key in self.EXTRAS if options.pop(key, None)}
        shared = {key: options.pop(key) for key in self.SHARED & options.keys()}
        body = ChatBody.read(shared | self.as_chat(options), self.NAMES)
        self.parts = Parts(body.takes_several_calls)
        return body

    def as_chat(self, given: Json) -> Json:
        """The API's own options, as those of a `ChatBody`."""
        raise NotImplementedError

    def leave_out(self, name: object) -> None:
        """Only the name of a type or an option goes to the log."""
        self.left_out.add(name if isinstance(name, str) and re.fullmatch(r"\w{1,50}", name) else "others")

    def reasoning(self, thinking: bool | None, effort: str | None, tools: list[Json]) -> Json:
        """Agents send these to any model, so one that cannot follow them reasons as it always does."""
        try:
            self.tokenizer.template(tools).variables(None, thinking, effort, None)
        except ValueError:
            self.leave_out(self.NAMES["thinking"])
            return {}
        return {"thinking": thinking, "reasoning_effort": effort}

    def changes(self, index: int, event: Event) -> Iterator[str]:
        for change in self.parts.take(event.pieces, is_last=event.finish is not None):
            yield from self.events(change)

    def events(self, change: Change) -> Iterator[str]:
        raise NotImplementedError

    def event(self, kind: str, **fields: Any) -> str:
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def function_tool(name: str, description: object, parameters: object, strict: object) -> Json:
    """As a chat completion has it, so that the prompt is the same through every API."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def unsupported(what: str, given: object) -> ValueError:
    """For a block or an item that matches no form that is read."""
    kind = given.get("type") if isinstance(given, dict) else None
    if not isinstance(kind, str):
        return ValueError(f"expected {what}, not {given!r:.60}")
    return ValueError(f"{what} of the type {kind:.50} is not supported here, or lacks a field")
