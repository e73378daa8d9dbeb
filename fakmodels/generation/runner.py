"""Running a model on a cache: a prompt in chunks, or a few tokens for each of several rows in one step."""

import logging
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..cache import Cache
from ..cache.keys import Placement
from ..decoder import Decoder
from .replay import Recordings, on_host, padded_size
from .settings import notice_once

PREFILL_CHUNK = 512
_MOST_KEPT_BYTES = 2**29  # a larger cache of our own is dropped after its call, and its recordings with it


class Runner:
    """Holds a model's recordings, and a cache of its own unless one is lent, until it is closed.

    It takes them out of `model.kept`, so two threads never have the same.
    """

    def __init__(self, model: Decoder, lent: Cache | None = None) -> None:
        self.model = model
        self._is_lent = lent is not None
        if lent is None:
            cache, recordings = model.kept.pop("own cache", (None, None))
        else:
            cache, recordings = lent, model.kept.pop("lent cache", {}).get(lent)
        if recordings is None or recordings.snapshot.is_stale(model):
            cache = lent or model.new_cache()
            recordings = Recordings(model)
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

    def notice_changes(self) -> None:
        """If the model has changed, record again, and reuse no keys that the old one made."""
        if self._recordings.snapshot.is_stale(self.model):
            self._recordings = Recordings(self.model)
            self.cache.forget_ids()

    def notice_training(self) -> None:
        """Weights that were changed in place keep their recordings, but their old keys must not be reused."""
        writes = self._recordings.snapshot.writes()
        if writes != self._writes:
            self._writes = writes
            self.cache.forget_ids()

    def resize(self, rows: int, capacity: int) -> None:
        self._recordings.clear()  # first, as they hold the old cache's memory
        self.cache.resize(rows, capacity)

    @torch.no_grad()
    def read(self, row: int, ids: Sequence[int], *, predict: bool) -> np.ndarray | None:
        """Add a chunk of a prompt to one row. To `predict` is to return the logits [1, vocabulary] after it."""
        model = self.model
        start = self.cache.length(row)
        chunk, positions, rows = self._upload(ids, range(start, start + len(ids)), [row] * len(ids))
        with self.cache.extending({row: ids}) as snapshots:
            is_long = self.cache.are_long([row])
            placement = Placement(self.cache.states, positions[None], rows[:1], snapshots=snapshots, is_long=is_long)
            if predict or not self.is_plain:
                logits = model(chunk[None], cache=placement, logits_to_keep=1)
                return on_host(logits[0]) if predict else None
            model.model(chunk[None], cache=placement, keep=0)
            return None

    @torch.no_grad()
    def step(self, new_ids: Mapping[int, Sequence[int]]) -> np.ndarray:
        """Add these ids to these rows. The logits [tokens, vocabulary] are valid until the next step.

        Every token is a batch entry with its own row and position, so that any mix of rows is one recorded shape.
        """
        ids: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        for row, tokens in new_ids.items():
            start = self.cache.length(row)
            ids += tokens
            positions += range(start, start + len(tokens))
            rows += [row] * len(tokens)
        with self.cache.extending(new_ids, stepwise=True):
            is_long = self.cache.are_long(rows)
            recording = self._recordings.get(self.model, self.cache, padded_size(len(ids)))
            logits = recording(ids, positions, rows, is_long) if recording else None
            # A replay cannot widen a float16 cache that overflows. It gives NaN, and the plain pass then does.
            if logits is None or not np.isfinite(logits[:, 0]).all():
                logits = self._step_in_python(ids, positions, rows, is_long)
        return logits

    def _step_in_python(
        self, ids: list[int], positions: list[int], rows: list[int], is_long: Tensor | None
    ) -> np.ndarray:
        id_row, position_row, cache_rows = self._upload(ids, positions, rows)
        placement = Placement(self.cache.states, position_row[:, None], cache_rows, is_long=is_long)
        return on_host(self.model(id_row[:, None], cache=placement)[:, 0])

    def _upload(self, ids: Sequence[int], positions: Sequence[int], rows: Sequence[int]) -> tuple[Tensor, ...]:
        """Each as a tensor [tokens] on the model's device, in one copy."""
        return ops.upload(torch.tensor([ids, positions, rows], device="cpu"), self.model.device).unbind()
