"""Reading a text without writing any, in passes so short that an engine can take its steps between them.

Such work is a generator, which pauses after each pass and returns its result. Whoever runs it sets the grad mode and
the precision, since a block that a generator had opened would stay open during its pauses.
"""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import ops
from ..decoder import Decoder
from ..text import Tokenizer
from ..text.reply import TokenLogprob
from ..utils.errors import not_finite
from .request import token_entry

T = TypeVar("T")
Passes = Generator[None, None, T]

_MOST_LOGITS = 2**25  # in one pass


class Scores(NamedTuple):
    tokens: list[TokenLogprob]  # for each of a text's tokens but the first
    stops: dict[int, TokenLogprob]  # for each stop id, as the token that follows the text


def pass_tokens(model: Decoder) -> int:
    return ops.backends.limits(model.device).pass_tokens_while_decoding


def in_chunks(model: Decoder, forward: Callable[..., Tensor], ids: Sequence[int], size: int) -> Iterator[Tensor]:
    """What the model or its trunk gives for each `size` tokens, as [tokens, features]. The cache is this text's own."""
    cache = model.new_cache() if len(ids) > size else None
    if cache is not None:
        cache.expect(len(ids))
    for start in range(0, len(ids), size):
        yield forward(torch.tensor([ids[start : start + size]], device=model.device), cache=cache)[0]


def score(
    model: Decoder, tokenizer: Tokenizer, ids: list[int], alternatives: int, stop_ids: Collection[int]
) -> Passes[Scores]:
    """Each token's log-probability, with those of the `alternatives` likeliest tokens at its place."""

    def entries(logprobs: Tensor, tokens: list[int]) -> list[TokenLogprob]:
        own = logprobs.gather(1, torch.tensor(tokens, dtype=torch.int64, device=logprobs.device)[:, None])[:, 0]
        values, likeliest = logprobs[: len(tokens)].topk(alternatives)
        tops = [map(entry, *top) for top in zip(likeliest.tolist(), values.tolist(), strict=True)]
        return list(map(entry, tokens, own.tolist(), tops))

    entry = partial(token_entry, tokenizer)
    tokens: list[TokenLogprob] = []
    size = max(1, min(pass_tokens(model), _MOST_LOGITS // model.spec.vocab_size))
    for logits in in_chunks(model, model, ids, size):
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        if logprobs.isnan().any():
            raise not_finite()
        tokens += entries(logprobs, ids[len(tokens) + 1 :][:size])
        yield
    last = logprobs[-1:]
    top = entries(last, [0])[0].top
    stops = [token for token in stop_ids if token < model.spec.vocab_size]
    stop_logprobs = zip(stops, last[0, stops].tolist(), strict=True)
    return Scores(tokens, {token: entry(token, logprob, top) for token, logprob in stop_logprobs})
