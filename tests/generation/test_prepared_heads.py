"""In a pass through a cache, the norms, RoPE and attention are one op, unless that would skip somebody's code."""

import pytest
import torch

from fakmodels import ops
from fakmodels.layers import Attention, RMSNorm
from tests.devices.cases import tiny

FAMILIES = ["tiny-qwen3", "tiny-gpt-oss", "gemma4_text", "qwen3_5_moe_text", "phi3:longrope", "ministral3"]


@torch.no_grad()
def logits(model):
    cache = model.new_cache()
    return torch.cat([model(torch.tensor(ids), cache=cache) for ids in ([[5, 6, 7, 8, 9]], [[3]])], dim=1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["cpu", "portable"])
def test_one_op_gives_the_same_bits_as_the_stages(name, family, monkeypatch):
    model = tiny(family)
    with ops.use_backend(name):
        with monkeypatch.context() as patch:
            patch.delattr(ops, "rope")  # which only the stages call
            at_once = logits(model)
        monkeypatch.setattr(Attention, "is_one_op", lambda *_: False)
        assert torch.equal(at_once, logits(model))


class Doubling(RMSNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class Unturned(Attention):
    def rotate(self, q, k, context):
        return q, k


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.k_norm.register_forward_hook(lambda module, inputs, out: 2 * out),
        lambda layer: setattr(layer.q_norm, "__class__", Doubling),
        lambda layer: setattr(layer, "__class__", Unturned),
        lambda layer: setattr(layer, "attend", lambda q, k, *rest: Attention.attend(layer, q, -k, *rest)),
    ],
    ids=["hooked norm", "replaced norm", "subclass", "patched stage"],
)
def test_a_users_code_still_runs(change):
    model = tiny("tiny-qwen3")
    plain = logits(model)
    change(model.model.layers[0].self_attn)
    changed = logits(model)
    assert not torch.allclose(changed, plain, atol=1e-3)
    assert torch.allclose(changed, model(torch.tensor([[5, 6, 7, 8, 9, 3]])), atol=1e-4)
