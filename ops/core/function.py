"""What the autograd Functions have in common.

An op is a function that checks its arguments, and a Function beneath it whose backward pass is written by hand. The
first calls the second through `apply`, which picks the back end and turns autocast off. A Function derives from `Op`,
and marks its backward pass with `manual_backward`, so that a second derivative is an error and not a wrong number.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .. import backends

Gradients = tuple[Tensor | None, ...]


def is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd will ask for the gradient of any of these. Inside a Function it is off, so ask before."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def autocast_input(x: Tensor) -> Tensor:
    """x in the dtype that torch's own matmul would take it in."""
    if is_autocast(x) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if is_autocast(x) else nullcontext()


class Op(torch.autograd.Function):
    """The base of every Function that has a gradient. While compiling, it copies the results of `forward`.

    torch 2.11 traces a forward pass into one that also returns its intermediate values. If one of those is the result
    itself, as after `y.to(y.dtype)` or `y.add_(z)`, it takes the result's gradient, and the backward pass gets zeros.
    The compiler removes the copies again.
    """

    def __init_subclass__(cls) -> None:
        forward = cls.forward

        # One parameter, since torch 2.10 leaves out `ctx` where a call has as many arguments as there are parameters.
        def unaliased(*arguments: Any) -> Any:
            results = forward(*arguments)
            if not torch.compiler.is_compiling():
                return results
            if isinstance(results, Tensor):
                return results.clone()
            return tuple(None if result is None else result.clone() for result in results)

        # Without gradients, the compiler counts the parameters to see whether `ctx` is one of them.
        unaliased.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
        cls.forward = staticmethod(unaliased)  # type: ignore[method-assign]


def apply(function: type[torch.autograd.Function], x: Tensor, *arguments: Any) -> Any:
    """Apply a Function, whose first argument is x's back end. That chooses its own dtypes: autocast stays outside."""
    with without_autocast(x):
        return function.apply(backends.select(x.device, x.dtype), x, *arguments)


def manual_backward(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Marks a backward pass that autograd cannot see into: a second derivative is an error, not a wrong number."""

    @functools.wraps(backward)
    def wrapped(ctx: Any, grad: Tensor, *others: Tensor) -> Gradients:
        with torch.no_grad(), without_autocast(grad):
            results = backward(ctx, grad, *others)
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():  # it is on for create_graph=True
            return results
        # torch's `once_differentiable` leaves its error unconnected to these, so `autograd.grad` goes around it.
        sources = grad, *others, *_leaves(ctx)
        return tuple(None if result is None else _Undifferentiable.apply(result, *sources) for result in results)

    return wrapped


class _Undifferentiable(torch.autograd.Function):
    """A gradient that depends on the sources, in a way that autograd does not know."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        raise RuntimeError("cannot differentiate twice through an op of fakmodels: use its twin in ops.reference")


def _leaves(start: Node) -> Iterator[Tensor]:
    """The parameters and inputs that a node of the graph depends on."""
    seen = {start}
    waiting = [start]
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable"):
            yield node.variable
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        waiting += earlier
