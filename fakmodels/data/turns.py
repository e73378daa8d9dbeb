"""Reads one message of a chat as OpenAI, TRL, axolotl or LLaMA-Factory writes it, and whether it is to be learnt."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..text.messages import REASONING_KEYS, Message, normalize_messages
from .row import Row, as_answer, is_blank, key_of

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_BODY_KEYS = ("content", "value", "tool_calls", "function_call", "refusal")
_TEMPLATE_KEYS = ("tool_calls", "tool_call_id", "refusal", *REASONING_KEYS)  # these go to the template as they are
_MARKS = ("weight", "loss_weight", "train", "training")
_SPAN_MARKS = ("train_detail", "training_detail", "reasoning_training_detail")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REPLY_PARTS = ("refusal", "reasoning", "thinking", "tool_call")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url", "file")
_PARTS = (*_TEXT_PARTS, *_REPLY_PARTS, *_MEDIA_PARTS, "tool_use", "tool_result")


@dataclass(frozen=True)
class Turn:
    message: Message  # normalised
    is_learnt: bool  # only ever of the assistant's
    unread: tuple[str, ...] = ()  # the keys that mean nothing here

    @property
    def role(self) -> str:
        return str(self.message["role"])

    @property
    def is_blank(self) -> bool:
        return not self.message["content"].strip() and "tool_calls" not in self.message


def plain_turn(role: str, content: str) -> Turn:
    return Turn({"role": role, "content": content}, is_learnt=role == "assistant")


def is_message(value: object) -> bool:
    """As opposed to an answer that happens to be an object."""
    if not isinstance(value, Mapping):
        return False
    fields = Row(value)
    speaker = key_of(fields.peek("role") or fields.peek("from"))
    return speaker in _ROLES and any(key in fields.keys for key in _BODY_KEYS)


def read_turn(given: object) -> Turn:
    fields = Row(given, "message")
    if key := fields.first_filled(*_SPAN_MARKS):
        raise ValueError(f"{key} is not supported: a reply is learnt whole or not at all")
    if fields.first_filled("audio"):
        raise ValueError("a message's audio is not supported: these models read only text")

    speaker_key = fields.first_filled("from", "role")
    if speaker_key is None:
        raise ValueError(f"each message must be an object with a role and content, not {given!r:.60}")
    speaker = key_of(fields.take(speaker_key))
    role = _ROLES.get(speaker, speaker)

    message = {"role": role} | _body(fields, speaker, role)
    marks = _marks(fields, role)
    parts = _parts(message.get("content"), role)
    if parts is not None:
        message |= _joined(parts, role)
        marks |= _marks_of_parts(parts, role)
    elif role == "assistant" and "content" in message:
        message["content"] = as_answer(message["content"], "content")

    for key in (*_TEMPLATE_KEYS, "name") if role == "tool" else _TEMPLATE_KEYS:
        if fields.first_filled(key):
            message[key] = fields.array(key) if key == "tool_calls" else fields.take(key)
    others = {key_of(name): value for name, value in fields.unread.items() if not is_blank(value)}
    [message] = normalize_messages([others | message])  # a template of the user's own may read the others
    return Turn(message, is_learnt=role == "assistant" and False not in marks, unread=tuple(others))


def _body(fields: Row, speaker: str, role: str) -> dict[str, Any]:
    """The content and the calls that have other spellings."""
    present = [key for key in ("value", "content") if key in fields.keys]
    content_key = fields.first_filled(*present) or next(iter(present), None)
    if speaker == "function_call":  # ShareGPT gives calls a role of their own
        calls = fields.nested(content_key or "value")
        return {"tool_calls": calls if isinstance(calls, list) else [calls]}
    body = {} if content_key is None else {"content": fields.take(content_key)}
    if fields.first_filled("function_call") and not fields.first_filled("tool_calls"):
        body["tool_calls"] = [fields.nested("function_call")]
    return body


def _marks(fields: Row, role: str) -> set[bool]:
    """What the keys of a message, or of a part of one, say about learning it."""
    marks = {key: fields.mark(key) for key in _MARKS if fields.first_filled(key)}
    for key, is_learnt in marks.items():
        if is_learnt and role != "assistant" and key != "weight":  # a weight of 1 is only the default, spelt out
            raise ValueError(f"{key} marks a {role} message to be learnt, and only the assistant's can be")
    return set(marks.values())


def _marks_of_parts(parts: list[Row], role: str) -> set[bool]:
    marks = {False not in _marks(part, role) for part in parts}
    if len(marks) > 1 and role == "assistant":
        raise ValueError("train or weight differs between the parts of a reply, which is learnt whole or not at all")
    return marks


def _parts(content: object, role: str) -> list[Row] | None:
    """The parts that the content consists of, or None if it is text or data."""
    if not isinstance(content, list | tuple) or not all(isinstance(item, Mapping) for item in content):
        return None
    parts = [Row(item, "part") for item in content]
    if role == "tool":  # a result may be any data, whatever `type` means in it
        is_text = [part.peek("type") in _TEXT_PARTS and part.first_filled("text", "value") for part in parts]
        return parts if parts and all(is_text) else None
    is_typed = any(part.peek("type") in _PARTS for part in parts)
    is_bare_text = all(part.keys == ["text"] for part in parts)
    return parts if is_typed or is_bare_text else None


def _joined(parts: list[Row], role: str) -> dict[str, Any]:
    """The content, reasoning and calls in a message's parts."""
    message: dict[str, Any] = {"content": ""}
    for part in parts:
        kind = part.peek("type") or "text"
        if kind not in _TEXT_PARTS and not (kind in _REPLY_PARTS and role == "assistant"):
            raise ValueError(f"content must be text or a list of text parts, and has a part of type {kind!r:.40}")
        key = next((key for key in ("text", "value", "content", kind) if key in part.keys), None)
        if key is None:
            raise ValueError(f"a part of type {kind} has no text or value; its keys are {', '.join(part.keys)}")
        if kind == "tool_call":
            message.setdefault("tool_calls", []).append(part.nested(key))
        elif kind in ("reasoning", "thinking"):
            message["reasoning"] = message.get("reasoning", "") + part.text(key)
        else:
            message["content"] += part.text(key)
    return message
