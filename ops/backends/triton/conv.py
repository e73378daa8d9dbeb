"""SiLU of a causal depthwise convolution of four taps, and its derivative.

    s[t] = Σ w[3 - n] x[t - n]    y = silu(s)    ds = dy silu'(s)
    dx[t] = Σ w[3 - n] ds[t + n]    dw[3 - n] = Σ ds[t] x[t - n]

The sums leave out pairs of tokens from two examples. A program walks along a stretch of a run (see runs.py) with the
last three inputs in registers: xn is the input n tokens back, wn the tap that meets it, and dxn its gradient so far.
It sets out three tokens early, to fill them. With padding, the walk takes a row's real tokens first.
"""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from .common import get, launch, program, put
from .runs import Runs, dense_channels, flag, run_slots, run_tokens

TAPS = 4
STRETCH = tl.constexpr(64)  # tokens
CHANNELS = tl.constexpr(128)  # for one warp
STAGES = tl.constexpr(4)


@triton.jit
def _taps(weight, inside):
    return get(weight + 3, inside), get(weight + 2, inside), get(weight + 1, inside), get(weight, inside)


@triton.jit
def _token(order, origin, t, exists):
    """The token that the walk meets at its step t."""
    if order is not None:
        t = tl.load(order + origin + t, exists, 0)
    return origin + t


@triton.jit
def _meet(starts, order, reals, origin, t, count, example, depth):
    """That token, whether it is real, where its example begins, and how many of that example came before it."""
    is_real = t < count
    token = _token(order, origin, t, is_real)
    depth += 1  # also without examples: if `_within` folded away, Triton would not prefetch for the loop
    if starts is not None:
        start = tl.load(starts + token, is_real, 0).to(tl.int32)
        depth = tl.where(start == example, depth, 0)
        example = start
    if reals is not None:
        is_real = tl.load(reals + origin + t, is_real, 0) != 0
    return token, flag(is_real), example, depth


@triton.jit
def _within(depth, x1, x2, x3):
    """Zeros for what lies before an example that began `depth` tokens ago."""
    return tl.where(depth >= 1, x1, 0.0), tl.where(depth >= 2, x2, 0.0), tl.where(depth >= 3, x3, 0.0)


@triton.jit
def _slide_window(x, stride, windows, source, target, count, width, inside):
    """Store a run's last three inputs. If it has fewer, the others come from the window before it."""
    taps = tl.arange(0, 4)[:, None]
    tokens = (count - 3 + taps).to(tl.int64)
    inside = inside[None, :] & (taps < 3)
    new = get(x[None, :] + tokens * stride, inside & (tokens >= 0))
    old = get(windows[None, :] + (source * 3 + tokens + 3) * width, inside & (tokens < 0) & flag(source >= 0))
    tl.debug_barrier()  # the target may be the source
    tl.store(windows[None, :] + (target * 3 + taps) * width, new + old, inside)


@triton.jit(do_not_specialize=["length"])
def conv_kernel(x, stride, weight, starts, order, reals, runs, windows, y, length, width):
    """Only the program of a run's first stretch touches `windows`, so none reads what another writes."""
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channels < width
    first = tl.program_id(1) * STRETCH
    origin, count = run_tokens(runs, program(2), length)
    w0, w1, w2, w3 = _taps(weight + 4 * channels, inside)
    if runs is None:
        x1 = tl.zeros([CHANNELS], tl.float32)
        x2, x3 = x1, x1
    else:
        source, target = run_slots(runs, program(2))
        window = windows + source * 3 * width + channels
        held = inside & flag((first == 0) & (source >= 0))
        x1, x2, x3 = get(window + 2 * width, held), get(window + width, held), get(window, held)
    example = 0
    depth = 3
    for t in tl.range(tl.maximum(first - 3, 0), tl.minimum(first + STRETCH, count), num_stages=STAGES):
        token, is_real, example, depth = _meet(starts, order, reals, origin, t, count, example, depth)
        x0 = get(x + token * stride + channels, inside & is_real)
        x1, x2, x3 = _within(depth, x1, x2, x3)
        s = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        put(y + token * width + channels, tl.where(is_real, s * tl.sigmoid(s), 0.0), inside & flag(t >= first))
        x1, x2, x3 = x0, x1, x2
    if runs is not None:
        inputs = x + origin * stride + channels
        _slide_window(inputs, stride, windows + channels, source, target, count, width, inside & flag(first == 0))


