"""Several residual streams [tokens, streams, width]: the four small ops that stand around each body of a layer.

For each of them torch would launch several kernels, and write float32 copies of all the streams.
"""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ..guard import Draw
from .common import COLUMNS, block, get, launch_dependent, program, put, span, wait_for_inputs
from .guarded import Guarded
from .norm import WIDEST
from .runs import dense_channels
from .scratch import Arguments


class Streams(Guarded):
    def stream_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        if x.shape[2] > WIDEST:
            return super().stream_norm(x, weight, eps, offset)
        return self.run(normed, super().stream_norm, _norm_scratch, _variant(x, weight), x, weight, eps, offset)

    def read_streams(self, x: Tensor, logits: Tensor) -> Tensor:
        return self.run(read, super().read_streams, _by_tokens, _variant(x, logits), x, logits)

    def write_streams(self, x: Tensor, y: Tensor, logits: Tensor) -> Tensor:
        return self.run(write, super().write_streams, _by_tokens, _variant(x, y, logits), x, y, logits)

    def silu(self, x: Tensor, scale: float) -> Tensor:
        return self.run(scaled_silu, super().silu, _silu_scratch, x.dtype, x, scale)


@triton.jit
def stream_norm_kernel(
    x, weight, out, eps, offset, STREAMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    wait_for_inputs(PDL)  # before the weight too, which an optimiser may just have written
    row = program(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gains = get(weight + row % STREAMS * WIDTH + columns, inside) + offset
    values = get(x + row * WIDTH + columns, inside)
    put(out + row * WIDTH + columns, values * tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps) * gains, inside)


def normed(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    tokens, streams, width = x.shape
    out = x.new_empty(x.shape)
    arguments = x.contiguous(), weight.contiguous(), out, float(eps), float(offset), streams, width, block(width)
    launch_dependent(stream_norm_kernel, (tokens * streams,), *arguments, num_warps=4 if width <= 2048 else 16)
    return out


@triton.jit
def read_streams_kernel(
    x, logits, out, STREAMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    wait_for_inputs(PDL)
    columns = span(program(1) * BLOCK, BLOCK)
    inside = columns < WIDTH
    total = tl.zeros([BLOCK], tl.float32)
    for stream in tl.static_range(STREAMS):
        places = (program(0) * STREAMS + stream) * WIDTH + columns
        total += tl.sigmoid(get(logits + places, inside)) * get(x + places, inside)
    put(out + program(0) * WIDTH + columns, total / STREAMS, inside)


def read(x: Tensor, logits: Tensor) -> Tensor:
    tokens, streams, width = x.shape
    out = x.new_empty(tokens, width)
    arguments = x.contiguous(), logits.contiguous(), out, streams, width, COLUMNS
    launch_dependent(read_streams_kernel, (tokens, cdiv(width, COLUMNS)), *arguments)
    return out


@triton.jit(do_not_specialize=["logits", "logits_stride"])
def write_streams_kernel(
    x, y, logits, logits_stride, out,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    row = program(0)
    token = row // STREAMS
    columns = span(program(1) * BLOCK, BLOCK)
    inside = columns < WIDTH
    gate = 2 * tl.sigmoid(tl.load(logits + token * logits_stride + row % STREAMS).to(tl.float32) / STREAMS)
    written = get(x + row * WIDTH + columns, inside) + gate * get(y + token * WIDTH + columns, inside)
    put(out + row * WIDTH + columns, written, inside)


def write(x: Tensor, y: Tensor, logits: Tensor) -> Tensor:
    tokens, streams, width = x.shape
    out = x.new_empty(x.shape)
    logits = dense_channels(logits)  # they may be some columns of a wider projection
    arguments = x.contiguous(), y.contiguous(), logits, logits.stride(0), out, streams, width, COLUMNS
    launch_dependent(write_streams_kernel, (tokens * streams, cdiv(width, COLUMNS)), *arguments)
    return out


@triton.jit(do_not_specialize=["size"])
def silu_kernel(x, out, size, scale, BLOCK: tl.constexpr, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    i = span(program(0) * BLOCK, BLOCK)
    scaled = get(x + i, i < size) * scale
    put(out + i, scaled * tl.sigmoid(scaled), i < size)


def scaled_silu(x: Tensor, scale: float) -> Tensor:
    out = x.new_empty(x.shape)
    launch_dependent(silu_kernel, (cdiv(x.numel(), COLUMNS),), x.contiguous(), out, x.numel(), float(scale), COLUMNS)
    return out


def _variant(x: Tensor, *others: Tensor) -> tuple[Any, ...]:
    return x.shape[1:], x.dtype, *(each.dtype for each in others)


def _by_tokens(draw: Draw, *tensors: Tensor) -> Arguments:
    return tuple(draw.like(each, 3) for each in tensors)


def _norm_scratch(draw: Draw, x: Tensor, weight: Tensor, eps: float, offset: float) -> Arguments:
    return draw.like(x, 3), draw.like(weight), eps, offset


def _silu_scratch(draw: Draw, x: Tensor, scale: float) -> Arguments:
    return draw.like(x.new_empty(3, 700)), 0.25
