"""Finding the longest start of a text that the cache can go on from.

Every pool must hold the pages that the next token will read: all of them, or under a sliding window only the last
few. Recurrent layers must have a snapshot at that very token. The last page may match in part, and is then copied.
"""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from .pages import PAGE, Tokens, pages_for
from .pool import Pool
from .recurrent import Label, Snapshots

WORTH_SHARING = 4  # tokens. Fewer are read sooner than their page is copied.


class Text:
    """Token ids, to which their owner may append. Only texts with the same `salt` share anything."""

    def __init__(self, ids: list[int], salt: object, is_long: bool) -> None:
        self.ids = ids
        self.is_long = is_long  # it passes LongRoPE's short context, so all its tokens get the long factors
        self._hashes = [_hash(ascii((salt, is_long)).encode())]

    def prefix(self, column: int) -> bytes:
        """A hash of the salt, and of the tokens before this page."""
        while len(self._hashes) <= column:
            self._hashes.append(_hash(self._hashes[-1] + array("q", self.page(len(self._hashes) - 1)).tobytes()))
        return self._hashes[column]

    def page(self, column: int) -> Tokens:
        return tuple(self.ids[column * PAGE : (column + 1) * PAGE])

    def label(self, length: int) -> Label:
        """Names the first `length` tokens."""
        column = (length - 1) // PAGE
        return self.prefix(column), tuple(self.ids[column * PAGE : length])


class Match(NamedTuple):
    length: int = 0  # of the start that need not be read
    pages: Sequence[Sequence[int]] = ()  # for each pool, by column
    seen: int = 0  # of the start that an earlier text had too, which may be more


def longest_match(text: Text, pools: Sequence[Pool], snapshots: Snapshots | None) -> Match:
    """It leaves at least one token to read, for its logits."""
    most = len(text.ids) - 1
    found: list[list[tuple[int, int]]] = [[] for _ in pools]  # each column's page, and how many of its tokens match
    counts = []
    for column in range(pages_for(most)):
        prefix, tokens = text.prefix(column), text.page(column)
        for pool, pages in zip(pools, found, strict=True):
            pages.append(pool.pages.find(prefix, tokens))
        counts.append(min([PAGE, most - column * PAGE, *(pages[-1][1] for pages in found)]))
        if any(pool.window is None and pages[-1][1] < PAGE for pool, pages in zip(pools, found, strict=True)):
            break

    seen = max((column * PAGE + count for column, count in enumerate(counts) if count), default=0)
    snapshot_prefixes = set() if snapshots is None else snapshots.prefixes
    for column, count in reversed(list(enumerate(counts))):
        lengths = range(column * PAGE + count, column * PAGE, -1)
        if snapshots is None:
            length = max(lengths, default=0)
        elif text.prefix(column) in snapshot_prefixes:
            length = next((each for each in lengths if text.label(each) in snapshots), 0)
        else:
            continue
        windows = (pages[pool.first_seen(length) : column] for pool, pages in zip(pools, found, strict=True))
        if length >= WORTH_SHARING and all(held == PAGE for window in windows for _, held in window):
            return Match(length, [[page for page, _ in pages] for pages in found], seen)
    return Match(seen=seen)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two lists start with alike. Comparing slices keeps the work in C."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return bisect_left(range(shorter), True, key=lambda index: first[: index + 1] != second[: index + 1])


def _hash(data: bytes) -> bytes:
    """One that no client can make collide with another's."""
    return hashlib.blake2b(data, digest_size=16).digest()
