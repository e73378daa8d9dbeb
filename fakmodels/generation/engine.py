"""The engine: requests join and leave at any step, and share the passes over the weights."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Self, Unpack

from .. import ops
from ..cache import Cache
from ..decoder import Decoder
from ..text import Tokenizer
from ..text.messages import Messages, Tools
from ..utils.validation import Count, validated
from . import runner
from .prompts import ChatOptions, RequestMaker, RequestOptions, TextOptions
from .request import Event, Request
from .runner import Runner
from .scheduler import Scheduler
from .speculation import Draft, Speculation, check_draft

_SHORT_PROMPT = 48  # unread tokens. So few join the others' replayed steps, where a pass of their own would run Python.
_STEP_WITH_PROMPTS = 32  # tokens, up to which short prompts fill a shared pass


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


class Engine(RequestMaker):
    """Add requests, and call `step` while the engine is `busy`. One thread steps, and any may add or cancel.

    max_batch    The most requests that run at once.
    cache_bytes  A bound on their keys and values. Long requests then run fewer at a time.
    draft        A smaller model, "ngram" or "off". By default n-grams, unless the model is hooked.
    precision    As in `ops.precision`. By default that of the enclosing block, or else "fast".
    cache        A one-row cache to use and leave the keys in, in place of the engine's own.
    exclusive    A promise that nobody changes the model meanwhile, which saves looking before each step.
    """

    def __init__(
        self,
        model: Decoder,
        tokenizer: Tokenizer | None = None,
        *,
        max_batch: int = 16,
        cache_bytes: int | None = None,
        draft: Draft = None,
        precision: ops.Precision | None = None,
        cache: Cache | None = None,
        exclusive: bool = False,
    ) -> None:
        self.max_batch: int = validated(Count, max_batch, "max_batch")
        precision = precision or ops.current_precision("fast")
        self.precision: ops.Precision = validated(ops.Precision, precision, "precision")
        cache_bytes = validated(Count | None, cache_bytes, "cache_bytes")
        check_draft(model, draft)
        if cache is not None:
            if cache.rows != 1:
                raise ValueError("a cache that is kept between calls serves one chat, and must have a batch of 1")
            self.max_batch = 1

        self._runner = Runner(model, cache)
        self._cache = self._runner.cache
        draft_runner = None if draft is None or isinstance(draft, str) else Runner(draft)
        self._runners = [self._runner] if draft_runner is None else [self._runner, draft_runner]
        with self._cache.held():
            for each in self._runners:
                each.cache.allow_rewinding()
                if cache is None:
                    each.cache.clear()  # the weights may have been trained since an earlier call left it
            self._scheduler = Scheduler(self._runners, self.max_batch, cache_bytes)
        super().__init__(model, tokenizer, self._scheduler.context)

        self.stats = Stats()
        self._speculation = None if draft == "off" else Speculation(self._runner, draft_runner)
        self._drafts_if_hooked = draft is not None
        self._exclusive = exclusive
        self._arrivals: deque[Request] = deque()
        self._has_cancelled = False
        self._cache_edits = self._cache.edits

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
        request.is_submitted = True
        self._arrivals.append(request)
        return request

    def cancel(self, request: Request) -> None:
        """It gets no more events, and its row is free from the next step on."""
        request.cancel()
        self._has_cancelled = True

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
            each.cache.forget_ids()

    def close(self) -> None:
        """Cancel what is left, and leave the recorded steps with the model for its next engine."""
        for request in (*self._arrivals, *self._scheduler.waiting, *self._scheduler.running.values()):
            request.cancel()
        self._arrivals.clear()
        self._scheduler.drop_cancelled()
        self._scheduler.release_finished()
        while self._runners:
            self._runners.pop().close()

    def step(self) -> list[Event]:
        """One pass for the requests that are decoding, and one chunk's worth of long prompts.

        A failure ends the requests that it concerns, with an event, and is not raised.
        """
        if not self._runners:
            raise RuntimeError("the engine is closed")
        with self._cache.held(), ops.precision(self.precision):
            events = self._schedule()
            in_shared_pass, read_alone = self._sort_rows()
            if in_shared_pass:
                events += self._shared_pass(in_shared_pass)
            events += self._read_prompts(read_alone, others_wait=bool(in_shared_pass))
            self._scheduler.release_finished()
            self._cache_edits = self._cache.edits
        self.stats.new_tokens += sum(event.token is not None for event in events)
        if any(event.finish for event in events):  # not in the middle of an answer that is being printed
            for each in self._runners:
                each.log_replay_obstacle()
        return events

    def _schedule(self) -> list[Event]:
        scheduler = self._scheduler
        events = []
        while self._arrivals:
            request = self._arrivals.popleft()
            if request.finish is None and request.settings.max_new_tokens == 0:
                events.append(request.end("length"))
            scheduler.waiting.append(request)
        if self._has_cancelled:
            self._has_cancelled = False
            scheduler.drop_cancelled()
        if not self._exclusive:
            for each in self._runners:
                each.notice_changes()
                if scheduler.waiting:
                    each.notice_training()
        if self._cache.edits != self._cache_edits:  # a lent cache has served another call, or a step was interrupted
            scheduler.realign()
        admitted, failures = scheduler.schedule()
        self.stats.cached_tokens += sum(request.cached_tokens for request in admitted)
        return events + failures

    def _sort_rows(self) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
        """Each running row's unread tokens: those that join the shared pass, and those that are read alone."""
        unread = {row: self._scheduler.unread(row) for row in self._scheduler.running}
        in_shared_pass = {row: ids for row, ids in unread.items() if len(ids) == 1}
        read_alone = {}
        prompts_may_join = self._runner.is_plain and len(unread) > 1  # a hook sees each prompt as one sequence
        room = max(_STEP_WITH_PROMPTS, 2 * len(in_shared_pass)) - len(in_shared_pass)
        for row, ids in unread.items():
            if len(ids) == 1:
                continue
            if not prompts_may_join or len(ids) > _SHORT_PROMPT:
                read_alone[row] = ids
            elif room:
                in_shared_pass[row] = ids[: int(min(room, self._cache.longest_step))]
                room -= len(in_shared_pass[row])
        return in_shared_pass, read_alone

    def _shared_pass(self, new_ids: dict[int, list[int]]) -> list[Event]:
        started = time.perf_counter()
        requests = {row: self._scheduler.running[row] for row in new_ids}
        decoding = {
            row: request
            for row, request in requests.items()
            if request.has_begun and self._cache.length(row) == len(request.tokens) - 1
        }
        prompt_tokens = sum(len(ids) for row, ids in new_ids.items() if row not in decoding)
        speculation = self._speculation if self._runner.is_plain or self._drafts_if_hooked else None
        try:
            drafts = speculation.drafts(decoding, prompt_tokens) if speculation else {}
            logits = self._runner.step({row: ids + drafts.get(row, []) for row, ids in new_ids.items()})
        except Exception as error:
            return [request.fail(error) for request in requests.values() if request.finish is None]

        stats = self.stats
        events = []
        end = 0
        for row, request in requests.items():
            draft = drafts.get(row, [])
            end += len(new_ids[row]) + len(draft)
            length = self._cache.length(row) - len(draft)
            if length < len(request.tokens):
                continue  # there is more of its prompt
            new_events, accepted = request.advance(logits[end - len(draft) - 1 : end], draft)
            self._cache.rewind(row, length + accepted)
            events += new_events
            stats.drafted += len(draft)
            stats.accepted += accepted
            if row in decoding:
                stats.decode_tokens += 1 + accepted
        if speculation:
            speculation.learn()

        seconds = time.perf_counter() - started
        prompt_share = prompt_tokens / len(logits)
        stats.steps += 1
        stats.prompt_tokens += prompt_tokens
        stats.prefill_seconds += seconds * prompt_share
        stats.decode_seconds += seconds * (1 - prompt_share)
        return events

    def _read_prompts(self, unread: dict[int, list[int]], others_wait: bool) -> list[Event]:
        """The shortest go first, so that a long prompt holds up no short one."""
        budget = runner.PREFILL_CHUNK // 2 if others_wait else runner.PREFILL_CHUNK
        events: list[Event] = []
        for index, row in enumerate(sorted(unread, key=lambda row: len(unread[row]))):
            if index > 0 and len(unread[row]) > budget and budget < runner.PREFILL_CHUNK // 4:
                break  # too little is left to be worth a pass
            chunk = unread[row][:budget]
            budget -= len(chunk)
            events += self._read_chunk(row, chunk)
        return events

    def _read_chunk(self, row: int, chunk: list[int]) -> list[Event]:
        started = time.perf_counter()
        request = self._scheduler.running[row]
        is_last = self._cache.length(row) + len(chunk) == len(request.tokens)
        try:
            logits = self._runner.read(row, chunk, predict=is_last)
        except Exception as error:
            return [request.fail(error)]
        events = [] if logits is None else request.advance(logits, [])[0]
        self.stats.prompt_tokens += len(chunk)
        self.stats.prefill_seconds += time.perf_counter() - started
        return events
