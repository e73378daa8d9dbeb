"""Rows that hold several packed examples, or padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .checks import check_devices, check_integer, check_shape
from .dtypes import wide_dtype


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


def quarantined(
    tensors: Sequence[Tensor], length: int, starts: Tensor | None, mask: Tensor | None
) -> tuple[Sequence[Tensor], Tensor | None]:
    """Keeps a NaN or an infinity inside its example. A kernel hides other tokens by weights of 0, but 0 * NaN is NaN.

    Takes tensors [batch, heads, tokens, ...], and gives them with zeros for each token that is not finite. The second
    result says which of the last `length` tokens must get NaN, as [batch, 1, length, 1]: the rest of its example.
    """
    if starts is None and mask is None:
        return tensors, None
    sums = [x.sum(dim=(1, *range(3, x.dim())), dtype=wide_dtype(x.dtype)) for x in tensors]
    is_bad = ~sum(sums[1:], sums[0]).isfinite()  # [batch, tokens]
    if is_bad.is_cpu and not torch.compiler.is_compiling() and not is_bad.any():  # elsewhere the host would wait
        return tensors, None
    cleaned = [x.masked_fill(is_bad.view(len(x), 1, x.shape[2], *[1] * (x.dim() - 3)), 0) for x in tensors]
    places = torch.arange(is_bad.shape[1], device=is_bad.device)
    latest = places.where(is_bad if mask is None else is_bad & mask, -1).cummax(dim=1).values
    is_spoilt = latest[:, latest.shape[1] - length :] >= (0 if starts is None else starts)
    return cleaned, is_spoilt[:, None, :, None]
