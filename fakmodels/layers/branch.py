"""A branch off the residual stream: x + scale * after(body(before(x))), where `before` and `after` are norms.

In a pass through a cache, the norms and the sum can happen inside the body's own projections. The body is then given a
`Branch` in place of a tensor. It hands that to `project` or `normed`, and ends with `project_back` or `finished`.
Only the package's own bodies are given one, and only if no hook or replaced module would miss anything.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import ops
from .context import Context
from .hooks import is_ours
from .norm import RMSNorm


class Branch(NamedTuple):
    """A body's input that is still to be normed, and what is to be done with its output."""

    x: Tensor
    norm: ops.Norm | None = None
    residual: ops.fusion.Residual | None = None


Input = Tensor | Branch


def branched(
    x: Tensor,
    before: nn.Module | None,
    body: nn.Module,
    after: nn.Module | None,
    context: Context | None,
    others: tuple[Any, ...] = (),
    *,
    scale: float = 1.0,
    is_spare: bool = False,
) -> Tensor:
    """The stream after one branch, whose body takes `others` too. If x `is_spare`, it may be written over."""
    if may_fuse(x, context, before, body, after):
        residual = ops.fusion.Residual(x, _arguments(after), scale, is_spare)
        return body(Branch(x, _arguments(before), residual), *others)
    return joined(x, body(x if before is None else before(x), *others), after, context, scale)


def entering(x: Tensor, before: nn.Module | None, body: nn.Module, context: Context | None) -> Input:
    """The input of a body whose output does not go straight to the stream."""
    if may_fuse(x, context, before, body):
        return Branch(x, _arguments(before))
    return x if before is None else before(x)


def joined(x: Tensor, y: Tensor, after: nn.Module | None, context: Context | None, scale: float = 1.0) -> Tensor:
    """x + scale * after(y)"""
    if y.dtype == x.dtype and may_fuse(x, context, after):
        return ops.fusion.join(y, ops.fusion.Residual(x, _arguments(after), scale))
    return ops.add(x, contribution(y, after, scale))


def contribution(y: Tensor, after: nn.Module | None, scale: float) -> Tensor:
    """What a body's output adds to the stream."""
    y = y if after is None else after(y)
    return y if scale == 1 else ops.multiply(y, scale)


def may_fuse(x: Tensor, context: Context | None, *modules: nn.Module | None) -> bool:
    if context is None or context.batch is None or not ops.fusion.is_possible(x):
        return False
    return all(module is None or is_ours(module, context.plain_classes) for module in modules)


def _arguments(norm: nn.Module | None) -> ops.Norm | None:
    assert norm is None or isinstance(norm, RMSNorm)
    return None if norm is None else norm.arguments()


def tensor_of(x: Input) -> Tensor:
    """For its shape, dtype and device."""
    return x.x if isinstance(x, Branch) else x


def normed(x: Input) -> Tensor:
    """For a body that cannot leave the norm to a projection."""
    if not isinstance(x, Branch):
        return x
    if x.norm is None:
        return x.x
    return ops.rms_norm(x.x, x.norm.weight, eps=x.norm.eps, offset=x.norm.offset, round_first=x.norm.round_first)


def finished(x: Input, y: Tensor) -> Tensor:
    """For a body that cannot leave the residual sum to a projection. y is its output for the input x."""
    if not isinstance(x, Branch) or x.residual is None:
        return y
    return ops.fusion.join(y, x.residual)
