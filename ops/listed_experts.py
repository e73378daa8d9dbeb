"""Experts that are given as a list of matrices, as a model with one module per expert has them.

None of this package's models does: they keep their experts in stacks. Here each expert is a gated FFN of its own.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from . import backends
from .backends import Backend
from .combine import combine_backward
from .core.activation import Gating
from .core.function import Gradients, Op, apply, manual_backward
from .core.weight import Weight, as_weight, lora_of
from .embedding import embedding
from .gated_ffn import apply_ffn, flatten_ffn
from .quant.packed import Matrix, Packed

Experts = Weight | Matrix | Sequence[Weight | Matrix]


def is_listed(experts: Experts | None) -> bool:
    return isinstance(experts.base if isinstance(experts, Weight) else experts, (list, tuple))


def listed_moe(
    x: Tensor,
    weights: Tensor,
    experts: Tensor,
    gate: Experts,
    up: Experts | None,
    down: Experts,
    gating: Gating,
    interleaved: bool,
    check_experts: bool,
) -> Tensor:
    """`moe` for x [tokens, width], and weights and experts [tokens, k]."""
    gates = _each_expert("gate", gate)
    ups = [None] * len(gates) if up is None else _each_expert("up", up)
    downs = _each_expert("down", down)
    if not len(gates) == len(ups) == len(downs):
        raise ValueError(f"gate has {len(gates)} experts, so up and down must have as many")
    ffns = [flatten_ffn(x, *expert) for expert in zip(gates, ups, downs, strict=True)]

    backend = backends.select(x.device, x.dtype)
    if check_experts:
        experts = backend.checked_indices(experts, len(ffns), "expert")
    tokens, slots, offsets = backend.group(experts, len(ffns))
    groups = embedding(tokens, x).split([stop - start for start, stop in pairwise(offsets.tolist())])
    outputs = [apply_ffn(rows, ffn, gating, interleaved) for rows, ffn in zip(groups, ffns, strict=True)]
    return apply(Combine, torch.cat(outputs), weights, tokens, slots)


def stacked(name: str, experts: Experts) -> Weight:
    """A list of experts as one stack, for torch.compile, which cannot split rows at offsets that it does not know."""
    each = _each_expert(name, experts)
    bias = _stack([expert.bias for expert in each])
    lora_as, lora_bs, scales = zip(*[lora_of(expert) for expert in each], strict=True)
    lora_a = _stack(lora_as)
    lora_b = _stack(lora_bs)
    lora = None if lora_a is None else (lora_a, lora_b, scales[0])
    return Weight(_stack([expert.base for expert in each]), bias=bias, lora=lora)


def _stack(parts: Sequence[Any]) -> Any:
    if parts[0] is None:
        return None
    if len({part.format if isinstance(part, Packed) else "dense" for part in parts}) > 1:
        raise ValueError("under torch.compile, a list of experts must be stored in one format")
    return Packed.stack(parts) if isinstance(parts[0], Packed) else torch.stack(list(parts))


def _each_expert(name: str, experts: Experts) -> list[Weight]:
    if isinstance(experts, Sequence):
        each = [as_weight(expert) for expert in experts]
    else:
        each = _unbound(name, as_weight(experts))
    if len({_shape(expert.base) for expert in each}) != 1:
        raise ValueError(f"the experts of {name} must not be empty, and must all have one shape")
    if len({_extras(expert) for expert in each}) != 1:
        raise ValueError("a list of experts must agree in bias, LoRA rank and LoRA scale")
    return each


def _unbound(name: str, stack: Weight) -> list[Weight]:
    """The experts of a weight whose bias and LoRA pair are stacks, and whose base is a stack or a list."""
    base = stack.base
    bases = [base[index] for index in range(base.shape[0])] if isinstance(base, Packed) else list(base)
    lora_a, lora_b, scale = lora_of(stack)
    if any(part is not None and len(part) != len(bases) for part in (stack.bias, lora_a, lora_b)):
        raise ValueError(f"the bias and the LoRA pair of {name} must each hold {len(bases)} experts")
    each = []
    for index, matrix in enumerate(bases):
        bias = None if stack.bias is None else stack.bias[index]
        lora = None if lora_a is None or lora_b is None else (lora_a[index], lora_b[index], scale)
        each.append(Weight(matrix, bias=bias, lora=lora))
    return each


def _shape(part: object) -> tuple[int, ...] | None:
    return tuple(part.shape) if isinstance(part, (Tensor, Packed)) else None


def _extras(expert: Weight) -> tuple[object, ...]:
    lora_a, lora_b, scale = lora_of(expert)
    return _shape(expert.bias), _shape(lora_a), _shape(lora_b), scale


class Combine(Op):
    """y[t] = Σⱼ weights[t, j] * outputs[slots[t, j]], for outputs [tokens * k, width] in the order of the experts."""

    @staticmethod
    def forward(ctx: Any, backend: Backend, outputs: Tensor, weights: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(outputs, weights, tokens, slots)
        return backend.combine(outputs, slots, weights)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        doutputs, dweights = combine_backward(ctx.backend, grad, *ctx.saved_tensors)
        return None, doutputs, dweights, None, None
