"""An engine in each process. They all take the same steps, because they are given the same requests.

What an engine does follows from its requests and the logits, and never from a clock. Every process has all the logits,
bit for bit. So the leader need only say, before each step, which requests have come and which were cancelled. It also
says which tokens the step before gave, and a follower that chose others ends the team.
"""

import io
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, TypeVar
from weakref import WeakValueDictionary

import torch

from .. import ops
from ..cache import Run
from ..checkpoint.sentence_folders import has_head
from ..decoder import Decoder
from ..generation import Engine, Event, Request
from ..generation.constraint import Constraint
from ..generation.scoring import Passes
from ..generation.settings import Settings
from ..text import ReplyReader, Tokenizer
from .processes import Link, Member, Team, uninterrupted

T = TypeVar("T")
_ENDS_A_CHORE = StopIteration, ValueError, FloatingPointError  # alike in every process, and between exchanges


class _Order(NamedTuple):
    """A request as it was made."""

    number: int
    prompt: list[int]
    settings: Settings
    adapter: str | None
    reading: dict[str, Any] | None  # its reader's options, since a stop string ends an answer
    grammar: str | None


class _Step(NamedTuple):
    orders: list[_Order]
    cancelled: list[int]
    latest_tokens: list[int | None]


class _Pass(NamedTuple):
    """One more of the current chore's, or the first of a new one."""

    new: Callable[[], Passes[Any]] | None


class _InStep(Engine):
    """A pass that fails in one process cannot be tried again, as the others have gone on without it."""

    def __init__(self, member: Member, model: Decoder, tokenizer: Tokenizer | None, **options: Any) -> None:
        self._member = member
        super().__init__(model, tokenizer, **options)
        self._latest_tokens: list[int | None] = []
        self._page_limits = self._page_limits_now()
        # Each process has its own of these, so a message names them by their places here.
        self._own: list[object] = [model, tokenizer, *(adapter.model for adapter in self.adapters.values())]

    def step(self) -> list[Event]:
        try:
            events = super().step()
        except Exception as error:
            self._member.fail(error)
        self._latest_tokens = [event.token for event in events]
        return events

    def _run(self, runs: list[Run], events: list[Event]) -> None:
        if self._page_limits_now() != self._page_limits:  # it would now schedule unlike the others
            raise MemoryError("no memory is left for the keys and values")
        super()._run(runs, events)

    def _isolate(self, runs: list[Run], error: Exception, events: list[Event]) -> None:
        if has_head(self.model) or not isinstance(error, ValueError):
            raise error
        super()._isolate(runs, error, events)  # an embedding model was asked for text, which all refuse at one place

    def _page_limits_now(self) -> list[float]:
        return [pool.limit for runner in self._runners for pool in runner.cache.pools]


class Leader(_InStep):
    def __init__(self, team: Team, model: Decoder, tokenizer: Tokenizer | None, **options: Any) -> None:
        super().__init__(team, model, tokenizer, **options)
        self._team = team
        self._cancelled: deque[Request] = deque()
        team.before_leaving.callback(self._runner.forget_steps)

    def cancel(self, request: Request) -> None:
        """At the start of the next step, when the followers hear of it."""
        self._cancelled.append(request)

    def step(self) -> list[Event]:
        with uninterrupted():
            return super().step()

    def passes(self, chore: Callable[[], Passes[T]]) -> Passes[T]:
        own = chore()
        message = _Pass(chore)
        while True:
            try:
                self._tell(message)
                next(own)
            except StopIteration as end:
                return end.value
            except _ENDS_A_CHORE:
                raise
            except Exception as error:
                self._team.fail(error)
            message = _Pass(None)
            yield

    def _take_arrivals(self) -> list[Request]:
        cancelled = [self._cancelled.popleft() for _ in range(len(self._cancelled))]  # first, so that each has arrived
        arrivals = super()._take_arrivals()
        for request in cancelled:
            super().cancel(request)
        orders = [_order_for(request) for request in arrivals if request.finish is None]
        self._tell(_Step(orders, list(map(id, cancelled)), self._latest_tokens))
        return arrivals

    def _tell(self, message: _Step | _Pass) -> None:
        places = {id(each): place for place, each in enumerate(self._own) if each is not None}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> int | None:
                return places.get(id(value))

        written = io.BytesIO()
        (Pickler if isinstance(message, _Pass) else pickle.Pickler)(written).dump(message)
        self._team.tell(written.getvalue())


class Follower(_InStep):
    def __init__(self, link: Link, model: Decoder, tokenizer: Tokenizer | None, **options: Any) -> None:
        super().__init__(link, model, tokenizer, **options)
        self._link = link
        self._requests: WeakValueDictionary[int, Request] = WeakValueDictionary()  # by the leader's numbers
        self._chore: Iterator[None] = iter(())

    def follow(self) -> NoReturn:
        own = self._own

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> object:
                return own[place]

        while True:
            message = Unpickler(io.BytesIO(self._link.listen())).load()
            if isinstance(message, _Step):
                self._take_step(message)
            else:
                self._take_pass(message)

    def _take_step(self, step: _Step) -> None:
        if step.latest_tokens != self._latest_tokens:
            raise RuntimeError("it chose other tokens than the first, so their devices do not compute alike")
        for order in step.orders:
            self._requests[order.number] = self.submit(self._request_for(order))
        for request in filter(None, map(self._requests.get, step.cancelled)):
            self.cancel(request)
        self.step()

    def _take_pass(self, message: _Pass) -> None:
        self._chore = message.new() if message.new else self._chore
        with torch.no_grad(), ops.precision(self.precision), suppress(*_ENDS_A_CHORE):
            next(self._chore)

    def _request_for(self, order: _Order) -> Request:
        reader = constraint = None
        if order.reading is not None:
            reader = ReplyReader(self._required_tokenizer(), order.prompt, **order.reading)
        if order.grammar is not None:
            constraint = Constraint(self._required_tokenizer(), order.grammar, order.settings.stop_ids)
        adapter = None if order.adapter is None else self.adapters[order.adapter]
        return Request(
            order.prompt, order.settings, self.context, reader=reader, constraint=constraint, adapter=adapter
        )


def _order_for(request: Request) -> _Order:
    return _Order(
        id(request),
        request.prompt,
        request.settings,
        request.adapter.name if request.adapter else None,
        request.reader.options if request.reader else None,
        request.constraint.grammar if request.constraint else None,
    )
