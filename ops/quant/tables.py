"""The tables in which codes are looked up: NF4's values, and the codebooks and signs of GGUF's IQ1 to IQ3 types."""

import functools

import numpy as np
import torch
from torch import Tensor

# The quantiles of a normal distribution that bitsandbytes chose, as float32.
NF4 = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
CODEBOOKS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")


def look_up(name: str, indices: Tensor) -> Tensor:
    """[..., entry]: the rows of a table."""
    is_real = type(indices) is Tensor  # a stand-in that is being traced must not be kept
    rows = table(name, indices.device) if is_real else torch.from_numpy(_rows(name)).to(indices.device)
    return rows.index_select(0, indices.int().flatten()).view(*indices.shape, rows.shape[1])


@functools.cache
def table(name: str, device: torch.device) -> Tensor:
    """It is copied to a device once, since a copy from the host could not be captured in a graph."""
    return torch.from_numpy(_rows(name)).to(device)


def _rows(name: str) -> np.ndarray:
    byte = np.arange(256)
    if name == "nf4":  # what a byte's low nibble and its high one stand for
        return np.array(NF4, np.float32)[np.stack([byte % 16, byte // 16], axis=1)]
    if name in CODEBOOKS:
        return _codebook(name)
    signs = (1 - 2 * (byte[:, None] >> np.arange(8) & 1)).astype(np.int8)
    if name == "seven_signs":  # the eighth makes the number of minus signs even
        signs[:, 7] = signs[:, :7].prod(axis=1)
    return signs


def _codebook(name: str) -> np.ndarray:
    """int8 [entries, 4 or 8]. IQ1 moves an entry up or down by an eighth, so it has both forms here, in eighths."""
    from gguf import quants

    kind = getattr(quants, name.upper())
    kind.init_grid()
    entries = kind.grid.reshape(kind.grid_shape).astype(np.int8)
    return np.concatenate([8 * entries + 1, 8 * entries - 1]) if name.startswith("iq1") else entries
