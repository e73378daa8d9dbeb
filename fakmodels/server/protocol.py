"""The forms to which every API brings its requests, and what each asks of the engine.

They are those of OpenAI's chat completions and completions, which have the most options.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import AfterValidator, BeforeValidator, Field

from ..generation import Engine, Request
from ..text.messages import normalize_messages, normalize_tools
from ..utils.validation import refuse_unknown
from .errors import ApiError
from .spellings import Json, regex_of, respelt, with_one_thinking_switch

MAX_CHOICES = 64  # `n` times the number of prompts
MAX_CONTAINERS = 500_000  # objects and lists in a body. Parsed, each takes up to a hundred times its bytes.
MAX_KEYS = 256  # of an object of options
MAX_LOGPROBS = 2**22  # in one response, alternatives included
MAX_MESSAGES = 4096
MAX_STOPS = 32
MAX_TOKEN_IDS = 4096  # in `logit_bias` or `stop_token_ids`
MAX_TOOLS = 512
MAX_TOP_LOGPROBS = 20

_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
# How the refusals of templates and grammars speak of a field, where they do not begin with its name.
_SPOKEN_OF_AS = {
    "tools": "^the schema of the tool|no place for tools",
    "response_format": "^(the|a) schema",
    "structured_outputs": "^(the|a) schema",
    "ignore_eos": "stop token",
    "reasoning_effort": "reasoning effort|thinking",
    "thinking": "thinking",
    "chat_template_kwargs": "template variable|has no variable",
    "continue_final_message": "be continued",
}

Count = Annotated[int, Field(ge=0)]


class Strict(pydantic.BaseModel, strict=True, extra="forbid", allow_inf_nan=False):
    @classmethod
    def read(cls, given: Json, context: Any = None) -> Self:
        for key in given:
            try:
                refuse_unknown([key[:100]], cls.model_fields)
            except ValueError as error:
                raise ApiError(400, str(error), key[:100], "unknown_parameter") from None
        try:
            return cls.model_validate(given, context=context)
        except pydantic.ValidationError as error:
            raise _refusal(error.errors()[0]) from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in at_most(MAX_KEYS, given).items() if value is not None}


def at_most(limit: int, given: Any) -> Any:
    """pydantic would first check every entry, and keep an error for each."""
    if isinstance(given, dict | list) and len(given) > limit:
        raise ValueError(f"{len(given):,} entries are past the limit of {limit:,}")
    return given


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Strict):
    name: str = ""
    description: str = ""
    definition: Json = Field({"type": "object"}, alias="schema")
    strict: bool = False


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    definition: Json | None = Field(default=None, alias="schema")  # where llama.cpp has it

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Self:
        schemas = (self.json_schema is not None) + (self.definition is not None)
        if schemas not in {"text": [0], "json_object": [0, 1], "json_schema": [1]}[self.type]:
            raise ValueError('a schema is given as {"type": "json_schema", "json_schema": {"schema": ...}}')
        return self

    def options(self) -> Json:
        if self.json_schema:
            return {"schema": self.json_schema.definition, "strict": self.json_schema.strict}
        return {} if self.type == "text" else {"schema": self.definition or {"type": "object"}, "strict": False}


def _loaded(schema: Any) -> Any:
    return pydantic_core.from_json(schema) if isinstance(schema, str) else schema


class StructuredOutputs(Strict):
    """vLLM's forms for an answer."""

    definition: Annotated[Json | None, BeforeValidator(_loaded)] = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, max_length=2**16)] | None = None

    @pydantic.model_validator(mode="after")
    def _is_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give one of json, json_object, regex and choice")
        return self

    def options(self) -> Json:
        if self.definition is not None or self.json_object:
            return {"schema": {"type": "object"} if self.json_object else self.definition}
        return {"regex": regex_of(self.choice) if self.choice else self.regex}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _biases(given: Any) -> Any:
    """llama.cpp also takes a list of pairs, and false for a token that is never to come."""
    at_most(MAX_TOKEN_IDS, given)
    if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        given = {str(token): bias for token, bias in given}
    if isinstance(given, dict):
        return {token: -100 if bias is False else bias for token, bias in given.items()}
    return given


