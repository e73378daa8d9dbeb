"""A projection, and when a fused op may read its weight in place of calling it."""

from dataclasses import replace

from torch import Tensor, nn

from .. import ops
from .branch import Branch, Input, finished, normed
from .hooks import built_in, is_watched
from .matrices import Matrices
from .peft_lora import plain_lora


@built_in
class Linear(Matrices, nn.Linear):
    """An `nn.Linear` on `ops.linear`."""

    def forward(self, input: Tensor) -> Tensor:  # nn.Linear's name for it
        lora = self.adapter()
        if lora is None or not lora.must_be_called:
            return ops.linear(input, self.as_weight("weight", self.bias))
        update = lora(input)
        base = ops.linear(input, ops.Weight(self.matrix(), bias=self.bias))
        return ops.add(base, update.to(base.dtype))


_ORIGINAL_FORWARD = Linear.forward


def fusable_weight(module: nn.Module) -> ops.Weight | None:
    """The weight for a fused op to use in place of calling the module, or None if the module must be called."""
    if adapted := plain_lora(module):
        base = fusable_weight(adapted.base)
        return None if base is None or base.lora else replace(base, lora=adapted.pair)
    is_patched = Linear.forward is not _ORIGINAL_FORWARD
    if type(module) is not Linear or is_patched or is_watched(module):
        return None
    lora = module.adapter()
    return None if lora is not None and lora.must_be_called else module.as_weight("weight", module.bias)


def project(x: Input, *modules: nn.Module) -> list[Tensor]:
    """Several projections of one input. They are one op, unless a module is hooked or replaced."""
    weights = [weight for weight in map(fusable_weight, modules) if weight is not None]
    if len(weights) < len(modules):
        x = normed(x)
        return [module(x) for module in modules]
    return ops.fusion.multi_linear(x.x, weights, x.norm) if isinstance(x, Branch) else ops.multi_linear(x, weights)


def project_back(x: Input, hidden: Tensor, module: nn.Module) -> Tensor:
    """The last projection of a body whose input was x."""
    weight = fusable_weight(module)
    if weight is None:
        return finished(x, module(hidden))
    return ops.fusion.linear(hidden, weight, x.residual) if isinstance(x, Branch) else ops.linear(hidden, weight)


def allows_rounding(module: nn.Module) -> bool:
    """Whether a projection is coarse enough that the op which feeds it may round its inputs too."""
    module = getattr(module, "base_layer", module)  # inside one of PEFT's layers
    return isinstance(module, Linear) and ops.allows_rounding(module.matrix())


def router(width: int, experts: int, bias: bool = False) -> Linear:
    linear = Linear(width, experts, bias=bias)
    linear.is_router = True
    return linear