@triton.jit(do_not_specialize=["length"])
def conv_backward_kernel(x, stride, weight, starts, order, reals, dy, dx, dweights, length, width):
    """`dweights` [rows, stretches, 4, width] gets each stretch's share."""
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channels < width
    first = tl.program_id(1) * STRETCH
    stop = tl.minimum(first + STRETCH, length)
    origin = program(2) * length
    w0, w1, w2, w3 = _taps(weight + 4 * channels, inside)
    zeros = tl.zeros([CHANNELS], tl.float32)
    x1, x2, x3 = zeros, zeros, zeros
    dx1, dx2, dx3 = zeros, zeros, zeros
    dw0, dw1, dw2, dw3 = zeros, zeros, zeros, zeros
    example = 0
    depth = 3
    for t in tl.range(tl.maximum(first - 3, 0), stop + 3, num_stages=STAGES):  # a dx is whole three tokens later
        token, is_real, example, depth = _meet(starts, order, reals, origin, t, length, example, depth)
        x0 = get(x + token * stride + channels, inside & is_real)
        x1, x2, x3 = _within(depth, x1, x2, x3)
        s = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        step = tl.sigmoid(s)
        ds = get(dy + token * width + channels, inside & is_real) * step * (1 + s * (1 - step))
        ds1, ds2, ds3 = _within(depth, ds, ds, ds)
        is_whole = flag(t - 3 >= first)
        put(dx + _token(order, origin, t - 3, is_whole) * width + channels, dx3 + w3 * ds3, inside & is_whole)
        dx1, dx2, dx3 = w0 * ds, dx1 + w1 * ds1, dx2 + w2 * ds2
        own = tl.where((t >= first) & (t < stop), ds, 0.0)
        dw0, dw1, dw2, dw3 = dw0 + own * x0, dw1 + own * x1, dw2 + own * x2, dw3 + own * x3
        x1, x2, x3 = x0, x1, x2
    dweights += (program(2) * tl.num_programs(1) + tl.program_id(1)) * 4 * width + channels
    tl.store(dweights, dw3, inside)
    tl.store(dweights + width, dw2, inside)
    tl.store(dweights + 2 * width, dw1, inside)
    tl.store(dweights + 3 * width, dw0, inside)


def forward(x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None) -> Tensor:
    batch, length, width = x.shape
    y = x.new_empty(x.shape)
    inputs = _inputs(x, weight, starts, mask)
    launch(conv_kernel, _grid(Runs(batch, length), width), *inputs, None, None, y, length, width, num_warps=1)
    return y


def resume(x: Tensor, weight: Tensor, windows: Tensor, runs: Runs, y: Tensor) -> None:
    """Fills these runs' part of y. Both x and y are [1, tokens, width]."""
    width = x.shape[2]
    inputs = _inputs(x, weight, None, None)
    launch(conv_kernel, _grid(runs, width), *inputs, runs.table, windows, y, 0, width, num_warps=1)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    batch, length, width = x.shape
    grid = _grid(Runs(batch, length), width)
    dx = grad.new_empty(x.shape)
    dweights = x.new_empty(batch * grid[1], TAPS, width, dtype=torch.float32)
    inputs = _inputs(x, weight, starts, mask)
    launch(conv_backward_kernel, grid, *inputs, grad.contiguous(), dx, dweights, length, width, num_warps=1)
    return dx, dweights.sum(dim=0).mT.to(weight.dtype)


def _grid(runs: Runs, width: int) -> tuple[int, int, int]:
    return cdiv(width, CHANNELS.value), cdiv(runs.longest, STRETCH.value), runs.number


def _inputs(x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None) -> tuple[Any, ...]:
    """What both kernels' arguments begin with."""
    x = dense_channels(x.flatten(0, 1))
    reals = order = None
    if mask is not None:
        reals, order = mask.contiguous().view(torch.uint8).sort(dim=1, descending=True, stable=True)
    return x, x.stride(0), weight.contiguous(), None if starts is None else starts.contiguous(), order, reals
