"""The ring of states that the gated delta rule and the causal convolution carry from call to call."""

from torch import Tensor

from .checks import check_devices, check_float, check_shape
from .dtypes import wide_dtype
from .places import Places


def check_ring(name: str, ring: Tensor, state_shape: tuple[int, ...], x: Tensor, places: Places) -> None:
    """A ring [rows, slots, *state_shape] that serves x [batch, ..., length, channels], which is one block."""
    check_float(name, ring)
    check_shape(name, ring.shape, "rows", "slots", *state_shape)
    check_shape("positions", places.grid[0].shape, x.shape[0], x.shape[-2])
    check_devices(x, ring, places.positions, places.rows)
    if ring.dtype != wide_dtype(x.dtype):
        raise TypeError(f"{name} must be {wide_dtype(x.dtype)} for inputs of {x.dtype}, not {ring.dtype}")
    if not ring.is_contiguous() or ring.shape[1] == 0 or (len(x) and ring.shape[0] == 0):
        raise ValueError(f"{name} must be contiguous, with at least one row and one slot")
