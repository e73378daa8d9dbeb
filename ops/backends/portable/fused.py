"""torch's fused attention kernels for CUDA, called so that they hand over the log-sum-exp. Sinks ride on that.

flash      a whole causal sequence: it skips what is outside the window or the packed example
efficient  one tile under any mask: for padding, for a prompt in the cache, and for everything in a build without flash

Their backward passes are not deterministic. In the efficient one, a masked key whose score overflows float32 gives NaN.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from ...attention.scoring import Scoring

# torch's public attention does not return the log-sum-exp, so this file calls the operators beneath it.
# ruff: noqa: SLF001
aten = torch.ops.aten
_boundaries: Any = WeakIdKeyDictionary()  # by `starts`, which all layers share: the host waits for it once


def has_kernels(q: Tensor) -> bool:
    return (
        q.is_cuda
        and q.element_size() == 2
        and torch.version.hip is None
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
    )


def lacks_flash(q: Tensor) -> bool:
    """torch's builds for Windows have the efficient kernel alone."""
    return q.is_cuda and not torch.backends.cuda.is_flash_attention_available()


def applies(q: Tensor, v: Tensor, scoring: Scoring) -> bool:
    dim = q.shape[3]
    usual = (dim % 8 == 0 and dim <= 128) or dim == 256
    plain = scoring.softcap is None and scoring.scale > 0 and v.shape[3] == dim and v.dtype == q.dtype
    return has_kernels(q) and usual and plain and q.numel() > 0


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """A sink adds one term to each softmax's denominator, which only shrinks the output."""
    if sinks is None:
        return out, lse
    total = torch.logaddexp(lse, sinks.to(lse.dtype)[:, None])
    return (out * (lse - total).exp()[..., None]).to(out.dtype), total


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Over the last axis of [batch, heads, queries, keys]."""
    if sinks is None:
        return scores.softmax(dim=3)
    column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)
    return torch.cat((scores, column), dim=3).softmax(dim=3)[..., :-1]


def flash(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """q and k have one length."""
    batch, heads, length, dim = q.shape
    inputs = (_by_token(x, starts) for x in (q, k, v))
    out, lse, *_ = aten._flash_attention_forward(
        *inputs, *_sequences(starts, length), 0.0, True, False, **_options(scoring, length)
    )
    lse = lse if starts is None else lse.view(heads, batch, length).transpose(0, 1)
    return out.view(batch, length, heads, dim).transpose(1, 2), lse


def flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor | None, scoring: Scoring
) -> tuple[Tensor, Tensor, Tensor]:
    batch, _, length, dim = q.shape
    inputs = (_by_token(x, starts) for x in (grad, q, k, v, out))
    lse = (lse if starts is None else lse.transpose(0, 1).flatten(1)).contiguous()
    no_dropout = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)
    grads = aten._flash_attention_backward(
        *inputs, lse, *_sequences(starts, length), 0.0, True, *no_dropout, **_options(scoring, length)
    )
    dq, dk, dv = (x.view(batch, length, -1, dim).transpose(1, 2) for x in grads)
    return dq, dk, dv


def _by_token(x: Tensor, starts: Tensor | None = None) -> Tensor:
    """Contiguous and aligned [batch, length, heads, dim], or for packed examples [tokens, heads, dim]."""
    x = _aligned(x.transpose(1, 2).contiguous())
    return x if starts is None else x.flatten(0, 1)


def _aligned(x: Tensor) -> Tensor:
    """The kernels load eight channels at a time."""
    if x.stride(3) == 1 and not any(offset % 8 for offset in (x.storage_offset(), *x.stride()[:3])):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _sequences(starts: Tensor | None, length: int) -> tuple[Tensor | None, Tensor | None, int, int]:
    """Where each example begins and the longest one, for the queries and for the keys."""
    if starts is None:
        return None, None, length, length
    if starts not in _boundaries:
        begins = (starts.cpu() == torch.arange(length, device="cpu")).flatten().nonzero().flatten()
        edges = [*begins.tolist(), starts.numel()]
        longest = max(2, *(b - a for a, b in pairwise(edges)))  # at 1, the kernel lays its results out for decoding
        _boundaries[starts] = starts.new_tensor(edges, dtype=torch.int32), longest
    boundaries, longest = _boundaries[starts]
    return boundaries, boundaries, longest, longest


def _options(scoring: Scoring, length: int) -> dict[str, float]:
    if scoring.window is None or scoring.window >= length:
        return {"scale": scoring.scale}
    return {"scale": scoring.scale, "window_size_left": scoring.window - 1, "window_size_right": 0}


def efficient(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, sinks: Tensor | None, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    blind = ~visible.any(dim=3, keepdim=True)  # such rows are shown every key, and their results dropped
    stacked = _stacked(q, k)
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(
        stacked, _aligned(k), _aligned(v), _bias(visible | blind, stacked), True, scale=scoring.scale
    )
    lse = lse[..., : stacked.shape[2]].reshape(q.shape[:3]).masked_fill(blind.squeeze(3), -torch.inf)
    out, lse = with_sinks(out.reshape(q.shape), lse, sinks)
    return out.masked_fill(blind, 0), lse.masked_fill(lse == -torch.inf, 0)


def efficient_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, visible: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor, Tensor]:
    grad, stacked, out = (_stacked(x, k) for x in (grad, q, out))
    lse = pad(lse.reshape(stacked.shape[:3]), (0, -stacked.shape[2] % 32), value=torch.inf).contiguous()
    no_dropout = torch.empty((), dtype=torch.long, device="cpu")
    inputs = grad, stacked, _aligned(k), _aligned(v), _bias(visible, stacked), out, lse
    dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
        *inputs, no_dropout, no_dropout, 0.0, [True, True, True, False], scale=scoring.scale
    )
    return dq.reshape(q.shape), dk, dv


def _stacked(x: Tensor, k: Tensor) -> Tensor:
    """The query heads of each group one under another, so that no key is repeated."""
    return _by_token(x.reshape(*k.shape[:2], -1, x.shape[3])).transpose(1, 2)


def _bias(visible: Tensor, stacked: Tensor) -> Tensor:
    """0 or -inf for each stacked query and key, in rows that begin at multiples of 16."""
    *outer, queries, keys = visible.shape
    bias = stacked.new_full((*outer, stacked.shape[2] // queries, queries, keys + -keys % 16), -torch.inf)
    bias[..., :keys].masked_fill_(visible.unsqueeze(2), 0)
    return bias.flatten(2, 3)[..., :keys].expand(*stacked.shape[:3], keys)
