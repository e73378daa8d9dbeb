"""The engine: requests join and leave at any step, and share the passes over the weights.

A step asks the scheduler for a pass, has the runner compute its logits and the sampler choose from them, and hands the
chosen tokens to their requests. A GPU only queues that work. So there the host stays a step behind: it queues the next
pass, whose input tokens never leave the device, before it waits for the tokens of the last one. A request that has
ended meanwhile has then read one token too many, which is dropped. The host catches up whenever the next pass depends
on those tokens, as a draft and a schema's mask do.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple, Self, TypeVar, Unpack

from .. import ops
from ..cache import Cache, Row, Run
from ..decoder import Decoder
from ..text import Tokenizer
from ..text.messages import Messages, Tools
from ..utils.devices import free_memory
from ..utils.errors import not_finite
from ..utils.validation import Count, validated
from . import memory
from .adapters import Adapters, AdapterSources
from .prompts import ChatOptions, RequestMaker, RequestOptions, TextOptions
from .request import Event, Request
from .runner import Runner
from .sampling import Choices, Pick, Sampler
from .scheduler import Plan, Scheduler, Turn
from .scoring import Passes
from .speculation import Draft, Speculation, check_draft

T = TypeVar("T")


@dataclass
class Stats:
    """Totals since the engine was made. Subtract an earlier copy for those of a while."""

    prompt_tokens: int = 0  # that were read
    cached_tokens: int = 0  # of prompts, that were not read again
    new_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    steps: int = 0  # passes that served several rows, or decoded
    prefill_seconds: float = 0.0
    decode_tokens: int = 0  # chosen after each request's first, which its prompt gives
    decode_seconds: float = 0.0

    def __sub__(self, earlier: Self) -> Self:
        return type(self)(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


class _Flight(NamedTuple):
    """A pass whose tokens the host has not taken yet."""

    rows: list[Row]
    turns: list[Turn]
    picks: list[Pick]
    choices: Choices


class Engine(RequestMaker):
    """Add requests, and call `step` while the engine is `busy`. One thread steps, and any may add or cancel.

    adapters     LoRA adapters' folders by name, of which a request's `adapter` picks one. The model is not changed.
    max_batch    The most requests that run at once. By default as many as suit the device.
    cache_bytes  A bound on their keys and values. Requests wait while it is reached.
    draft        A smaller model, "mtp", "ngram" or "off". By default the model's own head if it has one, or else
                 n-grams; but nothing if the model is hooked.
    precision    As in `ops.precision`. By default that of the enclosing block, or else "fast".
    cache        A one-row cache to use and leave the keys in, in place of the engine's own.
    exclusive    A promise that nobody changes the model meanwhile, which saves looking before each step.

    `add`, `add_text` and `add_chat` take the options of `generate`, `complete` and `chat`, and also an `adapter`, a
    `tag` that comes back as `request.tag`, and a `cache_salt`: requests share a prefix only if that is the same.
    `waiting`, `running` and `cache_nbytes` are the load, `stats` the totals, and `context` a request's most tokens.
    """

    def __init__(
        self,
        model: Decoder,
        tokenizer: Tokenizer | None = None,
        *,
        adapters: AdapterSources | None = None,
        max_batch: int | None = None,
        cache_bytes: int | None = None,
        draft: Draft = None,
        precision: ops.Precision | None = None,
        cache: Cache | None = None,
        exclusive: bool = False,
    ) -> None:
        self._limits = limits = ops.backends.limits(model.device)
        max_batch = validated(Count | None, max_batch, "max_batch") or limits.requests
        precision = precision or ops.current_precision()
        self.precision: ops.Precision = validated(ops.Precision, precision, "precision")
        cache_bytes = validated(Count | None, cache_bytes, "cache_bytes")
        check_draft(model, draft)
        if cache is not None and len(cache.rows) != 1:
            raise ValueError("a cache that is kept between calls serves one chat, and must have a batch of 1")

        head = model.draft_head if draft in (None, "mtp") else None
        with ops.precision(self.precision):
            served = Adapters(model, tokenizer, adapters) if adapters else None
        running = served.mixed if served else model
        self._runner = Runner(running, cache, running.logits_of if head else None, served.slots if served else None)
        self._cache = self._runner.cache
        draft_runner = Runner(head, head=model.logits_of) if head else None
        if draft is not None and not isinstance(draft, str):
            draft_runner = Runner(draft)
        self._runners = [self._runner] if draft_runner is None else [self._runner, draft_runner]
        caches = [each.cache for each in self._runners]
        most_bytes = cache_bytes
        if cache_bytes is None and limits.free_share:
            most_bytes = int(limits.free_share * free_memory(model.device)) + sum(each.nbytes for each in caches)
        with self._cache.held():
            self.max_batch, context = memory.fit(
                caches,
                rows=max_batch if cache is None else 1,
                context=model.spec.context,
                pass_tokens=limits.pass_tokens,
                drafts=draft != "off",
                most_bytes=most_bytes,
                group=model.group,
            )
            for each in caches if cache_bytes and limits.is_queued else ():
                each.reserve(context)  # all at once, since each growth would cost its graphs
        super().__init__(model, tokenizer, context, served.by_name if served else {})

        self.stats = Stats()
        self._scheduler = Scheduler(caches, self.max_batch, limits, is_lent=cache is not None)
        self._sampler = Sampler()
        self._speculation = None if draft == "off" else Speculation(self._runner, draft_runner, limits)
        self._drafts_if_hooked = draft is not None
        self._exclusive = exclusive
        self._arrivals: deque[Request] = deque()
        self._has_cancelled = False
        self._flight: _Flight | None = None
        self._cache_edits: int | None = self._cache.edits  # as the last step left them; None while one is under way

    def add(self, prompt: Sequence[int], **options: Unpack[RequestOptions]) -> Request:
        return self.submit(self.request(prompt, **options))

    def add_text(self, prompt: str | Sequence[int], **options: Unpack[TextOptions]) -> Request:
        return self.submit(self.text_request(prompt, **options))

    def add_chat(self, messages: Messages, tools: Tools | None = None, **options: Unpack[ChatOptions]) -> Request:
        return self.submit(self.chat_request(messages, tools, **options))

    def submit(self, request: Request) -> Request:
        """Queue what `request`, `text_request` or `chat_request` made."""
        if request.is_submitted:
            raise ValueError("a request can be submitted only once")
        if request.adapter and request.adapter is not self.adapters.get(request.adapter.name):
            raise ValueError(f"this request is for another engine's adapter {request.adapter.name!r}")
        request.is_submitted = True
        self._arrivals.append(request)
        return request

    def cancel(self, request: Request) -> None:
        """It gets no more events, and its row is free from the next step on."""
        request.cancel()
        self._has_cancelled = True

    def passes(self, chore: Callable[[], Passes[T]]) -> Passes[T]:
        """Work that calls the model between steps, such as scoring. Where processes share the model, all do it."""
        return chore()

    @property
    def waiting(self) -> int:
        return len(self._arrivals) + len(self._scheduler.waiting)

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    @property
    def busy(self) -> bool:
        return self.waiting + self.running > 0

    @property
    def cache_nbytes(self) -> int:
        return sum(each.cache.nbytes for each in self._runners)

    @property
    def replay_obstacle(self) -> str | None:
        """Why steps run through Python, or None while they are replayed."""
        return next((each.replay_obstacle for each in self._runners if each.replay_obstacle), None)

    def forget_prefixes(self) -> None:
        """Reuse none of the keys made so far. Call it between steps, after a change that the engine cannot see."""
        for each in self._runners:
            each.cache.forget_prefixes()

    def close(self) -> None:
        """Cancel what is left, and leave the recorded steps with the model for its next engine."""
        turns = *self._scheduler.waiting, *self._scheduler.running.values()
        for request in (*self._arrivals, *(turn.request for turn in turns)):
            request.cancel()
        self._arrivals.clear()
        self._realign()
        self._scheduler.drop_cancelled()
        self._flight = None
        self._cache.lift_limits()  # a lent cache grows as needed again
        while self._runners:
            self._runners.pop().close()

    def step(self) -> list[Event]:
        """One pass, with the next token of every answer and as much of the prompts as fits.

        A failure ends the request that it concerns, with an event, and is not raised.
        """
        if not self._runners:
            raise RuntimeError("the engine is closed")
        started = time.perf_counter()
        events: list[Event] = []
        with self._cache.held(), ops.precision(self.precision):
            self._take_in(events)
            plan = self._plan(events)
            passes = self._passes(plan)
            for runs in passes:
                self._run(runs, events)
            if not passes:  # there is nothing to queue behind the pass in flight
                self._collect(events)
            events += self._scheduler.failures
            self._scheduler.failures.clear()
            self._cache_edits = self._cache.edits
        if self._has_cancelled:  # from another thread, during the step
            events = [event for event in events if event.request.finish != "cancelled"]
        self._count(plan, time.perf_counter() - started)
        if any(event.finish for event in events):  # not in the middle of an answer that is being printed
            for each in self._runners:
                each.log_replay_obstacle()
        return events

    def _take_in(self, events: list[Event]) -> None:
        """All that has happened since the last step."""
        scheduler = self._scheduler
        self._realign()
        self._cache_edits = None
        for request in self._take_arrivals():
            if request.finish is None and request.settings.max_new_tokens == 0:
                events.append(request.end("length"))
            if request.finish is None:
                scheduler.add(request)
        if self._has_cancelled:
            self._has_cancelled = False
            scheduler.drop_cancelled()
        for each in () if self._exclusive else self._runners:
            each.notice_changes()
            if scheduler.waiting:
                each.notice_training()

    def _take_arrivals(self) -> list[Request]:
        return [self._arrivals.popleft() for _ in range(len(self._arrivals))]

    def _realign(self) -> None:
        if self._cache.edits != self._cache_edits:  # a lent cache has served another call, or a step was interrupted
            self._flight = None
            self._scheduler.restart_all()
            self._cache_edits = self._cache.edits

    @property
    def _is_routine(self) -> bool:
        """Whether all requests may share a pass, and the host stay behind it: no user's code runs, and none failed."""
        return self._runner.is_plain and not self._scheduler.has_suspects

    def _plan(self, events: list[Event]) -> Plan:
        scheduler = self._scheduler
        self.stats.cached_tokens += scheduler.admit()
        speculation = self._speculation if self._runner.is_plain or self._drafts_if_hooked else None
        if not self._is_routine:
            self._collect(events)
        if self._flight and speculation and speculation.would_draft(scheduler.running):
            self._collect(events)  # a draft follows from the token before
        plan = scheduler.plan(prompts_may_join=self._runner.is_plain)  # a hook sees each prompt as one sequence
        if speculation and not self._flight and not scheduler.has_suspects:
            try:
                plan.decoding = speculation.with_drafts(plan, scheduler.running)
            except Exception as error:
                self._isolate(plan.decoding, error, events)
                plan.decoding = []
        return plan

    def _passes(self, plan: Plan) -> list[list[Run]]:
        """One, unless a user's code must see each prompt by itself, or a pass has raised and its cause is sought."""
        runs = plan.decoding + plan.reading
        if self._is_routine:
            return [runs] if runs else []
        turns = self._scheduler.running
        apart = [run.row for run in runs if turns[run.row].runs_alone or (run.is_chunk and not self._runner.is_plain)]
        together = [run for run in runs if run.row not in apart]
        return ([together] if together else []) + [[run] for run in runs if run.row in apart]

    def _run(self, runs: list[Run], events: list[Event]) -> None:
        """Queue a pass, and take the tokens of the one before. Take its own too, unless the host may stay behind."""
        running = self._scheduler.running
        choosing = [run for run in runs if run.wanted]
        rows = [run.row for run in choosing]
        turns = [running[row] for row in rows]
        picks = [
            Pick(turn.request, run.row.index, run.row.length + len(run.ids) - run.wanted + 1, _draft_of(run))
            for turn, run in zip(turns, choosing, strict=True)
        ]
        may_replay = not (self._scheduler.has_suspects and any(running[run.row].is_careful for run in runs))
        slots = [running[run.row].request.slot for run in runs] if self.adapters else None
        try:
            chosen = self._flight and self._flight.choices.tokens
            logits = self._runner.run(runs, chosen, slots=slots, may_replay=may_replay)
            if self._speculation:
                self._speculation.observe(runs, running)
            if self._flight and any(pick.request.constraint for pick in picks):
                self._collect(events)  # a schema's mask follows from the token before
            flight = _Flight(rows, turns, picks, self._sampler.choose(logits, picks)) if picks else None
        except Exception as error:
            self._collect(events)  # the pass before is not at fault
            self._isolate(runs, error, events)
            return
        self._collect(events)
        self._flight = flight
        for index, turn in enumerate(turns):
            turn.source = index
        has_drafts = len(logits) > len(picks)  # then the rows' lengths depend on how many of those stand
        may_stay_behind = self._limits.is_queued and self._is_routine and not has_drafts
        if not may_stay_behind:
            self._collect(events)

    def _collect(self, events: list[Event]) -> None:
        """Wait for the tokens of the pass in flight, and hand them to their requests."""
        flight, self._flight = self._flight, None
        if flight is None:
            return
        scheduler = self._scheduler
        stats = self.stats
        choices = flight.choices.wait()
        ended = []
        start = 0
        for row, turn, (request, _, _, draft, _) in zip(flight.rows, flight.turns, flight.picks, strict=True):
            own = choices[start : start + 1 + len(draft)]
            start += len(own)
            if scheduler.running.get(row) is not turn or request.finish is not None:
                continue
            before = len(request.tokens)
            if request in flight.choices.errors:
                events.append(request.fail(flight.choices.errors[request]))
                taken = 0
            else:
                taken = request.advance(own, draft, events)
            stats.new_tokens += len(request.tokens) - before
            stats.decode_tokens += taken if before > len(request.prompt) else 0
            if draft:
                accepted = max(0, taken - 1)
                self._cache.rewind(row, before + accepted)
                stats.drafted += len(draft)
                stats.accepted += accepted
            if request.finish is not None or not taken:
                ended.append(row)
            else:
                turn.is_careful = turn.runs_alone = False
        if self._speculation:
            self._speculation.learn()
        for row in ended:
            self._end_turn(row, events)

    def _end_turn(self, row: Row, events: list[Event]) -> None:
        """Logits that are not finite may come from another text's page, or from a replay that overflowed float16."""
        turn = self._scheduler.running[row]
        if turn.request.finish is None and not turn.is_careful:
            self._scheduler.restart(row, is_spoiled=True)
            return
        if turn.request.finish is None:
            events.append(turn.request.fail(not_finite()))
        self._scheduler.retire(row)

    def _isolate(self, runs: list[Run], error: Exception, events: list[Event]) -> None:
        """After a pass has raised, each of its requests tries again in a pass of its own, with no draft."""
        scheduler = self._scheduler
        for row in reversed([run.row for run in runs if run.row in scheduler.running]):
            turn = scheduler.running[row]
            if len(runs) == 1 and not _draft_of(runs[0]):
                if turn.request.finish is None:
                    events.append(turn.request.fail(error))
                scheduler.retire(row)
            else:
                turn.runs_alone = True
                scheduler.restart(row)

    def _count(self, plan: Plan, seconds: float) -> None:
        stats = self.stats
        prompt_tokens = sum([len(run.ids) for run in plan.reading])
        prompt_share = prompt_tokens / max(1, prompt_tokens + len(plan.decoding))
        stats.steps += bool(plan.decoding) or len(plan.reading) > 1
        stats.prompt_tokens += prompt_tokens
        stats.prefill_seconds += seconds * prompt_share
        stats.decode_seconds += seconds * (1 - prompt_share)


def _draft_of(run: Run) -> Sequence[int]:
    return run.ids[1:] if run.wanted > 1 else ()
