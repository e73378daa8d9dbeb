"""The loop beneath every loss of ../losses.py.

For each chunk of rows it finds the logits, the loss and the logits' gradient, takes that back through the head, and
drops the logits. Rows without a label are not computed, except a few under `at_most_labels`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends import Backend
from .dtypes import wide_dtype
from .flat_weight import PER_WEIGHT, NeedsGrad, WeightMeta, WeightTensors
from .precision import as_rounding
from .projection import Projection
from .variables import holding

IGNORED = -100  # the label of a row that is skipped
NO_GRADS = NeedsGrad(base=False, scales=False, bias=False, lora_a=False, lora_b=False)
# Logits held at once. Each chunk reads the whole head twice, which takes hundreds of rows to repay; more on a GPU.
_CPU_CHUNK = 40 * 2**20
_GPU_CHUNK = 2**27
_CPU_COMPARED = 2**18  # logits that are compared with a teacher's at once, which takes several copies of them
_GPU_COMPARED = 2**24
_most_labels: ContextVar[int | None] = ContextVar("most_labels", default=None)


class Comparison(NamedTuple):
    """How logits become losses. With a teacher, its x and its head's tensors follow the tensors of the head."""

    softcap: float | None
    teacher: WeightMeta | None = None
    teacher_softcap: float | None = None
    temperature: float = 1.0


def at_most_labels(count: int) -> AbstractContextManager[None]:
    """A promise that no loss in this block has more labelled rows. Each then computes just so many, and never waits."""
    return holding(_most_labels, count)


def losses_and_grads(
    head: Projection,
    x: Tensor,
    labels: Tensor,
    comparison: Comparison,
    teacher: Sequence[Tensor | None],
    needs_dx: bool,
    factors: Tensor | None = None,
) -> list[Tensor]:
    """The losses [rows], and then the needed gradients of Σ factors * losses: x's first, then the head's in order."""
    if not torch.compiler.is_compiling():
        return _in_chunks(head, x, labels, comparison, teacher, needs_dx, factors)
    metas = [head.meta] if comparison.teacher is None else [head.meta, comparison.teacher]
    return _opaque(
        x,
        [*head.tensors, *teacher],
        needs_dx,
        list(head.meta.needs_grad),
        labels,
        factors,
        comparison.softcap,
        comparison.teacher_softcap,
        comparison.temperature,
        [size for meta in metas for size in meta.shape],
        [meta.lora_scale for meta in metas],
        " ".join([meta.rounding for meta in metas]),
        " ".join([meta.format or "" for meta in metas]),
    )


