"""From what a caller gives, whether ids, a text or a chat, to a checked request."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack

from ..decoder import Decoder
from ..text import ReplyReader, Tokenizer
from ..text.messages import Messages, Tools, normalize_messages, normalize_tools
from .constraint import Constraint
from .grammar import PROSE
from .request import Adapter, Request
from .schemas import Schema, json_rule, regex_rule
from .settings import SettingsOptions, refuse_unknown_options, settings_for

# Tokenising takes some 300 bytes of memory for each character, so a text that cannot fit is refused before that.
_MOST_CHARACTERS_PER_TOKEN = 16
_USUAL_BYTES_PER_TOKEN = 4
_MOST_DROPPED = 4  # a chat may be this many times as long as its prompt, as templates drop earlier reasoning
_PIECE = 2**16  # characters. A text that may not fit is first counted in such pieces.
# "auto", "none", "required", a tool's name, or one of OpenAI's objects of the types "function" and "allowed_tools"
ToolChoice = str | Mapping[str, Any]


class RequestOptions(SettingsOptions, total=False):
    adapter: str | None  # the name of one of the engine's; by default the base answers
    tag: Any  # comes back as `request.tag`


class TextOptions(RequestOptions, total=False):
    stop: str | Sequence[str] | None  # the answer ends before the first of these
    schema: Schema | None  # the answer is JSON that fits it
    strict: bool  # False leaves out the schema's keywords that cannot be enforced, where True refuses them
    regex: str | None  # the whole answer matches it


class _TemplateOptions(TypedDict, total=False):
    thinking: bool | None
    reasoning_effort: str | None
    variables: Mapping[str, Any] | None  # more variables for the template
    add_generation_prompt: bool  # False leaves out the header of the assistant's turn
    continue_final_message: bool  # the last message is the start of the assistant's reply
    parse_special_tokens: bool | None


class ChatOptions(TextOptions, _TemplateOptions, total=False):
    tool_choice: ToolChoice | None
    parallel_tool_calls: bool  # whether a constrained reply may make several
    preview_calls: bool  # a call's name and arguments also come in pieces, as they are written


class RequestMaker:
    """Tokenises and checks. It changes nothing, so any thread may call it."""

    def __init__(
        self, model: Decoder, tokenizer: Tokenizer | None, context: int, adapters: Mapping[str, Adapter]
    ) -> None:
        self.model = model
        self.adapters = adapters
        self.tokenizer = tokenizer
        self.context = context  # the most tokens of a prompt and its answer

    def request(self, prompt: Sequence[int], **options: Unpack[RequestOptions]) -> Request:
        """For the ids that follow these."""
        refuse_unknown_options(options, RequestOptions.__optional_keys__)
        ids = self.checked_ids(prompt)
        settings = settings_for(self.model, options)
        adapter = self._adapter(options)
        return Request(ids, settings, self.context, tokenizer=self.tokenizer, adapter=adapter, tag=options.get("tag"))

    def reply_request(self, prompt: Sequence[int], tools: Tools | None, **options: Unpack[TextOptions]) -> Request:
        """For the reply to a chat that is encoded already."""
        refuse_unknown_options(options, TextOptions.__optional_keys__)
        raw = not self._required_tokenizer().has_chat_template
        return self._samples(1, prompt, options, tools=tools, raw=raw)[0]

    def text_request(self, prompt: str | Sequence[int], **options: Unpack[TextOptions]) -> Request:
        """For the text that follows a plain text, or its ids."""
        return self.text_requests(1, prompt, **options)[0]

    def chat_request(self, messages: Messages, tools: Tools | None = None, **options: Unpack[ChatOptions]) -> Request:
        """For the assistant's next reply."""
        return self.chat_requests(1, messages, tools, **options)[0]

    def text_requests(self, count: int, prompt: str | Sequence[int], **options: Unpack[TextOptions]) -> list[Request]:
        """`count` samples of one text, which is prepared once. Sample i has the seed plus i."""
        refuse_unknown_options(options, TextOptions.__optional_keys__)
        if isinstance(prompt, str):
            self.check_text(prompt)
            prompt = self._required_tokenizer().encode(prompt)
        return self._samples(count, prompt, options, raw=True)

    def chat_requests(
        self, count: int, messages: Messages, tools: Tools | None = None, **options: Unpack[ChatOptions]
    ) -> list[Request]:
        """`count` samples of one chat, which is prepared once. Sample i has the seed plus i."""
        refuse_unknown_options(options, ChatOptions.__optional_keys__)
        prompt = self.chat_prompt(messages, tools, options)
        tools = _offered(tools, options)
        begun = normalize_messages(messages)[-1]["content"] if options.get("continue_final_message") else ""
        return self._samples(count, prompt, options, tools=tools, begun=begun)

    def chat_prompt(self, messages: Messages, tools: Tools | None, options: Mapping[str, Any]) -> list[int]:
        """The ids that a request with these `ChatOptions` would follow."""
        tokenizer = self._required_tokenizer()
        tools = _offered(tools, options)
        template = {key: options[key] for key in _TemplateOptions.__optional_keys__ if options.get(key) is not None}
        # A fine-tune is prompted as it was in training, unless the caller says how.
        usage = (self._adapter(options) or self).model.origin.usage
        if not {"thinking", "reasoning_effort", "enable_thinking"} & {*template, *template.get("variables", ())}:
            template["thinking"] = usage.thinking
        parses = template.pop("parse_special_tokens", bool(usage.parse_special_tokens))

        self._check_characters(len(str((messages, tools, template))), _MOST_DROPPED * _MOST_CHARACTERS_PER_TOKEN)
        if usage.system and all(message["role"] != "system" for message in normalize_messages(messages)):
            messages = [{"role": "system", "content": usage.system}, *messages]
        return tokenizer.encode_chat(
            messages, tools=tools, parse_special_tokens=parses, check=self.check_text, **template
        )

    def _samples(
        self,
        count: int,
        prompt: Sequence[int],
        options: Mapping[str, Any],
        *,
        raw: bool = False,
        tools: Tools | None = None,
        begun: str = "",
    ) -> list[Request]:
        """Requests whose answers are read as text."""
        tokenizer = self._required_tokenizer()
        ids = self.checked_ids(prompt)
        settings = settings_for(self.model, options, tokenizer.end_of_turn_ids)
        constraint = None
        answer, callable_tools = _reply_form(options, tools)
        holds_calls = callable_tools != normalize_tools(tools) or _any_is_strict(callable_tools)
        if answer != PROSE or (holds_calls and not begun):
            for option in ("continue_final_message", "min_tokens"):
                if options.get(option):
                    raise ValueError(f"{option} cannot go with a schema, a strict tool or a required tool call")
            parallel = options.get("parallel_tool_calls", True)
            constraint = Constraint.for_reply(
                tokenizer, answer, ids, settings.stop_ids, raw=raw, tools=callable_tools, parallel=parallel
            )
        reading = {"stop": options.get("stop"), "preview_calls": options.get("preview_calls", False)}
        return [
            Request(
                ids,
                replace(settings, seed=settings.seed + index) if index else settings,
                self.context,
                tokenizer=tokenizer,
                reader=ReplyReader(tokenizer, ids, raw=raw, tools=tools or None, begun=begun, **reading),
                constraint=constraint,
                adapter=self._adapter(options),
                tag=options.get("tag"),
            )
            for index in range(count)
        ]

    def _adapter(self, options: Mapping[str, Any]) -> Adapter | None:
        name = options.get("adapter")
        if name is not None and not (isinstance(name, str) and name in self.adapters):
            known = ", ".join(self.adapters) or "it was made with no `adapters`"
            raise ValueError(f"adapter {name!r:.100} is not one of the engine's: {known:.300}")
        return None if name is None else self.adapters[name]

    def _required_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError("text needs a tokenizer: make the engine as Engine(model, tokenizer)")
        return self.tokenizer

    def _check_characters(self, size: int, most_per_token: int) -> None:
        if size > _PIECE + most_per_token * self.context:
            raise ValueError(f"the prompt has {size:,} characters, past the context of {self.context:,} tokens")

    def check_text(self, text: str) -> None:
        """Refuse a text that is far too long, in little memory. `checked_ids` has the exact count."""
        self._check_characters(len(text), _MOST_CHARACTERS_PER_TOKEN)
        if len(text.encode(errors="replace")) <= _USUAL_BYTES_PER_TOKEN * self.context:
            return
        tokens = 0
        for end in range(_PIECE, len(text), _PIECE):
            piece = self._required_tokenizer().encode(text[end - _PIECE : end], add_special_tokens=False)
            tokens += len(piece) - 64  # a cut through a word adds a few
            if tokens > self.context:
                raise ValueError(f"the prompt has over {tokens:,} tokens, past the context of {self.context:,}")

    def checked_ids(self, prompt: Any) -> list[int]:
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


