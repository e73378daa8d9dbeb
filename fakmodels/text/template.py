"""A model's chat template: what it can express, the text it makes, and where the assistant's replies lie in it."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from .messages import REASONING_KEYS, Message, Tools, tool_call
from .sandbox import SandboxedTemplate

_QUESTION = {"role": "user", "content": "Question?"}
_ANSWER = {"role": "assistant", "content": "Answer!"}
_MARK = "\ufdd2{}\ufdd3"  # Unicode keeps these characters for a program's own use


class ChatTemplate:
    """Takes normalised messages. What the template can do is learnt by reading and probing it, never from a name."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._template = SandboxedTemplate(source)
        self._special_tokens = special_tokens
        self._reasoning_keys = [key for key in REASONING_KEYS if key in self._template.names]
        self._thinks = "<think>" in source or bool(self._reasoning_keys)

    def render(
        self,
        messages: list[Message],
        *,
        tools: Tools | None = None,
        add_generation_prompt: bool = False,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
    ) -> str:
        """The chat as text. Whatever the template would silently ignore is an error."""
        calls = max(len(message.get("tool_calls", ())) for message in messages)
        if (tools and "tools" not in self._template.names) or (calls and "tool_calls" not in self._template.names):
            raise ValueError("this model's chat template has no place for tools or tool calls")
        if calls > 1 and not self._writes_several_calls:
            raise ValueError("this model's chat template takes one tool call per message")
        text = self._run(
            [self._spell(message) for message in messages],
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            **self._switches(thinking, reasoning_effort),
        )
        if any(message["role"] == "system" and message["content"].strip() not in text for message in messages[1:]):
            raise ValueError("this model's chat template takes a system message only at the start")
        return text

    def after_answer(self, *, last: bool) -> str:
        """The text that follows an answer, at the end of a chat or in its middle."""
        chat = [_QUESTION, _ANSWER] if last else [_QUESTION, _ANSWER, _QUESTION]
        return self._run(chat).partition(_ANSWER["content"])[2]

    def locate_replies(
        self, messages: list[Message], tools: Tools | None, turn_end: re.Pattern[str]
    ) -> tuple[str, list[tuple[int, int]]]:
        """The chat as text, and the start and end of each reply in it, its `turn_end` included.

        Templates rewrite earlier turns, so the lengths of shorter chats say nothing. Instead the whole chat is rendered
        once more with a mark inside each reply. A plain answer starts at its mark. One with reasoning or tool calls
        starts where generation would, so that their markup is learnt too.
        """
        text = self.render(messages, tools=tools)
        marked = self.render([_with_mark(message, index) for index, message in enumerate(messages)], tools=tools)
        parts = re.split(_MARK.format(r"(\d+)"), marked)  # text, index, text, index, ..., text
        marks: dict[int, int] = {}
        position = 0
        for before, index in zip(parts[::2], parts[1::2], strict=False):
            position += len(before)
            marks.setdefault(int(index), position)  # a tool's result may repeat the name of the call
        if "".join(parts[::2]) != text or len(marks) != sum(message["role"] == "assistant" for message in messages):
            raise ValueError("this model's chat template alters or drops a reply, so its tokens cannot be labelled")

        spans = [(0, 0)]
        for number, mark in marks.items():
            message, end = messages[number], turn_end.search(text, mark)
            if end is None:
                raise ValueError("this model's chat template does not end a reply with a special token")
            header = text.find(self._reply_header, spans[-1][1], mark) if self._reply_header else -1
            opening = header + len(self._reply_header) if header >= 0 else mark
            reasoning = message.get("reasoning", "").strip()
            reasons = "</think>" in message["content"] or (reasoning and reasoning in text[opening:mark])
            spans.append((opening if reasons or "tool_calls" in message else mark, end.end()))
        return text, spans[1:]

    def _run(self, messages: list[Any], **variables: Any) -> str:
        defaults = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": False}
        return self._template.render({**self._special_tokens, **defaults, **variables})

    def _switches(self, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        switches: dict[str, Any] = {}
        has_effort = "reasoning_effort" in self._template.names
        if thinking is not None and "enable_thinking" in self._template.names:
            switches["enable_thinking"] = thinking
        elif thinking or (thinking is not None and self._thinks):
            hint = "; set a reasoning effort instead" if has_effort else ""
            raise ValueError(f"this model's chat template has no switch to turn thinking on or off{hint}")
        if effort is not None:
            if not has_effort:
                raise ValueError("this model's chat template takes no reasoning effort")
            if effort not in ("low", "medium", "high"):
                raise ValueError(f"the reasoning effort must be low, medium or high, not {effort!r}")
            switches["reasoning_effort"] = effort
        return switches

    def _spell(self, message: Message) -> Message:
        """Hand the reasoning to whichever key this template reads."""
        message = dict(message)
        if reasoning := message.pop("reasoning", ""):
            if "tool_calls" in message and message["content"] and self._reasoning_keys == ["thinking"]:
                # Templates with channels have room for just one text before a call.
                reasoning, message["content"] = f"{reasoning}\n\n{message['content']}", ""
            message.update(dict.fromkeys(self._reasoning_keys, reasoning))
        return message

    @cached_property
    def _writes_several_calls(self) -> bool:
        calls = [tool_call("first_call", {}), tool_call("second_call", {})]
        return "second_call" in self._run([_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}])

    @cached_property
    def _reply_header(self) -> str:
        """What opens the assistant's turn both in a prompt and in a finished chat."""
        prompt = self._run([_QUESTION], add_generation_prompt=True)
        start = _shared_length(prompt, self._run([_QUESTION]))
        return prompt[start : _shared_length(prompt, self._run([_QUESTION, _ANSWER]))]


def _shared_length(one: str, other: str) -> int:
    shortest = min(len(one), len(other))
    return next((at for at in range(shortest) if one[at] != other[at]), shortest)


def _with_mark(message: Message, index: int) -> Message:
    """Mark a reply where templates leave it alone: in a call's name, or after any reasoning and leading space."""
    mark = _MARK.format(index)
    if message["role"] != "assistant":
        return message
    if "tool_calls" in message:
        first, *others = message["tool_calls"]
        function = first["function"] | {"name": mark + first["function"]["name"]}
        return message | {"tool_calls": [first | {"function": function}, *others]}
    thought, closer, answer = message["content"].rpartition("</think>")
    start = len(answer) - len(answer.lstrip()) if answer.strip() else 0
    return message | {"content": thought + closer + answer[:start] + mark + answer[start:]}
