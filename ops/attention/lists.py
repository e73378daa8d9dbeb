"""A list of keys, as the primitives of sparse attention take it: int32 positions in rising order, and then -1."""

from torch import Tensor

NO_KEY = 2**31 - 1  # stands for -1 while a list is sorted


def in_rising_order(keys: Tensor) -> Tensor:
    """Along the last axis, where NO_KEY marks an empty place."""
    keys = keys.int().sort(dim=-1).values
    return keys.masked_fill(keys == NO_KEY, -1)
