"""Projections with the norm before them, and the gate or the residual sum after them. None of this has a gradient.

A GPU spends much of a decoding step on starting kernels, and its host spends much of a prompt on calling ops. So these
ops are coarse, and go to the back end without an autograd Function. Triton does each in one launch for one token. The
other back ends make the same calls that the separate ops would.

A kernel may read the weights while the one before it still runs, so they must not have been made in this pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import backends
from .core.activation import Gating as Gating
from .core.checks import as_rows, check_devices, check_float, check_shape
from .core.function import is_autocast
from .core.fusion import Fusion, Norm
from .core.fusion import Residual as Residual
from .core.weight import Weight, flatten
from .gated_ffn import flatten_ffn


def is_possible(x: Tensor) -> bool:
    """Whether these ops may be called now. torch.compile fuses by itself, and autocast gives each op its own dtype."""
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling() or is_autocast(x))


def multi_linear(x: Tensor, weights: Sequence[Weight], norm: Norm | None) -> list[Tensor]:
    """Each projection of norm(x)."""
    rows = _checked_rows(x, norm)
    flat = [flatten("weight", weight, rows, "out", x.shape[-1]) for weight in weights]
    outputs = backends.running(x.device, x.dtype).fused_project(rows, flat, Fusion(norm))
    return [y.view(*x.shape[:-1], y.shape[-1]) for y in outputs]


def linear(x: Tensor, weight: Weight, residual: Residual | None) -> Tensor:
    """One projection, added to the residual stream."""
    rows = _checked_rows(x, None)
    flat = flatten("weight", weight, rows, "out", x.shape[-1])
    residual = checked_residual(residual, x, flat.meta.shape[0])
    (y,) = backends.running(x.device, x.dtype).fused_project(rows, [flat], Fusion(residual=residual))
    return y.view(*x.shape[:-1], y.shape[-1])


def gated_ffn(
    x: Tensor,
    gate: Weight,
    up: Weight | None,
    down: Weight,
    gating: Gating,
    norm: Norm | None,
    residual: Residual | None,
) -> Tensor:
    """The gated FFN of norm(x), added to the residual stream. With `up=None`, `gate` has its rows after its own."""
    rows = _checked_rows(x, norm)
    *first, last = flatten_ffn(rows, gate, up, down)
    residual = checked_residual(residual, x, last.meta.shape[0])
    backend = backends.running(x.device, x.dtype)
    (hidden,) = backend.fused_project(rows, first, Fusion(norm, gating))
    (y,) = backend.fused_project(hidden, [last], Fusion(residual=residual))
    return y.view(*x.shape[:-1], y.shape[-1])


def join(y: Tensor, residual: Residual) -> Tensor:
    """y, added to the residual stream."""
    checked = checked_residual(residual, y, y.shape[-1])
    assert checked is not None
    return backends.running(y.device, y.dtype).join(as_rows("y", y), checked).view(y.shape)


def checked_residual(residual: Residual | None, x: Tensor, width: int) -> Residual | None:
    """With its stream as rows, for an op that makes `width` outputs from each row of x."""
    if residual is None:
        return None
    stream = residual.stream
    check_shape("the residual stream", stream.shape, *x.shape[:-1], width)
    check_devices(x, stream)
    if stream.dtype != x.dtype:
        raise TypeError(f"the residual stream is {stream.dtype}: it must be the input's {x.dtype}")
    return residual._replace(stream=_checked_rows(stream, residual.norm))


def _checked_rows(x: Tensor, norm: Norm | None) -> Tensor:
    if not is_possible(x):
        raise RuntimeError("fused ops need torch.no_grad(), and work under neither autocast nor torch.compile")
    if norm is not None:
        check_shape("the norm's weight", check_float("the norm's weight", norm.weight).shape, x.shape[-1])
        check_devices(x, norm.weight)
    return as_rows("x", x)
