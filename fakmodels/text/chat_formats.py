"""The markup of each family's chats, one record for each.

A chat template says how to write a prompt. It does not say how a reply marks its reasoning, and some templates leave
it to their caller to write the tools and the calls. A `ChatFormat` holds those facts. Calls are read in any form,
whatever the format, since fine-tunes borrow each other's: see `calls.py`.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from . import deepseek
from .messages import Message, Tools
from .vocabulary import Vocabulary

Function = dict[str, Any]  # a call's name and arguments

# gpt-oss writes to channels, where the others have tags.
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
# These are read as text, even from a vocabulary that makes them special tokens.
REASONING_TOKENS = ("<think>", "</think>", "<|channel>", "<channel|>", "[THINK]", "[/THINK]")
# These end a reply that calls a tool, in any vocabulary that has them.
CALL_ENDS = ("<|call|>", "<|eom_id|>", "<start_function_response>", "<|tool_response>", "<|observation|>")

_NO_SYSTEM = {"role": "system", "content": ""}
_json = partial(json.dumps, ensure_ascii=False)


class CallLayout(NamedTuple):
    """The text around a call's name and its arguments, which are a JSON object."""

    before_name: str
    before_arguments: str
    after_arguments: str


class ChatFormat(NamedTuple):
    """The defaults are Qwen's, which most models share."""

    token: str = ""  # it is known by this token in the vocabulary,
    markup: str = ""  # or by this in a template that writes no calls
    has_channels: bool = False

    opener: str = "<think>"  # of the reasoning
    closer: str = "</think>"
    margin: str = "\n"  # between either tag and the reasoning
    gap: str = "\n"  # between the closer and the answer
    before_answer: str = ""  # these two surround an answer that follows reasoning
    after_answer: str = ""
    other_turns: tuple[str, ...] = ()  # where nothing closes a reply: the tokens that open a turn and stop no reply

    # For a constrained reply, where the template's own calls are not JSON.
    json_call: CallLayout = CallLayout('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>")

    # For a template that writes no calls.
    write_calls: Callable[[list[Function]], str] | None = None  # they follow the message's content
    result_role: str = "tool"
    tools_key: str = ""  # of the system message, which takes the tools as JSON
    unwraps_tools: bool = False  # each is given as its function alone
    describe_tools: Callable[[Tools], str] | None = None  # or else they go after its content, in this text

    @property
    def no_reasoning(self) -> str:
        """The pattern of markup that only skips the reasoning."""
        if self.has_channels:
            return re.escape(FINAL)
        return rf"({re.escape(self.opener)})?\s*{re.escape(self.closer)}\n{{0,2}}"

    def write_reasoning(self, reasoning: str) -> str:
        return f"{self.opener}{self.margin}{reasoning.strip()}{self.margin}{self.closer}"

    def left_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener)

    def with_calls_written(self, messages: list[Message], tools: Tools | None) -> list[Message]:
        if tools and self.describe_tools:
            system, *rest = messages if messages[0]["role"] == "system" else [_NO_SYSTEM, *messages]
            messages = [system | {"content": system["content"] + self.describe_tools(tools)}, *rest]
        if self.write_calls is None:
            return messages
        messages = [dict(message) for message in messages]
        for message in messages:
            if message["role"] == "tool":
                message["role"] = self.result_role
            if calls := message.pop("tool_calls", None):
                message["content"] += self.write_calls([call["function"] for call in calls])
        if tools and self.tools_key:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": "You are a helpful function-calling AI assistant."})
            messages[0][self.tools_key] = _json([tool["function"] if self.unwraps_tools else tool for tool in tools])
        return messages


def _python_lines(functions: list[Function]) -> str:
    lines = []
    for function in functions:
        arguments = ", ".join(f"{key}={_json(value)}" for key, value in function["arguments"].items())
        lines.append(f"{function['name']}({arguments})")
    return "<function_calls>" + "\n".join(lines) + "</function_calls>"


def tagged_json(functions: list[Function]) -> str:
    return "\n".join(f"<tool_call>\n{_json(function)}\n</tool_call>" for function in functions)


_GPT_OSS = ChatFormat(token="<|channel|>", has_channels=True)
_GEMMA_4 = ChatFormat(
    token="<|channel>",
    opener="<|channel>thought",
    closer="<channel|>",
    gap="",
    json_call=CallLayout("<|tool_call>call:", "", "<tool_call|>"),
)
_MINISTRAL_3 = ChatFormat(token="[THINK]", opener="[THINK]", closer="[/THINK]", margin="", gap="")
_OLMO_3 = ChatFormat(
    markup="<function_calls>", write_calls=_python_lines, result_role="environment", tools_key="functions"
)
_PHI_4_MINI = ChatFormat(
    markup="<|/tool|>",
    write_calls=lambda functions: f"<|tool_call|>{_json(functions)}<|/tool_call|>",
    result_role="tool_response",
    tools_key="tools",
    unwraps_tools=True,
)
_GRANITE_3 = ChatFormat(
    token="<|start_of_cite|>",
    markup="<|tool_call|>",
    margin="",
    gap="",
    before_answer="<response>",
    after_answer="</response>",
    write_calls=lambda functions: f"<|tool_call|>{_json(functions)}",
)
_SMOLLM3 = ChatFormat(markup="<tool_call>", write_calls=tagged_json)
_GLM = ChatFormat(token="<arg_key>", margin="", gap="", other_turns=("<|system|>", "<|assistant|>"))
_FORMATS = (_GPT_OSS, _GEMMA_4, _MINISTRAL_3, _OLMO_3, _PHI_4_MINI, _GRANITE_3, _SMOLLM3, _GLM)
_DEEPSEEK_V3_1 = ChatFormat(
    margin="",
    gap="",
    json_call=CallLayout(
        deepseek.CALLS[0] + deepseek.CALL[0], deepseek.SEPARATOR, deepseek.CALL[1] + deepseek.CALLS[1]
    ),
    describe_tools=partial(deepseek.describe_tools, fenced=False),
)
_DEEPSEEK_V3 = ChatFormat(
    write_calls=deepseek.fenced_calls, describe_tools=partial(deepseek.describe_tools, fenced=True)
)


def unpublished_templates(vocabulary: Vocabulary) -> dict[str, str]:
    """For a chat model that comes without any."""
    return {} if vocabulary.backend.token_to_id(deepseek.DSML) is None else {"default": deepseek.V3_2_TEMPLATE}


def format_of(vocabulary: Vocabulary, templates: str) -> ChatFormat:
    writes_calls = "tool_calls" in templates
    if writes_calls and vocabulary.backend.token_to_id(deepseek.SEPARATOR) is not None:
        known = _DEEPSEEK_V3 if "```json" in templates else _DEEPSEEK_V3_1
        return known._replace(describe_tools=None, write_calls=None) if re.search(r"\btools\b", templates) else known
    for known in _FORMATS:
        if known.token and vocabulary.backend.token_to_id(known.token) is not None:
            return known._replace(write_calls=None) if writes_calls else known
        if known.markup and known.markup in templates and not writes_calls:
            return known
    return ChatFormat()