class Body(Strict):
    """What both endpoints take. A setting that is left out is the model's own default."""

    PROMPT_FIELD: ClassVar[str]

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Count | None = None
    min_tokens: Count = 0
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Count | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[
        dict[Annotated[int, Field(ge=0, strict=False)], Annotated[float, Field(ge=-100, le=100)]],
        BeforeValidator(_biases),
    ] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=MAX_STOPS), BeforeValidator(_listed)
    ] = []
    stop_token_ids: Annotated[list[Count], Field(max_length=MAX_TOKEN_IDS)] = []
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None

    _names: Mapping[str, str] = {}

    def model_post_init(self, names: Mapping[str, str] | None) -> None:
        self._names = names or {}

    @classmethod
    def read(cls, given: Json, names: Mapping[str, str] | None = None) -> Self:
        """Errors, now or later, call the fields by these `names`."""
        try:
            return super().read(cls._respelt(given), names)
        except ApiError as error:
            raise error.renamed(names or {}) from None

    @classmethod
    def _respelt(cls, given: Json) -> Json:
        return respelt(given)

    @property
    def choices(self) -> int:
        return self.n

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens come with each token's log-probability; None if that is not asked for."""
        raise NotImplementedError

    @property
    def scores_prompts(self) -> bool:
        return False

    def requests(self, engine: Engine) -> list[Request]:
        """One for each choice, in order. This tokenises and compiles schemas, so it may take a while."""
        try:
            return self._requests(engine, self._options(engine))
        except (ValueError, TypeError, IndexError) as error:
            raise self.blame(error) from None

    def blame(self, error: Exception) -> ApiError:
        """The engine's refusal, with the field that it is about."""
        message = str(error)
        if re.match(r"the prompt has .* context", message):
            return ApiError(400, message, self.PROMPT_FIELD, "context_length_exceeded").renamed(self._names)
        given = self.model_fields_set
        named = [field for field, words in _SPOKEN_OF_AS.items() if field in given and re.search(words, message)]
        named += [field for field in given if message.startswith(f"{field} ")]
        return ApiError(400, message, named[0] if named else self.PROMPT_FIELD).renamed(self._names)

    def _requests(self, engine: Engine, options: Json) -> list[Request]:
        raise NotImplementedError

    def _options(self, engine: Engine) -> Json:
        """As the engine takes them."""
        if self.structured_outputs and self.response_format.type != "text":
            raise ValueError("response_format cannot go with another form for the answer")
        return {
            **self.model_dump(include={*_SAMPLING, "logit_bias", "min_tokens", "seed", "stop"}),
            **(self.structured_outputs or self.response_format).options(),
            "max_new_tokens": self._most_tokens(engine.context),
            "stop_ids": self._stop_ids(engine),
            "logprobs": self.alternatives,
            "cache_salt": self._salt(),
            "adapter": self._adapter(engine),
        }

    def _adapter(self, engine: Engine) -> str | None:
        """Any other model has been refused, but for the base."""
        return self.model if self.model in engine.adapters else None

    def _most_tokens(self, context: int) -> int | None:
        if self.alternatives is None:
            return self.max_tokens
        most = MAX_LOGPROBS // (self.choices * (1 + self.alternatives))
        if self.max_tokens is not None and min(self.max_tokens, context) > most:
            raise ValueError(f"max_tokens may be {most:,} here, as a response holds {MAX_LOGPROBS:,} logprobs at most")
        return most if self.max_tokens is None else self.max_tokens

    def _stop_ids(self, engine: Engine) -> set[int]:
        assert engine.tokenizer is not None
        usual = () if self.ignore_eos else (*engine.model.origin.stop_ids, *engine.tokenizer.end_of_turn_ids)
        if any(token >= engine.model.spec.vocab_size for token in self.stop_token_ids):
            raise ValueError(f"stop_token_ids has an id outside the vocabulary of {engine.model.spec.vocab_size:,}")
        return {*usual, *self.stop_token_ids}

    def _salt(self) -> str | None:
        """Requests share cached prefixes only if all three are the same."""
        names = [self.user, self.prompt_cache_key, self.cache_salt]
        return None if names == [None] * 3 else hashlib.sha256(json.dumps(names).encode()).hexdigest()


