"""How much a matmul may round its input. It is the caller's choice, apart from whether gradients are wanted.

The caller names a `Precision`. Each op turns it into a `Rounding` once, in its forward pass, and hands that to the
back end in both passes.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, cast, get_args

import torch
from torch import Tensor

from ..quant.packed import Matrix, Packed

Precision = Literal["exact", "fast"]

# none  The back end rounds no input.
# fast  Inputs may be rounded to suit the weights, in the backward pass too.
Rounding = Literal["none", "fast"]


class _Choice(threading.local):  # not a ContextVar, which torch.compile cannot read
    def __init__(self) -> None:
        self.name: Precision | None = None


_chosen = _Choice()


@contextmanager
def precision(name: Precision) -> Iterator[None]:
    """Choose the arithmetic of the ops that this thread calls. A backward pass keeps that of its forward pass.

    exact  No matmul rounds its input.
    fast   The default. On a CPU, inputs are rounded to suit the weights: to 8 bits a block for packed ones, and to
           bfloat16 for bfloat16 ones where the processor has instructions for that. Sums stay in float32. The backward
           pass reads activations that were saved in bfloat16. Float32 and float16 weights stay exact.

    Rounding to 8 bits causes an error of about 1%. The backward pass rounds to bfloat16 instead, and is the only one
    to round for fp8, nf4 and IQ1 to IQ3. Either precision gives the same bits with and without autograd.
    """
    if name not in get_args(Precision):
        raise ValueError(f"unknown precision {name!r}: choose from {', '.join(get_args(Precision))}")
    outer = _chosen.name
    _chosen.name = name
    try:
        yield
    finally:
        _chosen.name = outer


def current_precision(default: Precision = "fast") -> Precision:
    """That of the innermost `precision` block, or `default` outside any."""
    return _chosen.name or default


def allows_rounding(weight: Matrix) -> bool:
    """Whether a weight is itself so coarse that the activations around it may be rounded."""
    return isinstance(weight, Packed) or weight.dtype == torch.bfloat16


def resolve_rounding(allowed: bool) -> Rounding:
    """What an op that is called now may round."""
    return "fast" if allowed and current_precision() == "fast" else "none"


def as_rounding(name: str) -> Rounding:
    """A rounding that has passed through a custom op, whose schema knows only strings."""
    return cast(Rounding, name)


def saved_dtype(activation: Tensor, rounding: Rounding) -> torch.dtype:
    """The dtype in which an activation waits for the backward pass."""
    return torch.bfloat16 if rounding == "fast" and activation.dtype == torch.float32 else activation.dtype