class _Teacher(NamedTuple):
    x: Tensor
    head: Projection
    comparison: Comparison

    @classmethod
    def of(cls, comparison: Comparison, tensors: Sequence[Tensor | None], unread: Tensor | None) -> "_Teacher":
        x, *weight = tensors
        assert x is not None and comparison.teacher is not None
        head = Projection(backends.running(x.device, x.dtype), comparison.teacher, WeightTensors(*weight))
        return cls(x if unread is None else x.masked_fill(unread[:, None], 0), head, comparison)

    def divergences(self, logits: Tensor, rows: Tensor, is_reverse: Tensor) -> Tensor:
        """Those of a student's logits for these rows, which are overwritten with their gradient."""
        backend, comparison = self.head.backend, self.comparison
        (wanted,) = backend.project([self.head], self.x[rows])
        shared = min(logits.shape[1], wanted.shape[1])
        logits[:, shared:] = 0
        size = max(1, (_CPU_COMPARED if logits.is_cpu else _GPU_COMPARED) // max(shared, 1))
        parts = zip(logits[:, :shared].split(size), wanted[:, :shared].split(size), is_reverse.split(size), strict=True)
        settings = comparison.softcap, comparison.teacher_softcap, comparison.temperature
        return torch.cat([backend.kl_divergence(*part, *settings) for part in parts])


class _Results(NamedTuple):
    """What the chunks fill in. None for a gradient that is not needed."""

    losses: Tensor
    dx: Tensor | None
    weight_grads: WeightTensors

    @classmethod
    def zeroed(
        cls, backend: Backend, x: Tensor, tensors: Sequence[Tensor | None], needs_dx: bool, needs_grad: Sequence[bool]
    ) -> "_Results":
        wide = wide_dtype(x.dtype)
        weight_grads = [
            backend.zeros(tensor.shape, wide, x) if needed and tensor is not None else None
            for tensor, needed in zip(tensors, needs_grad, strict=True)
        ]
        dx = x.new_zeros(x.shape) if needs_dx else None
        return cls(x.new_zeros(x.shape[0], dtype=wide), dx, WeightTensors(*weight_grads))

    def add_gradients(self, head: Projection, dlogits: Tensor, hidden: Tensor, rows: Tensor) -> None:
        """Those of one chunk, where `hidden` is x[rows]."""
        dhidden, parts = head.backend.project_backward([head], [dlogits], hidden, needs_dx=self.dx is not None)
        if self.dx is not None and dhidden is not None:
            self.dx[rows] = dhidden
        for total, part in zip(self.weight_grads, parts, strict=True):
            if total is not None and part is not None and part is not total:  # the base's was added in place
                total += part

    def without_nones(self) -> list[Tensor]:
        return [tensor for tensor in (self.losses, self.dx, *self.weight_grads) if tensor is not None]


def _in_chunks(
    head: Projection,
    x: Tensor,
    labels: Tensor,
    comparison: Comparison,
    teacher_tensors: Sequence[Tensor | None],
    needs_dx: bool,
    factors: Tensor | None,
) -> list[Tensor]:
    results = _Results.zeroed(head.backend, x, head.tensors, needs_dx, head.meta.needs_grad)
    head.base_total = results.weight_grads.base
    is_ignored = labels == IGNORED
    labels = labels.masked_fill(is_ignored, 0)
    # Unlabelled rows fill a promised count. As zeros they add nothing to the head's gradients, but for a bias's.
    count = None if head.meta.needs_grad.bias else _most_labels.get()
    if count is not None:
        x = x.masked_fill(is_ignored[:, None], 0)
    if comparison.teacher is None:
        teacher = None
        head.backend.checked_indices(labels, head.meta.shape[0], "label")
    else:
        teacher = _Teacher.of(comparison, teacher_tensors, None if count is None else is_ignored)
    for rows in _chunks(head, comparison, _labelled_rows(is_ignored, count)):
        hidden = x[rows]
        (logits,) = head.backend.project([head], hidden)  # they then become their gradient
        if teacher is None:
            results.losses[rows] = head.backend.cross_entropy(logits, labels[rows], comparison.softcap)
        else:
            results.losses[rows] = teacher.divergences(logits, rows, labels[rows] == 1)
        if factors is not None:
            logits.mul_(factors[rows, None])
        results.add_gradients(head, logits, hidden, rows)
        del logits
    if count is not None:
        results.losses.masked_fill_(is_ignored, 0)
        if results.dx is not None:
            results.dx.masked_fill_(is_ignored[:, None], 0)
    return results.without_nones()


@torch.library.custom_op("fakmodels::head_losses", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _opaque(
    x: Tensor,
    tensors: list[Tensor | None],
    needs_dx: bool,
    needs_grad: list[bool],
    labels: Tensor,
    factors: Tensor | None,
    softcap: float | None,
    teacher_softcap: float | None,
    temperature: float,
    shapes: list[int],
    lora_scales: list[float],
    roundings: str,
    formats: str,
) -> list[Tensor]:
    """`_in_chunks` for torch.compile, which cannot trace a loop whose length depends on the labels.

    The last four arguments hold the fields of the head's meta, and then those of any teacher's.
    """
    fields = zip(shapes[::2], shapes[1::2], lora_scales, roundings.split(" "), formats.split(" "), strict=True)
    meta, *teacher = [
        WeightMeta((vocabulary, width), lora_scale, as_rounding(rounding), NO_GRADS, format or None)
        for vocabulary, width, lora_scale, rounding, format in fields
    ]
    meta = meta._replace(needs_grad=NeedsGrad(*needs_grad))
    head = Projection(backends.running(x.device, x.dtype), meta, WeightTensors(*tensors[:PER_WEIGHT]))
    comparison = Comparison(softcap, teacher[0] if teacher else None, teacher_softcap, temperature)
    return _in_chunks(head, x, labels, comparison, tensors[PER_WEIGHT:], needs_dx, factors)


@_opaque.register_fake
def _(x: Tensor, tensors: list[Tensor | None], needs_dx: bool, needs_grad: list[bool], *others: Any) -> list[Tensor]:
    return _Results.zeroed(backends.PORTABLE, x, tensors[:PER_WEIGHT], needs_dx, needs_grad).without_nones()


def most_logits(device: torch.device) -> int:
    return _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK


def _labelled_rows(is_ignored: Tensor, count: int | None) -> Tensor:
    """Their indices, and after them those of other rows up to a `count`."""
    if count is not None or is_ignored.is_meta:
        return is_ignored.byte().argsort(stable=True)[:count]
    return (~is_ignored).nonzero().squeeze(1)


def _chunks(head: Projection, comparison: Comparison, rows: Tensor) -> tuple[Tensor, ...]:
    per_row = sum(meta.shape[0] for meta in (head.meta, comparison.teacher) if meta is not None)
    logits = most_logits(rows.device)
    if rows.is_cpu and head.meta.rounding == "fast":  # a rounded copy of their gradient takes half as much again
        logits = logits * 2 // 3
    size = max(1, logits // max(per_row, 1))
    if rows.device.type == "mps":
        return rows.split(few_sizes(len(rows), size))
    return rows.split(size)


def few_sizes(total: int, largest: int) -> list[int]:
    """Powers of four that add up to `total`. MPS compiles, and keeps, a graph for each shape that it meets."""
    size = 4 ** ((largest.bit_length() - 1) // 2)
    sizes: list[int] = []
    while size:
        count, total = divmod(total, size)
        sizes += [size] * count
        size //= 4
    return sizes or [0]
