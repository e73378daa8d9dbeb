"""AdamW for bfloat16 weights, in one pass over their memory. ../portable/adamw.py explains the arithmetic."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..guard import Draw
from ..portable import AdamWStep
from .common import COLUMNS, get, launch, program, put, span
from .guarded import Guarded


@dataclass
class _LowHalves:
    """Out of the guard's sight. It wants integers to be equal, and these bits change with every rounding."""

    bits: Tensor


class Optimizer(Guarded):
    def adamw(
        self, weight: Tensor, low: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep
    ) -> None:
        self.run(_update, self._adamw, _scratch, grad.dtype, weight, _LowHalves(low), grad, exp_avg, exp_avg_sq, step)

    def _adamw(self, weight: Tensor, low: _LowHalves, *others: Any) -> None:
        super().adamw(weight, low.bits, *others)

    def squared_norm(self, x: Tensor) -> Tensor:
        """On a GPU, torch widens the values as it reads them."""
        return torch.linalg.vector_norm(x, dtype=torch.float32).square()


def _scratch(draw: Draw, weight: Tensor, low: _LowHalves, grad: Tensor, *_: Any) -> tuple[Any, ...]:
    """A step so large that each of its terms shows in bfloat16."""
    count = 3 * COLUMNS // 2
    weight, grad, exp_avg, root = (draw.like(each.view(-1), count) for each in (weight, grad, weight, weight))
    low = _LowHalves(draw.indices(2**15, count).short())
    step = AdamWStep(
        grad_scale=2.0, beta1=0.5, beta2=0.75, eps=0.5, shrink=0.5, step_size=1.0, sqrt_correction2=0.5, threshold=999
    )
    return weight, low, grad, exp_avg, root.square(), step


def _update(
    weight: Tensor, low: _LowHalves, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep
) -> None:
    count = weight.numel()
    tensors = weight, low.bits, grad, exp_avg, exp_avg_sq
    gains = 1 - step.beta1, 1 - step.beta2  # in float32 these differences would lose digits
    factors = step.grad_scale, *gains, step.beta2, step.eps, step.shrink, step.step_size, step.sqrt_correction2
    launch(adamw_kernel, (triton.cdiv(count, COLUMNS),), *tensors, count, step.threshold, *map(float, factors), COLUMNS)
    torch.autograd.graph.increment_version(weight)  # as torch's own writes do


@triton.jit(do_not_specialize=["threshold"])
def adamw_kernel(
    weight,
    low,
    grad,
    exp_avg,
    exp_avg_sq,
    count,
    threshold,
    grad_scale,
    gain1,
    gain2,
    beta2,
    eps,
    shrink,
    step_size,
    sqrt_correction2,
    BLOCK: tl.constexpr,
):
    at = span(program(0) * BLOCK, BLOCK)
    inside = at < count
    g = get(grad + at, inside) * grad_scale
    mean = get(exp_avg + at, inside)
    mean += gain1 * (g - mean)
    square = get(exp_avg_sq + at, inside) * beta2 + gain2 * g * g

    bits = get(weight + at, inside).to(tl.int32, bitcast=True) + tl.load(low + at, inside, 0).to(tl.int32)
    whole = bits.to(tl.float32, bitcast=True) * shrink - step_size * mean / (tl.sqrt(square) / sqrt_correction2 + eps)
    bits = whole.to(tl.float32).to(tl.int32, bitcast=True)
    lower = bits << 16 >> 16  # it is signed, so what is left is the nearest bfloat16
    tl.store(low + at, lower.to(tl.int16), inside)
    put(weight + at, (bits - lower).to(tl.float32, bitcast=True), inside)

    put(exp_avg + at, mean, inside)
    square_bits = (square.to(tl.float32).to(tl.int32, bitcast=True) + threshold) >> 16 << 16
    put(exp_avg_sq + at, square_bits.to(tl.float32, bitcast=True), inside)
