"""A matrix as ops are given it: a dense or packed base, a bias and a LoRA pair.

Autograd sees only tensors that are passed to a Function one by one. So `flatten` checks a weight and splits it into
its `WeightTensors` and a `WeightMeta`, and projection.py puts them together again inside the Function.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ..quant.packed import Matrix, Packed, format_of, storage_of
from .bank import Banked
from .checks import check_devices, check_float, check_shape, check_size
from .flat_weight import FlatWeight, NeedsGrad, WeightMeta, WeightTensors
from .function import is_autocast, needs_grad
from .precision import allows_rounding, resolve_rounding


@dataclass(frozen=True, eq=False)
class Weight:
    """x @ (base + scale * B @ A).T + bias.

    base is [out, in], bias [out], and lora is (A [rank, in], B [out, rank]) or (A, B, scale). For experts, each has
    one more axis in front, and base may be a list of matrices instead. In a pass with no gradient, `banked` adds to
    each token a pair of its own choice.
    """

    base: Matrix | Sequence[Matrix]
    _: KW_ONLY
    bias: Tensor | None = None
    lora: tuple[Tensor, Tensor] | tuple[Tensor, Tensor, float] | None = None
    banked: Banked | None = None


def as_weight(weight: Weight | Matrix) -> Weight:
    return weight if isinstance(weight, Weight) else Weight(weight)


def lora_of(weight: Weight) -> tuple[Tensor | None, Tensor | None, float]:
    """A, B and the scale, whichever way they were given."""
    if not weight.lora:
        return None, None, 1.0
    lora_a, lora_b, *scale = weight.lora
    return lora_a, lora_b, float(scale[0]) if scale else 1.0


def flatten(name: str, weight: Weight | Matrix, x: Tensor, *sizes: int | str) -> FlatWeight:
    """Check a weight against its input x, and split it for a Function.

    `sizes` is the shape that it must have. A string there allows any size, and names that axis in an error.
    """
    weight = as_weight(weight)
    base = _checked_base(name, weight.base, x)
    check_shape(name, base.shape, *sizes)
    *stack, outputs, inputs = base.shape
    check_size(f"the output of {name}", x.shape[0], outputs)

    if weight.bias is not None:
        check_float(f"the bias of {name}", weight.bias)
        check_shape(f"the bias of {name}", weight.bias.shape, *stack, outputs)
    lora_a, lora_b, lora_scale = lora_of(weight)
    if weight.lora:
        lora_a = check_float(f"LoRA A of {name}", lora_a)
        lora_b = check_float(f"LoRA B of {name}", lora_b)
        check_shape(f"LoRA A of {name}", lora_a.shape, *stack, "rank", inputs)
        check_shape(f"LoRA B of {name}", lora_b.shape, *stack, outputs, lora_a.shape[-2])
    tensors = WeightTensors(*storage_of(base), weight.bias, lora_a, lora_b)
    check_devices(x, *tensors)

    rounding = resolve_rounding(allows_rounding(base))
    needs = NeedsGrad(*[needs_grad(tensor) for tensor in tensors])
    meta = WeightMeta(tuple(base.shape), lora_scale, rounding, needs, format_of(base))
    return FlatWeight(meta if weight.banked is None else _with_bank(name, meta, weight.banked, x), tensors)


def as_arguments(weights: Sequence[FlatWeight]) -> tuple[list[WeightMeta], list[Tensor | None]]:
    """Several weights as the last arguments of a Function: a list of metas, and then every tensor."""
    return [weight.meta for weight in weights], [tensor for weight in weights for tensor in weight.tensors]


def _with_bank(name: str, meta: WeightMeta, banked: Banked, x: Tensor) -> WeightMeta:
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        raise RuntimeError("a bank of adapters needs torch.no_grad(), and does not work under torch.compile")
    bank = banked.bank
    slots = banked.slots(len(x))
    *stack, outputs, inputs = meta.shape
    check_shape(f"the bank's A of {name}", bank.a.shape, *stack, len(bank.scales), inputs)
    check_shape(f"the bank's B of {name}", bank.b.shape, *stack, len(bank.scales), outputs)
    check_shape(f"the slots of {name}", slots.shape, len(x))
    check_devices(x, bank.a, slots)
    return meta._replace(bank=bank, slots=slots)


def _checked_base(name: str, base: object, x: Tensor) -> Matrix:
    if isinstance(base, Packed):
        if base.transposed:
            raise ValueError(f"{name} must be packed along its inputs")
        return base
    dense = check_float(name, base)
    if dense.dtype != x.dtype and dense.element_size() >= x.element_size() and not is_autocast(x):
        raise TypeError(f"{name} is {dense.dtype}: it must be the input's {x.dtype}, or narrower")
    return dense
