"""Many LoRA pairs for one matrix, of which each token takes one or none. None of this has a gradient.

The pairs lie side by side along the rank, so they need not have the same. A token names its pair by a slot, and slot s
owns the ranks from starts[s] up to starts[s + 1]. A slot may own none, as that of the base does.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor, float]  # A [rank, in], B [out, rank] and the scale, or stacks of those for experts


class Bank(NamedTuple):
    a: Tensor  # [ranks, in], with one more axis in front for experts
    b: Tensor  # [ranks, out], likewise: each B is transposed, so that one pair's part lies together
    scales: Tensor  # [ranks], float32
    starts: Tensor  # [slots + 1]
    widest: int  # the most ranks that a slot owns

    @classmethod
    def of(cls, pairs: Sequence[Pair | None], device: torch.device, dtype: torch.dtype = torch.float32) -> "Bank":
        """A copy of each slot's pair. At least one must have any."""
        given = [pair for pair in pairs if pair is not None]
        ranks = [0 if pair is None else pair[0].shape[-2] for pair in pairs]
        return cls(
            torch.cat([a.detach().to(device, dtype) for a, _, _ in given], dim=-2).contiguous(),
            torch.cat([b.detach().to(device, dtype).mT for _, b, _ in given], dim=-2).contiguous(),
            torch.cat([torch.full([a.shape[-2]], scale, dtype=torch.float32) for a, _, scale in given]).to(device),
            torch.tensor([0, *accumulate(ranks)], device=device),
            max(ranks),
        )


class Banked(NamedTuple):
    """What a `Weight` takes."""

    bank: Bank
    slots: Callable[[int], Tensor]  # of an op's tokens, from their number: a pass may drop some before its last ops


class Takers(NamedTuple):
    """Which pair each row of an input takes."""

    slots: Tensor  # [tokens], int64
    tokens: Tensor | None = None  # [rows]: the token of each, if they are sorted by expert
    offsets: Tensor | None = None  # and where each expert's rows start
