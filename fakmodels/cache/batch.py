"""What the layers are told of one pass through a cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from .. import ops


@dataclass(frozen=True)
class Batch:
    """Made once a pass. A model takes it as `cache=`, and then keeps no count itself."""

    states: Sequence[Any]  # each layer's part of the cache
    places: ops.Places
    shape: tuple[int, int]  # the batch and the length in which the layers see those tokens
    kept: np.ndarray | None = None  # the columns whose logits are wanted, if not all
    is_long: Tensor | None = None  # [tokens], 1.0 or 0.0: whether the text gets LongRoPE's long factors
    is_recorded: bool = False  # the pass is being captured, so Python may not look at its values

    @property
    def positions(self) -> Tensor:
        """[batch, length], with -1 for padding."""
        return self.places.positions.view(self.shape)

    def keep(self, x: Tensor) -> Tensor:
        """The kept columns of x [batch, length, ...], unless it has only those already."""
        kept = self.kept
        if kept is None or x.shape[1] == len(kept):
            return x
        if len(kept) == 0 or kept[-1] - kept[0] == len(kept) - 1:
            return x.narrow(1, int(kept[0]) if len(kept) else 0, len(kept))
        return x.index_select(1, self.places.once("kept", lambda: ops.upload(kept, x.device)))

    def of_kept(self) -> "Batch":
        """The same pass, for layers that store nothing and run on the kept columns alone."""
        if self.kept is None:
            return self
        positions, rows = (self.keep(x.view(self.shape)).flatten() for x in (self.places.positions, self.places.rows))
        host = self.places.host
        if host is not None:
            host = host.reshape(2, *self.shape)[..., self.kept].reshape(2, -1)
        places = ops.Places(positions, rows, [(len(rows), 1)], host)
        is_long = None if self.is_long is None else self.keep(self.is_long.view(self.shape)).flatten()
        return replace(self, places=places, shape=(self.shape[0], len(self.kept)), kept=None, is_long=is_long)
