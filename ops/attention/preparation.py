"""What a layer does to its heads between their projection and the cache, so that a back end can do it all at once."""

from typing import NamedTuple

from torch import Tensor


class HeadNorm(NamedTuple):
    """The arguments of `ops.rms_norm`."""

    weight: Tensor | None
    eps: float
    offset: float = 0.0
    round_first: bool = False


class Turn(NamedTuple):
    """A `Rope.table`: [batch or 1, length, pairs]. Channels beyond those pairs stay as they are."""

    cos: Tensor
    sin: Tensor


class Preparation(NamedTuple):
    """Each head is normed, and then turned."""

    q_norm: HeadNorm | None = None
    k_norm: HeadNorm | None = None
    v_norm: HeadNorm | None = None
    q_turn: Turn | None = None
    k_turn: Turn | None = None


def by_token(heads: Tensor) -> Tensor:
    """[batch, heads, length, dim] as [tokens, heads, dim]."""
    return heads.transpose(1, 2).flatten(0, 1)
