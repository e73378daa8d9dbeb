"""The generation loop, on token ids."""

import operator
import time
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import torch

from ..decoder import Decoder
from ..text.reply import Finish
from .runner import Stepper, prefill
from .sampling import Sampler
from .settings import Options, Settings, settings_for

_FIRST_ROOM = 1024  # for new tokens; the cache then grows by half at a time


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]] | torch.Tensor,
    max_new_tokens: int | None = 64,
    temperature: float | None = 0.0,
    **options: Unpack[Options],
) -> list[list[int]]:
    """The new ids for each prompt, without the stop id. Prompts may differ in length.

    `max_new_tokens=None` runs to a stop id or a full context, and `temperature=None` is the model's default.
    """
    generation = Generation(model, prompts, settings_for(model, max_new_tokens, temperature, options))
    new_ids: list[list[int]] = [[] for _ in generation.prompts]
    for index, token in generation:
        new_ids[index].append(token)
    return new_ids


class Generation:
    """Yields (a prompt's index, its next id) until every prompt has a `finish`, which the consumer may also set."""

    def __init__(self, model: Decoder, prompts: Any, settings: Settings, shared: bool = False) -> None:
        self.model, self.settings, self.shared = model, settings, shared
        self.prompts = [_checked(model, prompt) for prompt in prompts]
        if settings.cache and not len(self.prompts) == len(settings.cache.lengths) == 1:
            raise ValueError("a cache that is kept between calls serves one chat, and must have a batch of 1")
        self.finish: list[Finish | None] = ["length" if settings.max_new_tokens == 0 else None] * len(self.prompts)
        samples = settings.seed is None and settings.temperature > 0
        self.seed = int(torch.randint(2**62, (), device="cpu")) if samples else settings.seed
        self.prefill_tokens, self.prefill_seconds, self.step_tokens, self.step_seconds = 0, 0.0, 0, 0.0

    def __iter__(self) -> Iterator[tuple[int, int]]:
        waiting = [index for index, finish in enumerate(self.finish) if finish is None]
        for start in range(0, len(waiting), self.settings.batch_size):
            yield from self._batch(waiting[start : start + self.settings.batch_size])

    def _batch(self, indices: list[int]) -> Iterator[tuple[int, int]]:
        model, settings, prompts = self.model, self.settings, [self.prompts[index] for index in indices]
        samplers = [Sampler(settings, self.prompts[index], str((self.seed or 0) + index)) for index in indices]
        cache = settings.cache or model.new_cache(len(indices))
        longest, context = max(map(len, prompts)), model.spec.context
        most = min(context, longest + (settings.max_new_tokens or context))
        cache.reserve(min(most, longest + _FIRST_ROOM))

        started = time.perf_counter()
        reused = cache._lengths[0] = cache._reusable(prompts[0])
        del cache._ids[reused:]
        tokens = {}
        for row, prompt in enumerate(prompts):
            tokens[row] = samplers[row](_on_host(prefill(model, cache, row, prompt[reused:])))
        cache._ids += prompts[0][reused:]  # only now: an interrupted run must not claim what it did not store
        self.prefill_tokens += sum(map(len, prompts)) - reused
        self.prefill_seconds += time.perf_counter() - started

        stepper, count = Stepper(model, cache, self.shared), 1
        while True:
            for row, token in tokens.items():
                if token in settings.stop_ids:
                    self.finish[indices[row]] = "stop"
                    continue
                yield indices[row], token
                if self.finish[indices[row]] is None and count == settings.max_new_tokens:
                    self.finish[indices[row]] = "length"
                elif self.finish[indices[row]] is None and cache._lengths[row] >= context:
                    self.finish[indices[row]] = "context"
            tokens = {row: token for row, token in tokens.items() if self.finish[indices[row]] is None}
            if not tokens:
                return
            started, count = time.perf_counter(), count + 1
            if max(cache._lengths[row] for row in tokens) >= cache._capacity:
                cache.reserve(min(most, cache._capacity * 3 // 2 + 1))
            logits = _on_host(stepper(tokens))
            cache._ids += [tokens[0]] if 0 in tokens else []
            tokens = {row: samplers[row](logits[row]) for row in tokens}
            self.step_tokens += len(tokens)
            self.step_seconds += time.perf_counter() - started


def _on_host(logits: torch.Tensor) -> Any:
    return logits.float().cpu().numpy()


def _checked(model: Decoder, prompt: Any) -> list[int]:
    try:
        ids = [operator.index(token) for token in (prompt.tolist() if hasattr(prompt, "tolist") else prompt)]
    except TypeError:
        raise TypeError("prompts must be lists of token ids, in a list; `chat` and `complete` take text") from None
    if not ids:
        raise ValueError("the prompt is empty")
    if len(ids) > model.spec.context:
        raise ValueError(f"the prompt has {len(ids):,} tokens, past the model's context of {model.spec.context:,}")
    for token in (min(ids), max(ids)):
        if not 0 <= token < model.spec.vocab_size:
            raise IndexError(f"token id {token} is outside the model's vocabulary of {model.spec.vocab_size:,}")
    return ids
