"""The settings and the random numbers of `ops.sample`."""

import numpy as np

BLOCK = 128  # tokens of the vocabulary that race as one
DRAW = np.dtype(
    [
        ("key", "<u8"),  # from `draw_keys`
        ("temperature", "<f4"),  # 0 takes the likeliest token, and the first of equals
        ("top_p", "<f4"),  # above 0; 1 is off
        ("min_p", "<f4"),
        ("top_k", "<i4"),  # 0 is off
    ]
)


def draw_keys(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """For the draw at each position of a text with that seed. All three are uint64."""
    return _mix64(_mix64(seeds) + (positions + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15))


def noise(keys: np.ndarray, count: int) -> np.ndarray:
    """Exponential noise [keys, count]. Numbers 0 to BLOCK - 1 are for the tokens of a block, and the rest for blocks.

    The C and Triton kernels make the same numbers.
    """
    low = keys.astype(np.uint32)[:, None]
    high = (keys >> np.uint64(32)).astype(np.uint32)[:, None]
    bits = _mix32(_mix32(np.arange(count, dtype=np.uint32) + low) ^ high)
    uniform = ((bits >> 9).astype(np.float32) + np.float32(0.5)) * np.float32(2**-23)  # never 0 or 1
    return -np.log(uniform)


def _mix64(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _mix32(x: np.ndarray) -> np.ndarray:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
