"""What every op makes sure of before a kernel sees its arguments."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int32, torch.int64)
MAX_ELEMENTS = 2**60  # at eight bytes each, the most that a signed 64-bit offset can reach


def check_float(name: str, tensor: object) -> Tensor:
    return _check_dtype(name, tensor, FLOATS, "a floating-point tensor")


def check_integer(name: str, tensor: Tensor) -> None:
    _check_dtype(name, tensor, INTEGERS, "an int32 or int64 tensor")


def _check_dtype(name: str, tensor: object, allowed: tuple[torch.dtype, ...], wanted: str) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dtype not in allowed:
        raise TypeError(f"{name} must be {wanted}, not {getattr(tensor, 'dtype', type(tensor).__name__)}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {tensor.layout}")
    if hasattr(tensor, "to_local"):  # it has no memory of its own for a kernel to read
        raise TypeError(f"{name} is a sharded DTensor: call the module that FSDP wraps, so that it is gathered first")
    check_size(name, *tensor.shape)
    return tensor


def check_same_dtype(**tensors: Tensor) -> None:
    if len({tensor.dtype for tensor in tensors.values()}) > 1:
        raise TypeError("dtypes differ: " + ", ".join(f"{name} is {t.dtype}" for name, t in tensors.items()))


def check_shape(name: str, shape: Sequence[int], *sizes: int | str) -> None:
    """A number is the size an axis must have; a word names an axis of any size."""
    if len(shape) != len(sizes) or any(
        not isinstance(wanted, str) and size != wanted for size, wanted in zip(shape, sizes, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, sizes))}], not {list(shape)}")


def check_eps(eps: float | None) -> None:
    if eps is None or not eps >= 0:  # None is nn.RMSNorm's default
        raise ValueError(f"eps must be a number from 0 up, such as 1e-6, not {eps}")


def check_devices(first: Tensor, *others: Tensor | None) -> None:
    for other in others:
        if other is not None and other.device != first.device:
            raise ValueError(f"tensors must be on one device, not on {first.device} and {other.device}")


def check_size(name: str, *sizes: int) -> None:
    if math.prod(sizes) >= MAX_ELEMENTS:
        raise ValueError(f"{name} is too large: {' x '.join(map(str, sizes))} overflows 64-bit offsets")


def check_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")


def as_rows(name: str, x: Tensor) -> Tensor:
    """[..., width] as [rows, width]."""
    check_float(name, x)
    if x.dim() == 0:
        raise ValueError(f"{name} must have at least one axis")
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
