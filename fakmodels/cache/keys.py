"""One attention layer's keys and values, and how a layer says what it remembers."""

import math
import mmap
import os
from collections.abc import Sequence
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..spec import AttentionSpec, MixerSpec
from .batch import Batch
from .pages import PAGE

_LAZY_BYTES = 2**20  # from this size on, `lazy_zeros` maps its memory
_FLOAT16_MAX = torch.finfo(torch.float16).max


class KeyShape(NamedTuple):
    """What `KVPages` reads from a spec."""

    kv_heads: int
    head_dim: int
    window: int | None = None


class KVPages:
    """Keys and values [pages, kv_heads, 16, head_dim]. Its pool decides how many pages there are, and who has which.

    In memory the heads are outermost, so neighbouring pages are one long run of keys. With a `latent_dim`, the values
    are so many of the keys' first channels. With an `index_dim`, the pages hold sparse attention's index keys too.
    """

    def __init__(
        self,
        spec: AttentionSpec | KeyShape,
        device: torch.device,
        dtype: torch.dtype,
        *,
        latent_dim: int | None = None,
        index_dim: int | None = None,
    ) -> None:
        self.window = spec.window
        self.widenings = 0
        self._latent_dim = latent_dim
        self._tables: tuple[Tensor | None, np.ndarray | None] = None, None
        self._stored = {"keys": _zeros(0, spec.kv_heads, spec.head_dim, device, dtype)}
        if latent_dim is None:
            self._stored["values"] = _zeros(0, spec.kv_heads, spec.head_dim, device, dtype)
        if index_dim is not None:
            self._stored["index"] = _zeros(0, 1, index_dim, device, dtype)

    @property
    def held(self) -> ops.KeyValues:
        keys = self._stored["keys"]
        values = self._stored["values"] if self._latent_dim is None else keys[..., : self._latent_dim]
        return ops.KeyValues(keys, values, *self._tables)

    @property
    def page_bytes(self) -> int:
        return sum(math.prod(stored.shape[1:]) * stored.element_size() for stored in self._stored.values())

    def attend(self, q: Tensor, k: Tensor | None, v: Tensor | None, batch: Batch, **options: Any) -> Tensor:
        """Store k and v, and attend to everything held. Without them, an earlier layer's call has stored its own."""
        self._widen_for(batch, k, v)
        return ops.paged_attention(q, k, v, self.held, batch.places, **options)

    def index_for(self, k: Tensor, batch: Batch) -> ops.KeyValues:
        """The index, ready to store k."""
        self._widen_for(batch, k)
        return ops.KeyValues(self._stored["index"], self._stored["index"], *self._tables)

    def may_widen_for(self, heads: Tensor, batch: Batch) -> bool:
        """Whether it looks at this pass's keys and values for any that float16 cannot hold. They must be final then."""
        narrows = self._stored["keys"].dtype == torch.float16 and heads.dtype != torch.float16
        return narrows and heads.is_cpu and not batch.is_recorded and not torch.compiler.is_compiling()

    def use_table(self, table: Tensor, host_table: np.ndarray) -> None:
        self._tables = table, host_table

    def resize(self, pages: int, kept: slice | Tensor, dtype: torch.dtype | None = None) -> None:
        """The `kept` pages become the first ones."""

        def resized(old: Tensor) -> Tensor:
            new = _zeros(pages, old.shape[1], old.shape[3], old.device, dtype or old.dtype)
            moved = old[kept]
            new[: len(moved)] = moved
            return new

        self._stored = {name: resized(old) for name, old in self._stored.items()}

    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        for stored in self._stored.values():
            stored[targets] = stored[sources]

    def _widen_for(self, batch: Batch, *new: Tensor | None) -> None:
        if any(x is not None and self.may_widen_for(x, batch) and _overflows(x) for x in new):
            self.resize(len(self._stored["keys"]), slice(None), torch.float32)
            self.widenings += 1


@singledispatch
def new_state(spec: MixerSpec, device: torch.device, dtype: torch.dtype) -> Any:
    """A kind of mixer says what it remembers with `new_state.register`: `KVPages`, a `RecurrentState` or None."""
    raise TypeError(f"no state is registered for {type(spec).__name__}")


new_state.register(AttentionSpec, KVPages)


def _overflows(x: Tensor) -> bool:
    return bool(x.amax() > _FLOAT16_MAX or x.amin() < -_FLOAT16_MAX)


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
