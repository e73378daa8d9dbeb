"""The Triton back end as a default: only what has been proved on this GPU."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..capture.graph import summary
from ..portable import Backend, Step
from .backend import T, Triton, kind_of


class Proved(Triton):
    """Triton's kernels for these kinds of call, and the portable primitives for any other."""

    def __init__(self, device: torch.device, kinds: Iterable[str], graphs: bool) -> None:
        super().__init__(device)
        self.kinds = set(kinds)
        self.graphs = graphs

    def describe(self) -> str:
        return f"triton for {len(self.kinds)} kinds of call{', with CUDA graphs' if self.graphs else ''}"

    def capture(self, step: Step) -> Step:
        return super().capture(step) if self.graphs else Backend.capture(self, step)

    def run(self, label: str, kernel: Callable[..., T], portable: Callable[..., T], *args: Any, **options: Any) -> T:
        kind = kind_of(label, args)
        if kind in self.kinds:
            try:
                return kernel(*args, **options)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a new shape may compile anew, and fail at that before anything is written
                self.kinds.discard(kind)
                message = "Triton failed at %s (%s): using the portable path for that"
                logging.getLogger("fakmodels").warning(message, kind, summary(error))
        return portable(*args, **options)
