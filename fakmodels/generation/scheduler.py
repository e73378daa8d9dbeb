"""Which requests run, and which of their tokens go into the next pass.

Requests start in order, each as soon as there is a row for it and pages for its prompt. Every pass has the next token
of each running answer, and then as much of the prompts as its budget allows. If an answer needs a page and none is
left, the youngest request gives up its row and waits. It later reads again whatever of its text was evicted meanwhile,
and since a draw depends only on the seed and the position, it goes on as it would have.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from .. import ops
from ..cache import Cache, Row, Run
from ..cache.pages import PAGE
from ..cache.prefixes import WORTH_SHARING, Match, Text, common_prefix
from .request import Event, Request

FIRST_ROOM = 1024  # for new tokens, before the cache must grow
ROOM_MULTIPLE = 256  # so that a later call is likely to fit, and to find its steps recorded
_MOST_PASSED_OVER = 3  # passes in a row, for the oldest prompt
_ON_THE_DEVICE = (0,)  # stands for a token that the host has not seen yet


@dataclass(eq=False, slots=True)
class Turn:
    """A request's stay in the queue, and then in a row. If it must start over, it gets a new one."""

    request: Request
    text: Text
    is_careful: bool = False  # its logits were not finite, so it tries once more with no shared page and no replay
    runs_alone: bool = False  # a pass that it was in has raised
    reach: float = 0  # the most tokens that its row may read
    passed_over: int = 0  # passes since any of its prompt was read, while it was the oldest prompt
    source: int = 0  # the place of its latest token among those that the device chose


@dataclass
class Plan:
    decoding: list[Run] = field(default_factory=list)  # first those whose token is still on the device
    reading: list[Run] = field(default_factory=list)  # the chunks come last


