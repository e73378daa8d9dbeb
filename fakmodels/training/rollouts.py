"""Answers sampled from the very weights that are being trained."""

from typing import Any, NamedTuple

from ..data import Example, Prompt
from ..data.rewards import read_completion
from ..decoder import Decoder
from ..generation import Engine
from ..generation.functions import events_until_idle
from ..generation.request import Request
from ..ops import IGNORED
from ..text import Tokenizer
from .recipe import Recipe

# The gradient is that of the model's own distribution, so none of its generation defaults may shape the samples.
_UNSHAPED: dict[str, Any] = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, "suppress_tokens": ()}


class Answer(NamedTuple):
    example: Example  # the prompt, and then the answer with its stop token, labelled
    text: str
    is_cut_off: bool


def sample(
    model: Decoder,
    tokenizer: Tokenizer,
    prompts: list[Prompt],
    seeds: list[list[int]],
    temperature: float,
    recipe: Recipe,
) -> list[list[Answer]]:
    """For each prompt, an answer for each of its seeds. The engine reads a prompt once, and stores its keys once."""
    # Without drafts, recurrent layers keep fewer states. A step of many answers would gain nothing from them.
    engine = Engine(model, tokenizer, max_batch=recipe.batch_size * recipe.group_size, draft="off", exclusive=True)

    def add(prompt: Prompt, seed: int) -> Request:
        limit = recipe.max_new_tokens
        return engine.add_text(prompt.ids, max_new_tokens=limit, temperature=temperature, seed=seed, **_UNSHAPED)

    groups = [[add(prompt, seed) for seed in own] for prompt, own in zip(prompts, seeds, strict=True)]
    for _ in events_until_idle(engine):
        pass
    return [[_answer(request, tokenizer) for request in group] for group in groups]


def _answer(request: Request, tokenizer: Tokenizer) -> Answer:
    written = request.ids_with_stop
    example = Example(request.prompt + written, [IGNORED] * len(request.prompt) + written)
    return Answer(example, read_completion(tokenizer, request.prompt, request.ids), request.stop_id is None)
