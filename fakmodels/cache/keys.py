"""One attention layer's keys and values, and how a layer says what it remembers."""

import math
import mmap
import os
from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..spec import AttentionSpec, MixerSpec
from .batch import Batch
from .pages import PAGE

_LAZY_BYTES = 2**20  # from this size on, `lazy_zeros` maps its memory
_FLOAT16_MAX = torch.finfo(torch.float16).max


class KVPages:
    """Keys and values [pages, kv_heads, 16, head_dim]. Its pool decides how many pages there are, and who has which.

    In memory the heads are outermost, so neighbouring pages are one long run of keys.
    """

    def __init__(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> None:
        self.window = spec.window
        self.widenings = 0
        keys, values = (_zeros(0, spec.kv_heads, spec.head_dim, device, dtype) for _ in range(2))
        self.held = ops.KeyValues(keys, values)

    @property
    def page_bytes(self) -> int:
        keys = self.held.keys
        return 2 * math.prod(keys.shape[1:]) * keys.element_size()

    def attend(self, q: Tensor, k: Tensor | None, v: Tensor | None, batch: Batch, **options: Any) -> Tensor:
        """Store k and v, and attend to everything held. Without them, an earlier layer's call has stored its own."""
        if k is not None and v is not None and self.may_widen_for(k, batch) and _overflows(k, v):
            self._widen()
        return ops.paged_attention(q, k, v, self.held, batch.places, **options)

    def may_widen_for(self, heads: Tensor, batch: Batch) -> bool:
        """Whether it looks at this pass's keys and values for any that float16 cannot hold. They must be final then."""
        narrows = self.held.keys.dtype == torch.float16 and heads.dtype != torch.float16
        return narrows and heads.is_cpu and not batch.is_recorded and not torch.compiler.is_compiling()

    def use_table(self, table: Tensor, host_table: np.ndarray) -> None:
        self.held = self.held._replace(table=table, host_table=host_table)

    def resize(self, pages: int, kept: slice | Tensor, dtype: torch.dtype | None = None) -> None:
        """The `kept` pages become the first ones."""

        def resized(old: Tensor) -> Tensor:
            new = _zeros(pages, old.shape[1], old.shape[3], old.device, dtype or old.dtype)
            moved = old[kept]
            new[: len(moved)] = moved
            return new

        self.held = self.held._replace(keys=resized(self.held.keys), values=resized(self.held.values))

    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        for stored in (self.held.keys, self.held.values):
            stored[targets] = stored[sources]

    def _widen(self) -> None:
        self.resize(len(self.held.keys), slice(None), torch.float32)
        self.widenings += 1


@singledispatch
def new_state(spec: MixerSpec, device: torch.device, dtype: torch.dtype) -> Any:
    """A kind of mixer says what it remembers with `new_state.register`: `KVPages`, a `RecurrentState` or None."""
    raise TypeError(f"no state is registered for {type(spec).__name__}")


new_state.register(AttentionSpec, KVPages)


def _overflows(*tensors: Tensor) -> bool:
    return any(x.amax() > _FLOAT16_MAX or x.amin() < -_FLOAT16_MAX for x in tensors)


def _zeros(pages: int, heads: int, dim: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return lazy_zeros((heads, pages, PAGE, dim), device, dtype).transpose(0, 1).detach()


def lazy_zeros(shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> Tensor:
    """On a CPU a large tensor is mapped, so that its memory costs nothing until it is written."""
    if torch.compiler.is_compiling():
        return torch.zeros(tuple(shape), device=device, dtype=dtype)
    size = math.prod(shape) * dtype.itemsize
    with torch.inference_mode(False):  # a tensor made in that mode could not be written outside it
        if device.type == "cpu" and size >= _LAZY_BYTES:
            # A private mapping stays this process's own after a fork. Windows has no fork, and would charge it twice.
            access = mmap.ACCESS_WRITE if os.name == "nt" else mmap.ACCESS_COPY
            return torch.frombuffer(mmap.mmap(-1, size, access=access), dtype=dtype).view(*shape).detach()
        return torch.zeros(tuple(shape), device=device, dtype=dtype)
