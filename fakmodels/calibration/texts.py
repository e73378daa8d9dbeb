"""The texts to calibrate on and those held back, and the batches that a model reads them in."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..data import Dataset, sequences_of
from ..data.dataset import Group, Reading, add_examples, load_rows
from ..data.example import TextPiece, check_vocabulary
from ..data.formats import Chat, recognize
from ..data.prompts import add_prompt
from ..data.row import Row
from ..data.shapes import Columns
from ..data.sources import Place, Source
from ..spec import Spec
from ..text import Tokenizer
from ..training.order import shuffled
from ..utils.validation import Names

Text = list[int]

_LEAST_TOKENS = 1024
_MOST_HELD_BACK = 4096  # tokens, or a tenth of the data if that is less
_SHORTEST_PIECE = 128
_LONGEST = 2048  # tokens in a text, and in a batch of shorter ones


def split_texts(
    data: Source, tokenizer: Tokenizer, spec: Spec, *, tokens: int = 32_768, **reading: Any
) -> tuple[list[Text], list[Text]]:
    """About `tokens` to calibrate on, drawn evenly from any training data, and other texts to measure on.

    `reading` are the options of `load_examples`. Prompts count as much as replies, since the model must read them too.
    """
    if tokens < _LEAST_TOKENS:
        raise ValueError(f"calibration needs at least {_LEAST_TOKENS:,} tokens, not {tokens:,}")
    dataset = _load(data, tokenizer, min(_LONGEST, spec.context), **reading)
    dataset.log_summary("Calibration data")
    unused = _distinct_groups(dataset, bos=tokenizer.encode("")[:1])
    held_back = _take(unused, min(_MOST_HELD_BACK, dataset.tokens // 10 or 1))
    used = _take(unused, tokens)
    if count_tokens(used) < _LEAST_TOKENS:
        raise ValueError(
            f"too little data to calibrate on: {count_tokens(used):,} tokens are left once repeats are dropped and "
            f"{count_tokens(held_back):,} are held back, and it takes {_LEAST_TOKENS:,}. Give more, or do not calibrate"
        )
    check_vocabulary(used + held_back, spec.vocab_size)
    return used, held_back


def _load(
    data: Source,
    tokenizer: Tokenizer,
    max_length: int,
    prompt_column: str | None = None,
    completion_column: Names = None,
    parse_special_tokens: bool = False,
    prompt_template: str | None = None,
    system: str | None = None,
) -> Dataset:
    """A row is read as in fine-tuning. If it has no answer, it is read as a prompt."""
    columns = Columns(prompt_column, completion_column, needs_answer=False, template=prompt_template, system=system)
    answered = Reading(tokenizer, max_length, replace(columns, needs_answer=True), parse_special_tokens)

    def add_row(dataset: Dataset, row: Row, place: Place, reading: Reading) -> None:
        content = recognize(Row(row.cells), answered.columns) if answered.columns.shapes(row.keys) else None
        if content is None or (isinstance(content, Chat) and all(turn.role != "assistant" for turn in content.turns)):
            add_prompt(dataset, row, place, reading)
        else:
            add_examples(dataset, row, place, answered)

    return load_rows(data, Reading(tokenizer, max_length, columns, parse_special_tokens), add_row)


def _distinct_groups(dataset: Dataset, bos: Text) -> Iterator[list[Text]]:
    """In a fixed random order, the examples of each chat together. A repeat could land on both sides of the split."""
    groups: list[Group] = []
    tenth = max(dataset.tokens // 10, _SHORTEST_PIECE)
    for group in dataset.groups():
        if isinstance(group[0], TextPiece) and tenth < _LONGEST:  # a whole piece would be too much to hold back
            ids = group[0].ids
            starts = range(0, len(ids), tenth)
            groups += [[TextPiece((bos if start else []) + ids[start : start + tenth])] for start in starts]
        else:
            groups.append(group)
    seen = set()
    for index in shuffled(len(groups), "calibration"):
        texts = [example.ids for example in sequences_of(groups[index])]
        key = tuple(map(tuple, texts))
        if key not in seen:
            seen.add(key)
            yield texts


def _take(groups: Iterator[list[Text]], tokens: int) -> list[Text]:
    taken: list[Text] = []
    while tokens > 0 and (group := next(groups, None)):
        taken += group
        tokens -= count_tokens(group)
    return taken


def count_tokens(texts: Sequence[Text]) -> int:
    return sum(map(len, texts))


def batches(texts: Sequence[Text], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Ids and positions, each [1, length]. Short texts are packed into one row, where none sees another."""
    if not count_tokens(texts):
        raise ValueError("there is no text to run the model on")
    ids: list[int] = []
    positions: list[int] = []
    for text in texts:
        if ids and len(ids) + len(text) > _LONGEST:
            yield torch.tensor([ids], device=device), torch.tensor([positions], device=device)
            ids, positions = [], []
        ids += text
        positions += range(len(text))
    if ids:
        yield torch.tensor([ids], device=device), torch.tensor([positions], device=device)
