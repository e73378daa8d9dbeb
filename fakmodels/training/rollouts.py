"""Answers sampled from the very weights that are being trained."""

import heapq
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import ops
from ..cache import Cache
from ..cache.cache import LEAST_SLOTS
from ..cache.pages import pages_for
from ..data import Example, Prompt
from ..data.rewards import read_completion
from ..decoder import Decoder
from ..generation import Engine
from ..generation.functions import events_until_idle
from ..generation.request import Request
from ..ops import IGNORED
from ..text import Tokenizer
from .recipe import Recipe

WHY_NOT_SHARDED = "to sample a token would gather every weight"
# The gradient is that of the model's own distribution, so none of its generation defaults may shape the samples.
_UNSHAPED: dict[str, Any] = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_STATES_A_ROW = LEAST_SLOTS + 3  # of a recurrent layer: its ring, and the most snapshots that an engine takes


class Answer(NamedTuple):
    example: Example  # the prompt, and then the answer with its stop token, labelled
    text: str
    is_cut_off: bool


class CacheSize(NamedTuple):
    """In bytes."""

    least: int = 0  # in which the longest answer can be finished, while the others wait
    full: int = 0  # in which no answer waits


def cache_size(
    model: Decoder, prompts: list[Prompt], recipe: Recipe, device: torch.device, group_size: int | None = None
) -> CacheSize:
    """Of the engine's cache, for a batch of the longest prompts. The model may be on the meta device."""
    rows = recipe.batch_size * (group_size or recipe.group_size)
    cache = Cache(model.spec.mixers, rows, torch.device("meta"), model.dtype)
    cache.arrange(rows, LEAST_SLOTS, ops.backends.limits(device).pass_tokens)
    columns = pages_for(model.spec.context)

    def size(pages: int, recurrent_rows: int) -> int:
        paged = sum(min(pages, cache.most_pages(pool, rows, columns)) * pool.page_bytes for pool in cache.pools)
        states = recurrent_rows * _STATES_A_ROW * cache.state_bytes
        return 2 * max(paged, states) if states else paged  # an engine gives its states up to half of the memory

    shared = heapq.nlargest(recipe.batch_size, (pages_for(len(prompt.ids)) for prompt in prompts))
    own = pages_for(recipe.max_new_tokens) + 2  # with a copy of the prompt's last page, and one to spare
    return CacheSize(least=size(shared[0] + own, 1), full=size(sum(shared) + rows * own, rows))


def draw_seeds(items: Sequence[object], count: int, recipe: Recipe, occasion: str) -> dict[int, list[int]]:
    """By the id of each item. All processes draw for all items, so an answer does not depend on which has it."""
    draw = random.Random(f"{recipe.seed} {occasion}").random
    return {id(item): [int(draw() * 2**53) for _ in range(count)] for item in items}


def sample(
    model: Decoder,
    tokenizer: Tokenizer,
    prompts: list[Prompt],
    seeds: list[list[int]],
    temperature: float,
    recipe: Recipe,
    cache_bytes: int | None,
    group_size: int | None = None,
    suppressed: Sequence[int] = (),
) -> list[list[Answer]]:
    """For each prompt, an answer for each of its seeds. The engine reads a prompt once, and stores its keys once."""
    rows = recipe.batch_size * (group_size or recipe.group_size)
    # Without drafts, recurrent layers keep fewer states. A step of many answers would gain nothing from them.
    engine = Engine(model, tokenizer, max_batch=rows, cache_bytes=cache_bytes, draft="off", exclusive=True)

    def add(prompt: Prompt, seed: int) -> Request:
        settings: dict[str, Any] = {"max_new_tokens": recipe.max_new_tokens, "suppress_tokens": suppressed}
        return engine.add_text(prompt.ids, temperature=temperature, seed=seed, **settings, **_UNSHAPED)

    groups = [[add(prompt, seed) for seed in own] for prompt, own in zip(prompts, seeds, strict=True)]
    for _ in events_until_idle(engine):
        pass
    return [[_answer(request, tokenizer) for request in group] for group in groups]


def _answer(request: Request, tokenizer: Tokenizer) -> Answer:
    written = request.ids_with_stop
    example = Example(request.prompt + written, [IGNORED] * len(request.prompt) + written)
    return Answer(example, read_completion(tokenizer, request.prompt, request.ids), request.stop_id is None)
