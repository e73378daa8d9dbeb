"""OpenAI's Responses API, which Codex, the Agents SDK and pydantic-ai speak.

Its input and output are lists of items, where a chat has messages: one assistant's message is a reasoning item, a
message item and an item for each call. Models know only functions. So a custom tool, which takes free text, becomes a
function of one string, and a tool in a namespace gets that before its name.
"""

import itertools
import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from ..text import Tokenizer
from ..text.template import Effort
from .errors import ApiError
from .exchange import Translation, function_tool, unsupported
from .parts import Change, Part
from .protocol import MAX_MESSAGES, MAX_TOOLS, Strict, at_most
from .spellings import Json
from .store import Store

_MAX_ITEMS = 4 * MAX_MESSAGES
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_TEXT_EVENTS = {"reasoning": "response.reasoning_text", "answer": "response.output_text"}


def _texts(content: Any) -> list[Json]:
    """As a chat's parts."""
    parts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case _:
                raise unsupported("content", part)
    return parts


def _flat_name(tool: Json) -> str:
    """Of a tool, a call or a choice."""
    namespace = str(tool.get("namespace") or "").rstrip("_")
    return f"{namespace}__{tool['name']}" if namespace else str(tool["name"])


def _message(item: Json) -> Json:
    """An item as a message, or as a part of the assistant's."""
    match item.get("type") or "message", item:
        case "message", {"role": "user" | "assistant" | "system" | "developer" as role, "content": content}:
            return {"role": role, "content": _texts(content)}
        case "reasoning", _:  # `encrypted_content` is another server's
            return {"role": "assistant", "reasoning": _texts(item.get("content") or item.get("summary") or [])}
        case "function_call", {"call_id": str(call_id), "name": str(), "arguments": str(arguments)}:
            function = {"name": _flat_name(item), "arguments": arguments}
            return {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}
        case "custom_tool_call", {"input": str(text)}:
            return _message(item | {"type": "function_call", "arguments": json.dumps({"input": text})})
        case "function_call_output" | "custom_tool_call_output", {"call_id": str(call_id), "output": output}:
            return {"role": "tool", "tool_call_id": call_id, "content": _texts(output) or ""}
        case "additional_tools", {"tools": list(tools)}:
            return {"tools": tools}
    raise unsupported("an item", item)


def _joined(messages: list[Json]) -> list[Json]:
    """With the parts of each of the assistant's messages in one."""
    joined: list[Json] = []
    for message in messages:
        last: Json = joined[-1] if joined else {"role": None}
        is_new_answer = last.get("content") and "tool_calls" not in last | message
        if last["role"] == message["role"] == "assistant" and not is_new_answer:
            for key in message.keys() - {"role"}:
                last.setdefault(key, []).extend(message[key])
        else:
            joined.append({"content": []} | message)
    return joined


def _items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else at_most(_MAX_ITEMS, given)


def _tool_choice(choice: Any) -> Any:
    match choice:
        case "auto" | "none" | "required":
            return choice
        case {"type": "function" | "custom", "name": str()}:
            return {"type": "function", "function": {"name": _flat_name(choice)}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            named = [_tool_choice(tool) for tool in tools if isinstance(tool, dict) and "name" in tool]
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}
    raise unsupported("a choice", choice)


def _response_format(given: Json) -> Json:
    if given.get("type") != "json_schema":
        return given
    return {"type": "json_schema", "json_schema": {key: given[key] for key in given.keys() - {"type"}}}


class _Text(Strict):
    format: Annotated[Json, AfterValidator(_response_format)] | None = None
    verbosity: str = "medium"


class _Reasoning(Strict, extra="ignore"):  # the others are about summaries, and what OpenAI keeps
    effort: Effort | None = None


