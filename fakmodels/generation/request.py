"""One prompt and its answer so far, and the events that tell of its progress."""

import math
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from .. import ops
from ..decoder import Decoder
from ..text import Piece, Reply, ReplyReader, Tokenizer
from ..text.reply import Finish, TokenLogprob
from .constraint import Constraint
from .settings import Settings

Outcome = Finish | Literal["error", "cancelled"]
Scores = list[tuple[int, float]]  # the chosen token and its log-probability, and then the likeliest ones
Choice = tuple[int | None, Scores | None]  # no token if the logits were not finite


@dataclass(slots=True)
class Event:
    """A request's next token, with the text that it completes. Or, with no token, its end and any text held back."""

    request: "Request"
    token: int | None = None
    pieces: list[Piece] = field(default_factory=list)
    logprob: TokenLogprob | None = None
    finish: Outcome | None = None


@dataclass(frozen=True, eq=False)
class Adapter:
    """One of those that an engine serves."""

    name: str
    slot: int
    model: Decoder = field(repr=False)  # the base with this adapter alone, for passes with no gradient
    salt: str = field(default_factory=lambda: uuid.uuid4().hex)  # a lent cache may meet another one of the same name


class Request:
    """Made by an `Engine`, whose steps write the answer into its `ids` and its `reply`.

    Once it has ended, `finish` is "stop", "length", "context" or "error", in which case `error` has the exception.
    """

    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        context: int,
        *,
        tokenizer: Tokenizer | None = None,
        reader: ReplyReader | None = None,
        constraint: Constraint | None = None,
        adapter: Adapter | None = None,
        tag: Any = None,
    ) -> None:
        self.prompt = prompt
        self.settings = settings
        self.reader = reader
        self.adapter = adapter
        self.slot = 0 if adapter is None else adapter.slot
        self.tag = tag
        self.tokens = list(prompt)  # and then the answer
        self.logprobs: list[TokenLogprob] = []
        self.cached_tokens = 0  # of the prompt, which were not read again
        self.is_submitted = False
        self.was_started = False
        self.finish: Outcome | None = None
        self.stop_id: int | None = None  # the token that ended the answer, if one did
        self.error: Exception | None = None
        self.constraint = constraint.copy() if constraint else None  # other requests may have been given it too
        self._tokenizer = tokenizer
        limit = settings.max_new_tokens
        # The most tokens that the model will read. One more is written, since the last is never read.
        self.most_tokens_read = context if limit is None else min(context, len(prompt) + limit - 1)

        # The settings, as the sampler reads them at every step
        self.draw = _draw(settings)
        self.penalties = settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty
        self.has_penalties = self.penalties != (1, 0, 0)
        biases = {**settings.logit_bias, **dict.fromkeys(settings.suppress_tokens, -math.inf)}
        too_early = {token: -math.inf for token in settings.stop_ids if settings.min_tokens and 0 <= token < 2**63}
        self._biases = _as_arrays(biases), _as_arrays(biases | too_early)
        self.adjusts_logits = bool(self.has_penalties or biases or too_early or constraint)

    @property
    def salt(self) -> object:
        """Only requests that agree in this share a prefix."""
        return self.settings.cache_salt if self.adapter is None else (self.settings.cache_salt, self.adapter.salt)

    @property
    def ids(self) -> list[int]:
        """The new tokens, without the stop id."""
        return self.tokens[len(self.prompt) :]

    @property
    def ids_with_stop(self) -> list[int]:
        return self.ids if self.stop_id is None else [*self.ids, self.stop_id]

    @property
    def has_begun(self) -> bool:
        return len(self.tokens) > len(self.prompt)

    @property
    def reply(self) -> Reply:
        """The answer of a finished request for text. One that was cancelled counts as cut off by "length"."""
        if self.error is not None:
            raise self.error
        if self.reader is None:
            raise ValueError("a request for tokens has `ids` and no reply: use add_chat or add_text")
        if self.finish is None:
            raise ValueError("the request has not finished")
        reply = self.reader.reply("length" if self.finish in ("error", "cancelled") else self.finish)
        if self.settings.logprobs is not None:
            reply.logprobs = self.logprobs
        return reply

    def biases(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """Ids, and what is added to their logits for the token at this position."""
        return self._biases[position - len(self.prompt) < self.settings.min_tokens]

    def advance(self, choices: Sequence[Choice], draft: Sequence[int], events: list[Event]) -> int:
        """Take the tokens that were chosen after the text and after each token of the draft. Returns how many.

        Each was drawn as it would be with no draft. The next one stands only if the draft had that very token, which is
        why speculation keeps the distribution, and even the text.
        """
        taken = 0
        try:
            for token, scores in choices:
                if token is None:
                    break
                self._append(token, scores, events)
                taken += 1
                if self.finish is not None or taken > len(draft) or not _confirms(token, draft[taken - 1]):
                    break
        except Exception as error:
            events.append(self.fail(error))
        return taken

    def end(self, finish: Finish) -> Event:
        pieces = self.reader.close(finish) if self.reader else []
        self.finish = self.finish or finish  # another thread may just have cancelled it
        return Event(self, pieces=pieces, finish=finish)

    def fail(self, error: Exception) -> Event:
        self.error = error
        self.finish = "error"
        return Event(self, finish="error")

    def cancel(self) -> None:
        if self.finish is None:
            self.finish = "cancelled"

    def _append(self, token: int, scores: Scores | None, events: list[Event]) -> None:
        if token in self.settings.stop_ids:
            self.stop_id = token
            events.append(self.end("stop"))
            return
        self.tokens.append(token)
        if self.constraint:
            self.constraint.accept(token)
        logprob = None
        if scores:
            logprob = self._logprob(scores)
            self.logprobs.append(logprob)
        reader = self.reader
        events.append(Event(self, token, reader.feed(token) if reader else [], logprob))

        if reader and reader.stopped:
            events.append(self.end("stop"))
        elif len(self.tokens) > self.most_tokens_read:
            is_as_asked = len(self.tokens) - len(self.prompt) == self.settings.max_new_tokens
            events.append(self.end("length" if is_as_asked else "context"))

    def _logprob(self, scores: Scores) -> TokenLogprob:
        chosen, *likeliest = scores
        likeliest.sort(key=lambda score: (-score[1], score[0]))
        top = [token_entry(self._tokenizer, *score) for score in likeliest[: self.settings.logprobs]]
        return token_entry(self._tokenizer, *chosen, top)


def token_entry(
    tokenizer: Tokenizer | None, token: int, logprob: float, top: Iterable[TokenLogprob] = ()
) -> TokenLogprob:
    text = tokenizer.token_bytes(token).decode(errors="replace") if tokenizer else ""
    return TokenLogprob(token, text, logprob, tuple(top))


def _draw(settings: Settings) -> bytes:
    """An `ops.DRAW`, with the seed in place of the key."""
    is_greedy = settings.temperature == 0 or settings.top_k == 1 or settings.top_p == 0
    temperature = 0 if is_greedy else min(max(settings.temperature, 1e-30), 1e30)
    fields = settings.seed % 2**64, temperature, max(settings.top_p, 1e-30), settings.min_p, min(settings.top_k, 2**30)
    return np.array(fields, ops.DRAW).tobytes()


def _as_arrays(biases: dict[int, float]) -> tuple[np.ndarray, np.ndarray]:
    return np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32)


def _confirms(drawn: int, drafted: int) -> bool:
    """The whole rule by which a drafted token stands."""
    return drawn == drafted
