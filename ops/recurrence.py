"""The checks that the gated delta rule and the causal convolution share: both carry a state from token to token."""

import torch
from torch import Tensor

from .attention import Segments
from .checks import check_devices, check_float, check_integer, check_shape
from .dtypes import wide_dtype


def checked_starts(
    x: Tensor, batch: int, length: int, mask: Tensor | None, segments: Tensor | Segments | None
) -> Tensor | None:
    """Where each token's example begins, if the rows are packed."""
    starts = None
    if segments is not None:
        starts = (segments if isinstance(segments, Segments) else Segments(segments)).starts
        check_shape("segments", starts.shape, batch, length)
    if mask is not None:
        check_shape("mask", mask.shape, batch, length)
        if mask.dtype != torch.bool:
            raise TypeError(f"mask must be a bool tensor, not {mask.dtype}")
    check_devices(x, starts, mask)
    return starts


def check_ring(
    name: str, ring: Tensor, state_shape: tuple[int, ...], x: Tensor, positions: Tensor, rows: Tensor | None
) -> None:
    """A ring [rows, slots, *state_shape] that serves x [batch, ..., length, channels]."""
    batch = x.shape[0]
    check_float(name, ring)
    check_shape(name, ring.shape, batch if rows is None else "rows", "slots", *state_shape)
    check_integer("positions", positions)
    check_shape("positions", positions.shape, batch, x.shape[-2])
    if rows is not None:
        check_integer("rows", rows)
        check_shape("rows", rows.shape, batch)
    check_devices(x, ring, positions, rows)
    if ring.dtype != wide_dtype(x.dtype):
        raise TypeError(f"{name} must be {wide_dtype(x.dtype)} for inputs of {x.dtype}, not {ring.dtype}")
    if not ring.is_contiguous() or ring.shape[1] == 0 or (batch and ring.shape[0] == 0):
        raise ValueError(f"{name} must be contiguous, with at least one row and one slot")
