"""The Triton back end, for CUDA tensors, or for CPU ones in Triton's interpreter."""

import functools
import importlib.util

import torch

from ..guard import summary
from ..portable import Backend


def suits(device: torch.device) -> bool:
    """Whether Triton is the default on this GPU. For which calls, backend.py says."""
    return importlib.util.find_spec("triton") is not None and _is_recent(device)


def _is_recent(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def load(device: torch.device, is_guarded: bool) -> Backend:
    """Raises ValueError where Triton cannot run."""
    try:
        from triton.runtime import driver

        from .backend import Triton
        from .common import INTERPRETED
    except (ImportError, AttributeError) as error:  # an older Triton lacks names that the kernels use
        raise ValueError(f"the triton back end needs Triton 3.6 or later: {error}") from None
    if device.type == "cpu" and INTERPRETED:
        return Triton(device, is_guarded)
    if device.type != "cuda":
        raise ValueError(f"the triton back end needs CUDA tensors, or TRITON_INTERPRET=1 and CPU ones, not {device}")
    if not _is_recent(device):
        raise ValueError(f"the triton back end needs compute capability 8.0 or later, which {device} lacks")
    try:
        driver.active.get_current_target()  # builds Triton's own C module
    except Exception as error:
        raise ValueError(f"Triton could not start. It needs a C compiler and Python.h ({summary(error)})") from None
    return Triton(device, is_guarded)