class Scheduler:
    def __init__(self, caches: Sequence[Cache], max_batch: int, limits: ops.backends.Limits, is_lent: bool) -> None:
        """`caches` are the model's and any draft model's. A lent one keeps a finished request's tokens in its row."""
        self.waiting: deque[Turn] = deque()
        self.running: dict[Row, Turn] = {}  # the oldest first
        self.failures: list[Event] = []  # of requests for which the machine had no memory
        self.has_suspects = False  # whether any running request is careful, or runs alone
        self._caches = caches
        self._cache = caches[0]
        self._max_batch = max_batch
        self._limits = limits
        self._is_lent = is_lent
        self._has_planned = True

    def add(self, request: Request) -> None:
        self.waiting.append(self._turn(request))
        self._has_planned = False

    def admit(self) -> int:
        """Start the waiting requests that fit. Returns how many tokens of new prompts were found in the cache."""
        if self.has_suspects:
            self.has_suspects = any(turn.is_careful or turn.runs_alone for turn in self.running.values())
        if not self.waiting or len(self.running) >= self._max_batch:
            return 0
        self._plan_memory()
        cache = self._cache
        cached_tokens = 0
        free = [row for row in reversed(cache.rows) if row not in self.running]
        for row, turn in self.running.items():
            if row.published < len(turn.request.prompt):
                cache.publish(row)
        readers = {row: turn for row, turn in self.running.items() if len(turn.text.ids) - row.length > 1}
        followers: list[Turn] = []  # they await a shared start. Others may pass them, but not take their places.
        while self.waiting and len(self.running) + len(followers) < self._max_batch:
            turn = self.waiting[0]
            request = turn.request
            row = free[-1]
            if self._is_lent:  # it has the last call's pages, even if that failed before its first token
                cache.release(row)
            match = Match() if turn.is_careful else cache.match(turn.text)
            if not turn.is_careful and self._follows(turn, match.length, readers):
                followers.append(self.waiting.popleft())
            elif cache.start(row, turn.text, match, spare=len(self.running)):  # a page for each answer to grow by
                self.running[free.pop()] = readers[row] = self.waiting.popleft()
                turn.reach = min(request.most_tokens_read, math.inf if row.is_long else cache.short_context)
                if not request.was_started:
                    request.cached_tokens = match.length
                    cached_tokens += match.length
                request.was_started = True
                self.has_suspects |= turn.is_careful or turn.runs_alone
            elif self.running:
                break
            else:
                self._fail_for_memory(self.waiting.popleft().request)
        self.waiting.extendleft(reversed(followers))
        return cached_tokens

    def plan(self, prompts_may_join: bool) -> Plan:
        """The next pass, for which every row has room. Unless `prompts_may_join` a step, each is a chunk."""
        fed = []
        known = []
        readers = []
        for row, turn in list(self.running.items()):
            tokens = turn.request.tokens
            length = row.length
            is_reading = length + 1 < len(tokens) or length < len(turn.request.prompt)
            is_in_flight = length == len(tokens)  # the host has not seen its latest token
            if is_reading:
                readers.append(row)
            elif length >= turn.reach:
                if not is_in_flight:  # it has outgrown LongRoPE's short factors
                    self.restart(row)
            elif length < row.room or self._make_room(row, length + 1):
                if is_in_flight:
                    fed.append(Run(row, _ON_THE_DEVICE, 1, False, turn.source))
                else:
                    known.append(Run(row, tokens[length:], 1, False, None))
        plan = Plan(fed + known)
        if readers := [row for row in readers if row in self.running]:
            plan.reading = self._reading(readers, len(plan.decoding), prompts_may_join)
        return plan

    def retire(self, row: Row) -> None:
        """Take a request that has ended out of its row."""
        request = self.running.pop(row).request
        self._cache.rewind(row, len(request.tokens))
        if self._is_lent and request.error is None:
            self._cache.seal(row)
            self._release(row, self._caches[1:])
        else:
            self._release(row, self._caches, is_spoiled=isinstance(request.error, FloatingPointError))

    def restart(self, row: Row, *, is_spoiled: bool = False) -> None:
        """Take a request out of its row, to go on as soon as it can."""
        turn = self.running.pop(row)
        self._cache.rewind(row, len(turn.request.tokens) - 1)
        self._release(row, self._caches, is_spoiled)
        again = self._turn(turn.request)
        again.is_careful = is_spoiled or turn.is_careful
        again.runs_alone = turn.runs_alone
        self.waiting.appendleft(again)

    def restart_all(self) -> None:
        """After a step was interrupted, or a lent cache has served another call."""
        for row, turn in reversed(list(self.running.items())):
            if self._is_lent and row.text is not turn.text:  # the row is no longer its own
                del self.running[row]
                self.waiting.appendleft(self._turn(turn.request))
            else:
                self.restart(row)
        self.drop_cancelled()

    def drop_cancelled(self) -> None:
        self.waiting = deque(turn for turn in self.waiting if turn.request.finish is None)
        for row in [row for row, turn in self.running.items() if turn.request.finish is not None]:
            self.retire(row)

    def _turn(self, request: Request) -> Turn:
        return Turn(request, self._cache.text(request.tokens, request.salt))

    def _release(self, row: Row, caches: Sequence[Cache], is_spoiled: bool = False) -> None:
        for cache in caches:
            cache.release(cache.rows[row.index], is_spoiled=is_spoiled)

    def _follows(self, turn: Turn, held: int, readers: dict[Row, Turn]) -> bool:
        """Whether a running request is about to read tokens that this one starts with."""
        tokens = turn.text.ids
        upcoming = tokens[held : held + WORTH_SHARING]
        for row, other in readers.items():
            if other.text.ids[held : held + WORTH_SHARING] != upcoming or row.text is None:
                continue
            shared = min(common_prefix(other.text.ids, tokens), len(tokens) - 1)
            if shared - max(held, row.length) >= WORTH_SHARING and other.text.prefix(0) == turn.text.prefix(0):
                self._cache.pause_at(row, shared)
                return True
        return False

    def _reading(self, rows: list[Row], decoding: int, may_join: bool) -> list[Run]:
        """The shortest prompts go first, so that a long one holds up no short one. But the oldest never starves."""
        limits = self._limits
        unread = {row: len(self.running[row].text.ids) - row.length for row in rows}
        # For a lone prompt on a CPU, one pass through Python is quicker than recording a step of its size.
        may_join &= len(self.running) > 1 or limits.is_queued
        is_short = sum(unread.values()) <= max(limits.step_tokens - decoding, decoding)
        joins = may_join and is_short and max(unread.values()) <= self._cache.longest_step
        budget = limits.pass_tokens_while_decoding if decoding else limits.pass_tokens
        runs: list[Run] = []
        oldest = self.running[rows[0]]
        overdue = rows[0] if oldest.passed_over >= _MOST_PASSED_OVER else None
        for row in sorted(rows, key=lambda row: 0 if row is overdue else unread[row]):
            if runs and budget < min(unread[row], limits.pass_tokens // 8):
                break  # too little is left to be worth cutting a prompt
            if run := self._next_run(row, min(unread[row], budget), joins):
                runs.append(run)
                budget -= len(run.ids)
        oldest.passed_over = 0 if any(run.row is rows[0] for run in runs) else oldest.passed_over + 1
        if not runs and len(rows) == len(self.running):  # they all wait for pages, and no answer will free any
            self._evict_youngest()
        return sorted(runs, key=lambda run: run.is_chunk)

    def _next_run(self, row: Row, count: int, joins: bool) -> Run | None:
        """Up to `count` tokens of a prompt. A sliding layer takes pages as it goes, and there may be too few."""
        ids = self.running[row].text.ids
        while count:
            is_chunk = count > 1 and not joins
            if is_chunk:
                count = sum(self._cache.pieces(row, count))
            stop = row.length + count
            if self._cache.make_room(row, stop):
                return Run(row, ids[row.length : stop], int(stop == len(ids)), is_chunk)
            count //= 2
        return None

    # Memory

    def _make_room(self, row: Row, length: int) -> bool:
        """False if this very request had to go, now or for an older one."""
        while row in self.running and not self._cache.make_room(row, length):
            self._evict_youngest()
        return row in self.running

    def _evict_youngest(self) -> None:
        row = next(reversed(self.running))
        if len(self.running) > 1:
            self.restart(row)
        else:
            self._fail_for_memory(self.running[row].request)
            self.retire(row)

    def _fail_for_memory(self, request: Request) -> None:
        error = MemoryError(f"no memory is left for the keys and values of {len(request.tokens):,} tokens")
        self.failures.append(request.fail(error))

    def _plan_memory(self) -> None:
        """Grow the caches once for all the requests in sight, and generously."""
        if self._has_planned:
            return
        self._has_planned = True
        upcoming = islice(chain(self.running.values(), self.waiting), 2 * self._max_batch)
        lengths = []
        prompts = set()
        for turn in upcoming:
            prompt = turn.request.prompt
            mark = len(prompt), *prompt[-WORTH_SHARING:]  # samples of one prompt will share its pages
            shared = max(0, len(prompt) - PAGE) if mark in prompts else 0
            lengths.append(_roomy_length(turn.request) - shared)
            prompts.add(mark)
        lengths.sort(reverse=True)
        for cache in self._caches:
            cache.plan(lengths[: self._max_batch])


def _roomy_length(request: Request) -> int:
    length = min(request.most_tokens_read, len(request.tokens) * 3 // 2 + FIRST_ROOM)
    return length + -length % ROOM_MULTIPLE
