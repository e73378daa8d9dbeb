"""Rings of states [rows, slots, ...], where the state after position p is in slot p % slots.

Nothing here makes the host wait for a device, so a step can be captured.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.places import Places

Run = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


def advance(ring: Tensor, places: Places, run: Run) -> Tensor:
    """`run` takes the entries' states before their tokens, and a mask of the real tokens if there may be padding.

    It gives the output and their states after.
    """
    positions, _ = places.grid
    if not positions.numel():
        return run(ring.new_zeros(len(positions), *ring.shape[2:]), positions >= 0)[0]
    move = places.once(("move", ring.shape[1]), lambda: _Move.of(places, ring.shape[1]))

    # Entries that share a row depend on one another. After n rounds, the first n of each row are right.
    for _ in range(move.rounds):
        before = ring[move.read]
        if move.is_fresh is not None:
            before.masked_fill_(move.is_fresh.view(-1, *[1] * (ring.dim() - 2)), 0)
        out, after = run(before, move.mask)
        if move.writers is not None and move.any_real is not None:
            after = torch.where(move.any_real, after[move.writers], ring[move.written])
        ring[move.written] = after
    return out


class _Move(NamedTuple):
    """The row and slot that each entry reads, and those that it writes."""

    read: tuple[Tensor, Tensor]
    written: tuple[Tensor, Tensor]
    rounds: int
    is_fresh: Tensor | None  # [batch]: the entry starts from zeros. None if the host knows that none does.
    # Where there may be padding:
    mask: Tensor | None = None
    writers: Tensor | None = None
    any_real: Tensor | None = None

    @classmethod
    def of(cls, places: Places, slots: int) -> "_Move":
        positions, rows = places.grid
        rounds = _rounds(places, slots)
        if places.host is not None and not places.may_pad:
            before = positions[:, 0] - 1
            is_fresh = None if places.host[0].all() else before < 0
            return cls((rows, before % slots), (rows, positions[:, -1] % slots), rounds, is_fresh)

        # An entry of padding alone repeats the first real one's write, or else writes back what is there.
        mask = positions >= 0
        last = positions.amax(dim=1)
        before = last - mask.sum(dim=1)
        is_real = last >= 0
        writers = torch.where(is_real, torch.arange(len(rows), device=rows.device), is_real.int().argmax())
        written = rows[writers], last[writers] % slots
        return cls((rows, before % slots), written, rounds, before < 0, mask, writers, is_real.any())


def _rounds(places: Places, slots: int) -> int:
    """The most entries that may share a row."""
    ((batch, length),) = places.shapes
    if length > 1:
        return 1
    if places.host is None:
        return max(1, min(batch, slots - 1))
    positions, rows = places.host
    return max(1, int(np.bincount(rows[positions >= 0], minlength=1).max()))
