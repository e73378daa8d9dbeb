"""What latent attention needs around the attention itself.

Such a layer makes every head's keys and values out of one short vector for each token, the latent, with one matrix.
That matrix can move to the other side of the softmax: its key rows multiply the queries, and its value rows the
outputs. Attention then reads the latents alone. `head_linear` does both of those products. RoPE cannot move in that
way, so each head has a few turning channels besides, which `append_rope` puts after the others.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import backends
from .backends import Backend
from .core.checks import as_rows, check_devices, check_float, check_same_dtype, check_shape
from .core.function import Gradients, Op, apply, autocast_input, manual_backward
from .core.precision import Rounding
from .core.weight import Weight, flatten
from .elementwise import add, multiply
from .quant.packed import Matrix, format_of, matrix_from, storage_of
from .rope import check_table


def head_linear(x: Tensor, weight: Weight | Matrix, rows: slice, *, transposed: bool = False) -> Tensor:
    """Each head of x [..., heads, channels] times a part W of its own: x @ W.T, or x @ W if `transposed`.

    The weight is [heads * size, in] and has no bias. A head's part is these `rows` of its `size`.
    """
    x = autocast_input(check_float("x", x))
    if x.dim() < 2 or not x.shape[-2]:
        raise ValueError(f"x must be [..., heads, channels], not {list(x.shape)}")
    *leading, heads, channels = x.shape
    x = as_rows("x", x).unflatten(0, (-1, heads))
    flat = flatten("weight", weight, x, "out", "in" if transposed else channels)
    meta, (_, _, bias, lora_a, lora_b) = flat
    size, left = divmod(meta.shape[0], heads)
    start, stop, step = rows.indices(size)
    if left or bias is not None:
        raise ValueError(f"the weight must have no bias, and the same number of rows for each of {heads} heads")
    if step != 1 or stop <= start or (transposed and stop - start != channels):
        raise ValueError(f"rows must be {channels if transposed else 'some'} neighbours among a head's {size}")

    def times(x: Tensor, matrix: Matrix, rows: slice = slice(start, stop)) -> Tensor:
        return apply(HeadProduct, x, *storage_of(matrix), format_of(matrix), rows, transposed, meta.rounding)

    def times_a(x: Tensor, a: Tensor) -> Tensor:
        """All heads share A, so it sees them as more tokens of one head."""
        return times(x.flatten(0, 1)[:, None], a, slice(0, len(a))).view(len(x), heads, a.shape[transposed])

    def update(a: Tensor, b: Tensor, scaled: Callable[[Tensor], Tensor]) -> Tensor:
        return times_a(scaled(times(x, b)), a) if transposed else times(scaled(times_a(x, a)), b)

    y = times(x, flat.matrix)
    if lora_a is not None and lora_b is not None:
        y = add(y, update(lora_a, lora_b, lambda low_rank: multiply(low_rank, meta.lora_scale)))
    if (bank := meta.bank) is not None and (slots := meta.slots) is not None:
        backend = backends.running(x.device, x.dtype)
        y = add(y, update(bank.a, bank.b.mT, lambda low_rank: backend.own_ranks(low_rank, bank, slots)))
    return y.view(*leading, heads, y.shape[2])


def append_rope(still: Tensor, x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """The channels of `still`, and then those of `rope(x)`. Both are [batch, heads, length, ...].

    If x is `interleaved`, its pairs are neighbours. The result has them in halves either way, which changes no product
    of a query and a key.
    """
    check_shape("x", check_float("x", x).shape, "batch", "heads", "length", "dim")
    check_shape("still", check_float("still", still).shape, *x.shape[:3], "channels")
    check_table(x, cos, sin, x.shape[3])
    check_devices(x, still)
    still, x = autocast_input(still), autocast_input(x)
    check_same_dtype(still=still, x=x)
    return apply(AppendedRotation, still, x, cos, sin, interleaved)


class HeadProduct(Op):
    """y[t, h] = x[t, h] Wₕᵀ, and so dx[t, h] = g[t, h] Wₕ and dWₕ = Σₜ g[t, h]ᵀ x[t, h].

    If transposed, Wₕ and Wₕᵀ change places.
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        data: Tensor,
        scales: Tensor | None,
        format: str | None,
        rows: slice,
        transposed: bool,
        rounding: Rounding,
    ) -> Tensor:
        ctx.backend = backend
        ctx.settings = format, rows.start, rows.stop, transposed, rounding
        ctx.save_for_backward(x if data.requires_grad else None, data, scales)
        return backend.head_matmul(x, matrix_from(data, scales, format), rows, transposed, rounding)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, data, scales = ctx.saved_tensors
        format, start, stop, transposed, rounding = ctx.settings
        _backend, needs_dx, needs_dweight, *_ = ctx.needs_input_grad
        backend: Backend = ctx.backend
        tokens, heads, _ = grad.shape
        dx = dweight = None
        if needs_dx:
            matrix = matrix_from(data, scales, format)
            dx = backend.head_matmul(grad, matrix, slice(start, stop), not transposed, rounding)
        if needs_dweight:
            outputs, inputs = (each.transpose(0, 1).flatten(0, 1) for each in ((x, grad) if transposed else (grad, x)))
            offsets = None if heads == 1 else torch.arange(heads + 1, device=grad.device) * tokens
            dweight = data.new_zeros(heads, len(data) // heads, data.shape[1])
            dweight[:, start:stop] = backend.outer(outputs, inputs, offsets, rounding=rounding)
            dweight = dweight.flatten(0, 1)
        return None, dx, dweight, None, None, None, None, None


class AppendedRotation(Op):
    """y = (still, x turned). The first part of g is still's gradient, and the second, turned back, is x's."""

    @staticmethod
    def forward(
        ctx: Any, backend: Backend, still: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
    ) -> Tensor:
        ctx.backend = backend
        ctx.interleaved = interleaved
        ctx.save_for_backward(cos, sin)
        return backend.append_rotated(still, x, cos, sin, interleaved)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        cos, sin = ctx.saved_tensors
        first_turning = grad.shape[3] - 2 * cos.shape[2]
        dx = ctx.backend.rotate(grad[..., first_turning:], cos, -sin)
        if ctx.interleaved:
            dx = dx.unflatten(3, (2, -1)).mT.flatten(3)
        return None, grad[..., :first_turning], dx, None, None, None
