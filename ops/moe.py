"""Mixture-of-experts dispatch: sort tokens by expert, multiply per group, combine in a fixed order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import backends
from .backends import Backend
from .combine import combine_backward
from .core.activation import ALPHA, LIMIT, Activation, Gating
from .core.checks import as_rows, check_devices, check_float, check_integer, check_shape, check_size
from .core.function import Gradients, Op, apply, autocast_input, manual_backward, needs_grad
from .core.projection import narrowed, restore, save, saved_input, unflatten
from .core.weight import Weight, WeightMeta, as_arguments
from .gated_ffn import FFN, flatten_ffn
from .listed_experts import Experts, is_listed, listed_moe, stacked
from .quant.packed import Matrix


def moe(
    x: Tensor,
    weights: Tensor,
    experts: Tensor,
    gate: Experts,
    up: Experts | None,
    down: Experts,
    *,
    activation: Activation,
    alpha: float = ALPHA,
    limit: float = LIMIT,
    interleaved: bool = False,
    check_experts: bool = True,
) -> Tensor:
    """For each token, the sum over j of weights[j] * (the gated FFN of expert experts[j]).

    x is [..., width]; weights and experts are [..., k]. Each projection is [experts, out, in], stacked or as a list.
    With `up=None`, `gate` holds both: gate rows and then up rows, or alternating ones if `interleaved`.
    Looking at the expert ids makes a GPU's host wait; `check_experts=False` is for ids that come from `route`.
    """
    gating = Gating(activation, alpha, limit)
    rows = autocast_input(as_rows("x", x))
    check_float("weights", weights)
    check_integer("experts", experts)
    check_shape("experts", experts.shape, *x.shape[:-1], "k")
    check_shape("weights", weights.shape, *experts.shape)
    check_devices(x, weights, experts)
    if interleaved and up is not None:
        raise ValueError("interleaved describes one matrix that holds both gate and up: pass up=None")
    routing_shape = rows.shape[0], experts.shape[-1]  # [tokens, k]
    weights = weights.reshape(routing_shape)
    experts = experts.reshape(routing_shape)
    if any(is_listed(matrices) for matrices in (gate, up, down)) and not torch.compiler.is_compiling():
        y = listed_moe(rows, weights, experts, gate, up, down, gating, interleaved, check_experts)
        return y.view(*x.shape[:-1], y.shape[-1])

    up_stack = None if up is None else _as_stack("up", up)
    flat = flatten_ffn(rows, _as_stack("gate", gate), up_stack, _as_stack("down", down), "experts")
    metas, tensors = as_arguments(flat)
    check_size("the experts' work", experts.numel(), max(size for meta in metas for size in meta.shape))
    if check_experts:
        experts = backends.select(rows.device, rows.dtype).checked_indices(experts, _expert_count(metas), "expert")
    differentiated = needs_grad(rows, weights, *tensors)
    y = apply(MoE, rows, weights, experts, gating, interleaved, differentiated, metas, *tensors)
    return y.view(*x.shape[:-1], y.shape[-1])


def _as_stack(name: str, experts: Experts) -> Weight | Matrix:
    return stacked(name, experts) if isinstance(experts, Sequence) or is_listed(experts) else experts


def _expert_count(metas: list[WeightMeta]) -> int:
    count, _outputs, _inputs = metas[0].shape
    return count


class MoE(Op):
    """y[t] = Σⱼ weights[t, j] * FFNₑ(x[t]) with e = experts[t, j], for x [tokens, width] and weights [tokens, k].

    The tokens * k choices are sorted by expert, so that each expert's rows lie together for one matmul. The gradient
    of a weight is g[t] · FFNₑ(x[t]), and each expert's FFN gets the gradient weights[t, j] * g[t].
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        weights: Tensor,
        experts: Tensor,
        gating: Gating,
        interleaved: bool,
        differentiated: bool,
        metas: list[WeightMeta],
        *tensors: Tensor | None,
    ) -> Tensor:
        # Sorted row r is token tokens[r]; choice j of token t is sorted row slots[t, j].
        tokens, slots, offsets = backend.group(experts, _expert_count(metas))
        ffn = FFN(backend, gating, unflatten(backend, metas, tensors), interleaved, offsets)
        hidden, gate, up = ffn.hidden(backend.gather_rows(x, tokens, x.dtype))
        outputs = ffn.down.forward(hidden, offsets)
        del hidden
        if differentiated:
            ctx.gating = gating
            ctx.interleaved = interleaved
            _backend, _x, needs_dweights, *_ = ctx.needs_input_grad
            saved_outputs = narrowed([ffn.down], outputs) if needs_dweights else None
            inputs = ffn.gate_and_up
            activations = saved_input(inputs, x), narrowed(inputs, gate), narrowed(inputs, up), saved_outputs
            save(ctx, ffn.projections, *activations, weights, tokens, slots, offsets)
        return backend.combine(outputs, slots, weights)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        projections, (x, gate, up, outputs, weights, tokens, slots, offsets) = restore(ctx)
        _backend, needs_dx, *_ = ctx.needs_input_grad
        backend: Backend = ctx.backend
        sorted_grad, dweights = combine_backward(backend, grad, outputs, weights, tokens, slots)
        sorted_x = None if x is None else backend.gather_rows(x, tokens, x.dtype)
        ffn = FFN(backend, ctx.gating, projections, ctx.interleaved, offsets)
        dx, weight_grads = ffn.backward(sorted_grad, sorted_x, gate, up, needs_dx)
        if dx is not None:
            dx = backend.combine(dx, slots, torch.ones_like(weights))
        return None, dx, dweights, None, None, None, None, None, *weight_grads
