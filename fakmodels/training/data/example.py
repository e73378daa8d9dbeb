"""One training example, and a way to look at it."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from fakmodels.escaping import escaped
from fakmodels.ops import IGNORED
from fakmodels.text import Tokenizer


@dataclass(frozen=True)
class Example:
    """`labels` lines up with `ids`, unshifted: the id where the model should learn it, and -100 elsewhere."""

    ids: list[int]
    labels: list[int]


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


def labelled_tokens(examples: Iterable[Example]) -> int:
    """How many tokens the loss is taken over. Nothing comes before an example's first token to predict it."""
    predicted = (example.labels[1:] for example in examples)
    return sum(len(labels) - labels.count(IGNORED) for labels in predicted)


def show(example: Example, tokenizer: Tokenizer) -> str:
    """The example's text, with what the model learns between [[ and ]], and control characters escaped."""
    tokens = [(token, label != IGNORED) for token, label in zip(example.ids, example.labels, strict=True)]
    runs = []
    for learnt, run in groupby(tokens, key=lambda pair: pair[1]):
        text = b"".join(tokenizer.token_bytes(token) for token, _ in run)
        runs.append(b"[[" + text + b"]]" if learnt else text)
    return escaped(b"".join(runs).decode(errors="replace"))
