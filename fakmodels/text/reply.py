"""What a model said: piece by piece, and as a whole."""

from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["answer", "reasoning"]
Finish = Literal["stop", "length", "context"]


@dataclass(frozen=True)
class Piece:
    """The next bit of a streamed reply."""

    text: str
    kind: Kind


@dataclass(frozen=True)
class Reply:
    """A finished reply. `finish` says what ended it: a stop token or string, the token limit, or a full context."""

    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    finish: Finish
    ids: list[int]

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """The assistant message to append to the chat."""
        extras = {"reasoning": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}
