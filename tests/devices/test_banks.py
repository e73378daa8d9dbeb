"""A bank gives each token the update of its own pair, on every back end and in every fused form."""

import importlib.util

import pytest
import torch
from fakmodels.ops.core.bank import Takers
from fakmodels.ops.core.fusion import Norm, Residual

import fakmodels
from fakmodels import ops
from fakmodels.layers.lora import LoRA
from fakmodels.layers.matrices import named_matrices
from fakmodels.ops import reference
from tests.devices import interpreter
from tests.devices.ahead_of_time import compiled, empty
from tests.devices.cases import assert_close, normal, tiny
from tests.generation.helpers import ENDLESS, assert_greedy, finish_all

RANKS = (0, 3, 18, 0, 1)  # by slot
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")


@pytest.fixture(params=["portable", "cpu", pytest.param("triton", marks=[needs_triton, pytest.mark.slow])])
def chosen(request, device):
    """Triton runs behind the guard, which must have tried the bank's kernels and found no fault."""
    if (request.param, device.type) in {("cpu", "cuda"), ("cpu", "mps"), ("triton", "mps")}:
        pytest.skip(f"{request.param} does not run on {device.type}")
    backend = request.param
    if request.param == "triton":
        from fakmodels.ops.backends.triton.backend import Triton

        interpreter.quicken()
        backend = Triton(torch.empty(0, device=device).device, is_guarded=True)
    with ops.backends.as_chosen(backend), torch.no_grad(), torch.device(device):
        yield
    if request.param == "triton":
        assert any(kernel.__module__.endswith(".banks") for kernel, _ in backend.guard._is_sound)
        assert not backend.guard.faults


class Matrix:
    """With a pair for each slot. `alone` is the oracle's form of it."""

    def __init__(self, *shape, bias=False, ranks=RANKS):
        *stack, outputs, inputs = shape
        self.base = normal(*shape)
        self.bias = normal(*stack, outputs) if bias else None
        self.pairs = [(normal(*stack, r, inputs), normal(*stack, outputs, r), 2 / r) if r else None for r in ranks]

    def alone(self, slot):
        return ops.Weight(self.base, bias=self.bias, lora=self.pairs[slot])

    def banked(self, slots, dtype=torch.float32):
        if not any(self.pairs):
            return self.alone(0)
        banked = ops.Banked(ops.Bank.of(self.pairs, slots.device, dtype), lambda tokens: slots)
        return ops.Weight(self.base, bias=self.bias, banked=banked)


def by_token(slots, output):
    return torch.cat([output(slice(token, token + 1), slot) for token, slot in enumerate(slots.tolist())])


@pytest.mark.parametrize("slots", [[2], [1, 0, 2, 4, 1]], ids=len)
def test_banked_projections(chosen, slots):
    slots = torch.tensor(slots)
    x, norm = normal(len(slots), 40), Norm(normal(40), 1e-6, 1.0, False)
    normed = reference.rms_norm(x, norm.weight, eps=1e-6, offset=1.0)
    matrices = Matrix(264, 40, bias=True), Matrix(8, 40, ranks=[0] * 5), Matrix(13, 40, ranks=[0, 0, 2, 0, 0])
    expected = [
        by_token(slots, lambda t, s, each=each: reference.linear(normed[t], each.alone(s))) for each in matrices
    ]
    weights = [each.banked(slots) for each in matrices]
    assert_close(ops.fusion.multi_linear(x, weights, norm), expected)
    assert_close(ops.multi_linear(normed, weights), expected)

    ffn = Matrix(24, 40), Matrix(24, 40), Matrix(40, 24)
    y = by_token(slots, lambda t, s: reference.gated_ffn(normed[t], *(m.alone(s) for m in ffn), activation="silu"))
    weights = [each.banked(slots) for each in ffn]
    assert_close([ops.gated_ffn(normed, *weights, activation="silu")], [y])
    for scale in (1.0, 0.5):
        residual = Residual(x.clone(), None, scale, is_spare=True)
        assert_close([ops.fusion.gated_ffn(x, *weights, ops.fusion.Gating("silu"), norm, residual)], [x + scale * y])


