"""What each objective trains on, and a way to look at it."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from ..ops import IGNORED
from ..text import Tokenizer
from ..text.messages import Message
from ..utils.escaping import escaped


@dataclass(frozen=True)
class Example:
    """`labels` lines up with `ids`, unshifted: the id where the model should learn it, and -100 elsewhere."""

    ids: list[int]
    labels: list[int]

    @property
    def sequences(self) -> list["Example"]:
        return [self]


class TextPiece(Example):
    """An example in which every token but the first is learnt.

    A corpus has many, so each keeps 2 or 4 bytes a token where two lists would take 48, and makes the lists on demand.
    """

    def __init__(self, ids: list[int]) -> None:
        self._packed = array("H" if max(ids) < 2**16 else "I", ids)

    @property
    def ids(self) -> list[int]:
        return self._packed.tolist()

    @property
    def labels(self) -> list[int]:
        return [IGNORED, *self._packed[1:].tolist()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Example) and self.ids == other.ids and self.labels == other.labels


@dataclass(frozen=True)
class Pair:
    """Two replies to one prompt. Each is one example, unless it calls tools and the template then needs several."""

    chosen: list[Example]
    rejected: list[Example]

    @property
    def sequences(self) -> list[Example]:
        return self.chosen + self.rejected


@dataclass(frozen=True)
class Prompt:
    """What the model is to answer, with the row that a reward function judges the answer by."""

    ids: list[int]
    asked: Any  # as the row has it: a text, or messages
    cells: dict[str, Any]
    place: str
    messages: list[Message] = field(default_factory=list)  # as the model reads it

    @property
    def sequences(self) -> list[Example]:
        return [Example(self.ids, [IGNORED] * len(self.ids))]


Item = Example | Pair | Prompt


def sequences_of(items: Iterable[Item]) -> list[Example]:
    return [sequence for item in items for sequence in item.sequences]


def labelled_example(ids: list[int], learnt: list[bool]) -> Example:
    labels = [token if is_learnt else IGNORED for token, is_learnt in zip(ids, learnt, strict=True)]
    return Example(ids, [IGNORED, *labels[1:]])


def token_count(examples: Iterable[Example]) -> int:
    return sum(len(example.ids) for example in examples)


def labelled_tokens(examples: Iterable[Example]) -> int:
    """How many tokens the loss is taken over. Nothing comes before an example's first token to predict it."""
    predicted = (example.labels[1:] for example in examples)
    return sum(len(labels) - labels.count(IGNORED) for labels in predicted)


def check_vocabulary(texts: Iterable[list[int]], vocab_size: int) -> None:
    largest = max(map(max, texts), default=0)
    if largest >= vocab_size:
        raise ValueError(f"the data has the token id {largest:,}, but the model's vocabulary is {vocab_size:,}")


def show(example: Example, tokenizer: Tokenizer) -> str:
    """The example's text, with what the model learns between [[ and ]], and control characters escaped."""
    tokens = [(token, label != IGNORED) for token, label in zip(example.ids, example.labels, strict=True)]
    runs = []
    for learnt, run in groupby(tokens, key=lambda pair: pair[1]):
        text = b"".join(tokenizer.token_bytes(token) for token, _ in run)
        runs.append(b"[[" + text + b"]]" if learnt else text)
    return escaped(b"".join(runs).decode(errors="replace"))
