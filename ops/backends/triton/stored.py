"""How a kernel reads a matrix: in chunks of 16 bytes, each by one load of one thread."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...quant.packed import Matrix


class Stored(NamedTuple):
    """A matrix as an argument of a kernel. The experts of a stack lie one below the other."""

    data: Tensor
    OUTPUTS: Any  # of one expert. This and those below are constexpr.
    INPUTS: Any
    CHUNK: Any  # inputs

    @property
    def variant(self) -> tuple[Any, ...]:
        return self.data.dtype, self.OUTPUTS.value, self.INPUTS.value


def stored(matrix: Matrix) -> Stored | None:
    """None if it cannot be read in chunks."""
    *_, outputs, inputs = matrix.shape
    if not isinstance(matrix, Tensor) or not matrix.is_contiguous() or inputs % 8 or not matrix.numel():
        return None
    return Stored(matrix, tl.constexpr(outputs), tl.constexpr(inputs), tl.constexpr(8))


# A tile is R rows by C chunks. Its loads are flat, since Triton's versions differ in how they spread several axes over
# the threads. `live` is the mask of the chunks, or None if all are inside the row.


@triton.jit
def neighbours(plane, at, live, COUNT: tl.constexpr, EVICTION: tl.constexpr):
    """A tuple of the four or eight entries from each of `at` [R, C] on."""
    R: tl.constexpr = at.shape[0]
    C: tl.constexpr = at.shape[1]
    flat = (at[:, :, None] + tl.arange(0, COUNT)).reshape(R * C * COUNT)
    plane += tl.max_contiguous(tl.multiple_of(flat, COUNT), COUNT)
    if live is None:
        values = tl.load(plane, eviction_policy=EVICTION)
    else:
        mask = tl.max_constancy(live[:, :, None].broadcast_to(R, C, COUNT).reshape(R * C * COUNT), COUNT)
        values = tl.load(plane, mask, 0, eviction_policy=EVICTION)
    if COUNT == 4:
        return _four(values.reshape(R, C, 4))
    else:
        even, odd = values.reshape(R, C, 4, 2).split()
        a, c, e, g = _four(even)
        b, d, f, h = _four(odd)
        return a, b, c, d, e, f, g, h


@triton.jit
def _eight(plane, at, live, EVICTION: tl.constexpr):
    """Eight float32 take two loads, so that they too stay with one thread."""
    if plane.dtype.element_ty.primitive_bitwidth == 32:
        return neighbours(plane, at, live, 4, EVICTION) + neighbours(plane, at + 4, live, 4, EVICTION)
    else:
        return neighbours(plane, at, live, 8, EVICTION)


@triton.jit
def _four(values):
    even, odd = values.reshape(values.shape[0], values.shape[1], 2, 2).split()
    a, c = even.split()
    b, d = odd.split()
    return a, b, c, d


@triton.jit
def singles(plane, at, live):
    """One entry from each of `at` [R, C], read by the thread that has the chunk."""
    plane += tl.max_contiguous(at.reshape(at.numel, 1), (1, 1))
    if live is None:
        return tl.load(plane).reshape(at.shape)
    else:
        return tl.load(plane, live.broadcast_to(at.shape).reshape(at.numel, 1), 0).reshape(at.shape)


@triton.jit
def fetch_weights(w, n, chunk, live):
    """Those chunks [1, C] of the rows n, for `chunk_sums`."""
    return _eight(w.data, n.to(tl.int64) * w.INPUTS + 8 * chunk, live, "evict_first")


@triton.jit
def fetch_inputs(x, w, chunk, live):
    """The entries of a vector that those chunks of w meet: a tuple of w.CHUNK tensors [1, C]."""
    return _eight(x, 8 * chunk, live, "")


@triton.jit
def chunk_sums(weights, inputs, w):
    """[R, C]: the products of each chunk with its float32 inputs."""
    total = 0.0
    for i in tl.static_range(8):
        total = total + weights[i].to(tl.float32) * inputs[i]
    return total
