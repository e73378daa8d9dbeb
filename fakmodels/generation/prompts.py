"""From what a caller gives, whether ids, a text or a chat, to a checked request."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from ..decoder import Decoder
from ..text import ReplyReader, Tokenizer
from ..text.messages import Messages, Tools, normalize_messages, normalize_tools
from .constraint import Constraint, Schema
from .request import Request
from .settings import SettingsOptions, refuse_unknown_options, settings_for

_MOST_CHARACTERS_PER_TOKEN = 64  # text longer than this times the context is refused without being tokenised
# "auto", "none", "required" or a tool: by its name, or as {"type": "function", "function": {"name": ...}}
ToolChoice = str | Mapping[str, Any]


class RequestOptions(SettingsOptions, total=False):
    constraint: Constraint | None
    tag: Any  # comes back as `request.tag`


class TextOptions(RequestOptions, total=False):
    stop: str | Sequence[str] | None  # the answer ends before the first of these
    schema: Schema | None  # the answer is JSON that fits it


class _TemplateOptions(TypedDict, total=False):
    thinking: bool | None
    reasoning_effort: str | None
    variables: Mapping[str, Any] | None  # more variables for the template
    continue_final_message: bool  # the last message is the start of the assistant's reply
    parse_special_tokens: bool


class ChatOptions(TextOptions, _TemplateOptions, total=False):
    tool_choice: ToolChoice | None
    parallel_tool_calls: bool  # whether a constrained reply may make several


class RequestMaker:
    """Tokenises and checks. It changes nothing, so any thread may call it."""

    def __init__(self, model: Decoder, tokenizer: Tokenizer | None, context: int) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.context = context  # the most tokens of a prompt and its answer

    def request(self, prompt: Sequence[int], **options: Unpack[RequestOptions]) -> Request:
        """For the ids that follow these."""
        refuse_unknown_options(options, RequestOptions.__optional_keys__)
        return Request(
            self._checked(prompt),
            settings_for(self.model, options),
            self.context,
            tokenizer=self.tokenizer,
            constraint=options.get("constraint"),
            tag=options.get("tag"),
        )

    def reply_request(self, prompt: Sequence[int], tools: Tools | None, **options: Unpack[TextOptions]) -> Request:
        """For the reply to a chat that is encoded already."""
        refuse_unknown_options(options, TextOptions.__optional_keys__)
        return self._read_as_text(prompt, options, tools=tools, raw=not self._required_tokenizer().has_chat_template)

    def text_request(self, prompt: str | Sequence[int], **options: Unpack[TextOptions]) -> Request:
        """For the text that follows a plain text, or its ids."""
        refuse_unknown_options(options, TextOptions.__optional_keys__)
        if isinstance(prompt, str):
            self._check_characters(prompt)
            prompt = self._required_tokenizer().encode(prompt)
        return self._read_as_text(prompt, options, raw=True)

    def chat_request(self, messages: Messages, tools: Tools | None = None, **options: Unpack[ChatOptions]) -> Request:
        """For the assistant's next reply."""
        refuse_unknown_options(options, ChatOptions.__optional_keys__)
        given: Mapping[str, Any] = options
        choice = given.get("tool_choice") or "auto"
        if choice == "none":
            tools = None
        required = None if choice in ("auto", "none") else _chosen_tools(tools, choice)
        template_options = {key: given[key] for key in _TemplateOptions.__optional_keys__ if given.get(key) is not None}
        self._check_characters(messages)
        prompt = self._required_tokenizer().encode_chat(messages, tools=tools, **template_options)
        begun = ""
        if given.get("continue_final_message"):
            if required or given.get("schema") is not None:
                raise ValueError("continue_final_message cannot go with a schema or a required tool call")
            begun = normalize_messages(messages)[-1]["content"]
        return self._read_as_text(prompt, options, tools=tools, required=required, begun=begun)

    def _read_as_text(
        self,
        prompt: Sequence[int],
        options: Mapping[str, Any],
        *,
        raw: bool = False,
        tools: Tools | None = None,
        required: Tools | None = None,
        begun: str = "",
    ) -> Request:
        tokenizer = self._required_tokenizer()
        ids = self._checked(prompt)
        settings = settings_for(self.model, options, tokenizer.end_of_turn_ids)
        reader = ReplyReader(tokenizer, ids, stop=options.get("stop"), raw=raw, tools=tools or None, begun=begun)
        constraint = options.get("constraint")
        schema = options.get("schema")
        parallel = options.get("parallel_tool_calls", True)
        if constraint is not None and (required or schema is not None):
            raise ValueError("constraint cannot go with a schema or a required tool call")
        if required:
            constraint = Constraint.for_call(tokenizer, required, ids, settings.stop_ids, parallel=parallel)
        elif schema is not None:
            constraint = Constraint.for_schema(
                tokenizer, schema, ids, settings.stop_ids, raw=raw, tools=tools, parallel=parallel
            )
        elif constraint is None and tools and _any_is_strict(tools) and not begun:
            constraint = Constraint.for_call(
                tokenizer, tools, ids, settings.stop_ids, parallel=parallel, required=False
            )
        tag = options.get("tag")
        return Request(ids, settings, self.context, tokenizer=tokenizer, reader=reader, constraint=constraint, tag=tag)

    def _required_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError("text needs a tokenizer: make the engine as Engine(model, tokenizer)")
        return self.tokenizer

    def _check_characters(self, prompt: str | Messages) -> None:
        size = len(str(prompt))
        if size > 4096 + _MOST_CHARACTERS_PER_TOKEN * self.context:
            raise ValueError(f"the prompt has {size:,} characters, past the context of {self.context:,} tokens")

    def _checked(self, prompt: Any) -> list[int]:
        spec = self.model.spec
        try:
            ids = [operator.index(token) for token in (prompt.tolist() if hasattr(prompt, "tolist") else prompt)]
        except TypeError:
            raise TypeError("prompts must be lists of token ids, in a list; `chat` and `complete` take text") from None
        if not ids:
            raise ValueError("the prompt is empty")
        if len(ids) > spec.context:
            raise ValueError(f"the prompt has {len(ids):,} tokens, past the model's context of {spec.context:,}")
        if len(ids) > self.context:
            raise ValueError(
                f"the prompt has {len(ids):,} tokens, past the context of {self.context:,} that fits the cache"
            )
        for token in (min(ids), max(ids)):
            if not 0 <= token < spec.vocab_size:
                raise IndexError(f"token id {token} is outside the model's vocabulary of {spec.vocab_size:,}")
        return ids


def _any_is_strict(tools: Tools) -> bool:
    """OpenAI's `strict` asks that any call fit its schema."""
    return any(tool["function"].get("strict") for tool in normalize_tools(tools) or [])


def _chosen_tools(tools: Tools | None, choice: ToolChoice) -> Tools:
    name = _tool_name(choice)
    offered = normalize_tools(tools) or []
    chosen = [tool for tool in offered if choice == "required" or tool["function"]["name"] == name]
    if not chosen:
        names = ", ".join(tool["function"]["name"] for tool in offered) or "none were given"
        raise ValueError(f"tool_choice is {name!r:.60}, but there is no such tool: {names}")
    return chosen


def _tool_name(choice: ToolChoice) -> object:
    match choice:
        case {"function": {"name": name}}:
            return name
    return choice
