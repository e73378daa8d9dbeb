"""The log-probability of each label, from the head's input, without holding all the logits."""

from typing import Any

from torch import Tensor

from ..backends import Backend
from ..core.checks import as_rows, check_devices, check_integer, check_positive, check_shape
from ..core.function import Gradients, Op, apply, autocast_input, manual_backward
from ..core.projection import Projection, restore, save
from ..core.weight import NeedsGrad, Weight, WeightMeta, WeightTensors, flatten
from ..quant.packed import Matrix
from .head_losses import losses_and_grads

_NO_GRADS = NeedsGrad(base=False, scales=False, bias=False, lora_a=False, lora_b=False)


def token_logprobs(x: Tensor, weight: Weight | Matrix, labels: Tensor, *, softcap: float | None = None) -> Tensor:
    """log softmax(softcap(x @ weight.T))[label] for labels [...], in float32 or wider; 0 for a label of -100."""
    rows = autocast_input(as_rows("x", x))
    check_integer("labels", labels)
    check_shape("labels", labels.shape, *x.shape[:-1])
    check_devices(x, labels)
    check_positive("softcap", softcap)
    meta, tensors = flatten("weight", weight, rows, "vocabulary", x.shape[-1])
    return apply(TokenLogprobs, rows, labels.reshape(-1).long(), softcap, meta, *tensors).view(labels.shape)


class TokenLogprobs(Op):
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
        weight = WeightTensors(*tensors)
        ctx.softcap = softcap
        save(ctx, [Projection(backend, meta, weight)], x, labels)
        frozen = Projection(backend, meta._replace(needs_grad=_NO_GRADS), weight)
        (losses,) = losses_and_grads(frozen, x, labels, softcap, needs_dx=False)
        return 0 - losses  # negating would give -0.0 for a row without a label

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (head,), (x, labels) = restore(ctx)
        needs_dx = ctx.needs_input_grad[1]
        _, *grads = losses_and_grads(head, x, labels, ctx.softcap, needs_dx, factors=-grad)
        found = iter(grads)
        dx, *weight_grads = [next(found) if is_needed else None for is_needed in (needs_dx, *head.meta.needs_grad)]
        return None, dx, None, None, None, *weight_grads
