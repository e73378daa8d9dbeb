"""Running a model on a cache: one pass for any mix of answers, drafts and chunks of prompts."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..cache import Cache, Run
from ..decoder import Decoder
from .inputs import Form, Inputs, Slots, columns_of
from .replay import Recordings
from .settings import notice_once

_MOST_KEPT_BYTES = 2**29  # a larger cache of our own is dropped after its call, and its recordings with it


class Runner:
    """Holds a model's recordings, and a cache of its own unless one is lent, until it is closed.

    It takes them out of `model.kept`, so two threads never have the same.
    """

    def __init__(
        self,
        model: Decoder,
        lent: Cache | None = None,
        head: Callable[[Tensor], Tensor] | None = None,
        slots: Slots | None = None,
    ) -> None:
        """With `head`, only the trunk is recorded, and `head` makes the logits. Each pass then leaves its `states`.

        A model with banks of adapters finds those of its tokens in `slots`.
        """
        self.model = model
        self.states: Tensor | None = None  # [tokens, width], after the final norm; the next pass may overwrite them
        self._head = head
        self._slots = slots
        self._is_lent = lent is not None
        if lent is None:
            cache, recordings = model.kept.pop("own cache", (None, None))
        else:
            cache, recordings = lent, model.kept.pop("lent cache", {}).get(lent)
        if recordings is None or recordings.snapshot.is_stale(model):
            cache = lent or model.new_cache()
            recordings = Recordings(model)
        if lent is None:
            cache.clear()  # the weights may have been trained since an earlier call left it
        self.cache: Cache = cache
        self._recordings: Recordings = recordings
        self._writes = recordings.snapshot.writes()

    @property
    def is_plain(self) -> bool:
        """Whether the model runs none of a user's code."""
        return self._recordings.users_code is None

    @property
    def replay_obstacle(self) -> str | None:
        return self._recordings.obstacle

    def log_replay_obstacle(self) -> None:
        """Once for each model and cause. The portable back end loses less, so there it is no warning."""
        if self.replay_obstacle:
            is_portable = ops.backend(self.model.device, self.model.dtype) == "portable"
            message = f"Decoding is slower, because its steps cannot be replayed: {self.replay_obstacle}."
            notice_once(self.model, message, logging.INFO if is_portable else logging.WARNING)

    def close(self) -> None:
        """Leave the recordings with the model, for its next call."""
        if not self.is_plain:
            return
        if self._is_lent:
            self.model.kept["lent cache"] = WeakKeyDictionary({self.cache: self._recordings})
        elif self.cache.nbytes <= _MOST_KEPT_BYTES:
            self.model.kept["own cache"] = self.cache, self._recordings

    def forget_steps(self) -> None:
        self._recordings.clear()

    def notice_changes(self) -> None:
        """If the model has changed, record again, and reuse no keys that the old one made."""
        if self._recordings.snapshot.is_stale(self.model):
            self._recordings = Recordings(self.model)
            self.cache.forget_prefixes()

    def notice_training(self) -> None:
        """Weights that were changed in place keep their recordings, but their old keys must not be reused."""
        writes = self._recordings.snapshot.writes()
        if writes != self._writes:
            self._writes = writes
            self.cache.forget_prefixes()

    @torch.no_grad()
    def run(
        self,
        runs: Sequence[Run],
        chosen: Tensor | None = None,
        *,
        embeds: Tensor | None = None,
        slots: Sequence[int] | None = None,
        may_replay: bool = True,
    ) -> Tensor:
        """Add these runs to their rows, and return the logits [wanted, vocabulary], which the next pass may overwrite.

        Runs with a source in `chosen` come first, and chunks last. Ids must be in the vocabulary. A draft head reads
        `embeds` [tokens, width] in their place. A model with banks needs the slot of each run's adapter.
        """
        host = columns_of(runs, slots)
        tokens = host.shape[1]
        kept = _wanted_tokens(runs, tokens)
        is_step = not runs[-1].is_chunk
        fed = 0 if chosen is None else sum([run.source is not None for run in runs])
        head = self._head if self.is_plain or embeds is not None else None  # a hook on the whole model must be called
        form = Form(head is not None, None if embeds is None else (embeds.shape[1], embeds.dtype), self._slots)
        shapes = [(tokens, 1)] if is_step else self._shapes(runs)
        with self.cache.advancing(runs), ops.trusting_indices() if self.is_plain else nullcontext():
            recording = self._recordings.get(self.model, self.cache, tokens, form) if is_step and may_replay else None
            inputs = recording.inputs if recording else Inputs(self.cache, shapes, form)
            inputs.fill(host, chosen, fed, embeds)
            if is_step:
                outputs = (recording.replay() if recording else inputs.run_step(self.model))[:tokens]
            else:
                outputs = inputs.run_chunks(self.model, None if head else kept)
            self.states = outputs if head else None
            wanted: Tensor | slice = slice(tokens)
            if kept is not None and len(kept) < len(outputs):
                wanted = ops.upload(kept, outputs.device)
                outputs = outputs[wanted]
            if head is None:
                return outputs
            inputs.tell_head(wanted)
            return head(outputs[None])[0]

    def step(self, new_ids: Mapping[int, Sequence[int]]) -> Tensor:
        """With no scheduler: add these ids to these rows in one step, and return the logits after each."""
        runs = [Run(self.cache.rows[row], ids, len(ids)) for row, ids in new_ids.items()]
        if not all(self.cache.make_room(run.row, run.row.length + len(run.ids)) for run in runs):
            raise MemoryError("no memory is left for the cache")
        return self.run(runs).clone()

    def _shapes(self, runs: Sequence[Run]) -> list[tuple[int, int]]:
        """The blocks of `ops.Places`. Whoever made a chunk has cut it to the sum of its `pieces`."""
        singles = sum(len(run.ids) for run in runs if not run.is_chunk)
        chunks = [(1, size) for run in runs if run.is_chunk for size in self.cache.pieces(run.row, len(run.ids))]
        return [(singles, 1), *chunks] if singles else chunks


def _wanted_tokens(runs: Sequence[Run], tokens: int) -> np.ndarray | None:
    """Their places in the pass, or None for all."""
    if sum([run.wanted for run in runs]) == tokens:
        return None
    places: list[int] = []
    stop = 0
    for run in runs:
        stop += len(run.ids)
        places += range(stop - run.wanted, stop)
    return np.array(places, np.int64)
