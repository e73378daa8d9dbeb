"""A decoding step of a gated delta layer in one launch: all that lies between its input and output projections.

    q, k, v = silu(conv(qkv))    q /= |q| sqrt(DIM)    k /= |k|    g = -exp(log_rate) softplus(a + bias)
    S = exp(g) S    S += k (sigmoid(b) (v - Sᵀ k))ᵀ    out = rms_norm(Sᵀ q) * gate(z)

A program serves one value head of one row of the cache. It holds S and the convolution's last three inputs in registers
from the row's first token to its last, and stores them after each. It rounds where the separate ops do. Which tokens
share a row is found once a pass, by `link_kernel`.

Several programs read the windows of q and k, so no slot that a step reads may be written in it. A ring with more
slots than a row has tokens sees to that.
"""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.places import Places
from ...core.recurrence import MixerWeights
from .common import get, launch, launch_dependent, program, put, rounded, wait_for_inputs
from .decay import softplus
from .delta import DIM, NORM_EPS
from .runs import dense_channels, flag

# Each token's `links`. Only a row's first token has a source, and a count of the row's tokens. -1 is no slot.
SOURCE, COUNT, TARGET, NEXT = map(tl.constexpr, range(4))


@triton.jit(do_not_specialize=["positions", "rows", "tokens", "slots"])
def link_kernel(positions, rows, links, tokens, slots, BLOCK: tl.constexpr):
    token = program(0)
    position, row = tl.load(positions + token), tl.load(rows + token)
    count = 0
    first, following = tokens, tokens
    for start in range(0, tokens, BLOCK):
        others = start + tl.arange(0, BLOCK)
        inside = others < tokens
        is_same = (tl.load(rows + others, inside, -1) == row) & (tl.load(positions + others, inside, -1) >= 0)
        count += tl.sum(is_same.to(tl.int32), 0)
        first = tl.minimum(first, tl.min(tl.where(is_same, others, tokens), 0))
        following = tl.minimum(following, tl.min(tl.where(is_same & (others > token), others, tokens), 0))
    links += 4 * token
    tl.store(links + SOURCE, tl.where((first == token) & (position > 0), row * slots + (position - 1) % slots, -1))
    tl.store(links + COUNT, tl.where(first == token, count, 0))
    tl.store(links + TARGET, tl.where(position >= 0, row * slots + position % slots, -1))
    tl.store(links + NEXT, following)


@triton.jit
def _get(pointers):
    return tl.load(pointers).to(tl.float32)


@triton.jit
def _round(x, dtype: tl.constexpr):
    return rounded(x, dtype).to(tl.float32)


@triton.jit
def _taps(weight):
    return _get(weight), _get(weight + 1), _get(weight + 2), _get(weight + 3)


@triton.jit
def _window(pointers, mask, WIDTH: tl.constexpr):
    return get(pointers, mask), get(pointers + WIDTH, mask), get(pointers + 2 * WIDTH, mask)


@triton.jit
def _keep(pointers, window, mask, WIDTH: tl.constexpr):
    for tap in tl.static_range(3):
        tl.store(pointers + tap * WIDTH, window[tap], mask)


@triton.jit
def _convolved(pointers, window, taps):
    """The output, and the window with the new input in it."""
    x = _get(pointers)
    s = taps[0] * window[0] + taps[1] * window[1] + taps[2] * window[2] + taps[3] * x
    return _round(s * tl.sigmoid(s), pointers.dtype.element_ty), (window[1], window[2], x)


