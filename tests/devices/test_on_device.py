"""What has gone wrong on MPS in other programs, compared with a CPU. They mean most with --device mps or cuda."""

import pytest
import torch

import fakmodels
from fakmodels import ops
from tests.checkpoints import relative_error
from tests.devices.cases import FAMILIES, assert_close, loss_and_gradients, normal, tiny
from tests.models.new_families import TINY


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_and_generates_as_on_a_cpu(family, device):
    ids, model, expected = torch.randint(512, (2, 24)), tiny(family, device), tiny(family)
    with ops.use_backend("portable"):
        actual = loss_and_gradients(model, ids.to(device)), fakmodels.generate(model, ids.tolist(), 5, stop_ids=())
    assert_close(actual[0], loss_and_gradients(expected, ids), 5e-5)
    assert actual[1] == fakmodels.generate(expected, ids.tolist(), 5, stop_ids=())


def test_a_bad_id_raises_and_leaves_the_device_usable(device):
    model, ids = tiny("tiny-llama", device), torch.tensor([[1, 2, 3]], device=device)
    before = model(ids)
    with pytest.raises(IndexError, match="token id 513"):
        model(ids + 510)
    with pytest.raises(IndexError, match="label 513"):
        model(ids, labels=ids + 510)
    assert torch.equal(model(ids), before)


def test_a_transposed_weight_moves_as_on_a_cpu(device):
    x, stored = normal(24, 5), normal(3, 24, 24)

    def step(device, ops):
        weights = [matrix.to(device, copy=True).mT.requires_grad_() for matrix in stored]
        ops.gated_ffn(x.to(device).mT, *weights, activation="silu").square().sum().backward()
        return [weight.detach() - weight.grad for weight in weights]

    assert_close(step(device, ops), step("cpu", ops.reference))


@pytest.mark.parametrize("count", [38, 1023, 1024, 1025])
def test_one_bfloat16_query_is_as_close_to_float32_as_on_a_cpu(count, backend, device):
    q, (k, v) = torch.randn(1, 8, 1, 128).bfloat16(), torch.randn(2, 1, 2, count, 128).bfloat16()
    exact = ops.reference.attention(q.float(), k.float(), v.float())
    torchs = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    q, k, v, last = (x.to(device) for x in (q, k, v, torch.tensor([[count - 1]])))
    cached = ops.cached_attention(q, k[:, :, -1:], v[:, :, -1:], k.clone(), v.clone(), last)
    for out in (ops.attention(q, k, v), cached):
        assert relative_error(out, exact) <= 2 * relative_error(torchs, exact)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.slow] * (name != "gemma4_text")) for name in (*FAMILIES, *TINY)]
)
def test_each_family_trains_and_decodes_in_mixed_precision(family, device):
    model, ids = tiny(family, device), torch.randint(419, (1, 12), device=device)
    with ops.use_backend("portable"):
        expected = model(ids, labels=ids)
        with torch.autocast(device.type, torch.bfloat16):
            loss, *grads = loss_and_gradients(model, ids)
            assert len(fakmodels.generate(model, [[1, 2, 3]], 2, stop_ids=())[0]) == 2
    assert_close([loss], [expected], 0.02)
    assert all(grad.isfinite().all() for grad in grads)
