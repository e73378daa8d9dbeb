"""A pass through a cache gives its norms and sums to the projections, unless a user's code would miss something."""

from unittest import mock

import pytest
import torch

from fakmodels import ops
from fakmodels.layers import GatedFFN, RMSNorm, branch
from fakmodels.layers.hooks import built_in
from tests.devices.cases import FAMILIES, assert_close, pack_and_adapt, tiny
from tests.models import new_families

IDS = torch.tensor([[5, 6, 7, 8, 9]])


@torch.no_grad()
def logits(model):
    """Of a prompt, and of one more token."""
    cache = model.new_cache()
    return [model(IDS[:, :4], cache=cache, logits_to_keep=1), model(IDS[:, 4:], cache=cache)]


def unfused(model):
    with mock.patch.object(branch, "may_fuse", lambda *_: False):
        return logits(model)


@pytest.mark.parametrize("family", [*FAMILIES, *new_families.TINY])
def test_fusing_changes_no_bit_on_a_cpu(family):
    model = tiny(family)
    with mock.patch.object(ops.fusion, "linear", wraps=ops.fusion.linear) as fused:
        assert all(map(torch.equal, logits(model), unfused(model)))
        assert fused.call_count == 2 * len(model.model.layers)
        pack_and_adapt(model, "int8")
        assert all(map(torch.equal, logits(model), unfused(model)))


@pytest.mark.parametrize(
    "path", ["input_layernorm", "self_attn", "self_attn.o_proj", "post_attention_layernorm", "mlp", "mlp.experts"]
)
def test_a_hook_sees_what_it_would_without_fusion(path):
    model, seen = tiny("tiny-gpt-oss"), []
    module = model.model.layers[0].get_submodule(path)
    module.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0], output]))
    logits(model)
    unfused(model)
    assert len(seen) == 8 and all(map(torch.equal, seen[:4], seen[4:]))


@built_in
class Doubled(GatedFFN):
    def forward(self, x):
        return super().forward(ops.multiply(x, 2.0))


def test_a_users_module_gets_a_tensor_and_a_patched_norm_runs(monkeypatch):
    model = tiny("tiny-llama")
    model.model.layers[0].mlp.__class__ = Doubled
    assert_close(logits(model), [model(IDS)[:, 3:4], model(IDS)[:, 4:]], 1e-4)
    monkeypatch.setattr(RMSNorm, "forward", lambda self, x: x / 8)
    assert_close(logits(model), [model(IDS)[:, 3:4], model(IDS)[:, 4:]], 1e-4)


def test_a_fused_op_refuses_to_lose_a_gradient_and_checks_its_shapes():
    x, weight = torch.ones(2, 8), ops.Weight(torch.ones(4, 8))
    with pytest.raises(RuntimeError, match="no_grad"):
        ops.fusion.linear(x, weight, None)
    with torch.no_grad(), pytest.raises(ValueError, match="residual stream must have shape"):
        ops.fusion.linear(x, weight, ops.fusion.Residual(x))
    with torch.no_grad(), pytest.raises(ValueError, match="norm's weight must have shape"):
        ops.fusion.multi_linear(x, [weight], ops.Norm(torch.ones(4), 1e-6, 0.0, False))