@triton.jit(do_not_specialize=["a", "a_stride", "b", "b_stride"])
def delta_step_kernel(
    qkv, qkv_stride, z, z_stride, a, a_stride, b, b_stride, taps, log_rate, bias, gain, eps, offset,
    windows, states, links, out,
    ROUND_FIRST: tl.constexpr, GATE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = out.dtype.element_ty
    WIDTH: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    head, token = tl.program_id(0), program(1)
    dims = tl.arange(0, DIM)
    cells = dims[:, None] * DIM + dims[None, :]
    qs = dims + head // GROUP * DIM  # the channels of q, k and v
    ks = qs + KEY_HEADS * DIM
    vs = dims + (head + 2 * KEY_HEADS) * DIM
    q_taps, k_taps, v_taps = _taps(taps + 4 * qs), _taps(taps + 4 * ks), _taps(taps + 4 * vs)
    rate, shift = tl.exp(_get(log_rate + head)), _get(bias + head)
    gains = _get(gain + dims) + offset
    wait_for_inputs(PDL)

    source, count = tl.load(links + 4 * token + SOURCE), tl.load(links + 4 * token + COUNT).to(tl.int32)
    is_padding = flag(tl.load(links + 4 * token + TARGET) < 0)
    has_source = flag(source >= 0)
    keeps_keys = flag(head % GROUP == 0)
    state = get(states + (source * HEADS + head) * DIM * DIM + cells, has_source)
    q_window = _window(windows + source * 3 * WIDTH + qs, has_source, WIDTH)
    k_window = _window(windows + source * 3 * WIDTH + ks, has_source, WIDTH)
    v_window = _window(windows + source * 3 * WIDTH + vs, has_source, WIDTH)
    put(out + (token * HEADS + head) * DIM + dims, tl.zeros([DIM], tl.float32), is_padding)

    for _ in range(count):
        target = tl.load(links + 4 * token + TARGET)
        step = softplus(_get(a + token * a_stride + head) + shift)
        beta = _round(tl.sigmoid(_get(b + token * b_stride + head)), b.dtype.element_ty)
        gate = _get(z + token * z_stride + head * DIM + dims)
        q, q_window = _convolved(qkv + token * qkv_stride + qs, q_window, q_taps)
        k, k_window = _convolved(qkv + token * qkv_stride + ks, k_window, k_taps)
        v, v_window = _convolved(qkv + token * qkv_stride + vs, v_window, v_taps)
        q *= tl.rsqrt((tl.sum(q * q, 0) + NORM_EPS) * DIM)
        k *= tl.rsqrt(tl.sum(k * k, 0) + NORM_EPS)
        state *= tl.exp(-rate * step)
        state += k[:, None] * (beta * (v - tl.sum(k[:, None] * state, 0)))[None, :]

        tl.store(states + (target * HEADS + head) * DIM * DIM + cells, state)
        _keep(windows + target * 3 * WIDTH + qs, q_window, keeps_keys, WIDTH)
        _keep(windows + target * 3 * WIDTH + ks, k_window, keeps_keys, WIDTH)
        _keep(windows + target * 3 * WIDTH + vs, v_window, None, WIDTH)

        read = _round(tl.sum(q[:, None] * state, 0), dtype)
        normed = read * tl.rsqrt(tl.sum(read * read, 0) / DIM + eps)
        if ROUND_FIRST:
            normed = _round(normed, dtype)
        gated = _round(gains * normed, dtype)
        if GATE == "silu":
            gated *= gate
        put(out + (token * HEADS + head) * DIM + dims, gated * tl.sigmoid(gate), None)
        token = tl.load(links + 4 * token + NEXT)


def _links(places: Places, slots: int) -> Tensor:
    tokens = len(places.positions)
    links = places.positions.new_empty(tokens, 4, dtype=torch.long)
    launch(link_kernel, (tokens,), places.positions.contiguous(), places.rows.contiguous(), links, tokens, slots, 256)
    return links


def step(
    qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, weights: MixerWeights, windows: Tensor, states: Tensor, places: Places
) -> Tensor:
    """`places` is one block [tokens, 1], and the weights are contiguous."""
    _, slots, heads, _, _ = states.shape
    key_heads = (qkv.shape[1] // DIM.value - heads) // 2
    links = places.once(("links", slots), lambda: _links(places, slots))
    out = z.new_empty(z.shape)
    projections = [part for x in map(dense_channels, (qkv, z, a, b)) for part in (x, x.stride(0))]
    *tensors, eps, offset, round_first, gate = weights
    arguments = *projections, *tensors, float(eps), float(offset), windows, states, links, out, round_first, gate
    # With more threads than channels, every thread would repeat the convolution.
    launch_dependent(delta_step_kernel, (heads, len(z)), *arguments, key_heads, heads, num_warps=4, num_stages=1)
    return out
