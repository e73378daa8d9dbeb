"""Launching the causal convolution, the hashes of n-grams and the gated delta rule."""

import torch
from torch import Tensor

from ...core.places import Places
from ...core.recurrence import NgramHash
from ..portable import DeltaInputs
from ..portable.delta import NORM_EPS
from .arguments import ceil_div, dense, empty, empty_heads, floats, heads, integers, round_up, with_dense_rows
from .launch import Kernels
from .layout import Fields

_TASKS_PER_THREAD = 2  # in one launch of the backward pass, where each task needs room for all its chunks' states


def uncached(x: Tensor, starts: Tensor | None, mask: Tensor | None) -> Fields:
    """`Sequences` in recurrence.h, for x [batch, ..., length, channels]."""
    return {
        "batch": x.shape[0],
        "length": x.shape[-2],
        "starts": integers(starts),
        "mask": None if mask is None else mask.contiguous(),
        "ring": None,
        "positions": None,
        "cache": {"rows": None, "count": 0},
        "slots": 0,
    }


def cached(x: Tensor, ring: Tensor, places: Places) -> Fields:
    positions, rows = places.grid
    return {
        **uncached(x, None, None),
        "ring": ring,
        "positions": integers(positions),
        "cache": {"rows": integers(rows), "count": ring.shape[0]},
        "slots": ring.shape[1],
    }


def convolve(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    dilation: int,
    sequences: Fields,
    grad: Tensor | None = None,
    weight_grad: Tensor | None = None,
) -> Tensor:
    """The output, or given its `grad`, x's gradient. x is float32, as is the result."""
    x = with_dense_rows(x)
    out = empty(*x.shape)
    kernels.launch(
        "causal_conv",
        sequences=sequences,
        x=x,
        batch_stride=x.stride(0),
        token_stride=x.stride(1),
        weight=dense(weight),
        channels=weight.shape[0],
        taps=weight.shape[1],
        dilation=dilation,
        grad=None if grad is None else floats(grad),
        out=out,
        weight_grad=weight_grad,
    )
    return out


def hash_ngrams(kernels: Kernels, ids: Tensor, hashing: NgramHash, sequences: Fields) -> Tensor:
    out = empty(*ids.shape, len(hashing.sizes), dtype=torch.int64)
    kernels.launch(
        "hash_ngrams",
        sequences=sequences,
        ids=integers(ids),
        multipliers=integers(hashing.multipliers),
        sizes=integers(hashing.sizes),
        offsets=integers(hashing.offsets),
        n=len(hashing.multipliers),
        heads=len(hashing.sizes),
        end=hashing.end,
        out=out,
    )
    return out


def delta_forward(kernels: Kernels, inputs: DeltaInputs, sequences: Fields) -> Tensor:
    out = empty_heads(*inputs.v.shape)
    is_step = sequences["ring"] is not None and sequences["length"] == 1
    kernels.launch("gated_delta_step" if is_step else "gated_delta", **_delta(inputs, sequences, out))
    return out.to(inputs.v.dtype)


def delta_backward(kernels: Kernels, grad: Tensor, inputs: DeltaInputs, sequences: Fields) -> list[Tensor]:
    batch, key_heads, length, key_dim = inputs.q.shape
    dq, dk, dv = (empty_heads(*x.shape) for x in (inputs.q, inputs.k, inputs.v))
    dg, dbeta = (empty_heads(batch, x.shape[1], length, 1) for x in (inputs.g, inputs.beta))
    delta = _delta(inputs, sequences, grad)

    tasks = batch * key_heads
    at_once = _TASKS_PER_THREAD * torch.get_num_threads()
    tile = kernels.constant("tile_columns")
    chunks = ceil_div(length, kernels.constant("delta_chunk"))
    states = empty(min(at_once, tasks), chunks, round_up(key_dim, tile), round_up(dv.shape[3], tile))
    for first in range(0, tasks, at_once):
        kernels.launch(
            "gated_delta_backward",
            delta=delta,
            first_task=first,
            tasks=min(at_once, tasks - first),
            states=states,
            q_grad=heads(dq),
            k_grad=heads(dk),
            v_grad=heads(dv),
            g_grad=heads(dg),
            beta_grad=heads(dbeta),
        )
    return [dq, dk, dv, dg[..., 0], dbeta[..., 0]]


def _delta(inputs: DeltaInputs, sequences: Fields, out: Tensor) -> Fields:
    """`Delta` in delta.h."""
    return {
        "sequences": sequences,
        "q": heads(inputs.q),
        "k": heads(inputs.k),
        "v": heads(inputs.v),
        "g": heads(inputs.g.float()[..., None]),
        "beta": heads(inputs.beta.float()[..., None]),
        "key_heads": inputs.k.shape[1],
        "heads": inputs.v.shape[1],
        "key_dim": inputs.k.shape[3],
        "value_dim": inputs.v.shape[3],
        "normalize": inputs.normalize,
        "eps": NORM_EPS,
        "out": heads(out),
    }