def _checked_message(message: dict[str, Any]) -> dict[str, Any]:
    for key in ("audio", "function_call"):
        if message.get(key) is not None:
            raise ValueError(f"{key} is not supported")
    normalize_messages([message])
    return message


def _checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type", "function") != "function":
        raise ValueError("only tools of the type function are supported")
    normalize_tools([tool])
    return tool


def _checked_tool_choice(choice: Any) -> Any:
    match choice:
        case "auto" | "none" | "required" | {"type": "function" | "allowed_tools"}:
            return choice
        case "any":  # Mistral's word
            return "required"
    raise ValueError('expected "auto", "none", "required" or {"type": "function", "function": {"name": ...}}')


class ChatBody(Body):
    PROMPT_FIELD = "messages"

    messages: Annotated[
        list[Annotated[Json, AfterValidator(_checked_message)]], Field(min_length=1, max_length=MAX_MESSAGES)
    ]
    tools: Annotated[list[Annotated[Json, AfterValidator(_checked_tool)]], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[Any, AfterValidator(_checked_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    thinking: bool | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False  # the template writes them
    skip_special_tokens: Literal[True] = True

    @classmethod
    def _respelt(cls, given: Json) -> Json:
        return with_one_thinking_switch(respelt(given))

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def takes_several_calls(self) -> bool:
        names_one_tool = isinstance(self.tool_choice, dict) and self.tool_choice["type"] == "function"
        return self.parallel_tool_calls and not names_one_tool

    def prompt_tokens(self, engine: Engine) -> int:
        try:
            options = self._chat_options() | {"adapter": self._adapter(engine)}
            return len(engine.chat_prompt(self.messages, self.tools or None, options))
        except ValueError as error:
            raise self.blame(error) from None

    def _requests(self, engine: Engine, options: Json) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return engine.chat_requests(self.n, self.messages, self.tools or None, **options, **self._chat_options())

    def _chat_options(self) -> Json:
        return {
            **self.model_dump(
                include={"add_generation_prompt", "continue_final_message", "reasoning_effort", "thinking"}
            ),
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.takes_several_calls,
            "preview_calls": self.stream,
            "variables": self.chat_template_kwargs,
            "parse_special_tokens": False,  # however the model was trained, a client's text opens no turn
        }


def prompts_in(given: Any) -> list[Any]:
    """A prompt is a text or a list of token ids. One, or a list of them, may be given."""

    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and {type(item) for item in value} == {int})

    if is_prompt(given):
        return [given]
    if isinstance(given, list) and given and all(map(is_prompt, given)):
        return given
    raise ValueError("expected a text, a list of token ids, or a list of either")


class CompletionBody(Body):
    PROMPT_FIELD = "prompt"

    prompt: Annotated[list[Any], BeforeValidator(prompts_in)]
    max_tokens: Count | None = 16  # OpenAI's default
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    echo: bool = False
    add_special_tokens: Literal[True] = True
    skip_special_tokens: Literal[False] = False

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def scores_prompts(self) -> bool:
        return self.echo and self.logprobs is not None

    def _requests(self, engine: Engine, options: Json) -> list[Request]:
        requests: list[Request] = []
        for prompt in self.prompt:
            seed: Json = {} if self.seed is None else {"seed": self.seed + len(requests)}
            requests += engine.text_requests(self.n, prompt, **(options | seed))
        echoed = sum(len(request.prompt) for request in requests) if self.echo else 0
        if echoed * (1 + (self.logprobs or 0)) > MAX_LOGPROBS:
            raise ValueError(f"echo is past the limit of {MAX_LOGPROBS:,} tokens, alternatives included")
        return requests


def json_object(content: bytes) -> Json:
    if content.count(b"[") + content.count(b"{") > MAX_CONTAINERS:
        raise ApiError(400, f"the body has more than {MAX_CONTAINERS:,} opening brackets")
    try:
        given = pydantic_core.from_json(content.decode("utf-8-sig"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict) or len(given) > MAX_KEYS:
        raise ApiError(400, f"the body must be a JSON object, with {MAX_KEYS} keys at most")
    return given


def _refusal(error: Mapping[str, Any]) -> ApiError:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"] if step != "[key]")
    field = "".join(steps).removeprefix(".")[:100]
    rule = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return ApiError(400, f"{field}: {rule}", field)
