"""Generation on text: chats through the model's template, and plain prompts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack, overload

from ..decoder import Decoder
from ..text import Piece, Reply, ReplyReader, Tokenizer
from ..text.messages import Messages, Tools
from .engine import Generation
from .settings import Options, settings_for

_MOST_CHARACTERS_PER_TOKEN = 64  # text longer than this times the context is refused without being tokenised


class TextOptions(Options, total=False):
    max_new_tokens: int | None  # by default, none: up to a stop token or a full context
    temperature: float | None
    stop: str | Sequence[str]  # the answer ends before the first of these


class ChatOptions(TextOptions, total=False):
    thinking: bool | None
    reasoning_effort: str | None


@overload
def chat(
    model: Decoder, tokenizer: Tokenizer, messages: Messages, tools: Tools | None = None, **options: Unpack[ChatOptions]
) -> Reply: ...
@overload
def chat(
    model: Decoder,
    tokenizer: Tokenizer,
    messages: Sequence[Messages],
    tools: Tools | None = None,
    **options: Unpack[ChatOptions],
) -> list[Reply]: ...
def chat(model: Decoder, tokenizer: Tokenizer, messages: Any, tools: Tools | None = None, **options: Any) -> Any:
    """The assistant's next reply; or, given a list of chats, a list of replies."""
    batched = bool(messages) and isinstance(messages, list | tuple) and isinstance(messages[0], list | tuple)
    replies = Stream(model, tokenizer, messages if batched else [messages], tools, options)._replies()
    return replies if batched else replies[0]


def stream_chat(
    model: Decoder, tokenizer: Tokenizer, messages: Messages, tools: Tools | None = None, **options: Unpack[ChatOptions]
) -> "Stream":
    """Iterate over it for the reply's pieces as they come. Its `reply` is the whole."""
    return Stream(model, tokenizer, [messages], tools, options, shared=True)


@overload
def complete(model: Decoder, tokenizer: Tokenizer, prompt: str, **options: Unpack[TextOptions]) -> Reply: ...
@overload
def complete(
    model: Decoder, tokenizer: Tokenizer, prompt: list[str], **options: Unpack[TextOptions]
) -> list[Reply]: ...
def complete(model: Decoder, tokenizer: Tokenizer, prompt: str | list[str], **options: Any) -> Any:
    """What follows a plain text, with no chat template; or, given a list of texts, what follows each."""
    replies = Stream(
        model, tokenizer, [prompt] if isinstance(prompt, str) else prompt, None, options, raw=True
    )._replies()
    return replies[0] if isinstance(prompt, str) else replies


class Stream(Iterator[Piece]):
    """Replies being written. Prompts are chats, or with `raw` plain texts."""

    def __init__(
        self,
        model: Decoder,
        tokenizer: Tokenizer,
        prompts: Sequence[Any],
        tools: Tools | None,
        options: Mapping[str, Any],
        *,
        raw: bool = False,
        shared: bool = False,
    ) -> None:
        rest: Any = dict(options)
        stop = rest.pop("stop", ())
        limit, temperature = rest.pop("max_new_tokens", None), rest.pop("temperature", None)
        switches = {} if raw else {key: rest.pop(key, None) for key in ("thinking", "reasoning_effort")}
        settings = settings_for(model, limit, temperature, rest, tokenizer.end_of_turn_ids)
        for prompt in prompts:
            if (size := len(str(prompt))) > 4096 + _MOST_CHARACTERS_PER_TOKEN * model.spec.context:
                raise ValueError(
                    f"the prompt has {size:,} characters, past the context of {model.spec.context:,} tokens"
                )
        ids = [tokenizer.encode(one) if raw else tokenizer.encode_chat(one, tools=tools, **switches) for one in prompts]
        self._generation = Generation(model, ids, settings, shared)
        self._readers = [ReplyReader(tokenizer, one, stop=stop, raw=raw, tools=bool(tools)) for one in ids]
        self._pieces = self._read()

    def __next__(self) -> Piece:
        return next(self._pieces)

    @property
    def reply(self) -> Reply:
        """Runs to the end, if iteration has not."""
        return self._replies()[0]

    def _replies(self) -> list[Reply]:
        for _ in self:
            pass
        finishes = self._generation.finish
        return [reader.reply(finish or "length") for reader, finish in zip(self._readers, finishes, strict=True)]

    def _read(self) -> Iterator[Piece]:
        for index, token in self._generation:
            yield from self._readers[index].feed(token)
            if self._readers[index].stopped:
                self._generation.finish[index] = "stop"
        for reader in self._readers:
            yield from reader.close()
