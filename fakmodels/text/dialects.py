"""What some chat templates leave to their caller: writing the tools and the calls, and giving each call an id."""

import json
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from .messages import Message, Tools

Function = dict[str, Any]  # a call's name and arguments


class Dialect(NamedTuple):
    write_calls: Callable[[list[Function]], str]  # they follow the message's content
    result_role: str = "tool"
    tools_key: str | None = None  # of the system message, which takes the tools as JSON
    unwraps_tools: bool = False  # each is given as its function alone

    def translate(self, messages: list[Message], tools: Tools | None) -> list[Message]:
        messages = [self._translate(message) for message in messages]
        if not tools or self.tools_key is None:
            return messages
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": "You are a helpful function-calling AI assistant."})
        messages[0] |= {self.tools_key: _json([tool["function"] if self.unwraps_tools else tool for tool in tools])}
        return messages

    def _translate(self, message: Message) -> Message:
        message = dict(message)
        if message["role"] == "tool":
            message["role"] = self.result_role
        if calls := message.pop("tool_calls", None):
            message["content"] += self.write_calls([call["function"] for call in calls])
        return message


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _python_lines(functions: list[Function]) -> str:
    lines = []
    for function in functions:
        arguments = ", ".join(f"{key}={_json(value)}" for key, value in function["arguments"].items())
        lines.append(f"{function['name']}({arguments})")
    return "<function_calls>" + "\n".join(lines) + "</function_calls>"


def _tagged_json(functions: list[Function]) -> str:
    return "\n".join(f"<tool_call>\n{_json(function)}\n</tool_call>" for function in functions)


def _open_list(functions: list[Function]) -> str:
    return f"<|tool_call|>{_json(functions)}"


def _closed_list(functions: list[Function]) -> str:
    return f"{_open_list(functions)}<|/tool_call|>"


# Each is known by markup that its template writes.
_DIALECTS = {
    "<function_calls>": Dialect(_python_lines, "environment", "functions"),  # OLMo 3 Think
    "<|/tool|>": Dialect(_closed_list, "tool_response", "tools", unwraps_tools=True),  # Phi-4-mini
    "<|tool_call|>": Dialect(_open_list),  # Granite 3.3
    "<tool_call>": Dialect(_tagged_json),  # SmolLM3
}


def dialect_of(source: str) -> Dialect | None:
    """None for a template that writes calls itself, or that knows nothing of tools."""
    if "tool_calls" in source:
        return None
    return next((dialect for markup, dialect in _DIALECTS.items() if markup in source), None)


def with_call_ids(messages: list[Message], *, nine_characters: bool) -> list[Message]:
    """Calls with no usable id are numbered. Results are in the order of their calls, unless they name one."""
    numbers = count(1)
    written: dict[str | None, str] = {}  # from each id as it was given
    open_calls: deque[str] = deque()
    messages = [dict(message) for message in messages]
    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = [dict(call) for call in message["tool_calls"]]
            open_calls.clear()
            for call in message["tool_calls"]:
                given = call.get("id", "")
                if not given or (nine_characters and not (len(given) == 9 and given.isalnum())):
                    call["id"] = f"call{next(numbers):05}"
                written[given] = call["id"]
                open_calls.append(call["id"])
        elif message["role"] == "tool" and open_calls:
            message["tool_call_id"] = written.get(message.get("tool_call_id"), open_calls.popleft())
    return messages
