"""What the delta rule, the causal convolution and n-grams share as they go through a cache: a ring of states."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .checks import check_devices, check_float, check_shape
from .dtypes import wide_dtype
from .places import Places


class MixerWeights(NamedTuple):
    """Those of a gated delta layer, apart from its projections."""

    taps: Tensor  # [channels, taps], of `causal_conv`
    log_rate: Tensor  # [heads], of `log_decay`
    bias: Tensor
    gain: Tensor  # [value_dim], of `rms_norm`
    eps: float
    offset: float
    round_first: bool
    gate: Literal["silu", "sigmoid"] = "silu"  # of the output


class NgramHash(NamedTuple):
    """What `hash_ngrams` hashes with, for n-grams of up to n tokens."""

    multipliers: Tensor  # [n], the present token's first
    sizes: Tensor  # [heads], of each head's part of the table
    offsets: Tensor  # [heads], where that begins
    end: int  # the id that ends a text


class ThroughCache(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError("gradients do not flow through a cache: train without cache=")


def by_block(run: Callable[..., Tensor], places: Places, *inputs: Tensor) -> Tensor:
    """`run(places, *inputs)` for each block, as [entries, length, ...]. The inputs and the result are [tokens, ...]."""
    outputs = []
    for tokens, block in places.blocks:
        parts = (each[tokens].unflatten(0, block.shapes[0]) for each in inputs)
        outputs.append(run(block, *parts).flatten(0, 1))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def by_head(
    qkv: Tensor, g: Tensor, beta: Tensor, key_dim: int, value_dim: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """From [batch, length, ...] to views of q, k, v, g and beta, each [batch, heads, length, ...]."""
    heads = g.shape[2]
    keys = (qkv.shape[2] - heads * value_dim) // 2
    q, k, v = qkv.split([keys, keys, heads * value_dim], dim=2)
    q = q.unflatten(2, (keys // key_dim, key_dim)).transpose(1, 2)
    k = k.unflatten(2, (keys // key_dim, key_dim)).transpose(1, 2)
    v = v.unflatten(2, (heads, value_dim)).transpose(1, 2)
    return q, k, v, g.transpose(1, 2), beta.transpose(1, 2)


def check_block(x: Tensor, places: Places) -> None:
    """x [batch, ..., length, channels] must be the one block of `places`."""
    check_shape("positions", places.grid[0].shape, x.shape[0], x.shape[-2])


def check_ring(name: str, ring: Tensor, state_shape: tuple[int | str, ...], x: Tensor, places: Places) -> None:
    """A ring [rows, slots, *state_shape] that serves x."""
    check_float(name, ring)
    check_shape(name, ring.shape, "rows", "slots", *state_shape)
    check_devices(x, ring, places.positions, places.rows)
    if ring.dtype != wide_dtype(x.dtype):
        raise TypeError(f"{name} must be {wide_dtype(x.dtype)} for inputs of {x.dtype}, not {ring.dtype}")
    if not ring.is_contiguous() or ring.shape[1] == 0 or (len(x) and ring.shape[0] == 0):
        raise ValueError(f"{name} must be contiguous, with at least one row and one slot")
