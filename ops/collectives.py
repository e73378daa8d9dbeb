"""Exchanges between processes that each hold a part of a model. None of this has a gradient.

Every process must call the same ones in the same order. They are ops, so a recorded step holds them: a CUDA graph has
NCCL's kernels among its own, and a CPU's replay calls gloo between two runs of its kernels.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import backends
from .core.checks import check_float, check_integer, check_shape
from .core.function import needs_grad


class Group(NamedTuple):
    """The processes, as one of them sees them. By default it is alone."""

    rank: int = 0
    size: int = 1
    device: torch.device | None = None
    handle: Any = None  # torch's process group

    def largest(self, number: int) -> int:
        """Of each process's own number. They all decide by this where their parts may differ in size."""
        if self.handle is None:
            return number
        numbers = torch.tensor([number], device=self.device)
        dist.all_reduce(numbers, dist.ReduceOp.MAX, self.handle)
        return int(numbers)


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """The sum of each process's x, with the same bits on all."""
    return _exchange(partial(_sum, group), x.shape, check_float("x", x))


def all_gather(x: Tensor, spans: Sequence[range], group: Group) -> Tensor:
    """The tensor whose last axis has the x of process i at spans[i]. They leave no gap, and agree if they overlap."""
    check_shape("x", check_float("x", x).shape, *x.shape[:-1], len(spans[group.rank]))
    return _exchange(partial(_gather, group, spans), (*x.shape[:-1], max(span.stop for span in spans)), x)


def all_look_up(ids: Tensor, look_up: Callable[[Tensor], Tensor], spans: Sequence[range], group: Group) -> Tensor:
    """Rows of a table of which process i holds spans[i]. `look_up` takes ids that count from this process's first."""
    check_integer("ids", ids)
    own = spans[group.rank]
    ids = backends.running(ids.device, torch.float32).checked_indices(ids, spans[-1].stop, "token id")
    rows = look_up(_exchange(partial(_nearest_own, own), ids.shape, ids))
    return _exchange(partial(_sum_own, group, own), rows.shape, rows, ids)


def _exchange(write: Callable[..., None], shape: Sequence[int], x: Tensor, *others: Tensor) -> Tensor:
    if needs_grad(x):
        raise RuntimeError("an exchange between processes has no gradient: use torch.no_grad()")
    dtype = x.dtype if x.is_floating_point() else torch.float32
    return backends.running(x.device, dtype).exchange(write, tuple(shape), x, *others)


def _sum(group: Group, out: Tensor, x: Tensor) -> None:
    dist.all_reduce(out.copy_(x), group=group.handle)


def _gather(group: Group, spans: Sequence[range], out: Tensor, x: Tensor) -> None:
    padded = torch.nn.functional.pad(x, (0, max(map(len, spans)) - x.shape[-1])).contiguous()
    parts = [torch.empty_like(padded) for _ in spans]
    dist.all_gather(parts, padded, group=group.handle)
    for span, part in zip(spans, parts, strict=True):
        out[..., span.start : span.stop] = part[..., : len(span)]


def _nearest_own(own: range, out: Tensor, ids: Tensor) -> None:
    torch.clamp(ids - own.start, 0, len(own) - 1, out=out)


def _sum_own(group: Group, own: range, out: Tensor, rows: Tensor, ids: Tensor) -> None:
    is_foreign = (ids < own.start) | (ids >= own.stop)
    _sum(group, out, rows.masked_fill(is_foreign[..., None], 0))
