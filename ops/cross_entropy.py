"""The output projection and the loss as one op, which never holds all the logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import backends
from .backends import Backend
from .checks import as_rows, check_devices, check_integer, check_positive, check_shape
from .dtypes import wide_dtype
from .function import Gradients, autocast_input, by_hand, run
from .packed import Matrix
from .weight import Form, Projection, Weight, flatten

IGNORED = -100
# Logits held at once. Each chunk reads the whole head twice, which takes hundreds of rows to repay; more on a GPU.
_CPU_CHUNK, _GPU_CHUNK = 40 * 2**20, 2**27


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
    total = run(LinearCrossEntropy, rows, labels.reshape(-1).long(), softcap, torch.is_grad_enabled(), form, *tensors)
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
        training: bool,
        form: Form,
        *tensors: Tensor | None,
    ) -> Tensor:
        ctx.wanted = [training and wanted for wanted in (ctx.needs_input_grad[1], *ctx.needs_input_grad[6:])]
        if torch.compiler.is_compiling():
            results = _opaque_loss(
                x, labels, softcap, [*tensors], [*form.shape], form.lora_scale, form.exact, ctx.wanted
            )
        else:
            results = _loss(backend, x, labels, softcap, form, tensors, ctx.wanted)
        ctx.save_for_backward(*results[1:])
        return results[0]

    @staticmethod
    @by_hand
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        saved = iter(ctx.saved_tensors)
        dx, *totals = [next(saved) * grad if wanted else None for wanted in ctx.wanted]
        return None, dx, None, None, None, None, *totals


def _zeros(x: Tensor, tensors: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """Where the loss, dx and the gradient of each tensor are summed. None for a gradient that is not wanted."""
    wide = wide_dtype(x.dtype)
    totals = [x.new_zeros(t.shape, dtype=wide) if w else None for t, w in zip(tensors, wanted[1:], strict=True)]
    return [x.new_zeros((), dtype=wide), x.new_zeros(x.shape) if wanted[0] else None, *totals]


def _loss(
    backend: Backend,
    x: Tensor,
    labels: Tensor,
    softcap: float | None,
    form: Form,
    tensors: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The summed loss, and then the wanted gradients."""
    head, vocabulary = Projection(backend, form, tensors, wanted[1:]), form.shape[0]
    backend.checked_indices(labels.masked_fill(labels == IGNORED, 0), vocabulary, "label")
    loss, dx, *totals = _zeros(x, tensors, wanted)
    labelled = torch.empty_like(labels) if labels.is_meta else (labels != IGNORED).nonzero().squeeze(1)
    for rows in labelled.split(max(1, (_CPU_CHUNK if x.is_cpu else _GPU_CHUNK) // max(vocabulary, 1))):
        hidden = x[rows]
        logits = head.forward(hidden)
        loss += backend.cross_entropy(logits, labels[rows], softcap).sum()  # logits become their own gradient
        if dx is not None:
            dx[rows] = head.input_grad(logits)
        for total, part in zip(totals, head.parameter_grads(logits, hidden, base_total=totals[3]), strict=True):
            if part is not None and part is not total:
                total += part
        del logits
    return [result for result in (loss, dx, *totals) if result is not None]


@torch.library.custom_op("fakmodels::linear_cross_entropy", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _opaque_loss(
    x: Tensor,
    labels: Tensor,
    softcap: float | None,
    tensors: list[Tensor | None],
    shape: list[int],
    lora_scale: float,
    exact: bool,
    wanted: list[bool],
) -> list[Tensor]:
    """`_loss` for torch.compile, which cannot trace a loop whose length depends on the labels."""
    form = Form(tuple(shape), False, lora_scale, exact)
    return _loss(backends.running(x.device, x.dtype), x, labels, softcap, form, tensors, wanted)


@_opaque_loss.register_fake
def _(x: Tensor, labels: Tensor, softcap: float | None, tensors: list[Tensor | None], *others: Any) -> list[Tensor]:
    return [result for result in _zeros(x, tensors, wanted=others[-1]) if result is not None]
