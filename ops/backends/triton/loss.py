"""The cross-entropy of rows of logits."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import block, capped, get, launch, program, put, span, strided


@triton.jit
def _logits(pointers, inside, softcap):
    logits = get(pointers, inside)
    if softcap is not None:
        logits = capped(logits, softcap)
    return logits


@triton.jit
def cross_entropy_kernel(logits, ls, labels, losses, width, softcap, BLOCK: tl.constexpr):
    """One pass over a row finds its softmax's denominator, and a second overwrites it with its gradient."""
    logits += program(0) * ls[0]
    label = tl.load(labels + program(0))
    peak = tl.full((), -float("inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    chosen = tl.zeros((), tl.float32)
    for start in range(0, width, BLOCK):
        columns = span(start, BLOCK)
        z = tl.where(columns < width, _logits(logits + columns * ls[1], columns < width, softcap), -float("inf"))
        higher = tl.maximum(peak, tl.max(z, 0))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(z - higher), 0)
        chosen += tl.sum(tl.where(columns == label, z, 0.0), 0)
        peak = higher
    tl.store(losses + program(0), peak - chosen + tl.log(total))
    for start in range(0, width, BLOCK):
        columns = span(start, BLOCK)
        z = _logits(logits + columns * ls[1], columns < width, softcap)
        grad = tl.exp(z - peak) / total - tl.where(columns == label, 1.0, 0.0)
        if softcap is not None:
            grad *= 1 - (z / softcap) * (z / softcap)
        put(logits + columns * ls[1], grad, columns < width)


def cross_entropy(logits: Tensor, labels: Tensor, softcap: float | None) -> Tensor:
    count, width = logits.shape
    losses = logits.new_empty(count, dtype=torch.float32)
    arguments = *strided(logits), labels.contiguous(), losses, width, None if softcap is None else float(softcap)
    launch(cross_entropy_kernel, (count,), *arguments, block(width, most=8192), num_warps=16)
    return losses
