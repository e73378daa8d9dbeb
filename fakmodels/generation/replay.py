"""Recorded steps. A replay runs no Python, so this also watches everything that a recording took for granted."""

import weakref
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..cache import Cache
from ..cache.keys import Placement
from ..decoder import Decoder
from ..layers.hooks import users_code
from ..layers.matrices import named_matrices
from ..layers.torch_internals import forward_hooks_of, global_hooks, members_of, writes_to
from ..utils.devices import advise_on_decoding

_STEP_SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32)  # and then multiples of 16
_MOST_RECORDED_TOKENS = 128  # over all sizes: a recording keeps its logits, and about one layer's activations


def padded_size(tokens: int) -> int:
    """Recording takes longer than a step, so steps are padded to a few sizes."""
    multiple_of_16 = tokens + -tokens % 16
    return next((size for size in _STEP_SIZES if size >= tokens), multiple_of_16)


class Recording:
    """One size of step. Raises NotReplayable if it cannot be captured."""

    def __init__(self, model: Decoder, cache: Cache, backend: ops.backends.Backend, size: int) -> None:
        self._host_inputs = np.zeros((3, size), np.int64)  # each token's id, position and row
        self._host_inputs[1] = -1  # capturing may run the step, and padding leaves the cache as it is
        with torch.inference_mode(False):  # or it could not be written outside that mode
            self._inputs = ops.upload(torch.from_numpy(self._host_inputs), model.device)  # on a CPU, the same memory
            self._is_long = cache.are_long([0] * size)
        self._is_on_host = self._inputs.is_cpu
        ids, positions, rows = self._inputs
        place = partial(Placement, cache.states, positions[:, None], rows, recorded=True, is_long=self._is_long)
        for rope in model.model.ropes:  # its frequencies are found on first use, with torch's arithmetic
            rope.table(positions[:, None])
        weak_model = weakref.proxy(model)
        # Each run has its own placement: whatever a warm-up left on one would be missing from the recording.
        self._replay = backend.capture(lambda: weak_model(ids[:, None], cache=place())[:, 0])

    def __call__(self, ids: list[int], positions: list[int], rows: list[int], is_long: Tensor | None) -> np.ndarray:
        """Logits [tokens, vocabulary], which the next call may overwrite."""
        padding = self._host_inputs.shape[1] - len(ids)
        self._host_inputs[:] = [ids + ids[:1] * padding, positions + [-1] * padding, rows + [0] * padding]
        if not self._is_on_host:
            ops.upload(torch.from_numpy(self._host_inputs), self._inputs)
        if self._is_long is not None and is_long is not None:
            self._is_long[: len(ids)] = is_long
        return on_host(self._replay())[: len(ids)]


def on_host(logits: Tensor) -> np.ndarray:
    """As float32 in numpy, where the sampler works."""
    if logits.is_cpu and logits.dtype == torch.float32:
        return logits.numpy()
    return logits.float().cpu().numpy()


class Recordings:
    """The steps of one model on one cache, by size. It refers to neither, so the model can keep it."""

    def __init__(self, model: Decoder) -> None:
        advise_on_decoding(model.device, (module.matrix(name) for _, module, name in named_matrices(model)))
        self.snapshot = ModelSnapshot(model)
        self.users_code = users_code(model)
        self.obstacle = self.users_code  # why the latest step that was not replayed was not
        self._device = model.device
        self._dtype = model.dtype
        self._conditions: tuple[Any, ...] = ()
        self._by_size: dict[int, Recording | None] = {}  # the last used comes last; None if it cannot be recorded

    def clear(self) -> None:
        self._by_size.clear()
        self.obstacle = self.users_code

    def get(self, model: Decoder, cache: Cache, size: int) -> Recording | None:
        """The step of this size, recorded now if need be."""
        if self.users_code:
            return None
        backend = ops.backends.select(self._device, self._dtype)
        autocast = torch.is_autocast_enabled(self._device.type) and torch.get_autocast_dtype(self._device.type)
        conditions = cache.allocations, backend, ops.current_precision(), autocast
        if conditions != self._conditions:
            self._conditions = conditions
            self.clear()
        if size in self._by_size:
            recording = self._by_size.pop(size)
        else:
            while self._by_size and sum(self._by_size) + size > max(_MOST_RECORDED_TOKENS, 3 * size):
                del self._by_size[next(iter(self._by_size))]
            try:
                recording = Recording(model, cache, backend, size)
            except ops.backends.NotReplayable as reason:
                self.obstacle = str(reason)
                recording = None
        self._by_size[size] = recording
        return recording


class ModelSnapshot:
    """Each module's class, attributes and hooks, and where each tensor lives.

    A weight changed in place needs no new recording, since a replay reads the same memory.
    """

    def __init__(self, model: Decoder) -> None:
        root, *children = model.modules()
        self._root = _attributes(root)
        self._children = children
        self._classes = self._classes_now(model)
        watched: list[Any] = global_hooks()
        watched += [vars(base) for base in {base for cls in self._classes for base in cls.__mro__}]
        watched += [vars(module) for module in children]
        for module in (root, *children):
            watched += [*members_of(module), *forward_hooks_of(module)]
        self._empty = [live for live in watched if not live]  # most are, and these are the quickest to check
        self._live = [live for live in watched if live]
        self._copies = [dict(live) for live in self._live]
        self._tensors = [*model.parameters(), *model.buffers()]
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]

    def is_stale(self, model: Decoder) -> bool:
        try:
            if any(self._empty) or self._live != self._copies or self._root != _attributes(model):
                return True
        except (RuntimeError, ValueError):  # a name now holds another tensor or array, and the two were compared
            return True
        addresses = [tensor.data_ptr() for tensor in self._tensors]
        return addresses != self._addresses or self._classes != self._classes_now(model)

    def writes(self) -> int:
        """How often the weights have been changed in place, as by an optimiser."""
        return sum(map(writes_to, self._tensors))

    def _classes_now(self, model: Decoder) -> list[type]:
        return [type(model), *map(type, self._children)]


def _attributes(model: torch.nn.Module) -> dict[str, Any]:
    """Without `kept`, which holds the snapshot: a cycle would keep a dropped model's weights in memory."""
    return {name: value for name, value in vars(model).items() if name != "kept"}
