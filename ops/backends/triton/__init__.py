"""The Triton back end, for CUDA tensors, or for CPU ones in Triton's interpreter."""

import functools

import torch

from ..portable import Backend


@functools.cache
def load(device: torch.device) -> Backend:
    """With every kernel, proved or not. Raises ValueError where Triton cannot run."""
    try:
        from .backend import Triton
        from .common import INTERPRETED
    except (ImportError, AttributeError) as error:  # an older Triton lacks names that the kernels use
        raise ValueError(f"the triton back end needs Triton 3.6 or later: {error}") from None
    if device.type != "cuda" and not (device.type == "cpu" and INTERPRETED):
        raise ValueError(f"the triton back end needs CUDA tensors, or TRITON_INTERPRET=1 and CPU ones, not {device}")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise ValueError(f"the triton back end needs compute capability 8.0 or later, which {device} lacks")
    return Triton(device)
