"""One training example, and a way to look at it."""

from dataclasses import dataclass
from itertools import groupby

from fakmodels.text import Tokenizer

UNLABELLED = -100


@dataclass(frozen=True)
class Example:
    """`labels` lines up with `ids`, unshifted: the id where the model should learn it, and -100 elsewhere."""

    ids: list[int]
    labels: list[int]


def show(example: Example, tokenizer: Tokenizer) -> str:
    """The example's text, with what the model learns between [[ and ]]."""
    runs = []
    for learnt, run in groupby(zip(example.ids, example.labels, strict=True), lambda pair: pair[1] != UNLABELLED):
        text = b"".join(tokenizer.token_bytes(token) for token, _ in run)
        runs.append(b"[[" + text + b"]]" if learnt else text)
    return b"".join(runs).decode(errors="replace")
