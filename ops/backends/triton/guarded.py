"""What every part of the Triton back end builds on.

Each part is a class whose methods hold the rule of which calls have a kernel, by dtype and shape. All other calls go to
the portable primitives. A method calls its kernel through `self.run`, which is the guard (see ../guard.py). Beside the
kernel it names the portable primitive, a function that makes scratch inputs for both, and the variant: whatever makes
Triton compile other code.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from ..capture.graph import Graphed
from ..portable import Backend

PORTABLE = Backend()  # for a primitive that is made of others, for which `super()` would use this back end's kernels


class Guarded(Graphed):
    def __init__(self, device: torch.device, is_guarded: bool) -> None:
        super().__init__(device)
        self.run: Callable[..., Any] = self.guard.run if is_guarded else _unguarded


def _unguarded(
    kernel: Callable[..., Any],
    portable: Callable[..., Any],
    scratch: Callable[..., Any],
    variant: Hashable,
    *arguments: Any,
) -> Any:
    return kernel(*arguments)
