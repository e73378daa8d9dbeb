"""Hooks that see the inputs of matrices, and the packed matrices that come of what they saw."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ..layers.feed_forward import Experts, gating
from ..layers.halves import halves_of
from ..layers.linear import Linear
from ..layers.matrices import Matrices
from .moments import Moments


class Target(NamedTuple):
    """A matrix to pack."""

    module: Matrices
    name: str
    format: str
    weights: Matrices  # whose matrix, with any adapter merged in, is packed in the place of the module's

    def pack(
        self, device: torch.device, hessian_of: Callable[[int], Tensor | None] = lambda expert: None
    ) -> ops.Packed:
        parts = [
            ops.quantize(part.to(device), self.format, hessian=hessian_of(expert))
            for expert, part in enumerate(self.weights.merged(self.name))
        ]
        return ops.Packed.stack(parts) if len(self.module.matrix(self.name).shape) == 3 else parts[0]


class Routed(NamedTuple):
    """The arguments of `Experts`."""

    x: Tensor  # [tokens, width]
    weights: Tensor  # [tokens, k]
    experts: Tensor


class Watcher:
    """A projection's inputs are summed as they pass. Those of experts are kept: a sum for each would take more room."""

    def __init__(self) -> None:
        self.moments: dict[nn.Module, Moments] = {}
        self.routed: dict[nn.Module, list[Routed]] = {}
        self._latest: tuple[Tensor, Moments] | None = None

    @contextmanager
    def watching(self, modules: set[Matrices]) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in modules:
                if isinstance(module, Experts):
                    hooks.enter_context(module.register_forward_pre_hook(self._keep))
                elif isinstance(module, Linear):
                    hooks.enter_context(module.register_forward_pre_hook(self._add))
            yield
        self._latest = None

    def _keep(self, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self.routed.setdefault(module, []).append(Routed(*arguments))

    def _add(self, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        x = arguments[0]
        if self._latest and self._latest[0] is x:  # as for q, k and v, which then share one sum
            self.moments.setdefault(module, self._latest[1])
            return
        if module not in self.moments:
            self.moments[module] = Moments(x.shape[-1], x.device)
        self.moments[module].add(x)
        self._latest = x, self.moments[module]

    def pack(self, target: Target, device: torch.device) -> ops.Packed:
        """A matrix that was given no input, such as a table of embeddings, is simply rounded."""
        if isinstance(target.module, Experts) and target.module in self.routed:
            routed = Routed(*map(torch.cat, zip(*self.routed[target.module], strict=True)))
            return target.pack(device, partial(_expert_hessian, target.module, target.name, routed))
        moments = self.moments.get(target.module)
        return target.pack(device, lambda _: moments.hessian() if moments else None)


def _expert_hessian(module: Experts, name: str, routed: Routed, expert: int) -> Tensor | None:
    """Of the tokens that chose this expert. Each counts as much as the router lets the expert's output count."""
    tokens, choices = (routed.experts == expert).nonzero(as_tuple=True)
    if not len(tokens):
        return None
    x = routed.x[tokens]
    if name == "down_proj":
        bias = module.get_parameter("gate_up_proj_bias")[expert] if module.spec.expert.bias else None
        both = ops.linear(x, ops.Weight(module.matrix("gate_up_proj")[expert], bias=bias))
        gate, up = halves_of(both, module.spec.interleaved)
        x = ops.gated_activation(gate, up, **gating(module.spec.expert))
    moments = Moments(x.shape[1], x.device)
    moments.add(x * routed.weights[tokens, choices, None])
    return moments.hessian()
