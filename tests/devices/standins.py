"""Lets CPU tensors take the portable back end's CUDA paths.

torch's CUDA attention operators are given CPU kernels, built on its CPU flash kernel. They assert the layouts that the
CUDA ones need, and return the shapes that torch's own meta kernels declare.
"""

from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch
from fakmodels.ops.backends.portable import fused, grouped

from fakmodels import ops

aten = torch.ops.aten
cpu_flash = aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward


def _check_aligned(*tensors):
    for x in tensors:
        assert x.stride(-1) == 1 and x.storage_offset() % 8 == 0
        assert all(stride % 8 == 0 or size == 1 for size, stride in zip(x.shape[:-1], x.stride(), strict=False))


def _causal_bias(q, edges, longest, left, right):
    """For q [batch, length, heads, dim]."""
    index = torch.arange(q.shape[1])
    visible = index <= index[:, None]
    if left is not None:
        assert right == 0
        visible &= index >= index[:, None] - left
    if edges is not None:
        assert edges.dtype == torch.int32 and longest >= edges.diff().max()
        visible &= torch.block_diag(*(torch.ones(b - a, b - a, dtype=torch.bool) for a, b in pairwise(edges.tolist())))
    return torch.zeros(visible.shape, dtype=q.dtype).masked_fill(~visible, -torch.inf)


def _flash(
    q, k, v, edges, _, longest, __, dropout, causal, debug, *, scale, window_size_left=None, window_size_right=None
):
    _check_aligned(q, k, v)
    assert causal and not dropout and q.dim() == (4 if edges is None else 3)
    four = [x if edges is None else x[None] for x in (q, k, v)]
    bias = _causal_bias(four[0], edges, longest, window_size_left, window_size_right)
    out, lse = cpu_flash(*(x.transpose(1, 2) for x in four), attn_mask=bias, scale=scale)
    lse = (lse if edges is None else lse[0]).contiguous()  # [batch, heads, length] or [heads, tokens]
    return out.transpose(1, 2).reshape(q.shape), lse, *(torch.empty(0) for _ in range(3))


def _flash_backward(
    grad, q, k, v, out, lse, edges, _, longest, *__, scale, window_size_left=None, window_size_right=None
):
    _check_aligned(grad, q, k, v, out)
    assert lse.is_contiguous() and lse.dtype == torch.float32
    *four, lse = [x if edges is None else x[None] for x in (grad, q, k, v, out, lse)]
    bias = _causal_bias(four[0], edges, longest, window_size_left, window_size_right)
    grads = cpu_flash_backward(*(x.transpose(1, 2) for x in four), lse, 0.0, False, attn_mask=bias, scale=scale)
    return tuple(d.transpose(1, 2).reshape(x.shape) for d, x in zip(grads, (q, k, v), strict=True))


def _efficient(q, k, v, bias, with_lse, *, scale):
    _check_aligned(q, k, v, bias)
    assert with_lse and q.shape[1] == k.shape[1] and bias.shape == (*q.shape[:3], k.shape[2]) and bias.dtype == q.dtype
    assert bias.isfinite().any(dim=3).all()
    out, lse = cpu_flash(q, k, v, attn_mask=bias, scale=scale)
    return out, torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=torch.inf), torch.empty(()), torch.empty(())


def _efficient_backward(grad, q, k, v, bias, out, lse, *_, scale):
    _check_aligned(grad, q, k, v, bias)
    assert out.transpose(1, 2).is_contiguous() and lse.is_contiguous() and lse.shape[2] % 32 == 0
    lse = lse[..., : q.shape[2]]
    return *cpu_flash_backward(grad, q, k, v, out, lse, 0.0, False, attn_mask=bias, scale=scale), torch.empty(0)


KERNELS = {
    "_flash_attention_forward": _flash,
    "_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}


@contextmanager
def cuda_paths():
    """Yields a count of the calls to each attention operator."""
    calls = Counter()

    def counted(name):
        def kernel(*arguments, **options):
            calls[name] += 1
            return KERNELS[name](*arguments, **options)

        return kernel

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(fused, "has_kernels", lambda q: True),
        mock.patch.object(grouped, "reads_offsets", lambda x: False),
        ops.use_backend("portable"),
    ):
        for name in KERNELS:
            library.impl(name, counted(name), "CPU")
        yield calls
