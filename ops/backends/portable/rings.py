"""Rings of states [rows, slots, ...], where the state after position p is in slot p % slots.

Nothing here makes the host wait for a device, so a step can be captured.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def advance(
    ring: Tensor, positions: Tensor, rows: Tensor | None, run: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """`run` takes the entries' states before their tokens, and gives the output and their states after."""
    batch, length = positions.shape
    if not batch or not length:
        return run(ring.new_zeros(batch, *ring.shape[2:]))[0]
    entries = torch.arange(batch, device=ring.device)
    ring_rows = entries if rows is None else rows
    last = positions.amax(dim=1)
    before = last - (positions >= 0).sum(dim=1)
    is_fresh = (before < 0).view(batch, *[1] * (ring.dim() - 2))

    # An entry of padding alone repeats the first real one's write, or else writes back what is there.
    is_real = last >= 0
    writers = torch.where(is_real, entries, is_real.int().argmax())
    written = ring_rows[writers], last[writers] % ring.shape[1]

    # Entries that share a row depend on one another. After n rounds, the first n of each row are right.
    for _ in range(_rounds(ring, positions, rows)):
        out, after = run(ring[ring_rows, before % ring.shape[1]].masked_fill_(is_fresh, 0))
        ring[written] = torch.where(is_real.any(), after[writers], ring[written])
    return out


def _rounds(ring: Tensor, positions: Tensor, rows: Tensor | None) -> int:
    """The most entries that may share a row."""
    batch, length = positions.shape
    if rows is None or length > 1:
        return 1
    if rows.is_cpu:  # only a CPU can count them without a wait
        return int(rows[positions[:, 0] >= 0].bincount(minlength=1).max().clamp(min=1))
    return max(1, min(batch, ring.shape[1] - 1))
