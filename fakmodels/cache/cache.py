"""The cache: a row for each text, and the one place that counts a row's tokens.

A row owns no memory but its recurrent states. Its keys and values lie in pages, which it takes from the pools as it
grows, and shares with rows that start alike. There are two kinds of user. `model(ids, cache=cache)` adds to every row,
and says nothing of what the tokens are. An engine starts a row on a text, so that its pages can be found again.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..spec import MixerSpec
from .batch import Batch
from .keys import KVPages, new_state
from .pages import PAGE, pages_for
from .pool import Pool
from .prefixes import Match, Text, longest_match
from .recurrent import RecurrentState, Snapshots

LEAST_SLOTS = 2  # of a recurrent layer's ring. The state before a step outlives it, so the step may run twice.
_PROMPT_ENDING = 9  # tokens. A chat template rewrites the last few, such as "<think>", once the turn is past.
_WORTH_A_SNAPSHOT = 16  # tokens


@dataclass(eq=False, slots=True)
class Row:
    index: int
    length: int = 0  # moves on only after a pass has succeeded
    room: int = 0  # the length up to which it has pages
    is_long: bool = False  # as for `Text`
    text: Text | None = None  # what its tokens are, as far as both go
    published: int = 0  # of those, how many can be found
    floor: int = 0  # the recurrent layers hold their states for every length from this one to the row's own
    pauses: set[int] = field(default_factory=set)  # lengths at which to take snapshots

    def reads(self, ids: list[int]) -> bool:
        """Whether its text is this very list, and so grows with it."""
        return self.text is not None and self.text.ids is ids


class Run(NamedTuple):
    """One row's part in a pass."""

    row: Row
    ids: Sequence[int]
    wanted: int = 1  # of its last tokens, how many need logits
    is_chunk: bool = False  # or else each token is an entry of the pass's first block, and may be taken back
    source: int | None = None  # in place of `ids[0]`: where that token is among those that the device last chose


