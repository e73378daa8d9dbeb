"""One prompt and its answer so far, and the events that tell of its progress."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ..text import Piece, Reply, ReplyReader, Tokenizer
from ..text.reply import Finish, TokenLogprob
from .constraint import Constraint
from .sampling import Sampler, log_softmax
from .settings import Settings

Outcome = Finish | Literal["error", "cancelled"]


@dataclass(frozen=True)
class Event:
    """A request's next token, with the text that it completes. Or, with no token, its end and any text held back."""

    request: "Request"
    token: int | None = None
    pieces: list[Piece] = field(default_factory=list)
    logprob: TokenLogprob | None = None
    finish: Outcome | None = None


class Request:
    """Made by an `Engine`, whose steps write the answer."""

    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        context: int,
        *,
        tokenizer: Tokenizer | None = None,
        reader: ReplyReader | None = None,
        constraint: Constraint | None = None,
        tag: Any = None,
    ) -> None:
        self.prompt = prompt
        self.settings = settings
        self.reader = reader
        self.tag = tag
        self.tokens = list(prompt)  # and then the answer
        self.logprobs: list[TokenLogprob] = []
        self.cached_tokens = 0  # of the prompt, which were not read again
        self.is_submitted = False
        self.finish: Outcome | None = None
        self.stop_id: int | None = None  # the token that ended the answer, if one did
        self.error: Exception | None = None
        self.sampler = Sampler(settings, prompt)
        self.constraint = constraint.copy() if constraint else None  # other requests may have been given it too
        self._tokenizer = tokenizer
        limit = settings.max_new_tokens
        # The most tokens that the model will read. One more is written, since the last is never read.
        self.most_tokens_read = context if limit is None else min(context, len(prompt) + limit - 1)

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

    def advance(self, logits: np.ndarray, draft: list[int]) -> tuple[list[Event], int]:
        """Choose tokens from logits [1 + len(draft), vocabulary]. Also returns how many of the draft stood.

        Each token is drawn as it would be with no draft. The next row of logits is valid only if the draft had that
        very token, which is why speculation keeps the distribution, and even the text.
        """
        events: list[Event] = []
        accepted = 0
        try:
            while self.finish is None:
                token = self._choose(logits[accepted])
                events += self._append(token, logits[accepted])
                if self.finish is not None or accepted == len(draft) or not _confirms(token, draft[accepted]):
                    break
                accepted += 1
        except Exception as error:
            events.append(self.fail(error))
        return events, accepted

    def end(self, finish: Finish) -> Event:
        pieces = self.reader.close(finish) if self.reader else []
        self.finish = finish
        return Event(self, pieces=pieces, finish=finish)

    def fail(self, error: Exception) -> Event:
        self.error = error
        self.finish = "error"
        return Event(self, finish="error")

    def cancel(self) -> None:
        if self.finish is None:
            self.finish = "cancelled"

    def _choose(self, logits: np.ndarray) -> int:
        return self.sampler.choose(self.constraint.mask(logits) if self.constraint else logits)

    def _append(self, token: int, logits: np.ndarray) -> list[Event]:
        if token in self.settings.stop_ids:
            self.stop_id = token
            return [self.end("stop")]
        self.tokens.append(token)
        self.sampler.accept(token)
        if self.constraint:
            self.constraint.accept(token)
        logprob = None
        if self.settings.logprobs is not None:
            logprob = self._logprob(token, logits, self.settings.logprobs)
            self.logprobs.append(logprob)
        event = Event(self, token, self.reader.feed(token) if self.reader else [], logprob)

        if self.reader and self.reader.stopped:
            return [event, self.end("stop")]
        if len(self.tokens) - len(self.prompt) == self.settings.max_new_tokens:
            return [event, self.end("length")]
        if len(self.tokens) > self.most_tokens_read:
            return [event, self.end("context")]
        return [event]

    def _logprob(self, token: int, logits: np.ndarray, alternatives: int) -> TokenLogprob:
        logprobs = log_softmax(logits)

        def entry(index: int, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
            text = self._tokenizer.token_bytes(index).decode(errors="replace") if self._tokenizer else ""
            return TokenLogprob(index, text, float(logprobs[index]), top)

        count = min(alternatives, len(logprobs))
        likeliest = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
        likeliest.sort(key=lambda index: (-logprobs[index], index))
        return entry(token, tuple(map(entry, likeliest)))


def _confirms(drawn: int, drafted: int) -> bool:
    """The whole rule by which a drafted token stands."""
    return drawn == drafted
