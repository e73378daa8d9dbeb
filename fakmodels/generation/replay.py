"""Recorded steps. A replay runs no Python, so this also watches everything that a recording took for granted."""

import weakref
from typing import Any

import torch

from .. import ops
from ..cache import Cache
from ..decoder import Decoder
from ..layers.hooks import users_code
from ..layers.matrices import named_matrices
from ..layers.torch_internals import forward_hooks_of, global_hooks, members_of, writes_to
from ..utils.devices import advise_on_decoding
from .inputs import Form, Inputs


class Recording:
    """One size of step. Raises NotReplayable if it cannot be captured."""

    def __init__(
        self, model: Decoder, cache: Cache, backend: ops.backends.Backend, size: int, form: Form, shared: dict[str, Any]
    ) -> None:
        self.inputs = inputs = Inputs(cache, [(size, 1)], form, is_recorded=True)
        for rope in model.model.ropes:  # its frequencies are found on first use, with torch's arithmetic
            rope.table(inputs.places.positions[:, None])
        weak_model: Any = weakref.proxy(model)
        self.replay = backend.capture(lambda: inputs.run_step(weak_model), shared)


class Recordings:
    """The steps of one model on one cache, by size. It refers to neither, so the model can keep it."""

    def __init__(self, model: Decoder) -> None:
        advise_on_decoding(model.device, (module.matrix(name) for _, module, name in named_matrices(model)))
        self.snapshot = ModelSnapshot(model)
        self.users_code = users_code(model)
        self.obstacle = self.users_code  # why the latest step that was not replayed was not
        self._device = model.device
        self._dtype = model.dtype
        self._limits = ops.backends.limits(model.device)
        self._shared: dict[str, Any] = {}  # by the recordings, such as a pool of memory
        self._conditions: tuple[Any, ...] = ()
        self._by_size: dict[int, Recording | None] = {}  # the last used comes last; None if it cannot be recorded

    def clear(self) -> None:
        self._by_size.clear()
        self.obstacle = self.users_code

    def get(self, model: Decoder, cache: Cache, tokens: int, form: Form) -> Recording | None:
        """The smallest step that holds so many tokens, recorded now if need be."""
        if self.users_code:
            return None
        backend = ops.backends.select(self._device, self._dtype)
        autocast = torch.is_autocast_enabled(self._device.type) and torch.get_autocast_dtype(self._device.type)
        conditions = cache.allocations, backend, ops.current_precision(), autocast, form
        if conditions != self._conditions:
            self._conditions = conditions
            self.clear()
        size = self._limits.padded(tokens)
        if size in self._by_size:
            recording = self._by_size.pop(size)
        else:
            while self._by_size and sum(self._by_size) + size > max(self._limits.recorded_tokens, 3 * size):
                del self._by_size[next(iter(self._by_size))]
            try:
                recording = Recording(model, cache, backend, size, form, self._shared)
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
