"""The output projection and the loss as one op, which never holds all the logits."""

from typing import Any

import torch
from torch import Tensor

from ..backends import Backend
from ..core.checks import as_rows, check_devices, check_integer, check_positive, check_shape
from ..core.function import Gradients, Op, apply, autocast_input, manual_backward, needs_grad
from ..core.projection import Projection
from ..core.weight import Weight, WeightMeta, WeightTensors, flatten
from ..quant.packed import Matrix
from .head_losses import losses_and_grads
from .logit_chunks import IGNORED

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


class LinearCrossEntropy(Op):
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
        head = Projection(backend, meta, WeightTensors(*tensors))
        losses, *grads = losses_and_grads(head, x, labels, softcap, needs_dx)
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
