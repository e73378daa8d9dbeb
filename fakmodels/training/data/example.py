"""One training example, and a way to look at it."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from fakmodels.ops import IGNORED
from fakmodels.text import Tokenizer


@dataclass(frozen=True)
class Example:
    """`labels` lines up with `ids`, unshifted: the id where the model should learn it, and -100 elsewhere."""

    ids: list[int]
    labels: list[int]


def show(example: Example, tokenizer: Tokenizer) -> str:
    """The example's text, with what the model learns between [[ and ]]."""
    runs = []
    for learnt, run in groupby(zip(example.ids, example.labels, strict=True), lambda pair: pair[1] != IGNORED):
        text = b"".join(tokenizer.token_bytes(token) for token, _ in run)
        runs.append(b"[[" + text + b"]]" if learnt else text)
    return b"".join(runs).decode(errors="replace")


def labelled_tokens(examples: Iterable[Example]) -> int:
    """How many tokens the loss is taken over. Nothing comes before an example's first token to predict it."""
    predicted = (example.labels[1:] for example in examples)
    return sum(len(labels) - labels.count(IGNORED) for labels in predicted)
