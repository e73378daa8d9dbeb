"""RMSNorm over the last axis, which may be a model's width or one head, and LayerNorm.

`residual_norm` and `normed_rope` join it to the op before or after it, which saves passes over the activations. They
are for the layers, which have made their arguments, and use them where `fuses_norms`.
"""

from typing import Any

import torch
from torch import Tensor

from . import backends
from .backends import Backend
from .core.checks import as_rows, check_devices, check_eps, check_float, check_shape
from .core.dtypes import widen
from .core.function import Gradients, Op, apply, manual_backward, needs_grad
from .core.fusion import Norm
from .core.precision import allows_rounding, resolve_rounding, saved_dtype
from .elementwise import add


def rms_norm(
    x: Tensor, weight: Tensor | None, *, eps: float = 1e-6, offset: float = 0.0, round_first: bool = False
) -> Tensor:
    """(offset + weight) * x / sqrt(mean(x²) + eps), found in float32 and returned in x's dtype.

    Gemma's offset is 1. `round_first` rounds to x's dtype before the weight is applied as well, as Llama does.
    A weight of None counts as ones.
    """
    rows = as_rows("x", x)
    _check(x, weight, eps)
    return apply(RMSNorm, rows, weight, eps, offset, round_first, _saved_dtype(x, weight)).view(x.shape)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float = 1e-6) -> Tensor:
    """rms_norm(x - mean(x), weight) + bias, found in float32 and returned in x's dtype."""
    rows = as_rows("x", x)
    _check(x, check_float("weight", weight), eps)
    check_shape("bias", check_float("bias", bias).shape, x.shape[-1])
    check_devices(x, bias)
    return apply(LayerNorm, rows, weight, bias, eps).view(x.shape)


def fuses_norms(x: Tensor) -> bool:
    """Whether this is a pass with gradients, on a back end that is faster with the two ops below."""
    return torch.is_grad_enabled() and backends.select(x.device, x.dtype).fuses_norms


