"""How the kernels of a recurrence find their tokens.

A run is neighbouring tokens that one state passes through, and tokens are counted through the whole batch. Without a
cache each row of `length` tokens is a run, and starts from zeros. With one, a table [runs, 4] has each run's first
token, its count of tokens, the slot that it goes on from (-1 for zeros), and the slot for its last state. Slots are
counted through all the rows of a ring.
"""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Runs(NamedTuple):
    number: int
    longest: int
    table: Tensor | None = None


@triton.jit
def run_tokens(runs, run, length):
    """The run's first token, and how many it has."""
    if runs is None:
        origin, count = run * length, length
    else:
        origin, count = tl.load(runs + 4 * run), tl.load(runs + 4 * run + 1).to(tl.int32)
    return origin, count


@triton.jit
def run_slots(runs, run):
    """Its source and its target."""
    return tl.load(runs + 4 * run + 2), tl.load(runs + 4 * run + 3)


@triton.jit
def flag(condition):
    """A comparison of scalars, fit to mask a tile. The interpreter would spread it in the dtype of what it compared."""
    return tl.where(condition, True, False)


def dense_channels(x: Tensor) -> Tensor:
    """x [..., tokens, channels], copied unless its channels are neighbours and a tile's offsets fit 32 bits."""
    return x if x.stride(-1) == 1 and x.stride(-2) < 2**24 else x.contiguous()
