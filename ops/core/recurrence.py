"""The ring of states that the gated delta rule and the causal convolution carry from call to call."""

from torch import Tensor

from .checks import check_devices, check_float, check_integer, check_shape
from .dtypes import wide_dtype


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
