"""Each row's cross-entropy from the head's input, with its gradients, a chunk of logits at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends import Backend
from ..core.dtypes import wide_dtype
from ..core.precision import as_rounding
from ..core.projection import Projection
from ..core.weight import NeedsGrad, WeightMeta, WeightTensors
from .logit_chunks import labelled_chunks


def losses_and_grads(
    head: Projection, x: Tensor, labels: Tensor, softcap: float | None, needs_dx: bool, factors: Tensor | None = None
) -> list[Tensor]:
    """The losses [rows], and then the needed gradients of Σ factors * losses: x's first, then the head's in order."""
    if not torch.compiler.is_compiling():
        return _in_chunks(head, x, labels, softcap, needs_dx, factors)
    meta = head.meta
    meta_fields = list(meta.shape), meta.format, meta.lora_scale, meta.rounding, list(meta.needs_grad)
    return _opaque(x, list(head.tensors), needs_dx, labels, softcap, factors, *meta_fields)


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
        dhidden, parts = head.backward(dlogits, hidden, needs_dx=self.dx is not None, dbase=self.weight_grads.base)
        if self.dx is not None and dhidden is not None:
            self.dx[rows] = dhidden
        for total, part in zip(self.weight_grads, parts, strict=True):
            if total is not None and part is not None and part is not total:  # the base's was added in place
                total += part

    def without_nones(self) -> list[Tensor]:
        return [tensor for tensor in (self.losses, self.dx, *self.weight_grads) if tensor is not None]


def _in_chunks(
    head: Projection, x: Tensor, labels: Tensor, softcap: float | None, needs_dx: bool, factors: Tensor | None
) -> list[Tensor]:
    results = _Results.zeroed(head.backend, x, head.tensors, needs_dx, head.meta.needs_grad)
    for rows in labelled_chunks(head, labels):
        hidden = x[rows]
        logits = head.forward(hidden)
        results.losses[rows] = head.backend.cross_entropy(logits, labels[rows], softcap)  # logits become their gradient
        if factors is not None:
            logits.mul_(factors[rows, None])
        results.add_gradients(head, logits, hidden, rows)
        del logits
    return results.without_nones()


@torch.library.custom_op("fakmodels::head_losses", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _opaque(
    x: Tensor,
    tensors: list[Tensor | None],
    needs_dx: bool,
    labels: Tensor,
    softcap: float | None,
    factors: Tensor | None,
    shape: list[int],
    format: str | None,
    lora_scale: float,
    rounding: str,
    needs_grad: list[bool],
) -> list[Tensor]:
    """`_in_chunks` for torch.compile, which cannot trace a loop whose length depends on the labels."""
    meta = WeightMeta(tuple(shape), lora_scale, as_rounding(rounding), NeedsGrad(*needs_grad), format)
    head = Projection(backends.running(x.device, x.dtype), meta, WeightTensors(*tensors))
    return _in_chunks(head, x, labels, softcap, needs_dx, factors)


@_opaque.register_fake
def _(x: Tensor, tensors: list[Tensor | None], needs_dx: bool, *others: Any) -> list[Tensor]:
    *_, needs_grad = others
    return _Results.zeroed(backends.PORTABLE, x, tensors, needs_dx, needs_grad).without_nones()