def residual_norm(x: Tensor, branch: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """x + branch, and its `rms_norm`. Go on with the first even without a branch: its gradient is added here."""
    if branch is not None and (branch.shape, branch.dtype) != (x.shape, x.dtype):  # as under autocast
        x, branch = add(x, branch), None
    _check(x, norm.weight, norm.eps)
    rows = as_rows("x", x)
    branch_rows = None if branch is None else as_rows("branch", branch)
    total, normed = apply(ResidualNorm, rows, branch_rows, *norm, _saved_dtype(x, norm.weight, branch))
    return total.view(x.shape), normed.view(x.shape)


def normed_rope(x: Tensor, norm: Norm, cos: Tensor, sin: Tensor) -> Tensor:
    """`rope` of the `rms_norm` of each head, for x and a result [batch, length, heads, dim]. All channels turn."""
    weight, eps, offset, round_first = norm
    _check(x, weight, eps)
    for name, wave in (("cos", cos), ("sin", sin)):
        check_shape(name, wave.shape, 1 if len(cos) == 1 else len(x), x.shape[1], x.shape[3] // 2)
    return apply(NormedRotation, x, weight, cos, sin, eps, offset, round_first, _saved_dtype(x, weight))


def _check(x: Tensor, weight: Tensor | None, eps: float) -> None:
    if weight is not None:
        check_float("weight", weight)
        check_shape("weight", weight.shape, x.shape[-1])
    check_devices(x, weight)
    check_eps(eps)


def _saved_dtype(x: Tensor, weight: Tensor | None, branch: Tensor | None = None) -> torch.dtype:
    rounding = resolve_rounding(weight is not None and allows_rounding(weight))
    return saved_dtype(x, rounding) if needs_grad(x, weight, branch) else x.dtype


class RMSNorm(Op):
    """y = w * n with n = x / r, r = sqrt(mean(x²) + eps) and w = offset + weight, for x [rows, width].

    dx = (g w - n mean(g w n)) / r, and dweight is the sum of g n over the rows.
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        weight: Tensor | None,
        eps: float,
        offset: float,
        round_first: bool,
        saved_as: torch.dtype,
    ) -> Tensor:
        ctx.backend = backend
        ctx.eps = eps
        ctx.offset = offset
        ctx.save_for_backward(backend.cast(x, saved_as), weight)
        return backend.rms_norm(x, weight, eps, offset, round_first)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        _backend, needs_dx, needs_dweight, *_ = ctx.needs_input_grad
        backend: Backend = ctx.backend
        x = backend.cast(x, grad.dtype)
        dx = dweight = None
        if needs_dx:
            dx = backend.rms_norm_backward(grad, x, weight, ctx.eps, ctx.offset)
        if needs_dweight:
            dweight = backend.norm_weight_grad(grad, x, ctx.eps)
        return None, dx, dweight, None, None, None, None


class LayerNorm(Op):
    """y = `RMSNorm` of x less its mean, plus the bias. So dx is that of `RMSNorm`, less its own mean."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        ctx.backend = backend
        ctx.eps = eps
        ctx.save_for_backward(x, weight)
        return backend.layer_norm(x, weight, bias, eps)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        backend: Backend = ctx.backend
        x, grad = _centred(widen(x)), widen(grad)
        dx = _centred(backend.rms_norm_backward(grad, x, weight, ctx.eps, 0.0))
        return None, dx, backend.norm_weight_grad(grad, x, ctx.eps), backend.sum_rows(grad), None


def _centred(rows: Tensor) -> Tensor:
    return rows - rows.mean(dim=1, keepdim=True)


class ResidualNorm(Op):
    """s = x + branch and y = norm(s), and so dx = dbranch = ds + what `RMSNorm` makes of dy. It saves s."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        branch: Tensor | None,
        weight: Tensor,
        eps: float,
        offset: float,
        round_first: bool,
        saved_as: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        if branch is None:
            total, normed = x, backend.rms_norm(x, weight, eps, offset, round_first)
        else:
            total, normed = backend.add_norm(x, branch, weight, eps, offset, round_first)
        ctx.backend = backend
        ctx.eps = eps
        ctx.offset = offset
        ctx.save_for_backward(backend.cast(total, saved_as), weight)
        return x.view_as(x) if branch is None else total, normed

    @staticmethod
    @manual_backward
    def backward(ctx: Any, dtotal: Tensor, dnormed: Tensor) -> Gradients:
        total, weight = ctx.saved_tensors
        _backend, needs_dx, needs_dbranch, needs_dweight, *_ = ctx.needs_input_grad
        backend: Backend = ctx.backend
        total = backend.cast(total, dnormed.dtype)
        dx = backend.add_norm_backward(dnormed, dtotal, total, weight, ctx.eps, ctx.offset)
        dweight = backend.norm_weight_grad(dnormed, total, ctx.eps) if needs_dweight else None
        return None, dx if needs_dx else None, dx if needs_dbranch else None, dweight, None, None, None, None


class NormedRotation(Op):
    """`RMSNorm` and then `Rotation`, for x [batch, length, heads, dim]. It saves x and the table."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        weight: Tensor,
        cos: Tensor,
        sin: Tensor,
        eps: float,
        offset: float,
        round_first: bool,
        saved_as: torch.dtype,
    ) -> Tensor:
        ctx.backend = backend
        ctx.eps = eps
        ctx.offset = offset
        ctx.save_for_backward(backend.cast(x, saved_as), weight, cos, sin)
        return backend.norm_rotate(x, weight, cos, sin, eps, offset, round_first)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight, cos, sin = ctx.saved_tensors
        _backend, _x, needs_dweight, *_ = ctx.needs_input_grad
        backend: Backend = ctx.backend
        x = backend.cast(x, grad.dtype)
        dx = backend.norm_rotate_backward(grad, x, weight, cos, sin, ctx.eps, ctx.offset)
        dweight = None
        if needs_dweight:
            dnormed = backend.rotate(grad.transpose(1, 2), cos, -sin).transpose(1, 2)
            dweight = backend.norm_weight_grad(dnormed.flatten(0, 2), x.flatten(0, 2), ctx.eps)
        return None, dx, dweight, None, None, None, None, None, None
