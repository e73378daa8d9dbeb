"""Reads generated ids, one at a time, into answer, reasoning and tool calls."""

import codecs
import json
import re
from collections.abc import Sequence
from typing import Any, Literal

from .messages import tool_call
from .reply import Finish, Kind, Piece, Reply
from .tokenizer import Tokenizer

# "start" waits for enough text to tell what follows. A "header" names a channel. Calls are gathered, then parsed:
# a "tagged call" lies in <tool_call> tags, and a "call" runs to the end of its message.
_State = Literal["start", "header", "reasoning", "answer", "tagged call", "call"]


class ReplyReader:
    """Feed it every generated id but the stop token, then close it. Each id costs the same, however long the reply.

    `raw` leaves all markup in the answer. `tools` looks for tool calls; one that does not parse stays in the answer.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop: Sequence[str] = (),
        raw: bool = False,
        tools: bool = False,
    ) -> None:
        self._stops = [stop] if isinstance(stop, str) else list(stop)
        if "" in self._stops:
            raise ValueError("a stop string cannot be empty")
        self.stopped = False
        self._tokenizer, self._raw, self._tools = tokenizer, raw, tools and not raw
        self._channels = not raw and tokenizer.token_id("<|channel|>") is not None
        self._bare_calls = self._tools and not self._channels and tokenizer.token_id("<tool_call>") is None
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

        self._state: _State = "answer" if raw else "start"
        self._unread = ""  # may be the start of a tag
        self._held = ""  # answer that may be the start of a stop string
        self._gathered: list[str] = []  # the header or call so far
        self._recipient: str | None = None  # the function that a header named
        self._skip_space = False  # space after a tag is layout
        self._ids: list[int] = []
        self._pieces: list[Piece] = []
        self._calls: list[dict[str, Any]] = []

        prompt_end = "" if raw else tokenizer.decode(prompt_ids[-32:]).rstrip()
        if prompt_end.endswith("<think>"):
            self._enter("reasoning")
        elif self._channels and prompt_end.endswith("<|message|>"):
            self._open_channel(prompt_end.rpartition("<|start|>")[2])

    def feed(self, token_id: int) -> list[Piece]:
        """The pieces that this id completes."""
        if self.stopped:
            return []
        known = len(self._pieces)
        self._ids.append(token_id)
        data = self._tokenizer.token_bytes(token_id)
        if self._raw or not self._tokenizer.is_special(token_id) or re.fullmatch(b"</?(think|tool_call)>", data):
            self._read(self._utf8.decode(data))
        elif self._channels:
            self._read_marker(data.decode())
        return self._pieces[known:]

    def close(self) -> list[Piece]:
        """The pieces that were held back."""
        known = len(self._pieces)
        self._end_message()
        self._emit(self._held, "answer")
        self._held = ""
        return self._pieces[known:]

    def reply(self, finish: Finish) -> Reply:
        self.close()
        text = "".join(piece.text for piece in self._pieces if piece.kind == "answer")
        reasoning = "".join(piece.text for piece in self._pieces if piece.kind == "reasoning")
        return Reply(text.rstrip() if self._calls else text, reasoning.strip(), self._calls, finish, self._ids)

    def _read(self, text: str) -> None:
        text, self._unread = self._unread + text, ""
        if self._skip_space:
            text = text.lstrip()
            self._skip_space = not text
        if self._state == "start":
            self._read_start(text)
        elif (tag := self._next_tag()) is None:
            self._take(text)
        elif tag in text:
            before, _, after = text.partition(tag)
            self._take(before)
            if self._state == "tagged call":
                self._end_call(tag)
            else:
                self._enter("answer" if self._state == "reasoning" else "tagged call")
            self._read(after)
        else:
            certain, self._unread = _hold_back(text, [tag])
            self._take(certain)

    def _read_start(self, text: str) -> None:
        """Only the start of a reply opens reasoning, so an answer can speak of <think>."""
        opening, opener = text.lstrip(), "to=" if self._channels else "<think>"
        if opening.startswith(opener):
            self._enter("header" if self._channels else "reasoning")
            self._read(opening.removeprefix("<think>"))
        elif opener.startswith(opening) and len(text) < 16:
            self._unread = text
        else:
            self._state = "call" if self._bare_calls and opening.startswith("{") else "answer"
            self._read(text)

    def _next_tag(self) -> str | None:
        if self._channels or (self._state == "answer" and not self._tools):
            return None
        return {"reasoning": "</think>", "answer": "<tool_call>", "tagged call": "</tool_call>"}.get(self._state)

    def _read_marker(self, marker: str) -> None:
        """Channels: `<|start|>` role `<|channel|>` name `<|message|>` text `<|end|>`, with `to=` in a call's header."""
        if marker == "<|message|>" and self._state == "header":
            self._open_channel("".join(self._gathered))
        elif self._state == "header":
            self._gathered.append(marker)
        elif marker in ("<|start|>", "<|channel|>", "<|end|>"):
            self._end_message()
            self._state = "start" if marker == "<|end|>" else "header"

    def _open_channel(self, header: str) -> None:
        recipient = re.search(r"to=functions\.([^\s<]+)", header)
        self._recipient, self._gathered = recipient[1] if recipient else None, []
        if recipient:
            self._state = "call" if self._tools else "answer"
        else:
            self._state = "reasoning" if re.search("analysis|commentary", header) else "answer"

    def _end_message(self) -> None:
        self._take(self._unread + self._utf8.decode(b"", final=True))
        if self._state in ("call", "tagged call"):
            self._end_call("")
        self._unread, self._gathered = "", []

    def _end_call(self, closer: str) -> None:
        body, tagged = "".join(self._gathered), self._state == "tagged call"
        self._state, self._gathered = "answer", []
        try:
            call = _parse_call(body, self._recipient, tagged)
        except (ValueError, RecursionError):
            self._take("<tool_call>" * tagged + body + closer)
        else:
            self._calls += [] if self.stopped else [call]
            self._skip_space = True

    def _enter(self, state: _State) -> None:
        self._state, self._skip_space = state, state != "tagged call"

    def _take(self, text: str) -> None:
        """Send text that holds no tag to where the state says it belongs."""
        if self.stopped:
            return
        if self._state == "reasoning":
            self._emit(text, "reasoning")
        elif self._state in ("start", "answer"):
            text = self._held + text
            found = [text.index(stop) for stop in self._stops if stop in text]
            self.stopped = bool(found)
            text, self._held = (text[: min(found)], "") if found else _hold_back(text, self._stops)
            self._emit(text, "answer")
        else:
            self._gathered.append(text)

    def _emit(self, text: str, kind: Kind) -> None:
        if text:
            self._pieces.append(Piece(text, kind))


def _hold_back(text: str, strings: Sequence[str]) -> tuple[str, str]:
    """Split off the longest end of `text` with which one of `strings` starts."""
    longest = max(map(len, strings), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(string.startswith(text[start:]) for string in strings):
            return text[:start], text[start:]
    return text, ""


def _parse_call(body: str, recipient: str | None, tagged: bool) -> dict[str, Any]:
    match json.loads(body):
        case arguments if recipient:
            return tool_call(recipient, arguments)
        case {"name": name, "arguments": arguments} | {"name": name, "parameters": arguments}:
            return tool_call(name, arguments)
        case {"name": name} if tagged:
            return tool_call(name, {})
    raise ValueError("not a tool call")
