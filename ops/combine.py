"""The derivative of the weighted sum that ends a mixture of experts."""

from torch import Tensor

from .backends import Backend
from .core.dtypes import widen


def combine_backward(
    backend: Backend, grad: Tensor, outputs: Tensor | None, weights: Tensor, tokens: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the experts' outputs [tokens * k, width] and, if those are given, of the weights [tokens, k].

    Sorted row r belongs to token tokens[r], and choice j of token t is sorted row slots[t, j].
    """
    sorted_grad = backend.gather_rows(grad, tokens, grad.dtype)
    dweights = None
    if outputs is not None:
        dweights = (widen(sorted_grad) * outputs).sum(dim=1)[slots]
    sorted_weights = weights.new_empty(tokens.shape).scatter_(0, slots.flatten(), weights.flatten())
    sorted_grad *= sorted_weights[:, None]
    return sorted_grad, dweights
