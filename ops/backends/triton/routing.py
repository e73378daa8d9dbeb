"""Choosing each token's experts, and sorting the choices by expert. Each is one launch."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import block, launch_dependent, program, put, wait_for_inputs

MOST_CHOSEN = 32  # each is a pass over the logits
_CHOICES = 2048  # that a program of `group` looks at in one step


@triton.jit
def route_kernel(
    logits, weights, experts,
    COUNT: tl.constexpr, K: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A logit and its index make one whole number that sorts as the choice should. So the K experts always differ."""
    wait_for_inputs(PDL)
    LOWEST: tl.constexpr = -(2**63)
    e = tl.arange(0, BLOCK)
    values = tl.load(logits + program(0) * COUNT + e, e < COUNT, -float("inf")).to(tl.float32)
    bits = values.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    is_negative = (bits < 0) & (size <= 0x7F800000)  # NaN comes first, as in torch's sort
    keys = tl.where(is_negative, -size, size).to(tl.int64) * BLOCK - e
    ranks = tl.full((BLOCK,), K, tl.int32)
    for rank in range(K):
        is_best = keys == tl.max(tl.where(ranks == K, keys, LOWEST), 0)
        ranks = tl.where(is_best, rank, ranks)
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
