"""Indices that came from the host, which can therefore read them again without waiting for the device."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_uploaded: Any = WeakIdKeyDictionary()  # the values in each storage that `upload` has filled
_graph_run: ContextVar[dict[Hashable, Any] | None] = ContextVar("graph_run", default=None)


def upload(indices: Tensor, target: torch.device | Tensor) -> Tensor:
    """Copy ids, positions or rows from the CPU to a device, or into a whole tensor there. Nothing else may write to it.

    Ops then check the result, or any view of it, on the host, and read only the part of a cache that it names.
    """
    if isinstance(target, torch.device):
        if target.type == "cpu":
            return indices
        target = torch.empty(indices.shape, dtype=indices.dtype, device=target)
    target.copy_(indices, non_blocking=target.is_cuda)  # CUDA has read its source by the time that it returns
    if type(indices) is Tensor and not torch.compiler.is_compiling():  # a traced tensor has no values
        _uploaded[target.untyped_storage()] = indices.numpy().copy()
    return target


@contextmanager
def run_for_graph() -> Iterator[None]:
    """Around one run of a step for a CUDA graph. The graph would freeze what the host knows, so it knows nothing."""
    token = _graph_run.set({})
    try:
        yield
    finally:
        _graph_run.reset(token)


def graph_run() -> dict[Hashable, Any] | None:
    """What the layers of that run share, or None outside one. No other run sees it, so a graph holds all its work."""
    return _graph_run.get()


def known_values(indices: Tensor) -> np.ndarray | None:
    """None if the host would have to wait for them, or if a graph would freeze them."""
    if type(indices) is not Tensor:
        return None
    if indices.is_cpu:
        return indices.numpy()
    whole = _uploaded.get(indices.untyped_storage())
    if whole is None or graph_run() is not None:
        return None
    strides = [stride * whole.itemsize for stride in indices.stride()]
    return np.ndarray(indices.shape, whole.dtype, whole, int(indices.storage_offset()) * whole.itemsize, strides)
