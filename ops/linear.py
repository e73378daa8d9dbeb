"""x @ weight.T, for any `Weight`, or for several at once."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .backends import Backend
from .core.checks import as_rows
from .core.flat_weight import WeightMeta
from .core.function import Gradients, Op, apply, autocast_input, manual_backward
from .core.projection import restore, save, saved_input, unflatten
from .core.weight import Weight, as_arguments, flatten
from .quant.packed import Matrix


def linear(x: Tensor, weight: Weight | Matrix) -> Tensor:
    """x @ weight.T, from [..., in] to [..., out], in x's dtype. The weight's dtype may be a smaller one."""
    (y,) = multi_linear(x, [weight])
    return y


def multi_linear(x: Tensor, weights: Sequence[Weight | Matrix]) -> list[Tensor]:
    """`linear` with each weight, as for q, k and v. x is rounded once, saved once, and gets one gradient."""
    rows = autocast_input(as_rows("x", x))
    if not weights:
        raise ValueError("multi_linear needs at least one weight")
    metas, tensors = as_arguments([flatten("weight", weight, rows, "out", x.shape[-1]) for weight in weights])
    outputs = apply(Linear, rows, metas, *tensors)
    return [y.view(*x.shape[:-1], y.shape[-1]) for y in outputs]


class Linear(Op):
    """yᵢ = x Wᵢᵀ for x [rows, in] and each weight Wᵢ [outᵢ, in], and so dx = Σ gᵢ Wᵢ and dWᵢ = gᵢᵀ x.

    `Projection` adds the bias and LoRA. x is saved only if a weight trains.
    """

    @staticmethod
    def forward(
        ctx: Any, backend: Backend, x: Tensor, metas: list[WeightMeta], *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        projections = unflatten(backend, metas, tensors)
        outputs = backend.project(projections, x)
        save(ctx, projections, saved_input(projections, x))
        return tuple(outputs)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        projections, (x,) = restore(ctx)
        _backend, needs_dx, *_ = ctx.needs_input_grad
        dx, weight_grads = ctx.backend.project_backward(projections, grads, x, needs_dx=needs_dx)
        return None, dx, None, *weight_grads
