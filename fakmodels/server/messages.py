"""Anthropic's Messages API, which Claude Code speaks.

A message's content is a list of blocks. The results of tools are blocks in a user's message, where a chat has a message
for each. `cache_control` may be on any block, and is not needed: every prefix is cached.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from ..text import Tokenizer
from ..text.template import Effort
from .errors import ApiError
from .exchange import Translation, function_tool, unsupported
from .parts import Change, Part
from .protocol import MAX_MESSAGES, MAX_TOOLS, Strict
from .spellings import Json

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "answer": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Claude Code opens its system prompt with this block. It differs in each request, so no prefix would ever be shared.
_BILLING = "x-anthropic-billing-header:"
_SIGNATURE = "unsigned"  # clients drop thinking that has none


def error_body(error: ApiError) -> Json:
    kind = "api_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    # Claude Code shortens its chat when it reads these words.
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _text(block: Any) -> str:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return "\n\n".join(str(each) for each in (block.get("title"), block.get("context"), text) if each)
        case {"type": "tool_reference", "tool_name": str(name)}:  # a deferred tool is in the prompt from the start
            return f"The tool {name} is available."
    raise unsupported("a block", block)


def _paragraphs(blocks: list[Any]) -> str:
    return "\n\n".join(filter(None, map(_text, blocks)))


def _system(content: Any) -> str:
    return _paragraphs([block for block in _blocks(content) if not _is_billing(block)])


def _is_billing(block: Any) -> bool:
    return isinstance(block, dict) and _text(block).startswith(_BILLING)


def _assistants(blocks: list[Any]) -> Json:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:  # only Anthropic can read it
                pass
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
            case _:
                texts.append(_text(block))
    return {"role": "assistant", "content": "".join(texts), "reasoning": "\n\n".join(thoughts), "tool_calls": calls}


def _users(blocks: list[Any]) -> list[Json]:
    results, others = [], []
    for block in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                text = ("Error: " if block.get("is_error") else "") + _paragraphs(_blocks(block.get("content") or ""))
                results.append({"role": "tool", "tool_call_id": call_id, "content": text})
            case _:
                others.append(block)
    return [*results, {"role": "user", "content": _paragraphs(others)}] if others or not results else results


def _messages(message: Any) -> list[Json]:
    match message:
        case {"role": "user", "content": content}:
            return _users(_blocks(content))
        case {"role": "assistant", "content": content}:
            return [_assistants(_blocks(content))]
        case {"role": "system", "content": content}:
            return [{"role": "system", "content": _system(content)}]
    raise ValueError("a message has content, and the role user, assistant or system")


class _ToolChoice(Strict):
    type: Literal["auto", "any", "none", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> Json:
        others = {"any": "required", "tool": {"type": "function", "function": {"name": self.name}}}
        return {
            "tool_choice": others.get(self.type, self.type),
            "parallel_tool_calls": not self.disable_parallel_tool_use,
        }


class _Thinking(Strict, extra="ignore"):  # only `max_tokens` bounds it, and it is always shown
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _Format(Strict):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")

    def as_chat(self) -> Json:
        return {"type": "json_schema", "json_schema": {"schema": self.definition, "strict": True}}


class _OutputConfig(Strict, extra="allow"):
    effort: Effort | None = None
    format: _Format | None = None


class _Metadata(Strict, extra="ignore"):
    user_id: str | None = None


class _Options(Strict):
    messages: Annotated[list[Annotated[Any, AfterValidator(_messages)]], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Annotated[Any, AfterValidator(_system)] = ""
    max_tokens: int | None = None
    stop_sequences: list[Any] = Field([])
    tools: list[Json] = Field([], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # its place in the beta
    metadata: _Metadata = _Metadata()


class Messages(Translation):
    """A client that sends beta flags may send options that are newer than this file. Those are left out."""

    NAMES: ClassVar = {
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
        "thinking": "thinking",
    }
    HINTS = frozenset({"betas", "cache_control", "diagnostics", "inference_geo", "service_tier", "speed"})
    HINTS |= {"user_profile_id", "workspace_id"}
    EXTRAS = ("container", "context_management", "mcp_servers")
    UNSUPPORTED: ClassVar = {"resumption": [], "thread": []}  # these stand for messages that the server is to have

    def __init__(self, tokenizer: Tokenizer, headers: Mapping[str, str]) -> None:
        super().__init__(tokenizer)
        self._is_beta = "anthropic-beta" in headers

    def as_chat(self, given: Json) -> Json:
        unknown = given.keys() - _Options.model_fields.keys() if self._is_beta else set()
        options = _Options.read({key: given[key] for key in given if key not in unknown})
        for key in (*unknown, *(options.output_config.model_extra or ())):
            self.leave_out(key)
        system = [{"role": "system", "content": options.system}] if options.system else []
        messages = system + [message for group in options.messages for message in group]
        tools = list(self._functions(options.tools))
        thinking = None if options.thinking is None else options.thinking.type != "disabled"
        is_begun = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
        form = options.output_config.format or options.output_format
        return {
            **options.tool_choice.as_chat(),
            **self.reasoning(thinking, options.output_config.effort, tools),
            "messages": messages,
            "continue_final_message": is_begun or None,
            "tools": tools,
            "response_format": form and form.as_chat(),
            "max_tokens": options.max_tokens,
            "stop": options.stop_sequences,
            "user": options.metadata.user_id,
        }

    def _functions(self, tools: list[Json]) -> Iterator[Json]:
        for index, tool in enumerate(tools):
            match tool.get("type") or "custom", tool:
                case "custom", {"name": str(name), "input_schema": dict(schema)}:
                    yield function_tool(name, tool.get("description"), schema, tool.get("strict"))
                case "custom", _:
                    raise ApiError(400, f"tools[{index}]: a tool has a name and an input_schema", "tools")
                case kind, _:  # Anthropic runs it, or has taught its own models the schema
                    self.leave_out(kind)

    def whole(self) -> str:
        self.parts.fill(self.requests[0].reply)
        return json.dumps(self._message() | self._ending() | {"content": [_block(part) for part in self.parts.all]})

    def opening(self) -> str:
        usage = {"input_tokens": self.token_counts()[0], "output_tokens": 0}
        return self.event("message_start", message=self._message() | {"usage": usage})

    def keep_alive(self) -> str:
        return self.event("ping")

    def closing(self) -> str:
        return self.event("message_delta", delta=self._ending(), usage=self._usage()) + self.event("message_stop")

    def failure(self, error: ApiError) -> str:
        return self.event("error", error=error_body(error)["error"])

    def events(self, change: Change) -> Iterator[str]:
        step, part, text = change
        if step == "open":
            yield self.event("content_block_start", index=part.index, content_block=_block(part, signature=""))
        elif step == "add":
            kind, key = _DELTAS[part.kind]
            yield self.event("content_block_delta", index=part.index, delta={"type": kind, key: text})
        else:
            if part.kind == "reasoning":
                signed = {"type": "signature_delta", "signature": _SIGNATURE}
                yield self.event("content_block_delta", index=part.index, delta=signed)
            yield self.event("content_block_stop", index=part.index)

    def _message(self) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        (request,) = self.requests
        assert request.reader is not None
        if request.finish != "stop":
            reason = "max_tokens" if request.finish == "length" else "model_context_window_exceeded"
        elif self.parts.awaits_results:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if request.reader.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": request.reader.stop_string or None}

    def _usage(self) -> Json:
        """Here the input does not include what was cached."""
        prompt, cached, new = self.token_counts()
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": new,
        }


def _block(part: Part, signature: str = _SIGNATURE) -> Json:
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    if part.kind == "answer":
        return {"type": "text", "text": part.text}
    return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": part.arguments or {}}