class _Options(Strict):
    input: Annotated[list[Annotated[Json, AfterValidator(_message)]], BeforeValidator(_items)] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[Json] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[Any, AfterValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: int | None = None
    include: list[str] = Field([], max_length=64)
    truncation: Literal["auto", "disabled"] = "disabled"  # a prompt that is too long is refused either way
    metadata: Json = Field({})
    user: str | None = None
    prompt_cache_key: str | None = None


class _Tool(NamedTuple):
    is_custom: bool
    names: Json  # its own, and any namespace


class Responses(Translation):
    NAMES: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
        "thinking": "reasoning",
    }
    HINTS = frozenset({"client_metadata", "max_tool_calls", "prompt_cache_options", "prompt_cache_retention"})
    HINTS |= {"access_programs", "image", "safety_identifier", "service_tier", "storage_routing", "stream_options"}
    EXTRAS = ("context_management",)
    UNSUPPORTED: ClassVar = {
        "background": [False],
        "background_options": [],
        "conversation": [],
        "moderation": [],
        "prompt": [],
        "top_logprobs": [0],
    }

    def __init__(self, tokenizer: Tokenizer, store: Store) -> None:
        super().__init__(tokenizer)
        self._store = store
        self._tools: dict[str, _Tool] = {}  # by the names that the model sees
        self._numbers = itertools.count()

    def as_chat(self, given: Json) -> Json:
        self._given = given
        self._options = options = _Options.read(given)
        if "message.output_text.logprobs" in options.include:
            raise ApiError(400, "only chat completions have logprobs here", "include", "unsupported_parameter")
        if options.text.verbosity != "medium":
            self.leave_out("verbosity")
        earlier = self._store.recall(options.previous_response_id) if options.previous_response_id else []
        self._chat = earlier + _joined([message for message in options.input if "role" in message])
        instructions = [{"role": "system", "content": options.instructions}] if options.instructions else []
        added = [tool for item in options.input for tool in item.get("tools", ())]
        tools = list(self._functions(options.tools + added))
        return {
            **options.model_dump(include={"parallel_tool_calls", "prompt_cache_key", "tool_choice", "user"}),
            **self.reasoning(None, options.reasoning.effort, tools),
            "messages": instructions + self._chat,
            "tools": tools,
            "response_format": options.text.format,
            "max_tokens": options.max_output_tokens,
        }

    def _functions(self, tools: list[Any], namespace: str = "") -> Iterator[Json]:
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(name), "tools": list(members)} if not namespace:
                    yield from self._functions(members, name)
                case {"type": "function" | "custom" as kind, "name": str(name)}:
                    names = {"name": name} | ({"namespace": namespace} if namespace else {})
                    flat = _flat_name(names)
                    self._tools[flat] = _Tool(kind == "custom", names)
                    if kind == "custom":
                        yield function_tool(flat, _with_grammar(tool), _ONE_STRING, False)
                    else:
                        yield function_tool(flat, tool.get("description"), tool.get("parameters"), tool.get("strict"))
                case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                    self.leave_out(kind)
                case _:
                    raise ApiError(400, f"tools: {unsupported('a tool', tool)}", "tools")

    def whole(self) -> str:
        self.parts.fill(self.requests[0].reply)
        return json.dumps(self._finished())

    def opening(self) -> str:
        return self.event("response.created", response=self._response() | self._settings()) + self.keep_alive()

    def keep_alive(self) -> str:
        """Codex does not count a comment as a sign of life."""
        return self.event("response.in_progress", response=self._response())

    def closing(self) -> str:
        response = self._finished()
        return self.event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> str:
        """Codex reads the failed response. OpenAI's client raises at an event with an `error`."""
        cause = error.body()["error"]
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        failed = self._response() | {"status": "failed", "error": {"code": code, "message": str(error)}}
        details = {"code": code, "message": str(error), "param": error.param, "error": cause}
        return self.event("response.failed", response=failed) + self.event("error", **details)

    def event(self, kind: str, **fields: Any) -> str:
        return super().event(kind, sequence_number=next(self._numbers), **fields)

    def events(self, change: Change) -> Iterator[str]:
        step, part, _ = change
        place = {"output_index": part.index, "item_id": self._item_id(part)}
        if step == "open":
            empty: Json = {} if part.kind == "call" else {"content": []}
            item = self._item(part) | empty | {"status": "in_progress"}
            yield self.event("response.output_item.added", output_index=part.index, item=item)
        inner_events = self._call_events if part.kind == "call" else self._text_events
        yield from inner_events(change, place)
        if step == "close":
            yield self.event("response.output_item.done", output_index=part.index, item=self._item(part))

    def _text_events(self, change: Change, place: Json) -> Iterator[str]:
        step, part, text = change
        place = place | {"content_index": 0}
        unscored: Json = {"logprobs": []} if part.kind == "answer" else {}
        if step == "open":
            yield self.event("response.content_part.added", **place, part=_content(part))
        elif step == "add":
            yield self.event(f"{_TEXT_EVENTS[part.kind]}.delta", **place, **unscored, delta=text)
        else:
            yield self.event(f"{_TEXT_EVENTS[part.kind]}.done", **place, **unscored, text=part.text)
            yield self.event("response.content_part.done", **place, part=_content(part))

    def _call_events(self, change: Change, place: Json) -> Iterator[str]:
        step, part, text = change
        if self._tool(part).is_custom:
            if step == "close":
                yield self.event("response.custom_tool_call_input.delta", **place, delta=_free_text(part))
                yield self.event("response.custom_tool_call_input.done", **place, input=_free_text(part))
        elif step == "add":
            yield self.event("response.function_call_arguments.delta", **place, delta=text)
        elif step == "close":
            yield self.event("response.function_call_arguments.done", **place, name=part.name, arguments=part.text)

    def _tool(self, call: Part) -> _Tool:
        """A model may call a tool that does not exist."""
        return self._tools.get(call.name) or _Tool(False, {"name": call.name})

    def _item_id(self, part: Part) -> str:
        prefix = {"reasoning": "rs", "answer": "msg", "call": "ctc" if self._tool(part).is_custom else "fc"}[part.kind]
        return f"{prefix}_{part.id}"

    def _item(self, part: Part) -> Json:
        item = {"id": self._item_id(part), "status": "incomplete" if part.is_unfinished_call else "completed"}
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_content(part)]}
        if part.kind == "answer":
            return item | {"type": "message", "role": "assistant", "content": [_content(part)]}
        tool = self._tool(part)
        call = item | tool.names | {"call_id": f"call_{part.id}"}
        if tool.is_custom:
            return call | {"type": "custom_tool_call", "input": _free_text(part)}
        return call | {"type": "function_call", "arguments": part.text}

    def _response(self) -> Json:
        """As it begins, and without what may be long."""
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "parallel_tool_calls": self._options.parallel_tool_calls,
            "tool_choice": "auto",
            "tools": [],
        }

    def _settings(self) -> Json:
        """A response repeats those of its request."""
        repeated = {"instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning", "text"}
        repeated |= {"store", "tool_choice", "tools", "truncation"}
        settings = self.requests[0].settings
        given = {key: self._given[key] for key in repeated & self._given.keys()}
        return given | {"temperature": settings.temperature, "top_p": settings.top_p}

    def _finished(self) -> Json:
        """It is stored before the client hears of it."""
        (request,) = self.requests
        assert request.reader is not None
        output = [self._item(part) for part in self.parts.all]
        if self._options.store:
            self._store.keep(f"resp_{self.id}", self._chat + _joined([_message(item) for item in output]))
        prompt, cached, new = self.token_counts()
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": new,
            "output_tokens_details": {"reasoning_tokens": request.reader.reasoning_tokens},
            "total_tokens": prompt + new,
        }
        response = self._response() | self._settings() | {"status": "completed", "output": output, "usage": usage}
        if request.finish != "stop":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response


def _with_grammar(tool: Json) -> str:
    """A custom tool's description. Its grammar is shown to the model, and not enforced."""
    description = str(tool.get("description") or "")
    match tool.get("format"):
        case {"syntax": str(syntax), "definition": str(definition)}:
            return f"{description}\n\nThe input must match this {syntax} grammar:\n{definition}".lstrip()
    return description


def _free_text(call: Part) -> str:
    """The input of a custom tool, whatever the model has called its one argument."""
    match list((call.arguments or {}).values()):
        case [str(text)]:
            return text
    return "" if call.is_unfinished_call else call.text


def _content(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
