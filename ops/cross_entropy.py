"""The output projection and the loss as one op, which never holds all the logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import backends
from .backends import Backend
from .checks import as_rows, check_devices, check_integer, check_positive, check_shape
from .dtypes import wide_dtype
from .function import Gradients, apply, autocast_input, manual_backward, needs_grad
from .logit_chunks import IGNORED, labelled_chunks
from .packed import Matrix
from .precision import as_rounding
from .projection import Projection
from .weight import NeedsGrad, Weight, WeightMeta, WeightTensors, flatten

_SCALED_ROWS = 128  # of a gradient, few enough to stay in the processor's cache


def linear_cross_entropy(
    x: Tensor,
    weight: Weight | Matrix,
    labels: Tensor,
    *,
    softcap: float | None = None,
    num_items: int | Tensor | None = None,
) -> Tensor:
    """The cross-entropy of softcap(x @ weight.T) against labels [...], where -100 marks a row to skip.

    x is the hidden states [..., width], and the weight [vocabulary, width]. Labels are not shifted here: to predict the
    next token, pass x[:, :-1] and ids[:, 1:].

    The sum is divided by `num_items`, or else by the number of labelled rows. With no labels the loss is 0.
    """
    rows = autocast_input(as_rows("x", x))
    check_integer("labels", labels)
    check_shape("labels", labels.shape, *x.shape[:-1])
    check_devices(x, labels)
    check_positive("softcap", softcap)
    meta, tensors = flatten("weight", weight, rows, "vocabulary", x.shape[-1])
    total = apply(LinearCrossEntropy, rows, labels.reshape(-1).long(), softcap, needs_grad(rows), meta, *tensors)
    count = (labels != IGNORED).sum() if num_items is None else num_items
    return total / (count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1))


class LinearCrossEntropy(torch.autograd.Function):
    """loss = Σ (logsumexp(z) - z[label]) over the labelled rows of the logits z = x Wᵀ [rows, vocabulary].

    dz = softmax(z) - onehot(label), dx = dz W and dW = dzᵀ x. These are found in the forward pass, while each chunk of
    logits is at hand, and the backward pass only scales them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        labels: Tensor,
        softcap: float | None,
        needs_dx: bool,
        meta: WeightMeta,
        *tensors: Tensor | None,
    ) -> Tensor:
        # For x and each tensor of the weight: the dtype of its gradient, or None if it gets none.
        needed = zip((x, *tensors), (needs_dx, *meta.needs_grad), strict=True)
        ctx.grad_dtypes = [tensor.dtype if is_needed and tensor is not None else None for tensor, is_needed in needed]
        if torch.compiler.is_compiling():
            meta_fields = list(meta.shape), meta.format, meta.lora_scale, meta.rounding, list(meta.needs_grad)
            loss, *grads = _opaque_loss(x, list(tensors), needs_dx, labels, softcap, *meta_fields)
        else:
            head = Projection(backend, meta, WeightTensors(*tensors))
            loss, *grads = _loss_and_grads(head, x, needs_dx, labels, softcap)
        ctx.backend = backend
        ctx.save_for_backward(*grads)
        return loss

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        saved = iter(ctx.saved_tensors)
        dx, *weight_grads = [
            None if dtype is None else _scaled(ctx.backend, next(saved), grad, dtype) for dtype in ctx.grad_dtypes
        ]
        return None, dx, None, None, None, None, *weight_grads


def _scaled(backend: Backend, total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """total * factor in `dtype`. A head's gradient is large, so it is narrowed with no second copy in float32."""
    if total.dtype == dtype or not total.is_cpu or torch.compiler.is_compiling():
        return (total * factor).to(dtype)
    scaled = backend.zeros(total.shape, dtype, total)
    for source, target in zip(total.split(_SCALED_ROWS), scaled.split(_SCALED_ROWS), strict=True):
        target.copy_(source * factor)
    return scaled


class Sums(NamedTuple):
    """Where the loss and the gradients are summed over the chunks. None for a gradient that is not needed."""

    loss: Tensor
    dx: Tensor | None
    weight_grads: WeightTensors

    @classmethod
    def zeroed(
        cls, backend: Backend, x: Tensor, tensors: Sequence[Tensor | None], needs_dx: bool, needs_grad: Sequence[bool]
    ) -> "Sums":
        wide = wide_dtype(x.dtype)
        weight_grads = [
            backend.zeros(tensor.shape, wide, x) if needed and tensor is not None else None
            for tensor, needed in zip(tensors, needs_grad, strict=True)
        ]
        dx = x.new_zeros(x.shape) if needs_dx else None
        return cls(x.new_zeros((), dtype=wide), dx, WeightTensors(*weight_grads))

    def add_gradients(self, head: Projection, dlogits: Tensor, hidden: Tensor, rows: Tensor) -> None:
        """Those of one chunk, where `hidden` is x[rows]."""
        dhidden, parts = head.backward(dlogits, hidden, needs_dx=self.dx is not None, dbase=self.weight_grads.base)
        if self.dx is not None and dhidden is not None:
            self.dx[rows] = dhidden
        for total, part in zip(self.weight_grads, parts, strict=True):
            if total is not None and part is not None and part is not total:  # the base's was added in place
                total += part

    def without_nones(self) -> list[Tensor]:
        return [tensor for tensor in (self.loss, self.dx, *self.weight_grads) if tensor is not None]


def _loss_and_grads(head: Projection, x: Tensor, needs_dx: bool, labels: Tensor, softcap: float | None) -> list[Tensor]:
    """The summed loss, and then the gradients that are needed."""
    sums = Sums.zeroed(head.backend, x, head.tensors, needs_dx, head.meta.needs_grad)
    for rows in labelled_chunks(head, labels):
        hidden = x[rows]
        logits = head.forward(hidden)
        losses = head.backend.cross_entropy(logits, labels[rows], softcap)  # the logits become their own gradient
        sums.loss.add_(losses.sum())
        sums.add_gradients(head, logits, hidden, rows)
        del logits
    return sums.without_nones()


@torch.library.custom_op("fakmodels::linear_cross_entropy", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _opaque_loss(
    x: Tensor,
    tensors: list[Tensor | None],
    needs_dx: bool,
    labels: Tensor,
    softcap: float | None,
    shape: list[int],
    format: str | None,
    lora_scale: float,
    rounding: str,
    needs_grad: list[bool],
) -> list[Tensor]:
    """`_loss_and_grads` for torch.compile, which cannot trace a loop whose length depends on the labels."""
    meta = WeightMeta(tuple(shape), lora_scale, as_rounding(rounding), NeedsGrad(*needs_grad), format)
    head = Projection(backends.running(x.device, x.dtype), meta, WeightTensors(*tensors))
    return _loss_and_grads(head, x, needs_dx, labels, softcap)


@_opaque_loss.register_fake
def _(x: Tensor, tensors: list[Tensor | None], needs_dx: bool, *others: Any) -> list[Tensor]:
    *_, needs_grad = others
    return Sums.zeroed(backends.PORTABLE, x, tensors, needs_dx, needs_grad).without_nones()
