"""Hashes of the examples, by which a resumed run knows that its data is the same."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from ..data import Item, Prompt, sequences_of
from ..ops import IGNORED

# Goes up with each release that turns some unchanged file into other examples.
READING_VERSION = 2


class Fingerprints(NamedTuple):
    """Two hashes, because some templates write today's date into the prompt."""

    labelled: str
    unlabelled: str


def fingerprints(examples: Sequence[Item]) -> Fingerprints:
    """Runs store these, so the bytes that are hashed must never change."""
    labelled = hashlib.sha256()
    unlabelled = hashlib.sha256()
    for item in examples:
        if isinstance(item, Prompt):
            labelled.update(json.dumps(item.cells, default=str).encode())
    for example in sequences_of(examples):
        labels = example.labels
        learnt = [label for label in labels if label != IGNORED]
        given = [token for token, label in zip(example.ids, labels, strict=True) if label != token]
        labelled.update(array("i", [*learnt, IGNORED]))  # the last one parts an example from the next
        unlabelled.update(array("i", given))
    return Fingerprints(labelled.hexdigest(), unlabelled.hexdigest())
