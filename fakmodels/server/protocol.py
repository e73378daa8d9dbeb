"""The bodies of OpenAI's requests, and what each asks of the engine."""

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

MAX_CHOICES = 64  # `n` times the number of prompts
MAX_STOPS = 16
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20

# Options that are not implemented, each with the values that ask for nothing. So does null, in any field.
_NEUTRAL: dict[str, list[Any]] = {
    "audio": [],
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "moderation": [],
    "prediction": [],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "verbosity": ["medium"],
    "web_search_options": [],
}
# These label a request for OpenAI's records or routing, and have no bearing on the answer.
_LABELS = (
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "user",
)
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
# How the refusals of templates and grammars speak of a field, where they do not begin with its name.
_SPOKEN_OF_AS = {
    "response_format": "^(the|a) schema",
    "tools": "^(the|a) schema|no place for tools",
    "reasoning_effort": "reasoning effort|thinking",
    "chat_template_kwargs": "template variable|has no variable",
    "continue_final_message": "be continued",
}


class _Strict(pydantic.BaseModel, strict=True, extra="forbid", allow_inf_nan=False):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(_Strict):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # a schema is always kept to


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _is_wrapped(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("schema") is not None:
            raise ValueError('a schema goes one level down: {"type": "json_schema", "json_schema": {"schema": ...}}')
        return given

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema goes with the type "json_schema": give both or neither')
        return self

    def as_schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Body(_Strict):
    """What both endpoints take. A setting that is left out is the model's own default."""

    PROMPT_FIELD: ClassVar[str]

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[Annotated[int, Field(ge=0, strict=False)], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=MAX_STOPS), BeforeValidator(_listed)
    ] = []
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            given = pydantic_core.from_json(content.decode("utf-8-sig"), allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object")
        wanted = {key: value for key, value in given.items() if not _asks_nothing(key, value)}
        for key in wanted:
            cls._check_known(key)
        try:
            return cls.model_validate(wanted)
        except pydantic.ValidationError as error:
            raise _refusal(error.errors()[0]) from None

    @classmethod
    def _check_known(cls, key: str) -> None:
        if key in _NEUTRAL:
            raise ApiError(400, f"{key} is not supported", key, "unsupported_parameter")
        try:
            refuse_unknown([key[:100]], cls.model_fields)
        except ValueError as error:
            raise ApiError(400, str(error), key[:100], "unknown_parameter") from None

    @property
    def choices(self) -> int:
        return self.n

    def requests(self, engine: Engine) -> list[Request]:
        """One for each choice, in order. This tokenises and compiles schemas, so it may take a while."""
        try:
            return [self._request(engine, choice) for choice in range(self.choices)]
        except (ValueError, TypeError, IndexError) as error:
            raise self.blame(error) from None

    def blame(self, error: Exception) -> ApiError:
        """The engine's refusal, with the field that it is about."""
        message = str(error)
        if re.match(r"the prompt has .* context", message):
            return ApiError(400, message, self.PROMPT_FIELD, "context_length_exceeded")
        given = self.model_dump(exclude_defaults=True).keys()
        named = [field for field, words in _SPOKEN_OF_AS.items() if field in given and re.search(words, message)]
        named += [field for field in given if message.startswith(f"{field} ")]
        return ApiError(400, message, named[0] if named else self.PROMPT_FIELD)

    def _request(self, engine: Engine, choice: int) -> Request:
        raise NotImplementedError

    def _options(self, choice: int) -> dict[str, Any]:
        return self.model_dump(include=_SAMPLING) | {
            "logit_bias": self.logit_bias,
            "stop": self.stop,
            "seed": None if self.seed is None else self.seed + choice,
        }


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
        case "auto" | "none" | "required" | {"type": "function", "function": {"name": str()}}:
            return choice
    raise ValueError('expected "auto", "none", "required" or {"type": "function", "function": {"name": ...}}')


class ChatBody(Body):
    PROMPT_FIELD = "messages"

    messages: Annotated[list[Annotated[dict[str, Any], AfterValidator(_checked_message)]], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    tools: Annotated[list[Annotated[dict[str, Any], AfterValidator(_checked_tool)]], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[Any, AfterValidator(_checked_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    reasoning_effort: Literal["none", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False

    def _request(self, engine: Engine, choice: int) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        named = isinstance(self.tool_choice, dict)
        reasons = self.reasoning_effort != "none"
        return engine.chat_request(
            self.messages,
            self.tools or None,
            **self._options(choice),
            max_new_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            schema=self.response_format.as_schema(),
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls and not named,
            logprobs=self.top_logprobs if self.logprobs else None,
            thinking=None if reasons else False,
            reasoning_effort=self.reasoning_effort if reasons else None,
            variables=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
        )


def _prompts(given: Any) -> list[Any]:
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

    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    max_tokens: Annotated[int, Field(ge=0)] | None = 16  # OpenAI's default
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)

    def _request(self, engine: Engine, choice: int) -> Request:
        return engine.text_request(
            self.prompt[choice // self.n],
            **self._options(choice),
            max_new_tokens=self.max_tokens,
            schema=self.response_format.as_schema(),
            logprobs=self.logprobs,
        )


def _asks_nothing(key: str, value: Any) -> bool:
    return value is None or key in _LABELS or value in _NEUTRAL.get(key, [])


def _refusal(error: Mapping[str, Any]) -> ApiError:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"] if step != "[key]")
    field = "".join(steps).removeprefix(".")[:100]
    rule = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return ApiError(400, f"{field}: {rule}", field)
