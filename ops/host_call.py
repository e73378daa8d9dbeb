"""A part of a pass that runs on the host although the model is on a device, such as a lookup in a very large table."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from . import backends
from .core.host import host_of, upload
from .core.places import Places

Argument = Tensor | Places | None


def on_host(
    function: Callable[..., Tensor], first: Tensor, *others: Argument, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """`function` of copies of the arguments on the host. Its result, of this shape and dtype, goes to their device.

    The host waits for the arguments. A replayed step calls `function` anew each time, and a step that is captured
    for CUDA becomes one graph before the call and another after it.
    """
    if is_host(first.device):
        return function(first, *others)
    return backends.running(first.device, dtype).on_host(partial(_round_trip, function), shape, dtype, first, *others)


def is_host(device: torch.device) -> bool:
    return host_of(device) == device


def _round_trip(function: Callable[..., Tensor], first: Tensor, *others: Argument) -> Tensor:
    with backends.as_chosen(backends.for_host()):
        return upload(function(*map(_copied, (first, *others))), first.device)


def _copied(argument: Argument) -> Argument:
    if isinstance(argument, Places):
        return Places(argument.positions.cpu(), argument.rows.cpu(), argument.shapes)
    return None if argument is None else argument.cpu()
