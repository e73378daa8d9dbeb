"""What a layer does to its heads between their projection and the cache, so that a back end can do it all at once."""

from typing import NamedTuple

from torch import Tensor

from ..core.fusion import Norm


class Turn(NamedTuple):
    """A `Rope.table`: [batch or 1, length, pairs]. Channels beyond those pairs stay as they are."""

    cos: Tensor
    sin: Tensor


class Preparation(NamedTuple):
    """Each head is normed, and then turned."""

    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    q_turn: Turn | None = None
    k_turn: Turn | None = None


def by_token(heads: Tensor) -> Tensor:
    """[batch, heads, length, dim] as [tokens, heads, dim]."""
    return heads.transpose(1, 2).flatten(0, 1)
