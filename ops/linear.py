"""x @ weight.T, for any `Weight`."""

from typing import Any

import torch
from torch import Tensor

from .backends import Backend
from .checks import as_rows
from .function import Gradients, autocast_input, by_hand, run
from .packed import Matrix
from .weight import Form, Weight, flatten, projections


def linear(x: Tensor, weight: Weight | Matrix) -> Tensor:
    """[..., in] to [..., out], in x's dtype. The weight is [out, in] and may be narrower than x."""
    rows = autocast_input(as_rows("x", x))
    form, tensors = flatten("weight", weight, rows, "out", x.shape[-1])
    return run(Linear, rows, form, *tensors).view(*x.shape[:-1], form.shape[0])


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, form: Form, *tensors: Tensor | None) -> Tensor:
        ctx.backend, ctx.forms = backend, [form]
        ctx.save_for_backward(x, *tensors)
        return projections(ctx, tensors)[0].forward(x)

    @staticmethod
    @by_hand
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, *tensors = ctx.saved_tensors
        (weight,) = projections(ctx, tensors)
        dx = weight.input_grad(grad) if ctx.needs_input_grad[1] else None
        return None, dx, None, *weight.parameter_grads(grad, x)
