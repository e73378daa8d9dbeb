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
    """`function` of copies of the arguments on the host. Its result, of this shape, goes to their device as `dtype`.

    The host waits for the arguments. A replayed step does the host's work anew each time, and a step that is captured
    for CUDA becomes one graph before that work and another after it.
    """
    if is_host(first.device):
        return function(first, *others).to(dtype)
    return backends.running(first.device, dtype).on_host(_RoundTrip(function, dtype), shape, dtype, first, *others)


def is_host(device: torch.device) -> bool:
    return host_of(device) == device


class _RoundTrip:
    """Only a replay calls one twice. The device is idle meanwhile, so the host's work is then replayed too."""

    def __init__(self, function: Callable[..., Tensor], dtype: torch.dtype) -> None:
        self._function = function
        self._dtype = dtype
        self._copies: list[Argument] = []
        self._replay: Callable[[], Tensor] | None = None

    def __call__(self, first: Tensor, *others: Argument) -> Tensor:
        host = backends.for_host()
        with backends.as_chosen(host):
            if not self._copies:
                self._copies = [_copied(argument) for argument in (first, *others)]
                result = self._function(*self._copies)
            else:
                for copy, argument in zip(self._copies, (first, *others), strict=True):
                    _refill(copy, argument)
                self._replay = self._replay or self._recorded(host)
                result = self._replay()
        return upload(result, first.device).to(self._dtype)

    def _recorded(self, host: backends.Backend) -> Callable[[], Tensor]:
        step = partial(self._function, *self._copies)
        try:
            return host.capture(step, {})
        except backends.NotReplayable:
            return step


@torch.inference_mode(False)  # or it could not be refilled outside that mode
def _copied(argument: Argument) -> Argument:
    if isinstance(argument, Places):
        both = torch.stack([argument.positions, argument.rows]).cpu()
        return Places(both[0], both[1], argument.shapes, both.numpy())
    return None if argument is None else argument.to("cpu", memory_format=torch.contiguous_format, copy=True)


def _refill(copy: Argument, argument: Argument) -> None:
    if isinstance(copy, Places) and isinstance(argument, Places):
        copy.positions.copy_(argument.positions)
        copy.rows.copy_(argument.rows)
        copy.forget()
    elif isinstance(copy, Tensor) and isinstance(argument, Tensor):
        copy.copy_(argument)
