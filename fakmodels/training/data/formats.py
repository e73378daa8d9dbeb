"""Recognises what a row holds from its keys: plain text, or a chat in one of the usual shapes."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fakmodels.text.messages import Message, Tools, normalize_messages

EXPECTED_KEYS = "messages, conversations, prompt and completion, instruction and output, or text"

# The first shape that fits wins: Alpaca sets often have a `text` column too, and chat sets a `prompt`.
_SHAPES = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("input", "output"),
    ("text",),
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: Tools | None


def key_of(name: Any) -> str:
    return str(name).strip().lower()


def shapes_of(keys: Collection[str]) -> list[tuple[str, ...]]:
    return [shape for shape in _SHAPES if all(key in keys for key in shape)]


def recognize(given: Any) -> str | Chat:
    """The text or the chat in a row."""
    row = _lower_keys(given, "row")
    if not (shapes := shapes_of(row)):
        raise ValueError(f"expected the keys {EXPECTED_KEYS}, but found {', '.join(row) or 'none':.200}")
    # A table has every column in every row, so prefer a shape that is filled in.
    match next((shape for shape in shapes if row[shape[0]] not in (None, "")), shapes[0]):
        case ["text"]:
            return _text(row, "text")
        case [prompt, completion] if isinstance(row[prompt], list):
            turns = row[prompt] + _list(row, completion)
        case [prompt, completion]:
            extras = [key for key in ("input", "context") if key in row and key != prompt]
            question = "\n\n".join(filter(None, (_text(row, key) for key in (prompt, *extras))))
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": _text(row, completion)}]
        case shape:
            turns = _list(row, shape[0])
    messages = [_message(turn) for turn in turns]
    if system := _text(row, "system"):
        messages = [{"role": "system", "content": system}, *messages]
    return Chat(normalize_messages(messages) if messages else [], _list(row, "tools") or None)


def _message(given: Any) -> Message:
    turn = _lower_keys(given, "message")
    if turn.get("weight") not in (None, 1):
        raise ValueError("a message's weight is not supported: every reply is learnt")
    if "from" not in turn:
        return turn
    session = key_of(turn.pop("from"))
    if session == "function_call":
        calls = _parsed(turn, "value")
        return {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}
    turn["role"] = _SHAREGPT_ROLES.get(session, session)
    return {"content" if key == "value" else key: value for key, value in turn.items()}


def _lower_keys(given: Any, what: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ValueError(f"each {what} must be an object with named fields, not {given!r:.60}")
    return {key_of(key): value for key, value in given.items()}


def _text(row: Mapping[str, Any], key: str) -> str:
    value = row.get(key)
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)):  # NaN is a hole in a table
        return json.dumps(value)
    raise ValueError(f"{key} must be text, not {value!r:.60}")


def _list(row: Mapping[str, Any], key: str) -> list[Any]:
    value = _parsed(row, key) or []
    if not isinstance(value, list | tuple):
        raise ValueError(f"{key} must be a list, not {value!r:.60}")
    return list(value)


def _parsed(row: Mapping[str, Any], key: str) -> Any:
    """Tables hold nested values as JSON text."""
    value = row.get(key)
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"{key} is not valid JSON: {value!r:.60}") from None
