"""A mixture of experts: `route` picks each token's experts, and `moe` runs them.

Each token goes through k small FFNs out of many, and their outputs are summed with the router's weights. To do that in
a few large matmuls, the tokens * k choices are sorted by expert. Each expert's rows then lie together, and `offsets`
tells a matmul where one expert's rows end and the next one's begin.
The results go back to their tokens in a fixed order.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from . import backends, fusion
from .backends import Backend
from .core.activation import ALPHA, LIMIT, Activation, Gating
from .core.checks import as_rows, check_devices, check_float, check_integer, check_positive, check_shape, check_size
from .core.dtypes import widen
from .core.flat_weight import WeightMeta
from .core.function import Gradients, Op, apply, autocast_input, manual_backward, needs_grad
from .core.fusion import Residual
from .core.projection import narrowed, restore, save, saved_input, unflatten
from .core.selection import Selection
from .core.weight import Weight, as_arguments, as_weight, lora_of
from .gated_ffn import FFN, flatten_ffn
from .quant.packed import Matrix, Packed

Experts = Weight | Matrix | Sequence[Weight | Matrix]


def route(logits: Tensor, k: int, *, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Weights and experts, each [tokens, k], best first. Ties go to the lower index.

    The weights are the softmax over all experts, or with `renormalize` over the chosen ones alone.
    """
    check_shape("logits", check_float("logits", logits).shape, "tokens", "experts")
    Selection(k).check(logits.shape[1])
    return apply(Route, logits, k, renormalize)


