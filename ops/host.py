"""Indices that came from the host, which can therefore read them again without waiting for the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_uploaded: Any = WeakIdKeyDictionary()  # the values in each storage that `upload` has filled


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


def known_values(indices: Tensor) -> np.ndarray | None:
    """None if the host would have to wait for them."""
    if type(indices) is not Tensor:
        return None
    if indices.is_cpu:
        return indices.numpy()
    whole = _uploaded.get(indices.untyped_storage())
    if whole is None:
        return None
    strides = [stride * whole.itemsize for stride in indices.stride()]
    return np.ndarray(indices.shape, whole.dtype, whole, int(indices.storage_offset()) * whole.itemsize, strides)
