"""Which examples are held out, which make up a step, and how they become tensors. Nothing here has state to save."""

import hashlib
import logging
import math
import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..spec import Spec
from ..text import Tokenizer
from .data import Example, load_examples
from .data.example import UNLABELLED
from .data.readers import Source
from .recipe import Recipe

log = logging.getLogger("fakmodels")
Data = Source | Sequence[Example]
_NOTHING = Example([0], [UNLABELLED])  # for a process with no example, which must still take part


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
    held = set(_shuffled(len(examples), f"{recipe.seed} held out")[:count])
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


def labelled_tokens(examples: Sequence[Example]) -> int:
    return sum(len(each.labels) - 1 - each.labels[1:].count(UNLABELLED) for each in examples)


def fingerprints(examples: Sequence[Example]) -> tuple[str, str]:
    """Of the labelled tokens, and of the rest. They are apart because some templates write today's date."""
    learnt, given = hashlib.sha256(), hashlib.sha256()
    for each in examples:
        learnt.update(array("i", [*(label for label in each.labels if label != UNLABELLED), UNLABELLED]))
        given.update(array("i", (token for token, label in zip(each.ids, each.labels, strict=True) if label != token)))
    return learnt.hexdigest(), given.hexdigest()


class Order:
    """The examples of each step. Every epoch is shuffled anew, and its last step may be short."""

    def __init__(self, examples: list[Example], recipe: Recipe, processes: int) -> None:
        self.examples, self.seed = examples, recipe.seed
        self.per_step = recipe.batch_size * recipe.grad_accum * processes
        self.per_epoch = math.ceil(len(examples) / self.per_step)
        self.steps = recipe.steps or math.ceil((recipe.epochs or 3) * self.per_epoch)
        self._epoch, self._indices = -1, list[int]()

    def __getitem__(self, step: int) -> list[Example]:
        epoch, at = divmod(step - 1, self.per_epoch)
        if epoch != self._epoch:
            self._epoch, self._indices = epoch, _shuffled(len(self.examples), f"{self.seed} epoch {epoch}")
        return [self.examples[index] for index in self._indices[at * self.per_step : (at + 1) * self.per_step]]


def _shuffled(count: int, seed: str) -> list[int]:
    draw = random.Random(seed).random  # unlike `shuffle`, Python promises to keep this sequence
    return sorted(range(count), key=lambda _: draw())


def deal(examples: list[Example], batch_size: int, process: int, processes: int) -> list[list[Example]]:
    """One process's batches. Every process gets the same number."""
    size = batch_size * processes
    return [examples[at : at + size][process::processes] or [_NOTHING] for at in range(0, len(examples), size)]


def collate(examples: list[Example], packing: bool, device: torch.device) -> dict[str, Tensor]:
    """The model's arguments. Positions that start again at 0 keep packed examples apart."""
    if packing:
        rows = {
            "input_ids": [[token for each in examples for token in each.ids]],
            "labels": [[label for each in examples for label in each.labels]],
            "position_ids": [[at for each in examples for at in range(len(each.ids))]],
        }
    else:
        length = max(len(each.ids) for each in examples)
        rows = {
            "input_ids": [[*each.ids, *[0] * length][:length] for each in examples],
            "labels": [[*each.labels, *[UNLABELLED] * length][:length] for each in examples],
            "attention_mask": [[at < len(each.ids) for at in range(length)] for each in examples],
        }
    return {name: torch.tensor(values, device=device) for name, values in rows.items()}
