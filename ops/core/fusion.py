"""What a back end may do inside another op. ../fusion.py has the ops that do so inside a projection."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .activation import Gating


class Norm(NamedTuple):
    """The arguments of `rms_norm` that follow x."""

    weight: Tensor | None  # only a head's norm may go without one
    eps: float
    offset: float = 0.0
    round_first: bool = False


class Residual(NamedTuple):
    """stream + scale * norm(y), in place of an output y."""

    stream: Tensor
    norm: Norm | None = None
    scale: float = 1.0
    is_spare: bool = False  # nobody reads the stream again, so the sum may be written over it


class Fusion(NamedTuple):
    """The work around some projections of one input, in its order."""

    norm: Norm | None = None  # of the input
    gating: Gating | None = None  # makes one output of the gate and the up
    residual: Residual | None = None  # for a single projection


def gate_and_up(outputs: Sequence[Tensor], interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """From the outputs [rows, ...] of their two matrices, or of one that holds both."""
    if len(outputs) == 1:
        (both,) = outputs
        outputs = (both[:, 0::2], both[:, 1::2]) if interleaved else both.tensor_split(2, dim=1)
    gate, up = outputs
    return gate, up
