"""Rows that hold several packed examples, or padding."""

import torch
from torch import Tensor

from .checks import check_devices, check_integer, check_shape


class Segments:
    """Packed examples [batch, keys], read once for all the layers that share them."""

    def __init__(self, segments: Tensor) -> None:
        check_integer("segments", segments)
        check_shape("segments", segments.shape, "batch", "keys")
        positions = torch.arange(segments.shape[1], device=segments.device)
        begins = segments != segments.roll(1, dims=1)
        self.starts = (positions * begins).cummax(dim=1).values  # for each position, where its example begins


def checked_starts(
    x: Tensor, batch: int, length: int, mask: Tensor | None, segments: Tensor | Segments | None
) -> Tensor | None:
    """Check both against [batch, length] and x's device. Gives where each token's example begins, if any are packed."""
    starts = None
    if segments is not None:
        starts = (segments if isinstance(segments, Segments) else Segments(segments)).starts
        check_shape("segments", starts.shape, batch, length)
    if mask is not None:
        check_shape("mask", mask.shape, batch, length)
        if mask.dtype != torch.bool:
            raise TypeError(f"mask must be a bool tensor, not {mask.dtype}: pass mask != 0")
    check_devices(x, starts, mask)
    return starts
