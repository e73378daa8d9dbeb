"""What the layers of one forward pass share."""

from collections.abc import Iterable
from copy import copy
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..cache import Batch
from .hooks import PlainClasses
from .routing import Routing
from .shared_prefixes import SharedPrefixes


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
        batch: Batch | None = None,
        shared: SharedPrefixes | None = None,
    ) -> None:
        self.positions = positions  # [batch or 1, length]
        self.rope_tables = {rope: rope.table(positions, dtype) for rope in ropes}  # found once for all layers
        self.segments = None if segments is None else ops.Segments(segments)  # which packed example a token is in
        self.mask = mask  # [batch, length], False for padding
        self.batch = batch  # None in a pass without a cache
        self.shared = shared  # if set, `positions` are those of the distinct tokens, and `segments` of the whole row
        self.routing: list[Routing] | None = None  # if a list, each router adds to it
        self.lent_keys: dict[int | None, Any] = {}  # what layers leave for later ones with the same window
        self.chosen_keys: dict[int, Tensor | None] = {}  # by the number of a layer whose choices later ones reuse
        self.plain_classes: PlainClasses = {}

    @classmethod
    def counting_from_zero(cls, x: Tensor) -> "Context":
        """For a layer that is called by itself, on x [batch, length, width]."""
        return cls(torch.arange(x.shape[1], device=x.device)[None], (), x.dtype)

    def of_kept(self) -> "Context":
        """The same pass through a cache, for layers that run on only the positions whose logits are wanted."""
        assert self.batch is not None
        keep = self.batch.keep
        kept = copy(self)
        kept.positions = keep(self.positions)
        kept.batch = self.batch.of_kept()
        kept.rope_tables = {rope: (keep(cos), keep(sin)) for rope, (cos, sin) in self.rope_tables.items()}
        return kept

    def state(self, layer: int) -> Any:
        """That layer's part of the cache, if the pass has one."""
        return None if self.batch is None else self.batch.states[layer]

    def rope_table(self, rope: ops.Rope, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.rope_tables[rope] if rope in self.rope_tables else rope.table(self.positions, dtype)

    def rotated(self, heads: Tensor, rope: ops.Rope | None) -> Tensor:
        """[batch, heads, length, dim], with its first `rope.dim` channels turned."""
        return heads if rope is None else ops.rope(heads, *self.rope_table(rope, heads.dtype), partial=True)

    def is_long(self, short_context: float) -> Tensor:
        """[batch, length]: 1.0 for the tokens of a text that is longer than this, and 0.0 for the others."""
        if self.batch is not None and self.batch.is_long is not None:
            return self.batch.is_long.view(self.batch.shape)
        real = torch.ones_like(self.positions, dtype=torch.bool) if self.mask is None else self.mask
        texts = ((self.positions == 0) & real).cumsum(dim=1)
        is_past = ((self.positions >= short_context) & real).float()
        counts = is_past.new_zeros(len(texts), texts.shape[1] + 1).scatter_add(1, texts, is_past)
        return counts.gather(1, texts).clamp(max=1)
