"""Triton's kernels for sparse and latent attention: the guard, the launches and the compiled code.

tests/ops/test_sparse.py compares their values with the reference.
"""

import pytest
import torch
from fakmodels.ops.attention.scoring import Scoring

from fakmodels import ops
from tests.devices import interpreter
from tests.devices.ahead_of_time import compiled, empty, meta_backend, noted_launches
from tests.ops.test_sparse import LAYERS, PUBLISHED, Layer, check_passes, on, whole

pytest.importorskip("triton")

from fakmodels.ops.backends.triton import choosing


@pytest.fixture
def guarded(device):
    backend = interpreter.guarded_backend(device)
    with ops.backends.as_chosen(backend), torch.no_grad():
        yield backend
    assert not backend.guard.faults


@pytest.mark.slow
@pytest.mark.parametrize("name", ["latent", "blocks"])
def test_the_guard_passes_a_step_whose_keys_are_split(name, guarded, device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(choosing, "_RANKS_AT_ONCE", 32)
    options = LAYERS[name] | ({"budget": 132} if name == "blocks" else {})
    layer = Layer(150, device, **options, dtype=torch.bfloat16)
    with ops.use_backend("portable"):
        layer.run([], [(0, 0, 147)])
    out, *_ = layer.run([(0, 147)])
    torch.testing.assert_close(out[0].cpu().double(), layer.expected()[0, :, 147], atol=0.01, rtol=0.02)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_guard_passes_the_published_widths(name, guarded, device):
    if device.type == "cpu":
        pytest.skip("too large for an interpreter")
    check_passes(Layer(170, device, **PUBLISHED[name], dtype=torch.bfloat16), prompt=162)


@pytest.mark.parametrize(("heads", "dim", "block"), [(64, 128, 1), (32, 128, 1), (16, 256, 4)])
def test_choices_among_many_keys_equal_the_portable_ones(heads, dim, block, guarded, device):
    if device.type == "cpu":
        pytest.skip("too large for an interpreter")
    inputs = whole(1, heads, 20_000, dim), whole(1, 20_000, dim), whole(1, 20_000, heads)
    inputs = [x.bfloat16() for x in on(device, *inputs)]
    chosen = ops.choose_keys(*inputs, budget=2048, block=block)
    with ops.use_backend("portable"):
        assert torch.equal(chosen, ops.choose_keys(*inputs, budget=2048, block=block))


def call_layer(backend, tokens, heads, kv_heads, dim, index=None, *, dtype=torch.bfloat16, is_cached=True):
    """`index` is its heads, their width and its block. A head of 576 channels is a latent."""
    places = ops.Places(*empty(2, tokens, dtype=torch.long), [(tokens, 1)])
    table = empty(8, 512, dtype=torch.int32) if is_cached else None

    def pages(count, width):
        return empty(count, *((4096, 16) if is_cached else (1, tokens)), width, dtype=dtype).transpose(0, 1)

    keys = pages(kv_heads, dim)
    held = ops.KeyValues(keys, keys[..., :512] if dim == 576 else pages(kv_heads, dim), table)
    q, scoring = empty(tokens, heads, dim, dtype=dtype), (None, Scoring(0.1, None, None), "none")
    if held.is_latent and is_cached:
        backend.store_keys(q[:, :1], held, places)
    if index is None:
        return backend.cached_attention(q, held, places, *scoring)
    heads, dim, block = index
    index, index_q = ops.KeyValues(pages(1, dim), pages(1, dim), table), empty(tokens, heads, dim, dtype=dtype)
    if is_cached:
        backend.store_keys(index_q[:, :1], index, places, block)
    if is_cached and block > 1:
        backend.block_means(index, places, places.positions, block, dtype)
    weights = empty(tokens, heads, dtype=dtype) if block == 1 else None
    chosen = backend.choose_keys(index_q, weights, index, places, None if is_cached else places.rows, 2048, block)
    return backend.listed_attention(q, held, places, chosen[:, None], *scoring)


def call_glm5(backend, tokens=1, **options):
    call_layer(backend, tokens, 64, 1, 576, (32, 128, 1), **options)


def call_the_others(backend):
    call_glm5(backend, 4096, is_cached=False)
    call_layer(backend, 1, 20, 1, 576)  # GLM-4.7-Flash
    call_layer(backend, 900, 128, 1, 576, (64, 128, 1))  # DeepSeek-V3.2
    call_layer(backend, 1, 16, 2, 256, (16, 256, 4))  # Qwen4


def call_in_float32(backend):
    call_glm5(backend, dtype=torch.float32)


@pytest.mark.parametrize(("tokens", "launches"), [(1, 6), (900, 5)])
def test_launches_of_a_sparse_layer(tokens, launches):
    with noted_launches() as noted:
        call_glm5(meta_backend(), tokens)
    assert len(noted) == launches


def check_binaries(binaries):
    assert [binary for binary in binaries if not binary.fits or binary.spills] == []
    for binary in binaries:
        if binary.name in ("listed_kernel", "score_kernel"):
            assert any(name.startswith("LDG") and ".128" in name for name in binary.instructions), binary


@pytest.mark.slow
def test_glm5s_kernels_compile_for_an_h100_with_wide_loads_and_no_spills():
    check_binaries(compiled(call_glm5, 90))


@pytest.mark.release
@pytest.mark.parametrize("call", [call_glm5, call_the_others])
def test_each_familys_kernels_compile_for_each_card(call):
    check_binaries(compiled(call))


@pytest.mark.release
def test_the_float32_kernels_fit_the_smallest_card():
    assert [binary for binary in compiled(call_in_float32, 89) if not binary.fits] == []
