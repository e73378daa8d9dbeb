"""The cache: what each layer remembers of each row, and the one place that counts a row's tokens."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import ops
from ..spec import MixerSpec
from .keys import LayerState, Placement, Snapshot, new_state
from .recurrent import RecurrentState, RowHistory


@dataclass
class _Row:
    length: int = 0
    written: int = 0  # the furthest that any pass has reached, even one that failed or was taken back
    ids: list[int] = field(default_factory=list)  # of its first tokens, as far as they are known
    history: RowHistory = field(default_factory=RowHistory)
    is_long: bool = False  # its text passes LongRoPE's short context, so all its tokens get the long factors


class Cache:
    """Made by `model.new_cache()` and passed as `model(ids, cache=cache)`. It grows as needed.

    Each row has its own length, and padding is never stored. A length moves on only after its pass has succeeded.
    """

    def __init__(self, layers: Sequence[MixerSpec], batch: int, device: torch.device, dtype: torch.dtype) -> None:
        self.states: Sequence[LayerState] = [new_state(spec, batch, device, dtype) for spec in layers]
        self.dtype = dtype  # unless a layer has had to widen its own
        self._recurrent = [state for state in self.states if isinstance(state, RecurrentState)]
        self._short_context = min((spec.short_context for spec in layers), default=math.inf)
        self._device = device
        self._rows = [_Row() for _ in range(batch)]
        self._capacity = 0
        self._rewinds = False
        self._longest_step = min(state.longest_step for state in self.states)
        self._edits = 0
        self._users: list[None] = []  # not a lock, which could not be copied or pickled

    @property
    def lengths(self) -> tuple[int, ...]:
        """How many tokens each row has seen."""
        return tuple(row.length for row in self._rows)

    @property
    def nbytes(self) -> int:
        return len(self._rows) * self.row_bytes(self._capacity)

    def reserve(self, tokens: int) -> None:
        """Make room for this many tokens in each row. A sliding layer holds little more than its window."""
        if tokens > self._capacity:
            self.resize(len(self._rows), tokens)

    def expect(self, tokens: int) -> None:
        """Say how long the texts will be, before they are passed in chunks. Only LongRoPE needs to know."""
        for row in self._rows:
            if row.length == 0:
                row.is_long = tokens > self._short_context

    # For a model's forward pass

    @contextmanager
    def placing(self, batch: int, length: int, mask: Tensor | None) -> Iterator[Placement]:
        """Around a pass that adds up to `length` tokens to every row: those that `mask` [batch, length] marks."""
        if batch != len(self._rows):
            raise ValueError(f"the cache was made for a batch of {len(self._rows)}, not {batch}")
        with self.held():
            before = torch.tensor(self.lengths, device="cpu")[:, None]
            if mask is None:
                positions = before + torch.arange(length, device="cpu")
                counts = [length] * batch
            else:
                mask = mask.cpu()
                positions = (before + mask.cumsum(dim=1)) * mask - 1
                counts = mask.sum(dim=1).tolist()
            needed = max(self.lengths) + length
            if needed > self._capacity:
                self.reserve(max(needed, 2 * self._capacity))
            with self._advancing(dict(enumerate(counts))):
                yield Placement(self.states, ops.upload(positions, self._device), is_long=self.are_long(range(batch)))

    # For generation, which knows its tokens' ids and gives each request a row

    @property
    def rows(self) -> int:
        return len(self._rows)

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def edits(self) -> int:
        """Goes up with every change to a row, so that a caller can tell whether another has changed it."""
        return self._edits

    @property
    def allocations(self) -> int:
        return sum(state.allocations for state in self.states)

    @property
    def longest_step(self) -> float:
        """How many tokens of one row a step may carry."""
        return self._longest_step

    def length(self, row: int) -> int:
        return self._rows[row].length

    def reach(self, length: int) -> float:
        """How long a text of this length may grow, before all of it must be read again."""
        return self._short_context if length <= self._short_context else math.inf

    def is_outgrown(self, row: int, length: int) -> bool:
        """Whether the row's keys have LongRoPE's short factors, and a text of this length needs the long ones."""
        return length > self._short_context and not self._rows[row].is_long

    def are_long(self, rows: Iterable[int]) -> Tensor | None:
        """For `Placement.is_long`."""
        if self._short_context == math.inf:
            return None
        return torch.tensor([self._rows[row].is_long for row in rows], dtype=torch.float32, device=self._device)

    def row_bytes(self, capacity: int) -> int:
        return sum(state.row_bytes(capacity) for state in self.states)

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

    @contextmanager
    def extending(
        self, new_ids: Mapping[int, Sequence[int]], *, stepwise: bool = False
    ) -> Iterator[Mapping[int, Snapshot]]:
        """Around a pass that adds these ids to these rows. The room for them must have been reserved.

        In a `stepwise` pass each token is a batch entry. Any other is one row's chunk, and must fill in the snapshots.
        """
        if any(self.length(row) + len(ids) > self._capacity for row, ids in new_ids.items()):
            raise ValueError(f"the cache has room for only {self._capacity} tokens in a row")
        due = [
            Snapshot(row, length)
            for row, ids in new_ids.items()
            for length in sorted(self._rows[row].history.wanted)
            if 0 < length - self.length(row) <= len(ids)
        ]
        with self._advancing({row: len(ids) for row, ids in new_ids.items()}, stepwise):
            yield {} if stepwise else {snapshot.length - self.length(snapshot.row): snapshot for snapshot in due}
        for snapshot in due:
            for state in self._recurrent if stepwise else ():
                state.save(snapshot)
            if len(snapshot.tensors) == len(self._recurrent):  # a user's code may have skipped a layer
                self._rows[snapshot.row].history.keep(snapshot)
        for index, ids in new_ids.items():
            row = self._rows[index]
            if len(row.ids) + len(ids) == row.length:
                row.ids += ids

    def resize(self, rows: int, capacity: int) -> None:
        """Rows that are still there, and still fit, keep their tokens."""
        for index, row in enumerate(self._rows[:rows]):
            if row.written > capacity:
                self.rewind(index, 0)
        kept = self._rows[:rows] + [_Row() for _ in range(rows - len(self._rows))]
        self._edits += 1
        try:
            for state in self.states:
                state.resize(capacity, [row.written for row in kept])
        except BaseException:  # out of memory, or interrupted: the layers now differ in size, so start again
            self._rows = [_Row() for _ in self._rows]
            self._capacity = 0
            for state in self.states:
                state.resize(0, [0] * len(self._rows))
            raise
        self._rows = kept
        self._capacity = capacity

    def allow_rewinding(self) -> None:
        """Give the layers the spare slots that drafts need. The first call empties the cache."""
        if not self._rewinds:
            self.clear()
            for state in self.states:
                state.allow_rewinding()
            self.resize(len(self._rows), self._capacity)
            self._longest_step = min(state.longest_step for state in self.states)
            self._rewinds = True

    def reusable(self, row: int, ids: Sequence[int]) -> int:
        """How many of these tokens the row holds and can go on from, leaving at least one to run."""
        held = self._rows[row]
        if held.is_long != (len(ids) > self._short_context):
            return 0
        length = held.history.longest_within(min(common_prefix(held.ids, ids), len(ids) - 1))
        return length if self._can_resume(held, length) else 0

    def reuse(self, row: int, ids: Sequence[int]) -> int:
        """Leave in `row` the longest start of these tokens that any row holds, and return its length."""
        lengths = [self.reusable(index, ids) for index in range(len(self._rows))]
        length = max(lengths)
        shared = max(common_prefix(each.ids, ids) for each in self._rows) if self._recurrent else 0
        if lengths[row] == length:
            self.rewind(row, length)
        else:
            self._copy(lengths.index(length), row, length)
        self._rows[row].is_long = len(ids) > self._short_context
        if self._recurrent:
            self._rows[row].history.plan(length, shared, len(ids))
        return length

    def rewind(self, row: int, length: int) -> None:
        """Take back all but a row's first `length` tokens. Recurrent layers limit that to drafts and snapshots."""
        held = self._rows[row]
        length = min(length, held.length)
        self._restore(row, held.history, length)
        self._edits += 1
        del held.ids[length:]
        held.length = length
        held.history = held.history.cut(length)
        if length == 0 and held.written:
            for state in self.states:
                state.clear_row(row, held.written)
            held.written = 0

    def clear(self) -> None:
        for row in range(len(self._rows)):
            self.rewind(row, 0)
        self.expect(0)

    def forget_ids(self) -> None:
        """Rows may go on, but nothing that they hold now will be reused."""
        for row in self._rows:
            row.ids = []

    def _copy(self, source: int, target: int, length: int) -> None:
        held = self._rows[source]
        self.rewind(target, 0)
        self._rows[target].written = held.written
        for state in self.states:
            state.copy_row(source, target, length, held.written)
        self._restore(target, held.history, length)
        history = RowHistory(floor=length, snapshots=held.history.cut(length).snapshots)
        self._rows[target] = _Row(length, held.written, held.ids[:length], history)

    def _restore(self, row: int, history: RowHistory, length: int) -> None:
        """Put the recurrent states after `length` tokens back, if the rings no longer hold them."""
        if not 0 < length < history.floor:
            return
        if history.longest_within(length) != length:
            raise ValueError(f"this cache's recurrent layers cannot go back to {length} tokens")
        for state in self._recurrent:
            state.restore(row, history.cut(length).snapshots[-1])

    def _can_resume(self, row: _Row, length: int) -> bool:
        if length in (0, row.written):
            return True
        return all(state.can_resume(length, row.written) for state in self.states)

    @contextmanager
    def _advancing(self, counts: Mapping[int, int], stepwise: bool = False) -> Iterator[None]:
        """Around a pass that adds so many tokens to each of these rows. Only here does a length grow."""
        for index, count in counts.items():
            row = self._rows[index]
            if row.length == 0:
                self.rewind(index, 0)  # of whatever a failed pass left
            if not self._can_resume(row, row.length):
                raise RuntimeError("a failed pass replaced keys that this cache's sliding layers need: start a new one")
            if row.length < row.history.floor:
                raise RuntimeError("a failed pass changed the state of this cache's recurrent layers: start a new one")
            if row.length > 0 and self.is_outgrown(index, row.length + count):
                raise ValueError(
                    f"this model's RoPE changes for a text of more than {self._short_context:,} tokens, so the cached "
                    "keys would be wrong: start a new cache, and call its `expect` with the whole length"
                )
        were_long = {index: self._rows[index].is_long for index in counts}
        for index, count in counts.items():
            row = self._rows[index]
            row.is_long |= row.length + count > self._short_context
            row.written = max(row.written, row.length + count)
            if self._recurrent and count:
                undoable = self._recurrent[0].slots - 1 if stepwise else 0
                row.history.floor = max(row.history.floor, row.length + count - undoable)
        self._edits += 1
        try:
            yield
        except BaseException:
            for index, was_long in were_long.items():
                self._rows[index].is_long = was_long
            raise
        for index, count in counts.items():
            self._rows[index].length += count


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two lists start with alike. Comparing slices keeps the work in C."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return bisect_left(range(shorter), True, key=lambda index: first[: index + 1] != second[: index + 1])