class Cache:
    """Made by `model.new_cache()` and passed as `model(ids, cache=cache)`. It grows as needed.

    Each row has its own length, and padding is never stored. It passes no gradient, and serves one thread at a time. A
    pass that raises adds nothing to it.
    """

    def __init__(self, layers: Sequence[MixerSpec], batch: int, device: torch.device, dtype: torch.dtype) -> None:
        self.states = [new_state(spec, device, dtype) for spec in layers]
        self.dtype = dtype  # unless a layer has had to widen its own
        self.device = device
        self.short_context = min((spec.short_context for spec in layers), default=math.inf)
        self.edits = 0  # goes up with each pass and each start, so that a user can tell that another has been
        self._paged = [state for state in self.states if isinstance(state, KVPages)]
        self._recurrent = [state for state in self.states if isinstance(state, RecurrentState)]
        windows = dict.fromkeys(layer.window for layer in self._paged)
        self.pools = [Pool([each for each in self._paged if each.window == window], device) for window in windows]
        self.snapshots = Snapshots(self._recurrent)
        self.rows: list[Row] = []
        self.slots = 0
        self._columns = 0  # of the pools' tables
        self._pass_columns = 0  # how many pages of prompts an engine reads in a pass
        self._latest_texts: deque[int] = deque()  # their lengths in pages, for as many as there are rows
        self._arrangements = 0
        self._users: list[None] = []  # not a lock, which could not be copied or pickled
        self.arrange(batch, LEAST_SLOTS)

    @property
    def lengths(self) -> tuple[int, ...]:
        """How many tokens each row has seen."""
        return tuple(row.length for row in self.rows)

    @property
    def nbytes(self) -> int:
        states = len(self.rows) * self.slots + len(self.snapshots)
        return states * self.state_bytes + sum(pool.pages.size * pool.page_bytes for pool in self.pools)

    def reserve(self, tokens: int) -> None:
        """Make room for this many tokens in each row. A sliding layer holds little more than its window."""
        self.plan([tokens] * len(self.rows))

    def expect(self, tokens: int) -> None:
        """Say how long the texts will be, before they are passed in chunks. Only LongRoPE needs to know."""
        for row in self.rows:
            if row.length == 0:
                row.is_long = tokens > self.short_context

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other users out for a while."""
        self._users.append(None)
        try:
            if len(self._users) > 1:
                raise RuntimeError("this cache is in use by another call: give each thread a cache of its own")
            yield
        finally:
            self._users.pop()

    # Passes

    @contextmanager
    def placing(self, shape: tuple[int, int], mask: Tensor | None, keep: int) -> Iterator[Batch]:
        """Around a model's own pass, which adds to every row the tokens that `mask` marks, and wants `keep` logits."""
        if shape[0] != len(self.rows):
            raise ValueError(f"the cache was made for a batch of {len(self.rows)}, not {shape[0]}")
        with self.held():
            real = np.ones(shape, bool) if mask is None else np.array(mask.tolist())
            counts = real.sum(axis=1).tolist()
            runs = [Run(row, range(count), is_chunk=True) for row, count in zip(self.rows, counts, strict=True)]
            for run in runs:
                self._prepare_own(run)
            are_long = [row.is_long or row.length + len(ids) > self.short_context for row, ids, *_ in runs]
            positions = np.where(real, np.array(self.lengths)[:, None] + real.cumsum(axis=1) - 1, -1)
            host = np.stack([positions, np.indices(shape)[0]], dtype=np.int64).reshape(2, -1)
            on_device = ops.upload(host, self.device)
            places = ops.Places(on_device[0], on_device[1], [shape], host)
            kept = np.arange(shape[1])[-keep:] if keep else None
            with self.advancing(runs):
                yield Batch(self.states, places, shape, kept, self.long_flags(np.repeat(are_long, shape[1])))
            for row, is_long in zip(self.rows, are_long, strict=True):
                row.is_long = is_long
            for pool in self.pools:  # a sliding layer held all of a long chunk
                if pool.pages.size > self._worth_keeping(pool):
                    pool.compact(self._worth_keeping(pool))

    @contextmanager
    def advancing(self, runs: Sequence[Run]) -> Iterator[None]:
        """Around a pass that adds these runs, for which the rows have room. Only here does a length grow."""
        self.edits += 1
        for pool in self.pools:
            pool.flush()
        for run in runs if self._recurrent else ():
            undoable = 0 if run.is_chunk else self.slots - 1
            run.row.floor = max(run.row.floor, run.row.length + len(run.ids) - undoable)
        yield
        for row, ids, _, is_chunk, _ in runs:
            row.length += len(ids)
            if row.pauses:
                self._take_due_snapshots(row)
            if is_chunk:
                self._settle(row)

    def long_flags(self, are_long: np.ndarray) -> Tensor | None:
        """For `Batch.is_long`."""
        return None if self.short_context == math.inf else ops.upload(are_long.astype(np.float32), self.device)

    def pieces(self, row: Row, count: int) -> list[int]:
        """The sizes of the blocks in which one pass can read up to `count` tokens of a prompt.

        A block leaves its last state in the ring. Two fit, for a snapshot between them, if they end in different slots.
        """
        pauses = sorted(pause - row.length for pause in row.pauses if pause - row.length < count)
        first = pauses[0] if pauses else count
        second = pauses[1] if len(pauses) > 1 else count
        return [first, second - first] if (second - first) % self.slots else [first]

    @property
    def longest_step(self) -> float:
        """How many tokens of one row a pass may carry outside a chunk, and take back afterwards all but the first."""
        return self.slots - 1 if self._recurrent else math.inf

    @property
    def allocations(self) -> int:
        """Goes up whenever tensors are replaced, which ends any recording that reads them."""
        widenings = sum([layer.widenings for layer in self._paged])
        return self._arrangements + widenings + sum([pool.allocations for pool in self.pools])

    # A row's life in an engine

    def text(self, ids: list[int], salt: object = None) -> Text:
        return Text(ids, salt, len(ids) > self.short_context)

    def match(self, text: Text) -> Match:
        return longest_match(text, self.pools, self.snapshots if self._recurrent else None)

    def start(self, row: Row, text: Text, match: Match, spare: int = 0) -> bool:
        """Give an empty row the matched start of a text, and pages for the rest. False if `spare` would not be left."""
        self.edits += 1
        length = match.length
        columns = pages_for(len(text.ids))
        whole = length // PAGE  # the columns that are shared
        self._widen_tables(columns)
        matched = list(zip(self.pools, match.pages, strict=True)) if length else []
        for pool, pages in matched:
            first = pool.first_seen(length)
            pool.share(row.index, first, pages[first:whole])
        needs = [pool.most_held(pool.missing(row.index, columns)) + spare for pool in self.pools]
        if not all(self._provide(pool, need) for pool, need in zip(self.pools, needs, strict=True)):
            self.release(row)
            return False
        for pool in self.pools:
            pool.extend(row.index, columns if pool.window is None else pages_for(length))
        if length % PAGE:  # the match ends within a page, which the row will write to
            for pool, pages in matched:
                pool.copy(pages[whole], row.index, whole)
        row.text = text
        row.is_long = text.is_long
        row.length = length
        row.published = whole * PAGE
        if self._recurrent:
            self._start_recurrent(row, text, match)
        return True

    def make_room(self, row: Row, length: int) -> bool:
        """Whether the row has pages for so many tokens, after taking any that it lacks."""
        if length <= row.room:
            return True
        self._settle(row)
        columns = pages_for(length)
        self._widen_tables(columns)
        if not all(self._provide(pool, pool.missing(row.index, columns)) for pool in self.pools):
            return False
        for pool in self.pools:
            pool.extend(row.index, columns)
        row.room = columns * PAGE
        return True

    def pause_at(self, row: Row, length: int) -> None:
        """Another text will go on from here, to which recurrent layers could not come back."""
        if self._recurrent and length > row.length:
            row.pauses.add(length)

    def rewind(self, row: Row, length: int) -> None:
        """Take back drafts."""
        row.length = min(row.length, length)

    def publish(self, row: Row) -> None:
        """Let other texts find the row's pages."""
        if row.text is None or (length := min(row.length, len(row.text.ids))) <= row.published:
            return
        for column in range(row.published // PAGE, pages_for(length)):
            prefix, tokens = row.text.label(min(length, (column + 1) * PAGE))
            for pool in self.pools:
                pool.label(row.index, column, prefix, tokens)
        row.published = length

    def seal(self, row: Row) -> None:
        """The row's text is over. Its tokens stay, and a later text that starts with them finds them."""
        self.publish(row)
        if row.text:
            self._latest_texts.append(pages_for(row.length))
        if row.text and self._recurrent and max(row.floor, _WORTH_A_SNAPSHOT) <= row.published <= row.length:
            self.snapshots.take(row.text.label(row.published), row.index, row.published)
        row.text = None
        row.pauses.clear()

    def release(self, row: Row, *, is_spoiled: bool = False) -> None:
        """Empty the row. Spoiled keys may not be numbers, so nobody may find them again."""
        if is_spoiled:
            self.snapshots.clear()
            row.text = None
        self.seal(row)
        for pool in self.pools:
            pool.release(row.index, is_spoiled=is_spoiled)
        row.length = row.room = row.published = row.floor = 0
        row.is_long = False

    def forget_prefixes(self) -> None:
        """Rows may go on, but nothing that the cache holds now, or that follows from it, will be found again."""
        for row in self.rows:
            row.text = None
            row.pauses.clear()
        for pool in self.pools:
            pool.pages.forget_all()
        self.snapshots.clear()

    def clear(self) -> None:
        self.forget_prefixes()
        for row in self.rows:
            self.release(row)

    # Sizes

    @property
    def state_bytes(self) -> int:
        """Of one copy of a row's recurrent states."""
        return sum(layer.state_bytes for layer in self._recurrent)

    def arrange(self, rows: int, slots: int, pass_tokens: int = 0) -> None:
        """Have so many rows, and slots in each recurrent ring. A change to either empties the cache."""
        self._pass_columns = pages_for(pass_tokens)
        if rows == len(self.rows) and (slots == self.slots or not self._recurrent):
            return
        self.clear()
        self.rows = [Row(index) for index in range(rows)]
        self._latest_texts = deque(maxlen=rows)
        self.slots = slots
        self._arrangements += 1
        for layer in self._recurrent:
            layer.resize(rows, slots)
        for pool in self.pools:
            pool.reshape_table(rows, self._columns)

    def lift_limits(self) -> None:
        for pool in self.pools:
            pool.limit = math.inf

    def most_pages(self, pool: Pool, rows: int, columns: int) -> int:
        """What so many rows can use of a pool, if their texts have so many pages."""
        return min(rows * columns, rows * pool.most_held(columns) + self._pass_columns)

    def plan(self, lengths: Sequence[int]) -> None:
        """Grow now for texts of these lengths. Each growth copies the keys, and ends the recordings."""
        columns = [pages_for(length) for length in lengths]
        self._widen_tables(max(columns, default=0))
        for pool in self.pools:
            needed = min(sum(columns), sum(map(pool.most_held, columns)) + self._pass_columns)
            if needed > pool.pages.size:
                self._grow(pool, needed)

    def _provide(self, pool: Pool, count: int) -> bool:
        """A pool grows to keep the latest texts too. Older prefixes give way, so short texts take little memory."""
        pages = pool.pages
        needed = pages.in_use + count
        if count > pages.free and pages.size < needed + sum(self._latest_texts):
            self._grow(pool, needed)
        return count <= pages.available

    def _grow(self, pool: Pool, needed: int) -> None:
        pool.grow(max(needed, min(2 * pool.pages.size, self._worth_keeping(pool))))

    def _worth_keeping(self, pool: Pool) -> int:
        """Room for a longest text in every row."""
        return self.most_pages(pool, len(self.rows), self._columns)

    def _widen_tables(self, columns: int) -> None:
        if columns > self._columns:
            self._columns = max(columns, 2 * self._columns)
            for pool in self.pools:
                pool.reshape_table(len(self.rows), self._columns)

    def _settle(self, row: Row) -> None:
        self.publish(row)
        for pool in self.pools:
            pool.slide(row.index, row.length)

    def _prepare_own(self, run: Run) -> None:
        row, count = run.row, len(run.ids)
        self.seal(row)
        if row.length == 0:
            row.floor = 0
        if row.length < row.floor:
            raise RuntimeError("a failed pass changed the state of this cache's recurrent layers: start a new one")
        if row.length > 0 and not row.is_long and row.length + count > self.short_context:
            raise ValueError(
                f"this model's RoPE changes for a text of more than {self.short_context:,} tokens, so the cached "
                "keys would be wrong: start a new cache, and call its `expect` with the whole length"
            )
        if not self.make_room(row, max(1, row.length + count)):
            raise MemoryError(f"no memory is left for a cache of {row.length + count:,} tokens")

    def _start_recurrent(self, row: Row, text: Text, match: Match) -> None:
        row.floor = match.length
        if match.length:
            self.snapshots.restore(text.label(match.length), row.index, match.length)
        ending = len(text.ids) - _PROMPT_ENDING
        if ending >= _WORTH_A_SNAPSHOT:
            self.pause_at(row, ending)
        if match.length + _WORTH_A_SNAPSHOT <= match.seen < ending:  # such as a system prompt, which will come again
            self.pause_at(row, match.seen)

    def _take_due_snapshots(self, row: Row) -> None:
        for length in sorted(pause for pause in row.pauses if pause <= row.length):
            row.pauses.remove(length)
            if row.text:
                self.snapshots.take(row.text.label(length), row.index, length)
