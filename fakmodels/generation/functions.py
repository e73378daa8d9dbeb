"""`generate`, `complete`, `chat` and `stream_chat`. Each steps an engine until its prompts are answered."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypedDict, Unpack, overload

import torch

from .. import ops
from ..cache import Cache
from ..decoder import Decoder
from ..text import Piece, Reply, Tokenizer
from ..text.messages import Messages, Tools
from ..utils.validation import Count, validated
from .engine import Engine
from .prompts import ChatOptions, TextOptions
from .request import Event, Request
from .settings import SamplingOptions, refuse_unknown_options
from .speculation import Draft


class _EngineOptions(TypedDict, total=False):
    batch_size: int | None  # how many prompts are decoded together
    cache: Cache | None  # from `model.new_cache()`, for one prompt: what it holds of that is not run again
    draft: Draft
    precision: ops.Precision | None


class _GenerateOptions(SamplingOptions, _EngineOptions, total=False):
    pass


class _CompleteOptions(TextOptions, _EngineOptions, total=False):
    pass


class _ChatOptions(ChatOptions, _EngineOptions, total=False):
    pass


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]] | torch.Tensor,
    max_new_tokens: int | None = 64,
    temperature: float | None = 0.0,
    **options: Unpack[_GenerateOptions],
) -> list[list[int]]:
    """The new ids for each prompt, without the stop id. Prompts may differ in length.

    `max_new_tokens=None` runs to a stop id or a full context, and `temperature=None` is the model's default.
    It takes the options that `complete` lists first.
    """
    refuse_unknown_options(options, _GenerateOptions.__optional_keys__)
    all_options = {**options, "max_new_tokens": max_new_tokens, "temperature": temperature}
    return [request.ids for request in _answered(*_start(model, None, Engine.add, list(prompts), all_options))]


@overload
def complete(model: Decoder, tokenizer: Tokenizer, prompt: str, **options: Unpack[_CompleteOptions]) -> Reply: ...
@overload
def complete(
    model: Decoder, tokenizer: Tokenizer, prompt: list[str], **options: Unpack[_CompleteOptions]
) -> list[Reply]: ...
def complete(model: Decoder, tokenizer: Tokenizer, prompt: str | list[str], **options: Any) -> Any:
    """What follows a plain text, with no chat template; or, given a list of texts, what follows each.

    These options are for `generate` too. A sampling setting that is None or left out is the model's own.

    max_new_tokens, stop_ids    By default, an answer runs to one of the model's stop ids or a full context.
    temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty
    logit_bias                  A dict from token ids to what is added to their logits.
    suppress_tokens             The ids that are never chosen.
    seed                        Prompt i uses seed + i. By default it is drawn from torch's generator.
    batch_size                  How many prompts are decoded together.
    cache                       From `model.new_cache()`, for one prompt. What it holds of that is not run again.
    draft, precision            As in `Engine`.

    These are for text alone:

    stop           A string, or several. The answer ends before the first.
    schema, regex  A JSON schema that the answer fits, or a pattern that all of it matches.
    strict         False leaves out the schema's keywords that cannot be enforced, which are otherwise refused.
    logprobs       `reply.logprobs` gets each token's, with this many alternatives.
    """
    refuse_unknown_options(options, _CompleteOptions.__optional_keys__)
    prompts = [prompt] if isinstance(prompt, str) else list(prompt)
    if not all(isinstance(text, str) for text in prompts):
        raise TypeError("complete takes a text or a list of texts; `chat` takes messages, and `generate` takes ids")
    replies = [request.reply for request in _answered(*_start(model, tokenizer, Engine.add_text, prompts, options))]
    return replies[0] if isinstance(prompt, str) else replies


@overload
def chat(
    model: Decoder,
    tokenizer: Tokenizer,
    messages: Messages,
    tools: Tools | None = None,
    **options: Unpack[_ChatOptions],
) -> Reply: ...
@overload
def chat(
    model: Decoder,
    tokenizer: Tokenizer,
    messages: Sequence[Messages],
    tools: Tools | None = None,
    **options: Unpack[_ChatOptions],
) -> list[Reply]: ...
def chat(model: Decoder, tokenizer: Tokenizer, messages: Any, tools: Tools | None = None, **options: Any) -> Any:
    """The assistant's next reply; or, given a list of chats, a list of replies.

    It takes the options of `complete` and of `Tokenizer.encode_chat`, and these:

    tool_choice          "auto"; "none", which leaves the tools out of the prompt; "required"; or a tool's name.
                         A call is held to its schema if it is required, or if any tool is "strict".
    parallel_tool_calls  False limits such a reply to one call.
    """
    refuse_unknown_options(options, _ChatOptions.__optional_keys__)
    batched = bool(messages) and isinstance(messages, list | tuple) and isinstance(messages[0], list | tuple)
    add = partial(Engine.add_chat, tools=tools)
    chats = messages if batched else [messages]
    replies = [request.reply for request in _answered(*_start(model, tokenizer, add, chats, options))]
    return replies if batched else replies[0]


def stream_chat(
    model: Decoder,
    tokenizer: Tokenizer,
    messages: Messages,
    tools: Tools | None = None,
    **options: Unpack[_ChatOptions],
) -> "Stream":
    """As `chat`, for one chat. Iterate over the result for pieces as they come. Its `reply` is the whole."""
    refuse_unknown_options(options, _ChatOptions.__optional_keys__)
    add = partial(Engine.add_chat, tools=tools)
    engine, (request,) = _start(model, tokenizer, add, [messages], options, exclusive=False)
    return Stream(engine, request)


class Stream(Iterator[Piece]):
    """A reply being written. Nothing refers back to it, so dropping it frees its cache at once."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._request = request
        self._pieces = (piece for event in events_until_idle(engine) for piece in event.pieces)

    def __next__(self) -> Piece:
        return next(self._pieces)

    @property
    def reply(self) -> Reply:
        """Runs to the end, if iteration has not."""
        for _ in self:
            pass
        return self._request.reply


def _answered(engine: Engine, requests: list[Request]) -> list[Request]:
    for _ in events_until_idle(engine):
        pass
    return requests


def _start(
    model: Decoder,
    tokenizer: Tokenizer | None,
    add: Callable[..., Request],
    prompts: Sequence[Any],
    options: Mapping[str, Any],
    exclusive: bool = True,
) -> tuple[Engine, list[Request]]:
    """An engine with a request for each prompt. Prompt i has the seed plus i."""
    batch_size = validated(Count | None, options.get("batch_size"), "batch_size")
    seed = validated(int | None, options.get("seed"), "seed")
    cache = options.get("cache")
    if cache is not None and len(prompts) != 1:
        raise ValueError("a cache that is kept between calls serves one chat, and must have a batch of 1")
    engine = Engine(
        model,
        tokenizer,
        max_batch=max(1, min(batch_size or ops.backends.limits(model.device).requests, len(prompts))),
        draft=options.get("draft"),
        precision=options.get("precision"),
        cache=cache,
        exclusive=exclusive,
    )
    shared = {key: value for key, value in options.items() if key not in _EngineOptions.__optional_keys__}
    requests = []
    for index, prompt in enumerate(prompts):
        own = {} if seed is None else {"seed": seed + index}
        requests.append(add(engine, prompt, **(shared | own)))
    return engine, requests


def events_until_idle(engine: Engine) -> Iterator[Event]:
    """Until the engine is idle. A request's failure is raised."""
    with closing(engine):
        while engine.busy:
            for event in engine.step():
                if event.finish == "error" and event.request.error is not None:
                    raise event.request.error
                yield event