def sigmoid_route(
    logits: Tensor,
    bias: Tensor,
    k: int,
    *,
    renormalize: bool,
    scale: float = 1.0,
    groups: int = 1,
    kept_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """`route` as DeepSeek-V3 does it. A weight is scale * sigmoid(logit), with `renormalize` over the chosen ones' sum.

    Experts are chosen by sigmoid(logit) + bias, so the bias [experts] gets no gradient. They lie in `groups` of
    neighbours, each as good as the sum of its best two, and are chosen from the best `kept_groups` alone.
    """
    check_shape("logits", check_float("logits", logits).shape, "tokens", "experts")
    check_shape("bias", check_float("bias", bias).shape, logits.shape[1])
    check_devices(logits, bias)
    check_positive("scale", scale)
    selection = Selection(k, groups, kept_groups)
    selection.check(logits.shape[1])
    return apply(SigmoidRoute, logits, bias.detach(), selection, renormalize, float(scale))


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
    residual: Residual | None = None,
) -> Tensor:
    """For each token, the sum over j of weights[j] * (the gated FFN of expert experts[j]).

    x is [..., width]; weights and experts are [..., k]. Each projection is [experts, out, in], or a list to be stacked.
    With `up=None`, `gate` holds both: gate rows and then up rows, or alternating ones if `interleaved`.
    Looking at the expert ids makes a GPU's host wait; `check_experts=False` is for ids that come from `route`.
    A `residual` is for passes in which `ops.fusion` is possible.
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

    up_stack = None if up is None else _stacked("up", up)
    flat = flatten_ffn(rows, _stacked("gate", gate), up_stack, _stacked("down", down), "experts")
    metas, tensors = as_arguments(flat)
    check_size("the experts' work", experts.numel(), max(size for meta in metas for size in meta.shape))
    if check_experts:
        experts = backends.select(rows.device, rows.dtype).checked_indices(experts, _expert_count(metas), "expert")
    residual = fusion.checked_residual(residual, x, metas[-1].shape[1])
    if fusion.is_possible(x):
        y = backends.running(x.device, x.dtype).mix(rows, weights, experts, flat, gating, interleaved, residual)
    else:
        differentiated = needs_grad(rows, weights, *tensors)
        y = apply(MoE, rows, weights, experts, gating, interleaved, differentiated, metas, *tensors)
    return y.view(*x.shape[:-1], y.shape[-1])


def _stacked(name: str, experts: Experts) -> Weight | Matrix:
    """A copy of experts that came as a list, or as a `Weight` whose base is one."""
    if isinstance(experts, Weight) and isinstance(experts.base, Sequence):
        return replace(experts, base=_stack(name, experts.base))
    if not isinstance(experts, Sequence):
        return experts
    each = [as_weight(expert) for expert in experts]
    base = _stack(name, [expert.base for expert in each])
    bias = _stack(f"the bias of {name}", [expert.bias for expert in each])
    lora_as, lora_bs, scales = zip(*[lora_of(expert) for expert in each], strict=True)
    if len(set(scales)) > 1:
        raise ValueError(f"the experts of {name} must all have one LoRA scale")
    lora_a = _stack(f"LoRA A of {name}", lora_as)
    lora_b = _stack(f"LoRA B of {name}", lora_bs)
    return Weight(base, bias=bias, lora=None if lora_a is None else (lora_a, lora_b, scales[0]))


def _stack(name: str, parts: Sequence[Any]) -> Any:
    kinds = {tuple(getattr(part, key, None) for key in ("shape", "dtype", "format", "device")) for part in parts}
    if len(kinds) != 1:
        raise ValueError(f"the experts of {name} must not be empty, and must all have one shape, format and device")
    if parts[0] is None:
        return None
    return Packed.stack(parts) if isinstance(parts[0], Packed) else torch.stack(list(parts))


def _expert_count(metas: list[WeightMeta]) -> int:
    count, _outputs, _inputs = metas[0].shape
    return count


class Route(Op):
    """weights [tokens, k] = p at the k largest of the logits [tokens, experts], where p is their softmax.

    dlogits = p * (g - Σ p g) over whichever experts share the denominator: all of them, or only the chosen.
    """

    @staticmethod
    def forward(ctx: Any, backend: Backend, logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        weights, experts = backend.route(logits, k, renormalize)
        ctx.renormalize = renormalize
        ctx.mark_non_differentiable(experts)
        ctx.save_for_backward(logits, weights, experts)
        return weights, experts

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Gradients:
        logits, weights, experts = ctx.saved_tensors
        logits = widen(logits)
        weights = widen(weights)
        zeros = torch.zeros_like(logits)
        shares = zeros.scatter(1, experts, weights) if ctx.renormalize else logits.softmax(dim=1)
        weighted = weights * grad
        dlogits = zeros.scatter(1, experts, weighted) - shares * weighted.sum(dim=1, keepdim=True)
        return None, dlogits, None, None


class SigmoidRoute(Op):
    """w = c s for each chosen expert, where s = sigmoid(logit), or with `renormalize` w = c s / Σ s.

    dlogit = (1 - s) w g, or with `renormalize` (1 - s) w (g - Σ w g / c).
    """

    @staticmethod
    def forward(
        ctx: Any, backend: Backend, logits: Tensor, bias: Tensor, selection: Selection, renormalize: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        weights, experts = backend.sigmoid_route(logits, bias, selection, renormalize, scale)
        ctx.renormalize = renormalize
        ctx.scale = scale
        ctx.mark_non_differentiable(experts)
        ctx.save_for_backward(logits, weights, experts)
        return weights, experts

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Gradients:
        logits, weights, experts = ctx.saved_tensors
        logits = widen(logits)
        weights = widen(weights)
        if ctx.renormalize:
            grad = grad - (weights * grad).sum(dim=1, keepdim=True) / ctx.scale
        dchosen = (-logits.gather(1, experts)).sigmoid() * weights * grad
        return None, torch.zeros_like(logits).scatter(1, experts, dchosen), None, None, None, None


class MoE(Op):
    """y[t] = Σⱼ weights[t, j] * FFNₑ(x[t]) with e = experts[t, j], for x [tokens, width] and weights [tokens, k].

    The gradient of a weight is g[t] · FFNₑ(x[t]), and each expert's FFN gets the gradient weights[t, j] * g[t].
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
        for projection in ffn.projections:
            projection.tokens = tokens
        hidden, gate, up = ffn.hidden(backend.gather_rows(x, tokens, x.dtype))
        (outputs,) = backend.project([ffn.down], hidden, offsets)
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
        sorted_grad = backend.gather_rows(grad, tokens, grad.dtype)
        dweights = None if outputs is None else (widen(sorted_grad) * outputs).sum(dim=1)[slots]
        sorted_weights = weights.new_empty(tokens.shape).scatter_(0, slots.flatten(), weights.flatten())
        sorted_grad *= sorted_weights[:, None]
        sorted_x = None if x is None else backend.gather_rows(x, tokens, x.dtype)
        ffn = FFN(backend, ctx.gating, projections, ctx.interleaved, offsets)
        dx, weight_grads = ffn.backward(sorted_grad, sorted_x, gate, up, needs_dx)
        if dx is not None:
            dx = backend.combine(dx, slots, torch.ones_like(weights))
        return None, dx, dweights, None, None, None, None, None, *weight_grads
