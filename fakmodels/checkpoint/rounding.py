"""Stochastic rounding, for trained values that are stored in 16 bits.

Fine-tuning moves most weights by less than half the gap between two bfloat16 numbers. Rounding to the nearest would
put each back where it began, and lose most of what was learnt. Here a value goes to either neighbour, with a chance
that grows with its closeness, so the update survives on average. A value that the dtype holds exactly never moves.
"""

import math
import zlib

import torch
from torch import Tensor

_CHUNK = 2**18  # values at a time, which stay in the cache


def round_unbiased(exact: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """The tensor's `name` seeds the draws. They are made on the CPU, so the same values always give the same file."""
    if dtype.itemsize > 2 or exact.dtype == dtype:
        return exact.to(dtype)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    result = torch.empty(exact.shape, dtype=dtype, device="cpu")
    for source, target in zip(exact.reshape(-1).split(_CHUNK), result.view(-1).split(_CHUNK), strict=True):
        values = source.detach().cpu().float()
        nearest = values.to(dtype)
        error = values - nearest
        other = nearest.nextafter(torch.full_like(nearest, math.inf).copysign(error).to(dtype))
        draws = torch.rand(len(values), generator=generator, device="cpu")
        torch.where(draws < error / (other.float() - nearest), other, nearest, out=target)
    return result
