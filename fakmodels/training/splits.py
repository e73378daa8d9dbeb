"""Loads a run's data, checks it against the model, and splits it into examples to train on and examples held out."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..spec import Spec
from ..text import Tokenizer
from .data import Example, labelled_tokens, load_examples
from .data.readers import Source
from .order import shuffled
from .recipe import Recipe

log = logging.getLogger("fakmodels")
Data = Source | Sequence[Example]


def prepare(
    data: Data | None, eval_data: Data | None, recipe: Recipe, spec: Spec, tokenizer: Callable[[], Tokenizer]
) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those held out."""
    if eval_data is not None and recipe.eval_fraction is not None:
        raise ValueError("give eval_data or eval_fraction, not both")
    examples = [] if data is None else _examples("Data", data, recipe, spec, tokenizer)
    if eval_data is not None:
        return examples, _examples("Held-out data", eval_data, recipe, spec, tokenizer)
    count = min(len(examples) // 10, 100)
    if recipe.eval_fraction is not None:
        count = max(round(recipe.eval_fraction * len(examples)), recipe.eval_fraction > 0)
        if count == len(examples):
            raise ValueError(f"an eval_fraction of {recipe.eval_fraction} leaves no example to train on")
    held = set(shuffled(len(examples), f"{recipe.seed} held out")[:count])
    return [each for at, each in enumerate(examples) if at not in held], [examples[at] for at in sorted(held)]


def _examples(title: str, data: Data, recipe: Recipe, spec: Spec, tokenizer: Callable[[], Tokenizer]) -> list[Example]:
    if (recipe.max_length or 0) > spec.context:
        log.warning("max_length %d is past the model's context of %d tokens", recipe.max_length, spec.context)
    data = list(data) if isinstance(data, Iterator) else data
    examples = [] if isinstance(data, str | Path) else [each for each in data if isinstance(each, Example)]
    if not examples or len(examples) != len(data):  # type: ignore[arg-type]
        length = recipe.max_length or min(2048, spec.context)
        dataset = load_examples(data, tokenizer(), max_length=length)  # type: ignore[arg-type]
        altered = dataset.cut or dataset.skipped or dataset.lost_reasoning
        log.log(logging.WARNING if altered else logging.INFO, "%s: %s", title, dataset.summary())
        examples = dataset.examples
    if any(not each.ids or len(each.ids) != len(each.labels) for each in examples):
        raise ValueError("an example needs at least one id, and as many labels as ids")
    if not labelled_tokens(examples):
        raise ValueError("no example has a labelled token to learn from")
    if (largest := max(max(each.ids) for each in examples)) >= spec.vocab_size:
        raise ValueError(f"the data has the token id {largest:,}, but the model's vocabulary is {spec.vocab_size:,}")
    return examples
