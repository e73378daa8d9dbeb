"""The checks and settings that dense, sparse and cached attention share."""

import math
from typing import NamedTuple

from torch import Tensor

from ..core.checks import check_devices, check_float, check_positive, check_same_dtype, check_shape, check_size
from ..core.precision import Rounding


class Scoring(NamedTuple):
    """A score is softcap * tanh(scale * q·k / softcap). Query i sees the keys j with i - window < j <= i."""

    scale: float
    softcap: float | None
    window: int | None


class AttentionInputs(NamedTuple):
    """What both passes of `ops.attention` give a back end. The output and the gradients have the dtype of q."""

    q: Tensor
    k: Tensor  # under "fast" rounding, k and v may be bfloat16 beside a float32 q, whose values were rounded likewise
    v: Tensor
    sinks: Tensor | None
    starts: Tensor | None  # [batch, length]: the first key of each query's example
    mask: Tensor | None  # [batch, keys]: False for padding
    scoring: Scoring
    rounding: Rounding = "none"


def checked_scoring(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    scale: float | None,
    softcap: float | None,
    window: int | None,
) -> Scoring:
    """For q, k and v that are known to be floating-point tensors."""
    check_shape("q", q.shape, "batch", "heads", "length", "dim")
    batch, heads, length, dim = q.shape
    check_shape("k", k.shape, batch, "kv_heads", "keys", dim)
    check_shape("v", v.shape, *k.shape[:3], "dim")
    check_same_dtype(q=q, k=k, v=v)
    check_size("the output", batch, heads, length, v.shape[3])
    if 0 in (heads, k.shape[1], dim, v.shape[3]):
        raise ValueError("attention needs at least one head and one channel")
    if heads % k.shape[1]:
        raise ValueError(f"{heads} query heads cannot share {k.shape[1]} key/value heads evenly")
    if length > k.shape[2]:
        raise ValueError(f"{length} queries cannot line up with the last of {k.shape[2]} keys")
    if sinks is not None:
        check_float("sinks", sinks)
        check_shape("sinks", sinks.shape, heads)
    check_devices(q, k, v, sinks)
    check_positive("softcap", softcap)
    if window is not None and not (isinstance(window, int) and 0 < window < 2**63):
        raise ValueError(f"window must be a positive whole number, not {window}")
    if scale is not None and not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, not {scale}")
    return Scoring(dim**-0.5 if scale is None else float(scale), softcap, window)
