"""What a layer must get right when a user wraps it, or when it runs again in the backward pass."""

import pytest
import torch
from torch import nn

import fakmodels
from fakmodels import ops
from tests.checkpoints import relative_error

IDS = torch.randint(1, 300, (2, 11), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_wrapped_mixture_keeps_its_router_loss(checkpoint, checkpointing):
    model = fakmodels.load(checkpoint("qwen3_moe"), "cpu").checkpoint_activations(checkpointing)
    router = model.model.layers[0].mlp.gate.weight

    def loss_and_gradient():
        loss = model(IDS, labels=IDS, router_loss_weight=1.0)
        return loss, *torch.autograd.grad(loss, router)

    expected = loss_and_gradient()
    for layer in model.model.layers:
        layer.mlp = nn.Sequential(layer.mlp)
    assert max(map(relative_error, loss_and_gradient(), expected)) < 1e-6
    assert expected[0] > model(IDS, labels=IDS) + 1


def test_a_checkpointed_layer_runs_again_in_the_precision_and_back_end_of_its_forward_pass(checkpoint):
    model = fakmodels.load(checkpoint("llama"), "cpu").checkpoint_activations()
    seen = []
    model.model.layers[0].register_forward_pre_hook(lambda *_: seen.append((ops.current_precision(), ops.backend())))
    with ops.precision("fast"), ops.use_backend("portable"):
        loss = model(IDS, labels=IDS)
    with ops.precision("exact"), ops.use_backend("cpu"):
        loss.backward()
    assert seen == [("fast", "portable")] * 2
