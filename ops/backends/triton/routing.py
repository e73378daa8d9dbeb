"""Choosing each token's experts, and sorting the choices by expert. Each is one launch."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.selection import Selection
from .common import block, get, launch_dependent, program, put, wait_for_inputs
from .guarded import Guarded
from .scratch import by_rows

MOST_CHOSEN = 32  # each is a pass over the logits
_LARGEST_TILE = 4096  # groups times experts, which is twice DeepSeek-V3's
_CHOICES = 2048  # that a program of `group` looks at in one step


@triton.jit
def _keys(values, index, BLOCK: tl.constexpr):
    """A float32 and its index below BLOCK make one whole number that sorts as the choice should. So no two tie."""
    bits = values.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    is_negative = (bits < 0) & (size <= 0x7F800000)  # NaN comes first, as in torch's sort
    return tl.where(is_negative, -size, size).to(tl.int64) * BLOCK - index


@triton.jit
def _ranks(keys, K: tl.constexpr, BLOCK: tl.constexpr):
    """From 0 for the best key, and K for all but the K best."""
    LOWEST: tl.constexpr = -(2**63)
    ranks = tl.full((BLOCK,), K, tl.int32)
    for rank in range(K):
        is_best = keys == tl.max(tl.where(ranks == K, keys, LOWEST), 0)
        ranks = tl.where(is_best, rank, ranks)
    return ranks


@triton.jit
def route_kernel(
    logits, weights, experts,
    COUNT: tl.constexpr, K: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    e = tl.arange(0, BLOCK)
    values = tl.load(logits + program(0) * COUNT + e, e < COUNT, -float("inf")).to(tl.float32)
    ranks = _ranks(_keys(values, e, BLOCK), K, BLOCK)
    powers = tl.exp(values - tl.max(values, 0))
    if RENORMALIZE:
        powers = tl.where(ranks < K, powers, 0.0)
    put(weights + program(0) * K + ranks, powers / tl.sum(powers, 0), ranks < K)
    tl.store(experts + program(0) * K + ranks, e, ranks < K)


def route(logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    tokens, count = logits.shape
    weights = logits.new_empty(tokens, k)
    experts = logits.new_empty(tokens, k, dtype=torch.int64)
    arguments = logits.contiguous(), weights, experts, count, k, renormalize, block(count)
    launch_dependent(route_kernel, (tokens,), *arguments, num_warps=1 if count <= 512 else 4)
    return weights, experts


@triton.jit
def _without_worse_groups(
    scores, e, GROUPS: tl.constexpr, SIZE: tl.constexpr, KEPT: tl.constexpr, G: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    """A group is as good as the sum of its best two. Each is a row of a tile [G, BLOCK], with its own experts alone."""
    g = tl.arange(0, G)
    is_own = e[None, :] // SIZE == g[:, None]
    own = tl.where(is_own, scores[None, :], -float("inf"))
    first = tl.max(own, 1)
    its_place = tl.min(tl.where(own == first[:, None], e[None, :], BLOCK), 1)
    second = tl.max(tl.where(e[None, :] == its_place[:, None], -float("inf"), own), 1)
    ranks = _ranks(_keys(tl.where(g < GROUPS, first + second, -float("inf")), g, G), KEPT, G)
    is_kept = tl.max((is_own & (ranks[:, None] < KEPT)).to(tl.int32), 0) > 0
    return tl.where(is_kept | (scores != scores), scores, -float("inf"))  # tl.max passes over NaN, which must show


@triton.jit
def sigmoid_route_kernel(
    logits, bias, weights, experts, scale,
    COUNT: tl.constexpr, K: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, RENORMALIZE: tl.constexpr,
    G: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    e = tl.arange(0, BLOCK)
    shares = tl.sigmoid(get(logits + program(0) * COUNT + e, e < COUNT))
    scores = tl.where(e < COUNT, shares + get(bias + e, e < COUNT), -float("inf"))
    if KEPT < GROUPS:
        scores = _without_worse_groups(scores, e, GROUPS, COUNT // GROUPS, KEPT, G, BLOCK)
    ranks = _ranks(_keys(scores, e, BLOCK), K, BLOCK)
    if RENORMALIZE:
        shares /= tl.sum(tl.where(ranks < K, shares, 0.0), 0) + 1e-20
    put(weights + program(0) * K + ranks, shares * scale, ranks < K)
    tl.store(experts + program(0) * K + ranks, e, ranks < K)


def sigmoid_route(
    logits: Tensor, bias: Tensor, selection: Selection, renormalize: bool, scale: float
) -> tuple[Tensor, Tensor]:
    tokens, count = logits.shape
    weights = logits.new_empty(tokens, selection.k)
    experts = logits.new_empty(tokens, selection.k, dtype=torch.int64)
    tile = block(selection.groups, least=1), block(count)
    arguments = logits.contiguous(), bias.contiguous(), weights, experts, scale, count, *selection, renormalize, *tile
    launch_dependent(sigmoid_route_kernel, (tokens,), *arguments, num_warps=1 if math.prod(tile) <= 512 else 4)
    return weights, experts


class SigmoidRouting(Guarded):
    def sigmoid_route(
        self, logits: Tensor, bias: Tensor, selection: Selection, renormalize: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        arguments = logits, bias, selection, renormalize, scale
        if max(selection) > MOST_CHOSEN or selection.groups * len(bias) > _LARGEST_TILE:
            return super().sigmoid_route(*arguments)
        variant = len(bias), logits.dtype, bias.dtype, selection, renormalize
        return self.run(sigmoid_route, super().sigmoid_route, by_rows, variant, *arguments)


@triton.jit
def _choices(experts, start, size, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Their places and experts. Those past the end have an expert that no program is."""
    i = start + tl.arange(0, BLOCK)
    chosen = tl.minimum(tl.maximum(tl.load(experts + i, i < size, 0), 0), COUNT - 1)  # an unchecked id stays inside
    return i, tl.where(i < size, chosen.to(tl.int32), COUNT)


@triton.jit(do_not_specialize=["size"])
def group_kernel(
    experts, tokens, slots, offsets, size, COUNT: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):  # fmt: skip
    """A counting sort. Each expert's program counts the choices of lower experts, and then numbers its own in order."""
    wait_for_inputs(PDL)
    expert = tl.program_id(0)
    lower = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, size, BLOCK):
        _, chosen = _choices(experts, start, size, COUNT, BLOCK)
        lower += (chosen < expert).to(tl.int32)
    row = tl.sum(lower, 0)
    tl.store(offsets + expert, row)
    for start in range(0, size, BLOCK):
        i, chosen = _choices(experts, start, size, COUNT, BLOCK)
        own = chosen == expert
        rows = row + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(slots + i, rows, own)
        tl.store(tokens + rows, i // K, own)
        row += tl.sum(own.to(tl.int32), 0)
    if expert == COUNT - 1:
        tl.store(offsets + COUNT, row)


def group(experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    size = experts.numel()
    tokens, slots, offsets = (experts.new_empty(shape, dtype=torch.int64) for shape in (size, experts.shape, count + 1))
    arguments = experts.contiguous(), tokens, slots, offsets, size, count, experts.shape[1], _CHOICES
    launch_dependent(group_kernel, (count,), *arguments, num_warps=8)
    return tokens, slots, offsets