@pytest.mark.parametrize("slots", [[2], [1, 0, 2]], ids=len)
def test_banked_experts(chosen, slots):
    slots = torch.tensor(slots)
    x, shares, experts = normal(len(slots), 16), torch.rand(len(slots), 2), torch.tensor([[4, 0], [0, 1], [3, 4]])
    experts = experts[: len(slots)]
    both, down = Matrix(5, 16, 16, bias=True), Matrix(5, 16, 8)

    def alone(t, slot):
        return reference.moe(x[t], shares[t], experts[t], both.alone(slot), None, down.alone(slot), activation="silu")

    y = ops.moe(x, shares, experts, both.banked(slots), None, down.banked(slots), activation="silu")
    assert_close([y], [by_token(slots, alone)])


def test_banked_16_bit_pairs_of_which_one_overflows_for_no_other_token(chosen):
    slots, x, matrix = torch.tensor([1, 0, 4]), normal(3, 40).bfloat16(), Matrix(24, 40)
    matrix.pairs[2][0].fill_(3e38)
    expected = by_token(slots, lambda t, slot: reference.linear(x[t].float(), matrix.alone(slot)))
    matrix.base = matrix.base.bfloat16()
    for dtype in (torch.float32, torch.bfloat16):
        assert_close([ops.linear(x, matrix.banked(slots, dtype))], [expected], 2e-2)


def test_a_bank_refuses_to_lose_a_gradient_and_checks_its_slots():
    weight = Matrix(8, 8).banked(torch.tensor([1, 2]))
    with pytest.raises(RuntimeError, match="no_grad"):
        ops.linear(normal(2, 8), weight)
    with torch.no_grad(), pytest.raises(ValueError, match="slots of weight must have shape"):
        ops.linear(normal(3, 8), weight)
    with pytest.raises(ValueError, match="takes no bank"):
        reference.linear(normal(2, 8), weight)


@needs_triton
@pytest.mark.slow
def test_an_engine_on_triton(device):
    interpreter.quicken()
    model, alone, pairs = tiny("tiny-llama", device), tiny("tiny-llama", device), {}
    for path, module, name in list(named_matrices(alone)):
        if ".layers.1." in path:
            outputs, inputs = module.matrix(name).shape
            pairs[path, name] = normal(4, inputs).to(device), normal(outputs, 4).to(device), 2.0
            module.adapt(name, LoRA(*pairs[path, name]))
    with ops.use_backend("triton"):
        engine = fakmodels.Engine(model, adapters={"tuned": pairs}, draft="off")
        plain = engine.add([5, 6], max_new_tokens=2, **ENDLESS)
        tuned = engine.add([5, 6], adapter="tuned", max_new_tokens=3, **ENDLESS)
        finish_all(engine)
    assert len(tuned.ids) == 3 and plain.ids != tuned.ids[:2] and engine.replay_obstacle is None
    assert_greedy(model.cpu(), plain)
    assert_greedy(alone.cpu(), tuned)


def call_banks(backend):
    """In Qwen3-8B's and Qwen3-30B-A3B's shapes."""
    from fakmodels.ops.backends.triton.banks import updated_biases

    def bank(*shape):
        *stack, outputs, inputs = shape
        return ops.Bank.of([None, *[(empty(*stack, 16, inputs), empty(*stack, outputs, 16), 2.0)] * 8], "meta")

    def indices(count):
        return empty(count, dtype=torch.int64)

    widths = 4096, 1024, 1024
    qkv = [bank(width, 4096) for width in widths]
    norm = Norm(empty(4096), 1e-6, 0.0, False)
    updated_biases(empty(1, 4096), norm, qkv, Takers(indices(1)), [empty(4096), None, None])
    takers = Takers(indices(16), indices(128), indices(129))
    backend.add_updates(empty(128, 2048), [bank(128, 1536, 2048)], takers, empty(128, 1536))
    backend.add_updates(empty(16, 4096), qkv, Takers(indices(16)), *(empty(16, width) for width in widths))


@needs_triton
@pytest.mark.parametrize(
    "is_dealt", [pytest.param(True, marks=pytest.mark.slow), pytest.param(False, marks=pytest.mark.release)]
)
def test_the_kernels_fit_each_card_and_load_whole_vectors(is_dealt):
    binaries = compiled(call_banks, is_dealt=is_dealt)
    assert len(binaries) == (6 if is_dealt else 18)
    assert [each for each in binaries if each.spills or not each.fits or not each.count("LDG.E.128")] == []
