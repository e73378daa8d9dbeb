"""The portable back end's paths for CUDA and MPS, taken by CPU tensors and held to its plain CPU ones."""

from unittest import mock

import pytest
import torch
from fakmodels.ops.backends.portable import fused, grouped
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from fakmodels import ops
from tests.devices.cases import CASES, FAMILIES, assert_close, loss_and_gradients, normal, results, tiny
from tests.devices.standins import cuda_paths


def on_both(compute, **paths):
    with cuda_paths(**paths):
        actual = compute()
    with ops.use_backend("portable"):
        return actual, compute()


@pytest.mark.parametrize("name", CASES)
def test_each_op(name):
    call, draw = CASES[name]
    arguments = draw(13)
    assert_close(*on_both(lambda: results(call, arguments)))


@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("length", "padded"), [(150, False), (150, True), (9, False)])
def test_fused_attention(length, padded, packed, window, with_sinks):
    segments = (torch.arange(150) + torch.tensor([[0], [7]])) // 40 if packed else None
    mask = torch.arange(150) >= torch.tensor([[0], [30]]) if padded else None  # so that 30 rows see nothing

    def call(q, k, v, sinks=None):
        return ops.attention(q, k, v, sinks=sinks, window=window, mask=mask, segments=segments)

    arguments = [torch.randn(2, 6, length, 16), *torch.randn(2, 2, 2, 150, 16), *[normal(6)] * with_sinks]
    with cuda_paths() as calls:
        actual = results(call, arguments)
    assert [("flash" in name) for name in calls] == [length == 150 and not padded] * 2
    with ops.use_backend("portable"):
        assert_close(actual, results(call, arguments))
    assert not padded or not actual[0][1, :, :30].any()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_and_decodes(family):
    model, ids = tiny(family), torch.randint(512, (2, 24))
    mask = torch.arange(23) >= torch.tensor([[0], [5]])

    def compute():
        cache = model.new_cache(2)
        with torch.no_grad():
            logits = [model(ids[:, :23], attention_mask=mask, cache=cache), model(ids[:, 23:], cache=cache)]
        return logits + loss_and_gradients(model, ids, position_ids=torch.arange(24)[None] % 19)

    assert_close(*on_both(compute), 5e-5)


def test_packed_examples_are_read_once_for_all_layers_and_both_passes():
    model, ids = tiny("tiny-llama").checkpoint_activations(), torch.randint(512, (1, 24))
    with cuda_paths() as calls, mock.patch.object(fused, "pairwise", wraps=fused.pairwise) as reads:
        loss_and_gradients(model, ids, position_ids=torch.arange(24)[None] % 10)
    assert calls.total() == 6 and reads.call_count == 1


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.sampled_from([1, 70, 2**20]))
def test_tiles_of_experts_equal_a_loop_over_them(counts, piece):
    offsets, backend = torch.tensor([0, *counts]).cumsum(dim=0), ops.backends.PORTABLE
    x, grad, stack, bias = (
        normal(sum(counts), 7),
        normal(sum(counts), 5),
        normal(len(counts), 5, 7),
        normal(len(counts), 5),
    )

    def compute():
        return [backend.matmul(x, stack, offsets, bias=bias, scale=2.0), backend.outer(grad, x, offsets)]

    with mock.patch.object(grouped, "piece_elements", lambda x: piece):
        assert_close(*on_both(compute))


def test_torchs_grouped_product_serves_dense_bfloat16_experts():
    call, draw = CASES["moe"]
    arguments = draw(13)
    with mock.patch.object(torch, "_grouped_mm", wraps=torch._grouped_mm) as kernel:
        both = on_both(lambda: results(call, arguments, dtype=torch.bfloat16), grouped_kernel=True)
    assert kernel.call_count == 6
    assert_close(*both, 2 * torch.finfo(torch.bfloat16).eps)


def flops(compute):
    with ops.use_backend("portable"), FlopCounterMode(display=False) as counter:
        compute()
    return counter.get_total_flops()


def test_a_cpu_skips_other_examples_and_empty_slots():
    q, token = normal(1, 1, 1024, 8), normal(1, 1, 1, 8)
    packed = flops(lambda: ops.attention(q, q, q, segments=torch.arange(1024)[None] // 128))
    assert packed == 8 * flops(lambda: ops.attention(*[q[:, :, :128]] * 3))

    def decode(capacity):
        ops.cached_attention(token, token, token, *torch.zeros(2, 1, 1, capacity, 8), torch.tensor([[9]]))

    assert flops(lambda: decode(4096)) == flops(lambda: decode(10))
