"""What the layers of one forward pass share."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .. import ops
from ..layer_state import LayerState, Placement
from .routing import Routing


class Context:
    """Where the tokens stand, and which may see which. Not a dataclass: FSDP would copy one and cast its tensors."""

    def __init__(
        self,
        positions: Tensor,
        ropes: Iterable[ops.Rope],
        dtype: torch.dtype,
        *,
        mask: Tensor | None = None,
        segments: Tensor | None = None,
        placement: Placement | None = None,
    ) -> None:
        self.positions = positions
        self.rope_tables = {rope: rope.table(positions, dtype) for rope in ropes}  # found once for all layers
        self.segments = None if segments is None else ops.Segments(segments)
        self.mask = mask
        self.placement = placement
        self.routing: list[Routing] | None = None  # if a list, each router adds to it

    @classmethod
    def counting_from_zero(cls, x: Tensor) -> "Context":
        """For a layer that is called by itself, on x [batch, length, width]."""
        return cls(torch.arange(x.shape[1], device=x.device)[None], (), x.dtype)

    def state(self, layer: int) -> LayerState | None:
        return None if self.placement is None else self.placement.states[layer]

    def rope_table(self, rope: ops.Rope, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.rope_tables[rope] if rope in self.rope_tables else rope.table(self.positions, dtype)
