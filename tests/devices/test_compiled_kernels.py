"""The kernels that have no test file of their own compile for each card, within its shared memory."""

import pytest
import torch
from fakmodels.ops.attention.scoring import AttentionInputs, Scoring
from fakmodels.ops.core.activation import ACTIVATIONS, Gating

from tests.devices.ahead_of_time import compiled, empty

pytest.importorskip("triton")

HEADS = [(64, 8, 64), (32, 8, 128), (8, 4, 256)]  # gpt-oss-20b, Qwen3-8B, Gemma 2 2B


def call_rotate(backend, dtype):
    for heads, _, dim in HEADS:
        q = empty(2, 1024, heads, dim, dtype=dtype).transpose(1, 2)
        backend.rotate(q, *empty(2, 1, 1024, dim // 2, dtype=torch.float32))


def call_products(backend, dtype):
    offsets, bias = empty(33, dtype=torch.long), empty(32, 2880)
    stack = empty(32, 2880, 2880)
    for count in (4, 256, 16384):
        backend.matmul(empty(count, 2880, dtype=dtype), stack, offsets, bias=bias)
    backend.matmul(empty(16384, 2880, dtype=dtype), stack.mT, offsets)
    x, low = empty(4096, 2880, dtype=dtype), empty(4096, 16, dtype=dtype)
    backend.matmul(x, empty(32, 16, 2880, dtype=torch.float32), offsets)  # a LoRA pair
    backend.matmul(low, empty(32, 2880, 16, dtype=torch.float32), offsets, scale=2.0, into=x)
    backend.matmul(x, empty(2880, 2880, dtype=torch.float32))  # under autocast
    backend.outer(x, low, offsets)


def call_rows(backend, dtype):
    x, ids = empty(4096, 4096, dtype=dtype), empty(4096, dtype=torch.long)
    for activation in ACTIVATIONS:
        backend.gate(x, x, Gating(activation))
        backend.gate_backward(x, x, x, Gating(activation))
    for width in (128, 4096):
        backend.rms_norm(x[:, :width], empty(width), 1e-6, 0.0, width > 128)
        backend.rms_norm_backward(x[:, :width], x[:, :width], empty(width), 1e-6, 1.0)
    for softcap in (None, 30.0):
        backend.cross_entropy(empty(4096, 151936, dtype=dtype), ids, softcap)
    backend.scatter_rows(x, ids, 151936, dtype)
    backend.combine(x, ids.view(-1, 4), empty(1024, 4))


def call_with_sizes_of_one(backend):
    """Triton turns an argument of 1 into a constant, so these are kernels of their own."""
    x, ids, scoring = empty(1, 1, dtype=torch.float16), empty(1, 1, dtype=torch.int32), Scoring(1.0, None, 1)
    q, offsets = x[None, None], empty(2, dtype=torch.long)
    inputs = AttentionInputs(q, q, q, None, None, None, scoring)
    backend.attention_backward(q, inputs, *backend.attention(inputs))
    backend.rotate(q.expand(1, 1, 1, 2), x[None], x[None])
    backend.matmul(x, x, bias=x[0])
    backend.matmul(x, x[None], offsets)
    backend.outer(x, x, offsets)
    backend.gate_backward(x, x, x, Gating("silu"))
    backend.rms_norm_backward(x, x, x[0], 1e-6, 0.0)
    backend.cross_entropy(x, offsets[:1], None)
    backend.combine(x, ids.long(), x)


def call_all(backend, dtype=torch.bfloat16):
    for call in (call_rows, call_products, call_rotate):
        call(backend, dtype)


def call_every_variant(backend):
    call_all(backend)
    call_all(backend, torch.float32)
    call_with_sizes_of_one(backend)


@pytest.mark.slow
def test_one_variant_of_each_kernel_fits_each_card():
    binaries = compiled(call_all, is_dealt=True)
    assert binaries and [binary for binary in binaries if not binary.fits] == []


@pytest.mark.release
def test_every_variant_fits_each_card():
    assert [binary for binary in compiled(call_every_variant) if not binary.fits] == []
