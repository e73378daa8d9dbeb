"""What a model said: piece by piece, and as a whole."""

from dataclasses import dataclass
from typing import Any, Literal, Self

Kind = Literal["answer", "reasoning", "tool_call", "tool_name", "arguments"]
Finish = Literal["stop", "length", "context"]


@dataclass(frozen=True)
class Piece:
    """The next bit of a streamed reply. A tool call comes whole, as `call`, with no text.

    With `preview_calls`, its "tool_name" and the start of its "arguments", as JSON, may come before it.
    """

    text: str
    kind: Kind
    call: dict[str, Any] | None = None


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability in the model's own distribution, before any penalty, temperature or constraint."""

    id: int
    text: str
    logprob: float
    top: tuple["TokenLogprob", ...] = ()  # the likeliest tokens at its place, best first


class Reply(str):
    """The answer's text. `finish` says what ended it: a stop token or string, the token limit, or a full context."""

    def __new__(cls, text: str, *_: Any) -> Self:
        return super().__new__(cls, text)

    def __init__(
        self, text: str, reasoning: str, tool_calls: list[dict[str, Any]], finish: Finish, ids: list[int]
    ) -> None:
        self.text = text
        self.reasoning = reasoning
        self.tool_calls = tool_calls
        self.finish = finish
        self.ids = ids
        self.logprobs: list[TokenLogprob] | None = None  # one for each id, if they were asked for

    @property
    def message(self) -> dict[str, Any]:
        """The assistant message to append to the chat."""
        extras = {"reasoning": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}