def _offered(tools: Tools | None, options: Mapping[str, Any]) -> Tools | None:
    return None if options.get("tool_choice") == "none" else tools


def _any_is_strict(tools: Tools | None) -> bool:
    """OpenAI's `strict` asks that any call fit its schema."""
    return any(tool["function"].get("strict") for tool in tools or [])


def _reply_form(options: Mapping[str, Any], tools: Tools | None) -> tuple[str | None, Tools | None]:
    """The rule for the answer, which is None if a call must come in its place; and the tools that may be called."""
    offered = normalize_tools(tools)
    match options.get("tool_choice") or "auto":
        case "auto" | "none":
            return _answer_rule(options), offered
        case "required":
            if not offered:
                raise ValueError("tool_choice is 'required', but no tools were given")
            return None, offered
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}}:
            return (_answer_rule(options) if mode == "auto" else None), _chosen_tools(offered, allowed)
        case one:
            return None, _chosen_tools(offered, [one])


def _answer_rule(options: Mapping[str, Any]) -> str:
    schema, regex = options.get("schema"), options.get("regex")
    if schema is not None and regex is not None:
        raise ValueError("regex cannot go with a schema")
    if schema is not None:
        return json_rule(schema, options.get("strict", True))
    return PROSE if regex is None else regex_rule(regex)


def _chosen_tools(offered: Tools | None, choices: Sequence[Any]) -> Tools:
    by_name = {tool["function"]["name"]: tool for tool in offered or []}
    names = [_tool_name(choice) for choice in choices]
    for name in names:
        if not isinstance(name, str) or name not in by_name:
            known = ", ".join(by_name) or "none were given"
            raise ValueError(f"tool_choice is {name!r:.60}, but there is no such tool: {known:.300}")
    return [by_name[name] for name in dict.fromkeys(names)]


def _tool_name(choice: Any) -> Any:
    match choice:
        case {"function": {"name": name}} | {"name": name}:
            return name
    return choice
