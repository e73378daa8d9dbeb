"""Launching the attention kernels."""

import functools

import torch
from torch import Tensor

from ...attention.scoring import Scoring
from .arguments import dense, empty, empty_heads, floats, heads, integers, round_up
from .launch import Kernels
from .layout import Fields


def shared_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    scoring: Scoring,
    *,
    pairs: bool = False,
    sinks: Tensor | None = None,
    starts: Tensor | None = None,
    mask: Tensor | None = None,
) -> Fields:
    """`Attention` in attention.h."""
    batch, query_heads, length, dim = q.shape
    _, kv_heads, keys, value_dim = v.shape
    return {
        "q": heads(q.float()),
        "k": heads(k),
        "v": heads(v),
        "out": heads(out.float()),
        "batch": batch,
        "heads": query_heads,
        "kv_heads": kv_heads,
        "length": length,
        "dim": dim,
        "value_dim": value_dim,
        "keys": keys,
        "scale": scoring.scale,
        "softcap": scoring.softcap or 0,
        "window": scoring.window or 0,
        "pairs": pairs,
        "sinks": dense(sinks),
        "positions": None,
        "pages": {"cache": {"rows": None, "count": batch}, "table": None, "width": 0, "size": keys},
        "starts": integers(starts),
        "mask": None if mask is None else mask.contiguous(),
        "listed": None,
    }


def backward(kernels: Kernels, shared: Fields, grad: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv. Each query head has a dk and dv of its own, so that heads can run side by side."""
    batch, kv_heads, keys = shared["batch"], shared["kv_heads"], shared["keys"]
    group = shared["heads"] // kv_heads
    dq = empty_heads(batch, shared["heads"], shared["length"], shared["dim"])
    tile = kernels.constant("tile_columns")
    dk = empty(batch, kv_heads, group, keys, round_up(shared["dim"], tile))
    dv = empty(batch, kv_heads, group, keys, round_up(shared["value_dim"], tile))
    kernels.launch(
        "attention_backward", attention=shared, lse=floats(lse), grad=heads(grad.float()), dq=heads(dq), dk=dk, dv=dv
    )
    return dq, _sum_group(dk[..., : shared["dim"]]), _sum_group(dv[..., : shared["value_dim"]])


def _sum_group(grads: Tensor) -> Tensor:
    """[batch, kv_heads, group, keys, dim] over the group, in a fixed order."""
    return functools.reduce(torch.add, grads.unbind(2))
