"""Watching a step while its launches are noted, so that a replay misses nothing."""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..capture.watching import Step, only_views


class _ThisThread(threading.local):
    recording: "LaunchList | None" = None


_thread = _ThisThread()


def current_recording() -> "LaunchList | None":
    return _thread.recording


class LaunchList:
    """A step's launches, and the memory that they point into."""

    def __init__(self) -> None:
        self.launches: list[tuple[int, bytes]] = []  # each kernel's address, and its packed arguments
        self.pauses: list[tuple[list[tuple[int, bytes]], Callable[[], None]]] = []  # earlier ones, and a call after
        self._storages: list[torch.UntypedStorage] = []
        self._blocks: dict[int, np.ndarray] = {}  # all that `allocate` has made, by address
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)  # by size

    def watch(self, step: Step) -> Tensor:
        _thread.recording = self
        try:
            with only_views():
                return step()
        finally:
            _thread.recording = None

    def add(self, launch: tuple[int, bytes], tensors: list[Tensor]) -> None:
        self.launches.append(launch)
        storages = (tensor.untyped_storage() for tensor in tensors)
        self._storages += [storage for storage in storages if storage.data_ptr() not in self._blocks]

    def pause_for(self, call: Callable[[], None]) -> None:
        """A replay comes back to Python here. The call keeps its tensors alive, so their memory is not reused."""
        self.pauses.append((self.launches, torch.inference_mode()(call)))
        self.launches = []

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Room for an activation. Later ones reuse it once that has died, so a replay stays in the cache."""
        size = math.prod(shape) * dtype.itemsize
        block = self._free[size].pop() if self._free[size] else aligned_bytes(size)
        self._blocks[block.ctypes.data] = block
        lent = block.view(dtype).reshape(shape)
        weakref.finalize(lent, self._free[size].append, block).atexit = False
        return lent


def aligned_bytes(size: int) -> np.ndarray:
    """Uninitialised, and starting at a cache line."""
    spare = np.empty(size + 64, np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + size]
