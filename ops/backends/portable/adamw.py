"""AdamW for bfloat16 weights, and the squared norm of a gradient, a chunk at a time.

A bfloat16 weight is the upper half of a float32 one, and `low` is the lower half, so no update is too small to count.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Values widened at a time: on a CPU, four float32 buffers that stay in the cache.
_CPU_CHUNK = 2**18
_GPU_CHUNK = 2**24


class AdamWStep(NamedTuple):
    grad_scale: float
    beta1: float
    beta2: float
    eps: float
    shrink: float  # 1 - lr * weight decay
    step_size: float  # lr / (1 - beta1 ** step)
    sqrt_correction2: float  # sqrt(1 - beta2 ** step)
    threshold: int  # below 2 ** 16, and added to the lower half of exp_avg_sq before that is dropped


def update(weight: Tensor, low: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep) -> None:
    for chunks in zip(*map(_chunks, (weight, low, grad, exp_avg, exp_avg_sq)), strict=True):
        _update_chunk(*chunks, step=step)


def _update_chunk(
    weight: Tensor, low: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, *, step: AdamWStep
) -> None:
    whole = weight.float()
    whole_bits = whole.view(torch.int32).add_(low)
    grad = grad.to(torch.float32, copy=True).mul_(step.grad_scale)
    mean = exp_avg.float().lerp_(grad, 1 - step.beta1)
    square = exp_avg_sq.float().mul_(step.beta2).addcmul_(grad, grad, value=1 - step.beta2)
    denominator = square.sqrt().div_(step.sqrt_correction2).add_(step.eps)
    whole.mul_(step.shrink).addcdiv_(mean, denominator, value=-step.step_size)

    low.copy_(whole_bits)
    whole_bits -= low  # the lower half is signed, so what is left is the nearest bfloat16
    weight.copy_(whole)
    exp_avg.copy_(mean)
    square.view(torch.int32).add_(step.threshold).bitwise_and_(-(2**16))
    exp_avg_sq.copy_(square)


def squared_norm(x: Tensor) -> Tensor:
    chunks = (chunk.float() for chunk in _chunks(x))
    return torch.stack([chunk @ chunk for chunk in chunks]).sum()


def _chunks(x: Tensor) -> tuple[Tensor, ...]:
    return x.view(-1).split(_CPU_CHUNK if x.is_cpu else _GPU_CHUNK)
