"""Losses that include the model's head, so that they never hold all the logits.

The logits of a batch, [rows, vocabulary], would be the largest tensor of a training step. So these ops take the head's
input and its weight, and core/head_chunks.py goes through them a few rows at a time.

A row's logits are compared with a label, or with the logits that a teacher's head gives for the same row. Both kinds
of loss go through the same loop, and the same two Functions: one for their sum, and one for each row's own.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from .backends import Backend
from .core.checks import as_rows, check_devices, check_integer, check_positive, check_shape
from .core.flat_weight import PER_WEIGHT, FlatWeight, WeightMeta, WeightTensors
from .core.function import Gradients, Op, apply, autocast_input, manual_backward, needs_grad
from .core.head_chunks import IGNORED, NO_GRADS, Comparison, losses_and_grads
from .core.projection import Projection, restore, save
from .core.weight import Weight, flatten
from .quant.packed import Matrix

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
    rows, (meta, tensors) = _checked(x, weight, labels, softcap)
    total = apply(SummedLoss, rows, labels.reshape(-1).long(), Comparison(softcap), needs_grad(rows), meta, *tensors)
    count = (labels != IGNORED).sum() if num_items is None else num_items
    return total / (count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1))


def token_logprobs(x: Tensor, weight: Weight | Matrix, labels: Tensor, *, softcap: float | None = None) -> Tensor:
    """log softmax(softcap(x @ weight.T))[label] for labels [...], in float32 or wider; 0 for a label of -100."""
    rows, (meta, tensors) = _checked(x, weight, labels, softcap)
    losses = apply(RowLosses, rows, labels.reshape(-1).long(), Comparison(softcap), meta, *tensors)
    return 0 - losses.view(labels.shape)  # negating would give -0.0 for a row without a label


def linear_kl(
    x: Tensor,
    weight: Weight | Matrix,
    teacher_x: Tensor,
    teacher_weight: Weight | Matrix,
    *,
    mask: Tensor | None = None,
    reverse: bool | Tensor = False,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    reduction: Literal["none", "sum"] = "none",
) -> Tensor:
    """KL(p ‖ q) for each row, where q = softmax(softcap(x @ weight.T) / temperature) and p is the teacher's likewise.

    x is [..., width] and teacher_x [..., teacher's width]. The teacher gets no gradient. If one head has more rows than
    the other, those are padding, and are left out of its softmax.

    `reverse` gives KL(q ‖ p), for all rows or as booleans [...]. A row whose `mask` [...] is false gives 0, and counts
    as having no label. The "sum" finds each chunk of logits once, where a sum of the rows' results would do so twice.
    """
    if reduction not in ("none", "sum"):
        raise ValueError(f"reduction must be 'none' or 'sum', not {reduction!r}")
    check_positive("temperature", temperature)
    check_positive("teacher_softcap", teacher_softcap)
    teacher_rows = autocast_input(as_rows("teacher_x", teacher_x))
    check_shape("teacher_x", teacher_x.shape, *x.shape[:-1], "width")
    check_devices(x, teacher_x)
    labels = _directions(x, mask, reverse)
    rows, (meta, tensors) = _checked(x, weight, labels, softcap)
    teacher = flatten("teacher_weight", teacher_weight, teacher_rows, "vocabulary", teacher_x.shape[-1])

    comparison = Comparison(softcap, teacher.meta._replace(needs_grad=NO_GRADS), teacher_softcap, float(temperature))
    constants = [None if tensor is None else tensor.detach() for tensor in (teacher_rows, *teacher.tensors)]
    if reduction == "sum":
        return apply(SummedLoss, rows, labels.reshape(-1), comparison, needs_grad(rows), meta, *tensors, *constants)
    return apply(RowLosses, rows, labels.reshape(-1), comparison, meta, *tensors, *constants).view(labels.shape)


def _checked(x: Tensor, weight: Weight | Matrix, labels: Tensor, softcap: float | None) -> tuple[Tensor, FlatWeight]:
    rows = autocast_input(as_rows("x", x))
    check_integer("labels", labels)
    check_shape("labels", labels.shape, *x.shape[:-1])
    check_devices(x, labels)
    check_positive("softcap", softcap)
    return rows, flatten("weight", weight, rows, "vocabulary", x.shape[-1])


def _directions(x: Tensor, mask: Tensor | None, reverse: bool | Tensor) -> Tensor:
    """The labels of a divergence: 0 for a row whose KL is forward, 1 for reverse, and -100 for one that is skipped."""
    for name, flags in (("mask", mask), ("reverse", reverse)):
        if isinstance(flags, Tensor):
            check_shape(name, flags.shape, *x.shape[:-1])
            check_devices(x, flags)
    labels = x.new_zeros(x.shape[:-1], dtype=torch.int64) + (reverse != 0)
    return labels if mask is None else labels.masked_fill(mask == 0, IGNORED)


class SummedLoss(Op):
    """loss = Σ (logsumexp(z) - z[label]) over the labelled rows of the logits z = x Wᵀ [rows, vocabulary].

    dz = softmax(z) - onehot(label), dx = dz W and dW = dzᵀ x. These are found in the forward pass, while each chunk of
    logits is at hand, and the backward pass only scales them.

    With a teacher's probabilities p, and q = softmax(z), a row's loss is Σ p log(p / q) and dz = q - p. In reverse, it
    is Σ q log(q / p) and dz = q (log(q / p) - loss).
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        labels: Tensor,
        comparison: Comparison,
        needs_dx: bool,
        meta: WeightMeta,
        *tensors: Tensor | None,
    ) -> Tensor:
        weight, teacher = WeightTensors(*tensors[:PER_WEIGHT]), tensors[PER_WEIGHT:]
        # For x and each tensor: the dtype of its gradient, or None if it gets none.
        needed = zip((x, *tensors), (needs_dx, *meta.needs_grad, *[False] * len(teacher)), strict=True)
        ctx.grad_dtypes = [tensor.dtype if is_needed and tensor is not None else None for tensor, is_needed in needed]
        losses, *grads = losses_and_grads(Projection(backend, meta, weight), x, labels, comparison, teacher, needs_dx)
        ctx.backend = backend
        ctx.save_for_backward(*grads)
        return losses.sum()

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


class RowLosses(Op):
    """y = the loss of each labelled row, as in `SummedLoss`, whose dz is here multiplied by dy.

    Each row has its own dy, which is not known until the backward pass. So that finds each chunk of logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        labels: Tensor,
        comparison: Comparison,
        meta: WeightMeta,
        *tensors: Tensor | None,
    ) -> Tensor:
        weight, teacher = WeightTensors(*tensors[:PER_WEIGHT]), tensors[PER_WEIGHT:]
        ctx.comparison = comparison
        save(ctx, [Projection(backend, meta, weight)], x, labels, *teacher)
        frozen = Projection(backend, meta._replace(needs_grad=NO_GRADS), weight)
        (losses,) = losses_and_grads(frozen, x, labels, comparison, teacher, needs_dx=False)
        return losses

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (head,), (x, labels, *teacher) = restore(ctx)
        needs_dx = ctx.needs_input_grad[1]
        _, *grads = losses_and_grads(head, x, labels, ctx.comparison, teacher, needs_dx, factors=grad)
        found = iter(grads)
        dx, *weight_grads = [next(found) if is_needed else None for is_needed in (needs_dx, *head.meta.needs_grad)]
        return None, dx, None, None, None, *weight_grads, *[None] * len(teacher)
