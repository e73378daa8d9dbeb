"""All that the device is told of a pass: a few numbers for each token, which reach it in one copy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..cache import Batch, Cache, Run
from ..decoder import Decoder

_ID, _POSITION, _ROW, _SOURCE, _IS_LONG, _SLOT = range(6)  # the last only in an engine with adapters


class Slots:
    """The adapter of each token in the pass that is under way, as a model's banks ask for it."""

    def __init__(self) -> None:
        self._by_count: dict[int, Tensor] = {}

    def use(self, *slots: Tensor) -> None:
        """Those of all the tokens, and of the kept ones, on which alone the last layers and the head may run."""
        self._by_count = {len(each): each for each in slots}

    def of(self, tokens: int) -> Tensor:
        return self._by_count[tokens]


class Form(NamedTuple):
    """What a pass takes and gives, if not ids and logits."""

    is_trunk: bool = False  # it gives the final states
    embeds: tuple[int, torch.dtype] | None = None  # the width and dtype of what it takes
    slots: Slots | None = None  # if it takes each token's adapter too: where the model looks for them


def columns_of(runs: Sequence[Run], slots: Sequence[int] | None = None) -> np.ndarray:
    """[5, tokens], or with the slot of each run [6, tokens]."""
    firsts = [(0, row.length, row.index, source or 0, row.is_long) for row, _, _, _, source in runs]
    columns = np.array(firsts, np.int64).T
    if slots is not None:
        columns = np.vstack([columns, slots])
    ids = [token for run in runs for token in run.ids]
    if len(ids) > len(runs):
        counts = np.array([len(run.ids) for run in runs])
        columns[_POSITION] -= counts.cumsum() - counts
        columns = columns.repeat(counts, axis=1)
        columns[_POSITION] += np.arange(len(ids))
    columns[_ID] = ids
    return columns


class Inputs:
    """Fixed tensors for passes of these blocks. A recorded step has its own, and is filled before each replay."""

    def __init__(
        self, cache: Cache, shapes: Sequence[tuple[int, int]], form: Form, *, is_recorded: bool = False
    ) -> None:
        tokens = sum(entries * length for entries, length in shapes)
        self._states = cache.states
        self._is_trunk = form.is_trunk
        self._is_recorded = is_recorded
        self._slots = form.slots
        self._host = np.zeros((_SLOT + (form.slots is not None), tokens), np.int64)
        self._host[_POSITION] = -1  # capturing may run the step, and padding leaves the cache as it is
        with torch.inference_mode(False):  # or they could not be written outside that mode
            self._tensor = ops.upload(self._host, cache.device)  # on a CPU, the same memory
            self._is_long = cache.long_flags(self._host[_IS_LONG])
            self._embeds = None
            if form.embeds:
                width, dtype = form.embeds
                self._embeds = torch.zeros(tokens, width, dtype=dtype, device=cache.device)
        self.ids, positions, rows, self._sources, *_ = self._tensor
        self.places = ops.Places(positions, rows, shapes, self._host[_POSITION : _ROW + 1])

    def fill(self, columns: np.ndarray, chosen: Tensor | None, fed: int, embeds: Tensor | None) -> None:
        """The first `fed` ids are taken from `chosen`, on the device. Tokens beyond the columns are padding."""
        count = columns.shape[1]
        self._host[:, :count] = columns
        if count < len(self.ids):
            self._host[:, count:] = 0
            self._host[_ID, count:] = columns[_ID, 0]  # which wakes no other expert
            self._host[_POSITION, count:] = -1
        if not self._tensor.is_cpu:
            ops.upload(self._host, self._tensor)
        if self._is_long is not None:
            ops.upload(self._host[_IS_LONG].astype(np.float32), self._is_long)
        if chosen is not None and fed:
            torch.index_select(chosen, 0, self._sources[:fed], out=self.ids[:fed])
        if self._embeds is not None and embeds is not None:
            self._embeds[:count] = embeds
        self.places.forget()

    def run_step(self, model: Decoder) -> Tensor:
        """Logits [tokens, vocabulary] of a pass with no chunk. The layers see [tokens, 1, width]."""
        self.places.forget()  # whatever an earlier run found would be missing from a recording of this one
        batch = Batch(self._states, self.places, (len(self.ids), 1), None, self._is_long, self._is_recorded)
        return self._call(model, batch)[:, 0]

    def run_chunks(self, model: Decoder, kept: np.ndarray | None) -> Tensor:
        """Logits [kept, vocabulary] of any other pass. The layers see [1, tokens, width]."""
        batch = Batch(self._states, self.places, (1, len(self.ids)), kept, self._is_long)
        return self._call(model, batch)[0]

    def tell_head(self, kept: Tensor | slice) -> None:
        """Before a head runs outside the pass, on these of its tokens."""
        if self._slots is not None:
            self._slots.use(self._tensor[_SLOT][kept])

    def _call(self, model: Decoder, batch: Batch) -> Tensor:
        if self._slots is not None:
            slots = self._tensor[_SLOT]
            self._slots.use(slots, batch.keep(slots.view(batch.shape)).flatten())
        module = model.model if self._is_trunk else model
        if self._embeds is None:
            return module(self.ids.view(batch.shape), cache=batch)
        return module(inputs_embeds=self._embeds.view(*batch.shape, -1), cache=batch)
