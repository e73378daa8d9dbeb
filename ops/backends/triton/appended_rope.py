"""A head's still channels and then its turned ones, in one launch."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ..guard import Draw
from . import scratch
from .common import block, get, launch_dependent, program, put, span, strided, wait_for_inputs
from .guarded import Guarded

_HEADS = 4  # per program
_WIDEST = 2048  # channels, which a program holds at once


@triton.jit
def append_rotated_kernel(
    still, ts, x, xs, cos, cs, sin, ss, out, length, heads,
    STILL: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr, STILL_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`out` is [batch, length, heads, channels]."""
    wait_for_inputs(PDL)
    batch = program(0) // length
    token = program(0) % length
    head = span(program(1) * HEADS, HEADS)[:, None]
    out += (program(0) * heads + head) * (STILL + 2 * PAIRS)
    if STILL > 0:
        channel = span(0, STILL_BLOCK)[None, :]
        stays = (head < heads) & (channel < STILL)
        still += batch * ts[0] + head * ts[1] + token * ts[2]
        tl.store(out + channel, tl.load(still + channel * ts[3], stays), stays)

    pair = span(0, PAIR_BLOCK)[None, :]
    turns = (head < heads) & (pair < PAIRS)
    c = get(cos + batch * cs[0] + token * cs[1] + pair * cs[2], pair < PAIRS)
    s = get(sin + batch * ss[0] + token * ss[1] + pair * ss[2], pair < PAIRS)
    x += batch * xs[0] + head * xs[1] + token * xs[2]
    first = get(x + (2 * pair if INTERLEAVED else pair) * xs[3], turns)
    second = get(x + (2 * pair + 1 if INTERLEAVED else PAIRS + pair) * xs[3], turns)
    put(out + STILL + pair, first * c - second * s, turns)
    put(out + STILL + PAIRS + pair, second * c + first * s, turns)


def append_rotated(still: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    batch, heads, length, channels = still.shape
    pairs = cos.shape[2]
    out = x.new_empty(batch, length, heads, channels + 2 * pairs)
    tensors = strided(still, x, cos.expand(batch, -1, -1), sin.expand(batch, -1, -1))
    launch_dependent(
        append_rotated_kernel, (batch * length, cdiv(heads, _HEADS)), *tensors, out, length, heads,
        channels, pairs, interleaved, _HEADS, block(channels), block(pairs),
    )  # fmt: skip
    return out.transpose(1, 2).detach()  # a Function's output must not be a view


class AppendedRope(Guarded):
    def append_rotated(self, still: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        arguments = still, x, cos, sin, interleaved
        if still.shape[3] + x.shape[3] > _WIDEST:
            return super().append_rotated(*arguments)
        variant = x.shape[1], still.shape[3], x.shape[3], x.dtype, interleaved
        return self.run(append_rotated, super().append_rotated, _scratch, variant, *arguments)


def _scratch(draw: Draw, still: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> scratch.Arguments:
    x, cos, sin = scratch.rotate(draw, x.contiguous(), cos, sin)
    return draw.like(still, *x.shape[:3]), x, cos, sin, interleaved
