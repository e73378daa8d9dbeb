"""Brings the many spellings of a chat to one, for generation and training alike."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]
ToolCall = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
INVALID_JSON = "invalid_json"  # the key under which a call keeps arguments that are no JSON object
_ROLES = ("system", "user", "assistant", "tool")
_MEDIA = ("image", "audio", "video")
_OTHER_NAMES = {"developer": "system", "ipython": "tool", "function": "tool"}


class JsonText(str):
    """A tool's result that was given as data. A template that writes JSON itself gets the data back."""


def normalize_messages(messages: Messages) -> list[Message]:
    """Copies in which `content` is a string, and `reasoning` and `tool_calls` are there only if they hold something."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("messages must be a list of one or more objects, each with a role and content")
    return [_message(message) for message in messages]


def normalize_tools(tools: Tools | None) -> list[dict[str, Any]] | None:
    """Tool descriptions as `{"type": "function", "function": {"name": ...}}`, or None if there are none."""
    if not tools:
        return None
    functions = [_function(tool, "a tool") for tool in _as_list(tools, "tools")]
    return [
        dict(tool) if "function" in tool else {"type": "function", "function": function}
        for tool, function in zip(tools, functions, strict=True)
    ]


def spelt_out(tool: dict[str, Any]) -> dict[str, Any]:
    """The tool with the optional parts that some templates cannot do without."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    parameters = function.get("parameters", {})
    if not isinstance(parameters, Mapping) or not isinstance(parameters.get("properties") or {}, Mapping):
        raise ValueError(f"the parameters of the tool {function['name']} must be the JSON schema of an object")
    properties = {name: _spelt_out(schema) for name, schema in (parameters.get("properties") or {}).items()}
    parameters = {"type": "object", **parameters, "properties": properties}
    return tool | {"function": function | {"description": function.get("description", ""), "parameters": parameters}}


def _spelt_out(schema: Any) -> dict[str, Any]:
    """A schema may also be `true`. gpt-oss's template adds the default of a choice to a string."""
    schema = dict(schema) if isinstance(schema, Mapping) else {}
    types = schema.get("type")
    if isinstance(types, list) and "null" in types:  # Hermes's template recurses without end on that name
        schema |= {"type": [name for name in types if name != "null"], "nullable": True}
    if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
        schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
    return schema | {"description": schema.get("description") or ""}


def tool_call(name: Any, arguments: Any) -> ToolCall:
    """A call in the form that templates read. `arguments` is an object, or one written as JSON, perhaps twice."""
    if not isinstance(name, str) or not name:
        raise ValueError("a tool call needs a name")
    for _ in range(2):
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments.strip() or "{}", strict=False)
            except (ValueError, RecursionError):
                raise ValueError(f"the arguments of the call to {name} are not valid JSON") from None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of the call to {name} must be a JSON object")
    return {"type": "function", "function": {"name": name, "arguments": dict(arguments)}}


def _message(given: Mapping[str, Any]) -> Message:
    if not isinstance(given, Mapping) or "role" not in given:
        raise ValueError(f"each message must be an object with a role and content, not {given!r:.60}")
    message = {key: value for key, value in given.items() if value is not None}
    role = str(given["role"]).strip().lower()
    role = _OTHER_NAMES.get(role, role)
    if role not in _ROLES:
        raise ValueError(f"unknown role {given['role']!r:.40}: expected system, user, assistant or tool")
    _refuse_media(key for key, value in message.items() if value and str(key).removesuffix("s") in _MEDIA)
    reasonings = [_text(message.pop(key)) for key in REASONING_KEYS if key in message]
    lone_call = message.pop("function_call", None)
    calls = _as_list(message.pop("tool_calls", None) or ([lone_call] if lone_call else []), "tool_calls")
    refusal = message.pop("refusal", "")
    if "content" not in given and not (calls or refusal or any(reasonings)):
        raise ValueError(f"a {role} message has no content; its keys are {', '.join(map(str, given))}")

    content = message.get("content", "")
    if role == "tool" and not isinstance(content, str) and not (content and _is_parts(content)):
        content = _json_text(content)
    message.update(role=role, content=_text(content) or _text(refusal))
    if any(reasonings):
        message["reasoning"] = next(filter(None, reasonings))
    if "tool_call_id" in message:
        message["tool_call_id"] = str(message["tool_call_id"])
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    return message


def _call(given: Any) -> ToolCall:
    function = _function(given, "a tool call")
    arguments = function.get("arguments") or function.get("parameters") or {}
    try:
        call = tool_call(function["name"], arguments)
    except ValueError:  # a model once wrote them, and the chat must be able to go on
        if not isinstance(arguments, str):
            raise
        call = tool_call(function["name"], {INVALID_JSON: arguments})
    if given.get("id"):
        call["id"] = str(given["id"])
    return call


def _json_text(result: Any) -> JsonText:
    try:
        return JsonText(json.dumps(result, ensure_ascii=False))
    except TypeError as error:
        raise ValueError(f"a tool's result must be text or JSON data: {error}") from None


def _function(given: Any, what: str) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise ValueError(f"{what} must be an object that names a function, not {given!r:.60}")
    return dict(function)


def _as_list(value: Any, name: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"{name} must be a list, not {value!r:.60}")
    return value


def _part_text(part: Any) -> Any:
    kind = part.get("type", "text") if isinstance(part, Mapping) else None
    return part.get(kind) if kind in ("text", "refusal") else None


def _is_parts(content: Any) -> bool:
    return isinstance(content, list | tuple) and all(isinstance(_part_text(part), str) for part in content)


def _refuse_media(names: Iterable[Any]) -> None:
    for name, medium in product(names, _MEDIA):
        if medium in str(name):
            raise ValueError(f"{medium} input is not supported: content must be text or a list of text parts")


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if _is_parts(content):
        return "".join(map(_part_text, content))
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, Mapping):
            _refuse_media([part["type"]] if "type" in part else part)
    raise ValueError(f"content must be text or a list of text parts, not {content!r:.60}")
