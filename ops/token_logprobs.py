"""The log-probability of each label, from the head's input, without holding all the logits."""

from typing import Any

import torch
from torch import Tensor

from .backends import Backend
from .checks import as_rows, check_devices, check_integer, check_positive, check_shape
from .cross_entropy import Sums
from .dtypes import wide_dtype
from .function import Gradients, apply, autocast_input, manual_backward
from .logit_chunks import labelled_chunks
from .packed import Matrix
from .projection import Projection, restore, save
from .weight import Weight, WeightMeta, WeightTensors, flatten


def token_logprobs(x: Tensor, weight: Weight | Matrix, labels: Tensor, *, softcap: float | None = None) -> Tensor:
    """log softmax(softcap(x @ weight.T))[label] for labels [...], in float32 or wider; 0 for a label of -100."""
    rows = autocast_input(as_rows("x", x))
    check_integer("labels", labels)
    check_shape("labels", labels.shape, *x.shape[:-1])
    check_devices(x, labels)
    check_positive("softcap", softcap)
    meta, tensors = flatten("weight", weight, rows, "vocabulary", x.shape[-1])
    return apply(TokenLogprobs, rows, labels.reshape(-1).long(), softcap, meta, *tensors).view(labels.shape)


class TokenLogprobs(torch.autograd.Function):
    """y = z[label] - logsumexp(z) for each labelled row of the logits z = x Wᵀ [rows, vocabulary].

    dz = dy (onehot(label) - softmax(z)), dx = dz W and dW = dzᵀ x. Each row has its own dy, which is not known until
    the backward pass. So that finds each chunk of logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        labels: Tensor,
        softcap: float | None,
        meta: WeightMeta,
        *tensors: Tensor | None,
    ) -> Tensor:
        head = Projection(backend, meta, WeightTensors(*tensors))
        logprobs = x.new_zeros(labels.shape, dtype=wide_dtype(x.dtype))
        for rows in labelled_chunks(head, labels):
            logprobs[rows] = -backend.cross_entropy(head.forward(x[rows]), labels[rows], softcap)
        ctx.softcap = softcap
        save(ctx, [head], x, labels)
        return logprobs

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (head,), (x, labels) = restore(ctx)
        sums = Sums.zeroed(head.backend, x, head.tensors, ctx.needs_input_grad[1], head.meta.needs_grad)
        for rows in labelled_chunks(head, labels):
            hidden = x[rows]
            logits = head.forward(hidden)
            head.backend.cross_entropy(logits, labels[rows], ctx.softcap)  # they become softmax(z) - onehot(label)
            sums.add_gradients(head, logits.mul_(-grad[rows, None]), hidden, rows)
            del logits
        return None, sums.dx, None, None, None, *sums.weight_grads
