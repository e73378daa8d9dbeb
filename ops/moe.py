"""Mixture-of-experts dispatch: sort tokens by expert, multiply per group, combine in a fixed order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import backends
from .activation import ALPHA, LIMIT, Activation, Gating
from .backends import Backend
from .checks import as_rows, check_devices, check_float, check_integer, check_shape, check_size
from .dtypes import widen
from .function import Gradients, autocast_input, by_hand, run
from .gated_ffn import FFN, flatten_ffn
from .packed import Matrix, Packed
from .weight import Form, Weight, projections

Experts = Weight | Matrix | Sequence[Weight | Matrix]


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
    forms, tensors = flatten_ffn(rows, _joined(gate), None if up is None else _joined(up), _joined(down), "experts")
    check_size("the experts' work", experts.numel(), max(size for form in forms for size in form.shape))
    if check_experts:
        experts = backends.select(rows.device, rows.dtype).checked_indices(experts, forms[0].shape[0], "expert")
    routing = rows.shape[0], experts.shape[-1]
    y = run(MoE, rows, weights.reshape(routing), experts.reshape(routing), gating, interleaved, forms, *tensors)
    return y.view(*x.shape[:-1], y.shape[-1])


def _joined(experts: Experts) -> Weight | Matrix:
    """A list of experts as one Weight. Biases and LoRA pairs are small, and are stacked; the bases stay apart."""
    if not isinstance(experts, Sequence):
        return experts
    each: list[Any] = [expert if isinstance(expert, Weight) else Weight(expert) for expert in experts]
    parts = [(one.bias, *(one.lora or ())) for one in each]
    kinds = {tuple((t.shape, t.dtype, t.device) if isinstance(t, Tensor) else t for t in one) for one in parts}
    if len(kinds) != 1:
        raise ValueError("a list of experts must not be empty, and they must agree in bias, LoRA rank and LoRA scale")
    bias = None if each[0].bias is None else torch.stack([one.bias for one in each])
    lora = each[0].lora and (*(torch.stack([one.lora[i] for one in each]) for i in (0, 1)), *each[0].lora[2:])
    bases = [one.base for one in each]
    return Weight(_stacked(bases) if torch.compiler.is_compiling() else bases, bias=bias, lora=lora)


def _stacked(bases: list[Any]) -> Matrix:
    """For torch.compile, which cannot split rows at offsets that it does not know."""
    if len({base.format if isinstance(base, Packed) else "dense" for base in bases}) > 1:
        raise ValueError("under torch.compile, a list of experts must be stored in one format")
    if not isinstance(bases[0], Packed):
        return torch.stack(bases)
    blocks, scales = torch.stack([base.blocks for base in bases]), torch.stack([base.scales for base in bases])
    return Packed(blocks, scales, bases[0].transposed)


class MoE(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        weights: Tensor,
        experts: Tensor,
        gating: Gating,
        interleaved: bool,
        forms: list[Form],
        *tensors: Tensor | None,
    ) -> Tensor:
        ctx.backend, ctx.gating, ctx.interleaved, ctx.forms = backend, gating, interleaved, forms
        # Sorted row r is token tokens[r]; choice j of token t is sorted row slots[t, j].
        tokens, slots, offsets = backend.group(experts, forms[0].shape[0])
        ffn = FFN(backend, gating, projections(ctx, tensors), interleaved, offsets)
        outputs, gate, up = ffn.forward(backend.gather_rows(x, tokens, x.dtype))
        ctx.save_for_backward(x, weights, tokens, slots, offsets, outputs, gate, up, *tensors)
        return backend.combine(outputs, slots, weights)

    @staticmethod
    @by_hand
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weights, tokens, slots, offsets, outputs, gate, up, *tensors = ctx.saved_tensors
        backend: Backend = ctx.backend
        sorted_grad = backend.gather_rows(grad, tokens, grad.dtype)
        dweights = (widen(sorted_grad) * outputs).sum(dim=1)[slots] if ctx.needs_input_grad[2] else None
        sorted_grad *= weights.new_empty(tokens.shape).scatter_(0, slots.flatten(), weights.flatten())[:, None]
        ffn = FFN(backend, ctx.gating, projections(ctx, tensors), ctx.interleaved, offsets)
        sorted_x = backend.gather_rows(x, tokens, x.dtype)
        dx, *weight_grads = ffn.backward(sorted_grad, sorted_x, gate, up, ctx.needs_input_grad[1])
        if dx is not None:
            dx = backend.combine(dx, slots, torch.ones_like(weights))
        return None, dx, dweights, None, None, None, None, *weight_grads
