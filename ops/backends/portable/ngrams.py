"""The hashes of n-grams in torch. A token meets those before it as the taps of a convolution do."""

import torch
from torch import Tensor

from ...core.recurrence import NgramHash
from .conv import Taps


def hashed(
    ids: Tensor, hashing: NgramHash, starts: Tensor | None, mask: Tensor | None, window: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The rows, and the window [batch, n - 1] after the last real token."""
    multipliers, sizes, offsets, end = hashing
    count = len(multipliers)
    before = None if window is None else window[..., None]
    taps = Taps((ids.long() - end)[..., None], count, 1, starts, mask, before)  # where a tap meets 0, it meets an end
    hashes = [(taps.met_by(count - 1) + end) * multipliers[0]]
    has_ended = torch.zeros_like(hashes[0], dtype=torch.bool)
    for back in range(1, count):
        met = taps.met_by(count - 1 - back).masked_fill(has_ended, 0)
        has_ended = met == 0
        hashes.append(hashes[-1] ^ (met + end) * multipliers[back])
    by_head = torch.cat(hashes[1:], dim=2).repeat_interleave(len(sizes) // (count - 1), dim=2)
    return taps.restored(by_head % sizes + offsets), taps.window_after()[..., 0]
