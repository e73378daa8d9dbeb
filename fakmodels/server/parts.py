"""A reply in the one form that every API writes out: a row of parts, each of reasoning, an answer or a call.

In a stream, one part is open at a time, and text is added to it. White space waits until more text of its kind follows.
So the layout around tags opens no part, and the parts' texts add up to those of the whole reply.
"""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..text import Piece, Reply
from ..text.call_preview import arguments_json

Kind = Literal["reasoning", "answer", "call"]


@dataclass
class Part:
    kind: Kind
    index: int
    name: str = ""  # of a call's tool
    arguments: dict[str, Any] | None = None  # once the call is whole, and has parsed
    fragments: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        """Of a call, its arguments as JSON."""
        return "".join(self.fragments)

    @property
    def is_unfinished_call(self) -> bool:
        return self.kind == "call" and self.arguments is None


class Change(NamedTuple):
    step: Literal["open", "add", "close"]
    part: Part
    text: str = ""


class Parts:
    """Unless `parallel`, calls after the first are dropped."""

    def __init__(self, parallel: bool) -> None:
        self.all: list[Part] = []
        self.calls: list[Part] = []
        self._parallel = parallel
        self._takes_calls = True
        self._open: Part | None = None
        self._spaces: dict[str, list[str]] = {"answer": []}  # that wait, for each kind that has begun

    @property
    def awaits_results(self) -> bool:
        """Not after an unfinished call, since some clients would complete its JSON and run it."""
        return bool(self.calls) and not any(call.is_unfinished_call for call in self.calls)

    def fill(self, reply: Reply) -> None:
        """With a whole reply, in place of a stream."""
        calls = [Piece("", "tool_call", call) for call in reply.tool_calls]
        for _ in self.take([Piece(reply.reasoning, "reasoning"), Piece(reply.text, "answer"), *calls], is_last=True):
            pass

    def take(self, pieces: Iterable[Piece], *, is_last: bool) -> Iterator[Change]:
        for piece in pieces:
            if piece.kind in ("answer", "reasoning"):
                yield from self._take_text(piece.kind, piece.text)
            elif not self._takes_calls:
                continue
            elif piece.call:
                yield from self._take_call(piece.call["function"]["name"], piece.call["function"]["arguments"])
            elif piece.kind == "tool_name":
                yield from self._begin("call", piece.text)
            else:
                yield from self._add("call", piece.text)
        if is_last:
            yield from self._add("answer", "" if self.calls else "".join(self._spaces["answer"]))
            yield from self._close()

    def _take_text(self, kind: Kind, text: str) -> Iterator[Change]:
        if kind not in self._spaces:
            text = text.lstrip()
        if visible := text.rstrip():
            yield from self._add(kind, "".join(self._spaces.get(kind, ())) + visible)
            self._spaces[kind] = []
        if kind in self._spaces:
            self._spaces[kind].append(text.removeprefix(visible))

    def _take_call(self, name: str, arguments: dict[str, Any]) -> Iterator[Change]:
        text = arguments_json(arguments)
        if not (self._open and self._open.name == name and text.startswith(self._open.text)):  # it had no preview
            yield from self._begin("call", name)
        call = self.calls[-1]
        yield from self._add("call", text.removeprefix(call.text))
        call.arguments = arguments
        self._takes_calls = self._parallel
        yield from self._close()

    def _begin(self, kind: Kind, name: str = "") -> Iterator[Change]:
        yield from self._close()
        self._open = Part(kind, len(self.all), name)
        self.all.append(self._open)
        if kind == "call":
            self.calls.append(self._open)
        yield Change("open", self._open)

    def _add(self, kind: Kind, text: str) -> Iterator[Change]:
        if not text:
            return
        if self._open is None or self._open.kind != kind:
            yield from self._begin(kind)
        self.all[-1].fragments.append(text)
        yield Change("add", self.all[-1], text)

    def _close(self) -> Iterator[Change]:
        part, self._open = self._open, None
        if part:
            yield Change("close", part)
