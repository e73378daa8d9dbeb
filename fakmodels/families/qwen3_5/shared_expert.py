"""A mixture with one more expert, which every token goes through, behind a gate of its own."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ... import ops
from ...layers import GatedFFN, MoE
from ...layers.branch import Input, entering, finished, normed
from ...layers.context import Context
from ...layers.hooks import built_in
from ...layers.linear import project, router
from ...layers.registry import implements
from ...spec import FFNSpec, MoESpec
from ..reference import ReferenceModel, mixture, reference_for


@dataclass(frozen=True, kw_only=True)
class SharedExpertSpec(MoESpec):
    shared: FFNSpec

    def saved_values(self, width: int) -> int:
        return super().saved_values(width) + self.shared.saved_values(width) + width


@built_in
@implements(SharedExpertSpec)
class MoEWithSharedExpert(MoE):
    def __init__(self, width: int, spec: SharedExpertSpec) -> None:
        super().__init__(width, spec)
        self.experts.saved_stacked = True
        self.shared_expert = GatedFFN(width, spec.shared)
        self.shared_expert_gate = router(width, 1)

    def forward(self, x: Input, context: Context | None = None) -> Tensor:
        rows = normed(x)
        own = entering(rows, None, self.shared_expert, context)
        (gate,) = project(own, self.shared_expert_gate)
        shared = ops.multiply(self.shared_expert(own), ops.sigmoid(gate))
        return finished(x, ops.add(super().forward(own, context), shared))


@reference_for.register
def _reference(spec: SharedExpertSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    shared = reference_for(spec.shared, module.shared_expert, x, ref)
    return mixture(spec, module, x, ref) + ref.linear(x, module.shared_expert_gate).sigmoid() * shared
