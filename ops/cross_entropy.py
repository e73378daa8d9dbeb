"""The output projection and the loss as one op, which never holds all the logits."""

from typing import Any

import torch
from torch import Tensor

from .backends import Backend
from .checks import as_rows, check_devices, check_integer, check_positive, check_shape
from .function import Gradients, autocast_input, by_hand, run
from .packed import Matrix
from .precision import wide_dtype
from .weight import Form, Weight, flatten, projections

IGNORED = -100
# Logits held at once. A GPU needs more rows than a CPU to keep its matmul busy.
_CPU_CHUNK, _GPU_CHUNK = 2**24, 2**27


def linear_cross_entropy(
    x: Tensor,
    weight: Weight | Matrix,
    labels: Tensor,
    *,
    softcap: float | None = None,
    num_items: int | Tensor | None = None,
) -> Tensor:
    """The cross-entropy of softcap(x @ weight.T) against labels [...], where -100 marks a row to skip.

    The sum is divided by `num_items`, or else by the number of labelled rows. With no labels the loss is 0.
    """
    rows = autocast_input(as_rows("x", x))
    check_integer("labels", labels)
    check_shape("labels", labels.shape, *x.shape[:-1])
    check_devices(x, labels)
    check_positive("softcap", softcap)
    form, tensors = flatten("weight", weight, rows, "vocabulary", x.shape[-1])
    total = run(LinearCrossEntropy, rows, labels.reshape(-1).long(), softcap, form, *tensors)
    count = (labels != IGNORED).sum() if num_items is None else num_items
    return total / (count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1))


class LinearCrossEntropy(torch.autograd.Function):
    """The summed loss. Its gradients are found in the forward pass, while each chunk of logits is at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        labels: Tensor,
        softcap: float | None,
        form: Form,
        *tensors: Tensor | None,
    ) -> Tensor:
        ctx.backend, ctx.forms = backend, [form]
        (head,) = projections(ctx, tensors)
        vocabulary, wide = form.shape[0], wide_dtype(x.dtype)
        backend.checked_indices(labels.masked_fill(labels == IGNORED, 0), vocabulary, "label")
        training = form.exact  # that is, autograd is on
        dx = torch.zeros_like(x) if training and ctx.needs_input_grad[1] else None
        totals = [
            torch.zeros(tensor.shape, dtype=wide, device=x.device)
            if training and wanted and tensor is not None
            else None
            for tensor, wanted in zip(tensors, head.trainable, strict=True)
        ]
        loss = x.new_zeros((), dtype=wide)
        chunk = max(1, (_CPU_CHUNK if x.is_cpu else _GPU_CHUNK) // max(vocabulary, 1))
        for rows in (labels != IGNORED).nonzero().squeeze(1).split(chunk):
            hidden = x[rows]
            logits = head.forward(hidden)
            loss += backend.cross_entropy(logits, labels[rows], softcap).sum()  # logits become their own gradient
            if dx is not None:
                dx[rows] = head.input_grad(logits)
            if training:
                for total, part in zip(totals, head.parameter_grads(logits, hidden, base_total=totals[3]), strict=True):
                    if total is not None and part is not None and part is not total:
                        total += part
            del logits
        ctx.save_for_backward(dx, *totals)
        return loss

    @staticmethod
    @by_hand
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        dx, *totals = (None if saved is None else saved * grad for saved in ctx.saved_tensors)
        return None, dx, None, None, None, *totals
