"""Recorded steps. A replay runs no Python, so this also watches everything that a recording took for granted."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..cache import Cache
from ..decoder import Decoder
from ..layer_state import Placement
from ..layers.plain import global_hooks, hooks_of, users_code

_STEP_SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 32)  # and then multiples of 16
_MOST_RECORDED_TOKENS = 128  # over all sizes: a recording keeps every activation of its step


def padded_size(tokens: int) -> int:
    """Recording takes longer than a step, so steps are padded to a few sizes."""
    return next((size for size in _STEP_SIZES if size >= tokens), tokens + -tokens % 16)


class Recording(NamedTuple):
    inputs: Tensor  # [3, size]: each token's id, position and row
    replay: Callable[[], Tensor]  # gives logits [size, 1, vocabulary], which the next replay overwrites


class Recordings:
    """The steps of one model on one cache, by size. It refers to neither, so the model can keep it."""

    def __init__(self, model: Decoder) -> None:
        self.snapshot = Snapshot(model)
        self.users_code = users_code(model)
        self.obstacle = self.users_code  # why the latest step that was not replayed was not
        self._conditions: tuple[Any, ...] = ()
        self._by_size: dict[int, Recording | None] = {}  # the last used comes last; None if it cannot be recorded

    def clear(self) -> None:
        self._by_size.clear()
        self.obstacle = self.users_code

    def get(self, model: Decoder, cache: Cache, size: int) -> Recording | None:
        """The step of this size, recorded now if need be."""
        if self.users_code:
            return None
        device = model.device
        backend = ops.backends.select(device, model.dtype)
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        conditions = cache.allocations, backend, ops.current_precision(), autocast
        if conditions != self._conditions:
            self._conditions = conditions
            self.clear()
        if size in self._by_size:
            recording = self._by_size.pop(size)
        else:
            while self._by_size and sum(self._by_size) + size > max(_MOST_RECORDED_TOKENS, 3 * size):
                del self._by_size[next(iter(self._by_size))]
            recording = self._record(model, cache, backend, size)
        self._by_size[size] = recording
        return recording

    def _record(self, model: Decoder, cache: Cache, backend: ops.backends.Backend, size: int) -> Recording | None:
        with torch.inference_mode(False):  # or it could not be written outside that mode
            inputs = torch.zeros(3, size, dtype=torch.int64, device=model.device)
        ids, positions, rows = inputs
        positions.fill_(-1)  # capturing may run the step, and padding leaves the cache as it is
        placement = Placement(cache.states, positions[:, None], rows, recorded=True)
        for rope in model.model.ropes:  # its frequencies are found on first use, with torch's arithmetic
            rope.table(placement.positions)
        weak_model = weakref.proxy(model)
        try:
            return Recording(inputs, backend.capture(lambda: weak_model(ids[:, None], cache=placement)))
        except ops.backends.NotReplayable as reason:
            self.obstacle = str(reason)
            return None


class Snapshot:
    """Each module's class, attributes and hooks, and where each tensor lives.

    A weight changed in place needs no new recording, since a replay reads the same memory.
    """

    def __init__(self, model: Decoder) -> None:
        root, *children = model.modules()
        self._root = _attributes(root)
        self._children = children
        self._classes = self._classes_now(model)
        self._live: list[Any] = global_hooks()
        self._live += [vars(base) for base in {base for cls in self._classes for base in cls.__mro__}]
        self._live += [vars(module) for module in children]
        self._stores: list[Any] = []
        for module in (root, *children):
            self._live += [module._modules, *hooks_of(module)]
            self._stores += [module._parameters, module._buffers]
        self._copies = [dict(live) for live in self._live]
        self._addresses = [tensor.data_ptr() for tensor in self._tensors()]

    def is_stale(self, model: Decoder) -> bool:
        try:
            if self._live != self._copies or self._root != _attributes(model):
                return True
        except (RuntimeError, ValueError):  # an attribute now holds another tensor or array, and the two were compared
            return True
        addresses = [tensor.data_ptr() for tensor in self._tensors()]
        return addresses != self._addresses or self._classes != self._classes_now(model)

    def writes(self) -> int:
        """How often torch has written to the weights in place. It does not count writes through `.data`."""
        return sum(tensor._version for tensor in self._tensors() if not tensor.is_inference())

    def _tensors(self) -> list[Tensor]:
        return [tensor for store in self._stores for tensor in store.values() if tensor is not None]

    def _classes_now(self, model: Decoder) -> list[type]:
        return [type(model), *map(type, self._children)]


def _attributes(model: torch.nn.Module) -> dict[str, Any]:
    """Without `kept`, which holds the snapshot: a cycle would keep a dropped model's weights in memory."""
    return {name: value for name, value in vars(model).items() if name != "kept"}
