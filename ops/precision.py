"""How much a matmul may round its input. It is the caller's choice, apart from whether gradients are wanted."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

Precision = Literal["exact", "fast", "auto"]
_chosen: ContextVar[Precision | None] = ContextVar("precision", default=None)


@contextmanager
def precision(name: Precision) -> Iterator[None]:
    """Choose the arithmetic of the ops that this thread calls. A backward pass keeps that of its forward pass.

    exact  No matmul rounds its input.
    fast   On a CPU, inputs are rounded to suit the weights: to 8 bits a block for packed ones, and to bfloat16 for
           bfloat16 ones where the processor has instructions for that. Sums stay in float32.
    auto   As "exact" while autograd is on. While it is off, int8 and int4 weights meet inputs rounded to 8 bits.
    """
    if name not in get_args(Precision):
        raise ValueError(f"unknown precision {name!r}: choose from {', '.join(get_args(Precision))}")
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def current_precision(default: Precision = "auto") -> Precision:
    """That of the innermost `precision` block, or `default` outside any."""
    return _chosen.get() or default
