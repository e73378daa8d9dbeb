"""Which requests run, in which rows of the cache, and how large that cache is."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice

from ..cache.cache import common_prefix
from .request import Event, Request
from .runner import Runner

FIRST_ROOM = 1024  # for new tokens; the cache then grows by half at a time
ROOM_MULTIPLE = 256  # so that a later call is likely to fit, and to find its steps recorded
_WORTH_SHARING = 4  # tokens of a common start, for which a request will wait a step
_OUT_OF_MEMORY = MemoryError, OSError, RuntimeError  # from Python, from mmap and from torch


class Scheduler:
    """Requests are admitted in order. A finished one's row keeps its keys, until another request needs the row.

    All rows have one capacity. If `cache_bytes` cannot give it to `max_batch` rows, there are fewer, and a request that
    loses its row waits and then reads its tokens again.
    """

    def __init__(self, runners: Sequence[Runner], max_batch: int, cache_bytes: int | None) -> None:
        self.waiting: deque[Request] = deque()
        self.running: dict[int, Request] = {}  # by row
        self._runners = runners  # the model's, then any draft model's, whose cache has the same shape
        self._cache = runners[0].cache
        self._max_batch = max_batch
        self._cache_bytes = cache_bytes
        self._releases = 0
        self._released_at: dict[int, int] = {}  # by row
        self._pauses: dict[int, int] = {}  # by row: the first length at which a waiting request wants to copy it
        self.context = self._longest(rows=1)
        if not self.context:
            raise ValueError(f"cache_bytes must be at least {self._row_bytes(1):,}, which one token takes")
        if self._cache.rows < max_batch or cache_bytes is not None:
            self._resize(max_batch, 0)
        self.realign()

    def schedule(self) -> tuple[list[Request], list[Event]]:
        """Before a step: every running request gets room for its tokens, and waiting ones get the free rows.

        Returns the requests that start now, and the ends of those for which the machine had no memory.
        """
        self.release_finished()
        self._pauses.clear()
        failures = []
        outgrown = [request for request in self.running.values() if len(request.tokens) > self._cache.capacity]
        try:
            if outgrown:
                self._resize(*self._shape_for(self.running.values()))
        except _OUT_OF_MEMORY as error:
            failures += [request.fail(error) for request in outgrown]
            self._start_over()
        for row, request in self.running.items():
            if self._cache.is_outgrown(row, len(request.tokens)):  # its keys were for a short text
                self._cache.reuse(row, request.tokens)
        started, refused = self._admit_waiting()
        return started, failures + refused

    def release_finished(self) -> None:
        for row in [row for row, request in self.running.items() if request.finish is not None]:
            if self.running.pop(row).error is not None:
                self._cache.rewind(row, 0)  # its keys may not be numbers
            self._releases += 1
            self._released_at[row] = self._releases

    def drop_cancelled(self) -> None:
        self.waiting = deque(request for request in self.waiting if request.finish is None)

    def realign(self) -> None:
        """After the cache was changed under them, requests go on from whatever their rows still hold of theirs."""
        for runner in self._runners[1:]:
            if runner.cache.rows != self._cache.rows or runner.cache.capacity < self._cache.capacity:
                runner.resize(self._cache.rows, self._cache.capacity)
        for row, request in self.running.items():
            self._cache.reuse(row, request.tokens)

    def unread(self, row: int) -> list[int]:
        """The tokens that this row's request may read in the coming step."""
        return self.running[row].tokens[self._cache.length(row) : self._pauses.get(row)]

    def _admit_waiting(self) -> tuple[list[Request], list[Event]]:
        started = []
        failures = []
        followers: list[Request] = []  # they await a shared start. Others may pass them, but not take their places.
        while self.waiting and len(self.running) + len(followers) < self._max_batch:
            request = self.waiting[0]
            try:
                if request.finish is None and not self._make_room(request):
                    break
            except _OUT_OF_MEMORY as error:
                failures.append(request.fail(error))
                self._start_over()
                continue
            self.waiting.popleft()
            if request.finish is not None:
                continue
            if self._awaits_shared_start(request):
                followers.append(request)
                continue
            reused = self._admit(request)
            if not request.has_begun:
                request.cached_tokens = reused
                started.append(request)
        self.waiting.extendleft(reversed(followers))
        return started, failures

    def _admit(self, request: Request) -> int:
        """Give it a row, and return how many of its tokens that already holds."""
        cache = self._cache
        free = [row for row in range(cache.rows) if row not in self.running]
        held = {row: cache.reusable(row, request.tokens) for row in free}
        row = max(free, key=held.__getitem__)
        continues = held[row] > 0 and held[row] >= cache.length(row) - 1
        if not continues:  # that row's own chat may come back, so copy from it to the one that has been idle longest
            row = min(free, key=lambda row: self._released_at.get(row, 0))
        self.running[row] = request
        return cache.reuse(row, request.tokens)

    def _awaits_shared_start(self, request: Request) -> bool:
        """Whether a running request is about to read tokens that this one starts with.

        That one pauses where the two part, since a sliding or recurrent layer could not come back there.
        """
        cache = self._cache
        for row, other in self.running.items():
            if len(other.tokens) - cache.length(row) < _WORTH_SHARING:
                continue
            shared = min(common_prefix(other.tokens, request.tokens), len(request.tokens) - 1)
            if shared - cache.length(row) < _WORTH_SHARING:
                continue
            held = max(cache.reusable(any_row, request.tokens) for any_row in range(cache.rows))
            if shared - held >= _WORTH_SHARING:
                self._pauses[row] = min(shared, self._pauses.get(row, shared))
                return True
        return False

    # Memory

    def _make_room(self, request: Request) -> bool:
        """Whether there is a free row that is long enough, once the cache has been resized if that harms nobody."""
        if len(self.running) < self._cache.rows and len(request.tokens) <= self._cache.capacity:
            return True
        rows, capacity = self._shape_for([*self.running.values(), request])
        if rows <= len(self.running) or any(row >= rows for row in self.running):
            return False
        self._resize(rows, capacity)
        return True

    def _shape_for(self, requests: Iterable[Request]) -> tuple[int, int]:
        """Rows and capacity. Room to grow is given generously, but never at the price of a row."""
        requests = list(requests)
        needed = max(min(request.most_tokens_read, len(request.tokens) * 5 // 4) for request in requests)
        upcoming = [*requests, *(request for request in islice(self.waiting, self._max_batch) if not request.finish)]
        roomy = max(min(request.most_tokens_read, len(request.tokens) * 3 // 2 + FIRST_ROOM) for request in upcoming)
        roomy += -roomy % ROOM_MULTIPLE
        capacity = max(needed, min(roomy, self._longest(self._max_batch)))
        if self._cache_bytes is None:
            return self._max_batch, max(capacity, self._cache.capacity)
        affordable = max(1, self._cache_bytes // self._row_bytes(capacity))
        return min(self._max_batch, affordable), capacity

    def _resize(self, rows: int, capacity: int) -> None:
        for row in [row for row in reversed(self.running) if row >= rows]:
            self.waiting.appendleft(self.running.pop(row))
        for runner in self._runners:
            runner.resize(rows, capacity)

    def _start_over(self) -> None:
        """A resize that fails empties the cache, so the running requests wait again."""
        self._pauses.clear()
        self.waiting.extendleft(reversed(self.running.values()))
        self.running.clear()
        self._resize(self._max_batch, 0)

    def _longest(self, rows: int) -> int:
        """The most tokens that each of so many rows can hold."""
        context = self._runners[0].model.spec.context
        if self._cache_bytes is None:
            return context
        return bisect_right(range(1, context + 1), self._cache_bytes // rows, key=self._row_bytes)

    def _row_bytes(self, capacity: int) -> int:
        return sum(runner.cache.row_bytes(capacity) for runner in self._runners)
