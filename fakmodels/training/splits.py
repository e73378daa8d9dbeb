"""Loads a run's data, checks it against the model, and splits it into examples to train on and examples held out."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import cast

from ..data import Example, Item, labelled_tokens, sequences_of
from ..data.dataset import Group, Reading, load_rows
from ..data.example import check_vocabulary
from ..data.readers import Source
from ..data.shapes import Columns
from ..spec import Spec
from ..text import Tokenizer
from .objectives import OBJECTIVES
from .order import shuffled
from .recipe import Recipe

log = logging.getLogger("fakmodels")
Data = Source | Sequence[Example]

_DEFAULT_MAX_LENGTH = 2048
_MOST_HELD_OUT = 100  # unless a fraction is given


def prepare(
    data: Data | None, eval_data: Data | None, recipe: Recipe, spec: Spec, tokenizer: Callable[[], Tokenizer]
) -> tuple[list[Item], list[Item]]:
    """The examples to train on, and those held out. The tokenizer is asked for only if there are rows to read."""
    if eval_data is not None and recipe.eval_fraction is not None:
        raise ValueError("give eval_data or eval_fraction, not both")
    if (recipe.max_length or 0) > spec.context:
        log.warning("max_length %d is past the model's context of %d tokens", recipe.max_length, spec.context)
    groups = [] if data is None else _load("Data", data, recipe, spec, tokenizer)
    if eval_data is not None:
        return _flat(groups), _flat(_load("Held-out data", eval_data, recipe, spec, tokenizer))
    return _split(groups, recipe)


def default_max_length(spec: Spec) -> int:
    return min(_DEFAULT_MAX_LENGTH, spec.context)


def _split(groups: list[Group], recipe: Recipe) -> tuple[list[Item], list[Item]]:
    count = _held_out_count(len(groups), recipe.eval_fraction)
    held = set(shuffled(len(groups), f"{recipe.seed} held out")[:count])
    kept = [group for index, group in enumerate(groups) if index not in held]
    held_out = [groups[index] for index in sorted(held)]
    return _flat(kept), _flat(held_out)


def _held_out_count(total: int, fraction: float | None) -> int:
    if fraction is None:
        return min(total // 10, _MOST_HELD_OUT)
    count = max(round(fraction * total), 1) if fraction else 0
    if count == total:
        raise ValueError(f"an eval_fraction of {fraction} leaves no example to train on")
    return count


def _load(title: str, data: Data, recipe: Recipe, spec: Spec, tokenizer: Callable[[], Tokenizer]) -> list[Group]:
    if isinstance(data, Iterator):
        data = list(data)
    if _is_tokenised(data):
        if recipe.objective != "sft":
            raise ValueError(f"{recipe.objective} takes rows, and not tokenised examples")
        groups: list[Group] = [[_checked(example)] for example in cast(Sequence[Example], data)]
    else:
        reading = Reading(
            tokenizer(),
            recipe.max_length or default_max_length(spec),
            Columns(recipe.prompt_column, recipe.completion_column, needs_answer=recipe.objective != "grpo"),
            recipe.parse_special_tokens,
            thinking=None if recipe.thinking is None else recipe.thinking == "on",
        )
        dataset = load_rows(cast(Source, data), reading, OBJECTIVES[recipe.objective].add_row)
        dataset.log_summary(title)
        groups = dataset.groups()
    examples = sequences_of(_flat(groups))
    check_vocabulary((example.ids for example in examples), spec.vocab_size)
    if recipe.objective != "grpo" and not labelled_tokens(examples):
        raise ValueError("no example has a labelled token to learn from")
    return groups


def _is_tokenised(data: Data) -> bool:
    return not isinstance(data, str | Path) and len(data) > 0 and all(isinstance(item, Example) for item in data)


def _checked(example: Example) -> Example:
    if not example.ids or len(example.ids) != len(example.labels):
        raise ValueError("an example needs at least one id, and as many labels as ids")
    return example


def _flat(groups: list[Group]) -> list[Item]:
    return [example for group in groups for example in group]
