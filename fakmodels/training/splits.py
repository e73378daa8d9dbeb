"""Loads a run's data, checks it against the model, and splits it into examples to train on and examples held out."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

from ..data import Example, Item, labelled_tokens, sequences_of
from ..data.dataset import Dataset, Group, Reading, load_rows
from ..data.example import check_vocabulary
from ..data.row import Row
from ..data.shapes import Columns
from ..data.sources import Place, Source
from ..ops import IGNORED
from ..origin import Usage
from ..spec import Spec
from ..text import Tokenizer
from .objectives import objective_of
from .order import shuffled
from .recipe import Recipe

log = logging.getLogger("fakmodels")
Data = Source | Sequence[Example]

_DEFAULT_MAX_LENGTH = 2048
_MOST_HELD_OUT = 100  # unless a fraction is given


class Splits(NamedTuple):
    examples: list[Item]  # to train on
    held_out: list[Item]
    usage: Usage  # how the rows were read
    dated_rows: str | None  # their hash, if the chat template writes today's date into their tokens


class _Loaded(NamedTuple):
    groups: list[Group]
    usage: Usage = Usage()
    dated_rows: str | None = None


def prepare(
    data: Data | None, eval_data: Data | None, recipe: Recipe, spec: Spec, tokenizer: Tokenizer | None
) -> Splits:
    if eval_data is not None and recipe.eval_fraction is not None:
        raise ValueError("give eval_data or eval_fraction, not both")
    if (recipe.max_length or 0) > spec.context:
        log.warning("max_length %d is past the model's context of %d tokens", recipe.max_length, spec.context)
    groups, usage, dated_rows = _Loaded([]) if data is None else _load("Data", data, recipe, spec, tokenizer, eval_data)
    if eval_data is None:
        examples, held_out = _split(groups, recipe)
    else:
        examples = _flat(groups)
        held_out = _flat(_load("Held-out data", eval_data, recipe, spec, tokenizer).groups)
    if recipe.patience and not held_out:
        raise ValueError("--patience needs held-out rows: give --eval-data, or an --eval-fraction above 0")
    objective_of(recipe).check_items(examples + held_out, recipe)
    return Splits(examples, held_out, usage, dated_rows)


def columns_of(recipe: Recipe) -> Columns:
    return Columns(
        recipe.prompt_column, recipe.completion_column, template=recipe.prompt_template, system=recipe.system
    )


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


def _load(
    title: str, data: Data, recipe: Recipe, spec: Spec, tokenizer: Tokenizer | None, held_out: Data | None = None
) -> _Loaded:
    if isinstance(data, Iterator):
        data = list(data)
    if _is_tokenised(data):
        if objective_of(recipe).item is not Example:
            raise ValueError(f"{recipe.objective} takes rows, and not tokenised examples")
        examples = cast(Sequence[Example], data)
        if not labelled_tokens(examples):
            raise ValueError("no example has a labelled token to learn from")
        loaded = _Loaded([[_checked(example)] for example in examples])
    elif tokenizer is None:
        raise ValueError("this model came with no tokenizer: pass one")
    else:
        loaded = _read(title, cast(Source, data), recipe, spec, tokenizer, held_out)
    check_vocabulary((example.ids for example in sequences_of(_flat(loaded.groups))), spec.vocab_size)
    return loaded


def _read(
    title: str, source: Source, recipe: Recipe, spec: Spec, tokenizer: Tokenizer, held_out: Data | None
) -> _Loaded:
    objective = objective_of(recipe)
    columns = replace(columns_of(recipe), needs_answer=objective.needs_answers)
    thinking = None if recipe.thinking is None else recipe.thinking == "on"
    max_length = recipe.max_length or default_max_length(spec)
    reading = Reading(tokenizer, max_length, columns, recipe.parse_special_tokens, thinking)
    is_dated = tokenizer.has_chat_template and tokenizer.template().reads("strftime_now")
    rows = hashlib.sha256(json.dumps([columns.named, thinking, recipe.parse_special_tokens]).encode())
    rows.update(f"{columns.template or ''}{columns.system or ''}".encode())

    def add_row(dataset: Dataset, row: Row, place: Place, reading: Reading) -> None:
        if is_dated:
            rows.update(json.dumps(row.cells, default=lambda _: None).encode())  # no prompt is made of other types
        objective.add_row(dataset, row, place, reading)

    dataset = load_rows(source, reading, add_row, held_out)
    dataset.log_summary(title)
    if thinking is None and _learns_with_thinking_off(sequences_of(dataset.examples), tokenizer):
        thinking = False
    usage = Usage(thinking=thinking, parse_special_tokens=recipe.parse_special_tokens or None, **columns.as_options())
    return _Loaded(dataset.groups(), usage, rows.hexdigest() if is_dated else None)


def _learns_with_thinking_off(examples: list[Example], tokenizer: Tokenizer) -> bool:
    """A template such as Qwen3's writes an answer with no reasoning as if the prompt had turned thinking off."""
    try:
        usual, off = (tokenizer.render_chat([{"role": "user", "content": "?"}], thinking=on) for on in (None, False))
    except ValueError:  # it has no template, or no such switch
        return False
    if off == usual or not off.startswith(usual):
        return False
    endings = set()
    for example in examples:
        start = _last_reply_start(example.labels)
        if start > 1:  # and so it is no plain text
            endings.add(tokenizer.decode(example.ids[:start][-32:], skip_special_tokens=False))
    return bool(endings) and all(ending.endswith(off.removeprefix(usual)) for ending in endings)


def _last_reply_start(labels: list[int]) -> int:
    return max((at for at in range(1, len(labels)) if labels[at - 1] == IGNORED != labels[at]), default=0)


def _is_tokenised(data: Data) -> bool:
    return not isinstance(data, str | Path) and len(data) > 0 and all(isinstance(item, Example) for item in data)


def _checked(example: Example) -> Example:
    if not example.ids or len(example.ids) != len(example.labels):
        raise ValueError("an example needs at least one id, and as many labels as ids")
    return example


def _flat(groups: list[Group]) -> list[Item]:
    return [example for group in groups for example in group]
