"""Running the model for generation: the prompt in chunks, then one token a step, replayed where that is safe."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..cache import Cache
from ..decoder import Decoder
from ..layers.matrices import is_watched

PREFILL_CHUNK = 512


@torch.no_grad()
def prefill(model: Decoder, cache: Cache, row: int, ids: Sequence[int]) -> Tensor:
    """Add the ids to one row of the cache, and return the logits [vocabulary] after the last."""
    for start in range(0, len(ids), PREFILL_CHUNK):
        chunk = torch.tensor([ids[start : start + PREFILL_CHUNK]], device=model.device)
        positions = cache._lengths[row] + torch.arange(chunk.shape[1], device=model.device)[None]
        cache._lengths[row] += chunk.shape[1]
        logits = model(chunk, cache=cache._at(positions, slice(row, row + 1)), logits_to_keep=1)
    return logits[0, 0]


class Stepper:
    """Feeds one token to each row of a cache. The step is captured once, and again if the model or cache changes.

    With `shared`, the caller's own code runs between steps, and may have changed the model.
    """

    def __init__(self, model: Decoder, cache: Cache, shared: bool) -> None:
        self.model, self.cache, self.shared = model, cache, shared
        self.inputs = torch.zeros(2, len(cache.lengths), 1, dtype=torch.int64, device=model.device)  # ids, positions
        self.capacity = 0
        self.step: Callable[[], Tensor]
        self.snapshot: Snapshot | None = None

    @torch.no_grad()
    def __call__(self, tokens: dict[int, int]) -> Tensor:
        """Logits [batch, vocabulary], valid until the next call. Rows that are not given a token stand still."""
        lengths = self.cache._lengths
        rows = range(len(lengths))
        values = [[tokens.get(row, 0) for row in rows], [lengths[row] if row in tokens else -1 for row in rows]]
        self.inputs.copy_(torch.tensor(values, device="cpu")[..., None])
        for row in tokens:
            lengths[row] += 1
        if self.capacity != self.cache._capacity or (self.snapshot and self.snapshot.is_stale()):
            self._capture()
        return self.step()

    def _capture(self) -> None:
        model, (ids, positions) = self.model, self.inputs
        view = self.cache._at(positions)

        def step() -> Tensor:
            return model(ids, cache=view)[:, 0]

        backend = ops.backends.select(model.device, model.dtype)
        try:
            self.step = backend.capture(step) if all(map(_is_plain, model.modules())) else step
        except ops.backends.NotReplayable:
            self.step = step
        self.capacity, self.snapshot = self.cache._capacity, Snapshot(model) if self.shared else None


def _is_plain(module: nn.Module) -> bool:
    """A replay runs no Python, so every module's code must be ours, and nobody may be watching it."""
    forward = type(module).forward
    ours = forward.__module__.startswith("fakmodels.") or forward is nn.Module.forward
    return ours and not is_watched(module)


class Snapshot:
    """What a captured step took for granted: each module's attributes and hooks, and where each tensor lives.

    A weight changed in place needs no new capture, since the step reads the same memory.
    """

    def __init__(self, model: nn.Module) -> None:
        modules, everywhere = list(model.modules()), nn.modules.module
        self.live: list[Any] = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
        self.live += [d for m in modules for d in (vars(m), m._modules, m._forward_hooks, m._forward_pre_hooks)]
        self.copies = [dict(live) for live in self.live]
        self.stores: list[Any] = [store for m in modules for store in (m._parameters, m._buffers) if store]
        self.addresses = self._addresses()

    def _addresses(self) -> list[int]:
        return [tensor.data_ptr() for store in self.stores for tensor in store.values() if tensor is not None]

    def is_stale(self) -> bool:
        try:
            return self.live != self.copies or self._addresses() != self.addresses
        except RuntimeError:  # an attribute now holds another tensor, and the two were compared
            return True
