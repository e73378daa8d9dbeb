"""Guessing with the checkpoint's own draft head.

The head reads a text of its own, in which entry i is the model's state at some position together with the token after
it. So it must be shown the states of each of the model's passes. They wait on the device until the head next guesses,
or until there are many. While it guesses, the head reads its own states, and those entries are then taken back.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..cache import Row, Run
from ..cache.pages import PAGE
from ..families.draft_head import DraftHead
from .drafters import Guess, ModelDrafter
from .request import Request
from .runner import Runner
from .scheduler import Turn

_MOST_WAITING = 64  # states of one request
_LONGEST_STEP = 8  # entries that are read with a first guess. Any before them are read as a chunk.


@dataclass
class _Trail:
    """What the head knows of one request. Its entry i is for the request's position `offset + i`."""

    offset: int
    ids: list[int] = field(default_factory=list)  # the token after each of those positions
    first: int = 0  # the entry of the first waiting state
    states: Tensor | None = None  # [waiting, width]
    latest: Tensor | None = None  # [1, width]: the head's own, from which its next guess goes on

    @property
    def stop(self) -> int:
        return self.first + (0 if self.states is None else len(self.states))

    def known_entries(self, request: Request) -> int:
        """Those whose next token has been chosen."""
        return len(request.tokens) - 1 - self.offset

    def take(self, count: int) -> Tensor:
        """The first of the waiting states."""
        assert self.states is not None
        taken, self.states = self.states[:count], self.states[count:]
        self.first += count
        return taken

    def states_for(self, run: Run) -> Tensor:
        """The model's own, or the head's latest if the run's token is only a guess."""
        is_guess = run.row.length >= len(self.ids)
        return self.latest if is_guess and self.latest is not None else self.take(len(run.ids))


class HeadDrafter(ModelDrafter):
    def __init__(self, main: Runner, draft: Runner, step_cost: Callable[[int], float], share: float) -> None:
        super().__init__(draft, main.model.spec.vocab_size, step_cost, share)
        assert isinstance(draft.model, DraftHead)
        self._main = main
        self._head = draft.model
        self._trails: WeakKeyDictionary[Request, _Trail] = WeakKeyDictionary()

    def observe(self, runs: Sequence[Run], running: Mapping[Row, Turn]) -> None:
        """After a pass of the model's. States of drafts that prove wrong are replaced by the next pass's."""
        states = self._main.states
        if states is None:
            return
        start = 0
        for run in runs:
            request = running[run.row].request
            new = states[start : start + len(run.ids)]
            start += len(new)
            row = self._runner.cache.rows[run.row.index]
            trail = self._continued(row, request, run.row.length - len(new), new)
            if trail.stop - trail.first > _MOST_WAITING:
                self._read_up_to(row, request, trail, min(trail.stop, trail.known_entries(request)))

    def _continued(self, row: Row, request: Request, position: int, new: Tensor) -> _Trail:
        """The request's trail, with these states from this position on."""
        trail = self._trail_in(row, request)
        if trail is None or not trail.first <= position - trail.offset <= trail.stop:
            return self._started(row, request, position, new)
        kept = None if trail.states is None else trail.states[: position - trail.offset - trail.first]
        trail.states = new.clone() if kept is None else torch.cat([kept, new])
        return trail

    def _trail_in(self, row: Row, request: Request) -> _Trail | None:
        """None if it has none, or if the head's row has since served another."""
        trail = self._trails.get(request)
        return trail if trail is not None and row.reads(trail.ids) else None

    def _started(self, row: Row, request: Request, position: int, new: Tensor) -> _Trail:
        """A new trail. A prefix that the model found in its cache has no states.

        The head may find its own keys for that prefix, but for the last entry, which depends on a new token. Zeros then
        stand in. Otherwise it starts after the prefix.
        """
        cache = self._runner.cache
        cache.release(row)
        trail = _Trail(0, request.tokens[1 : position + 2])
        text = cache.text(trail.ids, (request.salt, request.tokens[0]))
        match = cache.match(text)
        if position - match.length > PAGE:
            trail = _Trail(position, request.tokens[position + 1 : position + 2])
            text = cache.text(trail.ids, (request.salt, request.tokens[: position + 1]))
            match = cache.match(text)
        if cache.start(row, text, match):
            trail.first = row.length
        missing = position - trail.offset - trail.first
        trail.states = torch.cat([new.new_zeros(missing, new.shape[1]), new])
        self._trails[request] = trail
        return trail

    def _next_run(self, index: int, request: Request, guess: Guess) -> Run | None:
        cache = self._runner.cache
        row = cache.rows[index]
        trail = self._trail_in(row, request)
        if trail is None:
            return None
        if guess.tokens:
            return Run(row, guess.tokens[-1:]) if cache.make_room(row, row.length + 1) else None
        # For a first guess, the head reads every entry that is known.
        entries = trail.known_entries(request)
        is_in_step = row.length == trail.first  # the row ends where the waiting states begin
        has_states = trail.first < entries <= trail.stop
        if not (is_in_step and has_states):
            return None
        has_room = self._read_up_to(row, request, trail, entries - _LONGEST_STEP) and cache.make_room(row, entries)
        return Run(row, trail.ids[row.length : entries]) if has_room else None

    def _logits(self, runs: Sequence[Run], requests: Sequence[Request]) -> Tensor:
        trails = [self._trails[request] for request in requests]
        states = [trail.states_for(run) for run, trail in zip(runs, trails, strict=True)]
        logits = self._run(runs, torch.cat(states))
        assert self._runner.states is not None
        own = self._runner.states.clone()
        for stop, trail in zip(np.cumsum([len(run.ids) for run in runs]), trails, strict=True):
            trail.latest = own[stop - 1 : stop]
        return logits

    def _take_back(self, row: Row, request: Request, unforeseen: int) -> None:
        """Even the right guesses, whose entries are made again from the model's true states."""
        self._runner.cache.rewind(row, self._trails[request].first)

    def _read_up_to(self, row: Row, request: Request, trail: _Trail, entries: int) -> bool:
        """In one chunk. Without the memory for that, the trail is dropped and the result is False."""
        trail.ids += request.tokens[trail.offset + len(trail.ids) + 1 :]
        if entries <= row.length:
            return True
        if row.text is None or not self._runner.cache.make_room(row, entries):
            del self._trails[request]
            return False
        run = Run(row, trail.ids[row.length : entries], wanted=0, is_chunk=True)
        self._run([run], trail.take(len(run.ids)))
        return True

    @torch.no_grad()
    def _run(self, runs: Sequence[Run], states: Tensor) -> Tensor:
        ids = ops.upload(np.array([token for run in runs for token in run.ids], np.int64), states.device)
        with ops.trusting_indices():
            embeddings = self._main.model.model.embed_tokens(ids)
        return self._runner.run(runs, embeds=self._head.inputs(embeddings, states))
