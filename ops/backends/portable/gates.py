"""The gated activations and their derivatives, in torch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.activation import Gating

_CUBIC = 0.044715
_TANH_SCALE = math.sqrt(2 / math.pi)


def forward(gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
    if gating.activation == "silu":
        return F.silu(gate) * up
    if gating.activation == "clamped_swiglu":
        gate = gate.clamp(max=gating.limit)
        return gate * torch.sigmoid(gating.alpha * gate) * (up.clamp(-gating.limit, gating.limit) + 1)
    return F.gelu(gate, approximate="tanh" if gating.activation == "gelu_tanh" else "none") * up


def backward(grad: Tensor, gate: Tensor, up: Tensor, gating: Gating) -> tuple[Tensor, Tensor]:
    """Every activation is g * s(g) for some step s from 0 to 1, so its slope is s + g * s'."""
    if gating.activation == "clamped_swiglu":
        limit = gating.limit
        g = gate.clamp(max=limit)
        step, slope = _step(g, gating)
        dgate = grad * (up.clamp(-limit, limit) + 1) * (step + g * slope)
        return dgate.masked_fill(gate > limit, 0), (grad * g * step).masked_fill(up.abs() > limit, 0)
    step, slope = _step(gate, gating)
    return grad * up * (step + gate * slope), grad * gate * step


def _step(g: Tensor, gating: Gating) -> tuple[Tensor, Tensor]:
    """s(g) and s'(g)."""
    if gating.activation == "gelu_erf":
        return (1 + torch.erf(g / math.sqrt(2))) / 2, torch.exp(-g * g / 2) / math.sqrt(2 * math.pi)
    if gating.activation == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        g = g.clamp(-30, 30)  # flat long before, and g² must not overflow
        step = torch.sigmoid(2 * _TANH_SCALE * (g + _CUBIC * g**3))
        return step, step * (1 - step) * 2 * _TANH_SCALE * (1 + 3 * _CUBIC * g * g)
    alpha = gating.alpha if gating.activation == "clamped_swiglu" else 1.0
    step = torch.sigmoid(alpha * g)
    return step, alpha * step * (1 - step)
