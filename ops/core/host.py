"""Traffic between the host and a device, none of which makes the host wait until it asks to."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from .variables import holding

_trusted: ContextVar[bool] = ContextVar("trusted_indices", default=False)
_for_graph: ContextVar[bool] = ContextVar("for_graph", default=False)
_for_trace: ContextVar[bool] = ContextVar("for_trace", default=False)


def host_of(device: torch.device) -> torch.device:
    """Where a model on this device keeps what stays on the host."""
    return device if device.type == "meta" else torch.device("cpu")


def upload(values: np.ndarray | Tensor, target: torch.device | Tensor) -> Tensor:
    """Copy values from the host into a tensor, or to a device. For the CPU as the device, the memory is shared."""
    source = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    device = target if isinstance(target, torch.device) else target.device
    is_cuda = device.type == "cuda"
    if is_cuda and type(source) is Tensor:  # a copy from ordinary memory may wait for the GPU's queue
        source = source.pin_memory()
    if isinstance(target, Tensor):
        return target.copy_(source, non_blocking=is_cuda)
    return source.to(device, non_blocking=is_cuda)


def download(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Start copying these to the host. The result waits for the copies, but not for any work that is queued later."""
    device = tensors[0].device
    if device.type != "cuda":
        return lambda: [tensor.cpu() for tensor in tensors]
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = torch.cuda.current_stream(device).record_event()

    def wait() -> list[Tensor]:
        copied.synchronize()
        return copies

    return wait


def trusting_indices() -> AbstractContextManager[None]:
    """Around a pass whose ids are known to be in range. To check them on a device, the host would have to wait."""
    return holding(_trusted, True)


def trusts_indices() -> bool:
    return _trusted.get()


def run_for_graph() -> AbstractContextManager[None]:
    """Around one run of a step for a CUDA graph. The graph would freeze what the host knows, so it knows nothing."""
    return holding(_for_graph, True)


def is_for_graph() -> bool:
    return _for_graph.get()


def run_for_trace() -> AbstractContextManager[None]:
    """Around a run of a step whose calls are noted, and whose result nobody reads."""
    return holding(_for_trace, True)


def is_for_trace() -> bool:
    return _for_trace.get()
