"""The thread that steps the engine, and the way from it to the event loop that serves clients.

Only that thread runs the model. Work that writes no text, such as scoring a prompt, is a chore: the oldest chore gets
one pass after each of the engine's steps. So answers keep coming, and only one chore at a time holds any memory.
"""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch

from .. import ops
from ..generation import Engine, Event, Request
from ..generation.scoring import Passes, score
from .errors import ApiError, internal_error, queue_full
from .metrics import Metrics
from .protocol import MAX_CHOICES, Body

log = logging.getLogger("fakmodels")

T = TypeVar("T")

_MOST_EVENTS = 64  # that a stream writes before others have their turn on the event loop


class Job:
    """The choices of one HTTP request. It lives on the event loop."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.queued_at = time.perf_counter()
        self.unstarted = set(requests)
        self.inbox: asyncio.Queue[Event | ApiError] = asyncio.Queue()

    async def events(self) -> AsyncIterator[list[tuple[int, Event]]]:
        """The events that are waiting, each with the index of its choice, until all choices have finished."""
        unfinished = len(self.requests)
        while unfinished:
            waiting = [await self.inbox.get()]
            waiting += [self.inbox.get_nowait() for _ in range(min(self.inbox.qsize(), _MOST_EVENTS))]
            events = [event for event in waiting if isinstance(event, Event)]
            unfinished -= sum(event.finish is not None for event in events)
            yield [(self.requests.index(event.request), event) for event in events]
            if isinstance(waiting[-1], ApiError):  # nothing follows one
                raise waiting[-1]


class Worker:
    """Call its methods on the event loop. Only `_step_while_open` and `_advance_chore` run in the engine's thread."""

    def __init__(self, engine: Engine, metrics: Metrics, capacity: int) -> None:
        self._engine = engine
        self._metrics = metrics
        self._capacity = capacity  # choices that may be running or waiting
        self._jobs: dict[Request, Job] = {}  # of each request that has not finished
        self._preparing = 0  # choices that have a place, and are not in the engine
        self._chores: deque[tuple[Passes[Any], Future[Any]]] = deque()
        # Few threads: each takes time from the engine's, and keeps the memory of the longest prompt that it has seen.
        self._tokenisers = ThreadPoolExecutor(4, "tokeniser")
        self._has_work = threading.Event()
        self.is_open = False

    def start(self) -> None:
        self.is_open = True
        loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._step_while_open, args=[loop], name="engine", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self.is_open = False
        self._has_work.set()
        self._thread.join()
        self._tokenisers.shutdown()

    async def submit(self, body: Body) -> Job:
        with self.places(body.choices):
            job = Job(await self.tokenise(body.requests))
            for first in range(0, body.choices, body.n) if body.scores_prompts else ():
                await self._score(job.requests[first : first + body.n])
        self.check_open()
        for request in job.requests:
            self._jobs[request] = job
            self._engine.submit(request)
        self._has_work.set()
        return job

    async def tokenise(self, work: Callable[[Engine], T]) -> T:
        return await asyncio.wrap_future(self._tokenisers.submit(work, self._engine))

    async def chore(self, passes: Callable[[], Passes[T]]) -> T:
        """Cancel the wait to drop the chore."""
        self.check_open()
        result: Future[T] = Future()
        self._chores.append((self._engine.passes(passes), result))
        self._has_work.set()
        return await asyncio.wrap_future(result)

    def cancel(self, job: Job, reason: ApiError) -> None:
        """Free the places of what has not finished. Whoever still reads the job's events gets the reason."""
        unfinished = [request for request in job.requests if request in self._jobs]
        for request in unfinished:
            del self._jobs[request]
            self._engine.cancel(request)
            self._metrics.answers.labels("cancelled").inc()
        if unfinished:
            job.inbox.put_nowait(reason)
            self._has_work.set()

    def check_open(self) -> None:
        if not self.is_open:
            raise _engine_stopped()

    @contextmanager
    def places(self, choices: int) -> Iterator[None]:
        """In the queue, for the length of the block."""
        limit = min(MAX_CHOICES, self._capacity)
        if choices > limit:
            raise ApiError(400, f"the request asks for {choices:,} choices, past the limit of {limit}", "n")
        if len(self._jobs) + self._preparing + choices > self._capacity:
            raise queue_full()
        self._preparing += choices
        try:
            yield
        finally:
            self._preparing -= choices

    async def _score(self, samples: Sequence[Request]) -> None:
        """They have one prompt, and get its scores as their tag."""
        engine = self._engine
        settings = samples[0].settings
        assert engine.tokenizer is not None and settings.logprobs is not None
        model = (samples[0].adapter or engine).model
        scoring = partial(score, model, engine.tokenizer, samples[0].prompt, settings.logprobs, settings.stop_ids)
        scores = await self.chore(scoring)
        for request in samples:
            request.tag = scores

    def _step_while_open(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while self.is_open:
                self._has_work.wait()
                self._has_work.clear()
                while self.is_open and (self._engine.busy or self._chores):
                    if self._engine.busy and (events := self._engine.step()):
                        loop.call_soon_threadsafe(self._deliver, events)
                    if self._chores:
                        self._advance_chore()
        # A request's own failure comes as an event, so the engine itself is broken. A panic in Rust is no Exception.
        except BaseException:
            log.exception("The engine has stopped")
            loop.call_soon_threadsafe(self._abandon)

    def _advance_chore(self) -> None:
        passes, result = self._chores[0]
        with suppress(InvalidStateError):  # the client may leave at any time
            try:
                if not result.cancelled():
                    with torch.no_grad(), ops.precision(self._engine.precision):
                        next(passes)
            except StopIteration as end:
                result.set_result(end.value)
            except ValueError as error:
                result.set_exception(ApiError(400, str(error)))
            except Exception:
                log.exception("A request failed")
                result.set_exception(internal_error())
        if result.done():
            self._chores.popleft()

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            job = self._jobs.get(event.request)
            if job is None:  # cancelled during the step
                continue
            seconds = time.perf_counter() - job.queued_at
            if event.request in job.unstarted:
                job.unstarted.remove(event.request)
                self._metrics.first_token.observe(seconds)
            if event.finish:
                del self._jobs[event.request]
                self._metrics.answers.labels(event.finish).inc()
                self._metrics.whole_answer.observe(seconds)
            job.inbox.put_nowait(event)

    def _abandon(self) -> None:
        self.is_open = False
        for job in set(self._jobs.values()):
            self.cancel(job, _engine_stopped())
        for _, result in self._chores:
            if not result.done():
                result.set_exception(_engine_stopped())


def _engine_stopped() -> ApiError:
    return ApiError(503, "the engine has stopped; the server's log has the cause")
