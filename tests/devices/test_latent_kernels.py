"""Sigmoid routing and the ops around latent attention: ties, banks of adapters, the guard and the machine code."""

import pytest
import torch

from fakmodels import ops
from fakmodels.ops import reference
from tests.checkpoints import relative_error
from tests.devices import interpreter
from tests.devices.ahead_of_time import compiled, empty


def assert_routes_ties_and_extremes(device):
    logits = torch.tensor([[0.0] * 6, [0, 0, 9, -9, 1, 1], [-200] * 6, [0, 0, 0, 0, torch.nan, 0]], device=device)
    bias = torch.zeros(6, device=device)
    weights, experts = ops.sigmoid_route(logits, bias, 3, renormalize=True, scale=3.0, groups=3, kept_groups=2)
    assert experts[:3].tolist() == [[0, 1, 2], [4, 5, 0], [0, 1, 2]]  # the second row's best is in a poor group
    assert weights[0].tolist() == pytest.approx([1, 1, 1]) and not weights[2].any() and weights[3].isnan().all()

    bias[5] = 0.25
    weights, experts = ops.sigmoid_route(logits[:1], bias, 2, renormalize=False)
    assert experts.tolist() == [[5, 0]] and weights[0].tolist() == pytest.approx([0.5, 0.5])


def test_ties_go_to_the_lower_index_and_the_bias_only_chooses(backend, device):
    assert_routes_ties_and_extremes(device)


@torch.no_grad()
def test_the_guard_accepts_the_kernels(device):
    pytest.importorskip("triton")
    guarded = interpreter.guarded_backend(device)
    q = torch.randn(1, 2, 5, 24, device=device).transpose(1, 2)
    table = ops.Rope(8).table(torch.arange(2, device=device)[None])
    with ops.backends.as_chosen(guarded):
        assert_routes_ties_and_extremes(device)
        turned = ops.append_rope(q[..., :16], q[..., 16:], *table, interleaved=True)
    assert relative_error(turned, reference.append_rope(q[..., :16], q[..., 16:], *table, interleaved=True)) < 1e-6
    assert {kernel.__name__ for kernel, _ in guarded.guard._is_sound} >= {"sigmoid_route", "append_rotated"}
    assert not guarded.guard.faults


@pytest.mark.parametrize(("rows", "transposed"), [(slice(0, 5), True), (slice(5, 12), False)])
@torch.no_grad()
def test_each_token_takes_its_own_pair_from_a_bank(rows, transposed, backend, device):
    base = torch.randn(36, 32)
    pairs = [None, *((torch.randn(rank, 32), torch.randn(36, rank), 1 / rank) for rank in (3, 1))]
    slots = torch.tensor([2, 0, 1, 2], device=device)
    x = torch.randn(4, 3, 5 if transposed else 32)
    banked = ops.Banked(ops.Bank.of(pairs, device), lambda tokens: slots)
    y = ops.head_linear(x.to(device), ops.Weight(base.to(device), banked=banked), rows, transposed=transposed)
    for token, slot in enumerate(slots.tolist()):
        wanted = reference.head_linear(x[token], ops.Weight(base, lora=pairs[slot]), rows, transposed=transposed)
        assert relative_error(y[token], wanted) < 1e-5


def call_deepseek_and_glm(backend):
    table = empty(1, 1, 32, dtype=torch.float32)
    backend.append_rotated(empty(1, 128, 1, 512), empty(1, 128, 1, 64), table, table, True)
    for experts, selection in ((256, ops.Selection(8, 8, 4)), (64, ops.Selection(4))):
        logits = empty(1, experts, dtype=torch.float32)
        backend.sigmoid_route(logits, logits[0], selection, True, 2.5)


@pytest.mark.parametrize(
    "card", [pytest.param(card, marks=pytest.mark.slow if card == 90 else pytest.mark.release) for card in (80, 89, 90)]
)
def test_no_kernel_spills(card):
    pytest.importorskip("triton")
    binaries = compiled(call_deepseek_and_glm, card)
    assert len(binaries) == 3 and [binary for binary in binaries if binary.spills or not binary.fits] == []
