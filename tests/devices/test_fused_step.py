"""The fused step: its kernels' values, and their machine code."""

from itertools import product

import pytest
import torch
from fakmodels.ops.core.activation import ACTIVATIONS, Gating
from fakmodels.ops.core.fusion import Fusion, Norm, Residual
from fakmodels.ops.core.weight import flatten

from fakmodels import ops
from fakmodels.generation.runner import Runner
from fakmodels.ops import reference
from tests.devices import interpreter
from tests.devices.ahead_of_time import compiled, empty
from tests.devices.cases import assert_close, normal, tiny

pytest.importorskip("triton")


@pytest.fixture
def guarded(device):
    """Behind the guard, which must find no fault."""
    backend = interpreter.guarded_backend(device)
    with ops.backends.as_chosen(backend), torch.no_grad(), torch.device(device):
        yield backend
    assert not backend.guard.faults


def kernels_of(guarded):
    return {kernel.__name__ for kernel, _ in guarded.guard._is_sound}


def weight(*shape, dtype=torch.float32, bias=False, rank=0):
    *stack, outputs, inputs = shape
    lora = (normal(rank, inputs) / 8, normal(outputs, rank), 2.0) if rank else None
    base = (torch.randn(shape) / inputs**0.5).to(dtype)
    return ops.Weight(base, bias=normal(*stack, outputs).to(dtype) if bias else None, lora=lora)


def exactly(x, each):
    """In float64, with torch alone."""
    y = x.double() @ each.base.double().T + (0 if each.bias is None else each.bias.double())
    return y if each.lora is None else y + each.lora[2] * x.double() @ each.lora[0].double().T @ each.lora[1].double().T


def normed(x, norm):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * (norm.offset + norm.weight.double())


def assert_near(actual, expected, dtype=torch.float32):
    assert_close([y.double() for y in actual], expected, max(1e-5, 2 * torch.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("width", "dtype", "rank"), [(24, torch.float32, 3), (2056, torch.bfloat16, 0), (64, torch.float16, 0)], ids=str
)
def test_several_projections_of_one_normed_token(width, dtype, rank, guarded):
    x, norm = normal(1, 1, width).to(dtype), Norm(normal(width).to(dtype), 1e-2, 1.0, True)
    weights = [
        weight(9, width, dtype=dtype, bias=True, rank=rank),
        weight(4, width, dtype=dtype),
        weight(1, width, dtype=dtype, rank=2 * rank),
    ]
    actual = ops.fusion.multi_linear(x, weights, norm)
    assert_near(actual, [exactly(normed(x, norm), each) for each in weights], dtype)
    assert kernels_of(guarded) == {"project"}


@pytest.mark.parametrize(
    ("activation", "tokens", "is_joined", "after", "rank"),
    [
        ("silu", 1, False, False, 0),
        ("gelu_tanh", 1, False, True, 2),
        ("gelu_erf", 1, True, False, 3),
        ("clamped_swiglu", 1, True, True, 0),
        ("silu", 3, False, False, 0),
        ("gelu_tanh", 3, True, True, 2),
    ],
)
def test_a_whole_ffn_with_its_norms_and_its_sum(activation, tokens, is_joined, after, rank, guarded):
    x, options = normal(tokens, 40), {"bias": after, "rank": rank}
    first = [weight(144, 40, **options)] if is_joined else [weight(72, 40, **options) for _ in range(2)]
    down = weight(40, 72, **options)
    before, after = Norm(normal(40), 1e-6, 0.0, False), Norm(normal(40), 1e-6, 1.0, True) if after else None
    gate, up = torch.cat([exactly(normed(x, before), each) for each in first], dim=1).chunk(2, dim=1)
    y = exactly(reference.gated_activation(gate, up, activation=activation, limit=0.25), down)
    expected = x + 0.22 * (normed(y, after) if after else y)

    arguments = first[0], None if is_joined else first[1], down, Gating(activation, limit=0.25), before
    kept = x.clone()
    assert_near([ops.fusion.gated_ffn(x, *arguments, Residual(x, after, 0.22))], [expected])
    assert torch.equal(x, kept)
    assert_near([ops.fusion.gated_ffn(x, *arguments, Residual(x, after, 0.22, is_spare=True))], [expected])


@pytest.mark.parametrize("layout", ["apart", "halves", "interleaved"])
def test_the_experts_of_one_token_need_no_sort(layout, guarded):
    x, stream, shares, experts = normal(1, 40), normal(1, 40), torch.rand(1, 3), torch.tensor([[4, 0, 2]])
    bias = layout == "interleaved"
    first = [weight(5, 24, 40), weight(5, 24, 40)] if layout == "apart" else [weight(5, 48, 40, bias=bias), None]
    arguments = x, shares, experts, *first, weight(5, 40, 24, bias=bias)
    options = {"activation": "clamped_swiglu" if bias else "silu", "interleaved": bias}
    actual = ops.moe(*arguments, **options, residual=Residual(stream, scale=0.5))
    assert_close([actual], [stream + 0.5 * reference.moe(*arguments, **options)])
    assert kernels_of(guarded) == {"mix"}


@pytest.mark.parametrize("renormalize", [False, True])
def test_routing_breaks_ties_and_survives_what_is_not_finite(renormalize, guarded):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor(
        [[1, 3, 3, -2, 3], [-0.0, -1, 0, -0.0, 0], [-inf, -inf, -7, -inf, -inf], [1, -nan, 2, nan, 0]]
    )
    weights, experts = ops.route(logits, 3, renormalize=renormalize)
    assert experts.tolist() == [[1, 2, 4], [0, 2, 3], [2, 0, 1], [1, 3, 2]]
    expected = logits.softmax(dim=1).gather(1, experts)
    torch.testing.assert_close(weights, expected / expected.sum(1, True) if renormalize else expected, equal_nan=True)


def test_grouping_is_a_stable_sort(guarded):
    experts = torch.randint(5, (1100, 2)) * 2 % 7  # experts 3 and 5 get nothing
    tokens, slots, offsets = guarded.group(experts, 7)
    order = sorted(range(2200), key=experts.flatten().tolist().__getitem__)
    assert tokens.tolist() == [choice // 2 for choice in order]
    assert slots.flatten()[order].tolist() == list(range(2200))
    assert offsets.tolist() == [int((experts < expert).sum()) for expert in range(8)]


def test_the_small_ops(guarded):
    x = 9 * normal(3, 700)
    assert_close([ops.softcap(x, 2.0)], [2 * (x / 2).tanh()])
    assert torch.equal(ops.multiply(x.bfloat16(), 0.3), (x.bfloat16().float() * 0.3).bfloat16())


@pytest.mark.slow
def test_a_replayed_step_of_a_whole_model(guarded, device):
    """It has a dense layer and a mixture."""
    with torch.device("cpu"):
        model = tiny("tiny-qwen3-moe").to(device)

    def logits():
        runner = Runner(model, model.new_cache())
        runner.cache.reserve(16)
        steps = [runner.step({0: [token]})[0] for token in (5, 9)]
        assert runner.replay_obstacle is None
        return steps

    actual = logits()
    with ops.use_backend("portable"):
        assert_close(actual, logits(), 1e-4)
    assert {"project", "route", "mix"} <= kernels_of(guarded)


# The machine code


def flat(x, *shape, **options):
    return flatten("weight", ops.Weight(empty(*shape), **options), x, *shape)


def call_a_layer(backend, width=4096, heads=4096, inner=12288, activation="silu", rank=0):
    """Qwen3-8B's by default."""

    def each(outputs, inputs):
        pair = empty(rank, inputs, dtype=torch.float32), empty(outputs, rank, dtype=torch.float32)
        return flat(x, outputs, inputs, lora=pair if rank else None)

    x, norm = empty(1, width), Norm(empty(width), 1e-6, 0.0, True)
    backend.fused_project(x, [each(heads, width), each(heads // 4, width), each(heads // 4, width)], Fusion(norm))
    backend.fused_project(x, [each(inner, width)] * 2, Fusion(norm, Gating(activation)))
    backend.fused_project(empty(1, inner), [each(width, inner)], Fusion(residual=Residual(x)))


def call_the_rest(backend):
    x = empty(1, 2048)
    shares, experts = backend.route(empty(1, 128), 8, True)
    backend.group(experts, 128)
    stacks = [flat(x, 128, 1536, 2048), flat(x, 128, 2048, 768)]
    backend.mix(x, shares, experts, stacks, Gating("silu"), False, Residual(x))
    backend.join(x, Residual(x, Norm(empty(2048), 1e-6, 1.0, False)))
    backend.softcap(x, 30.0)


def call_a_step(backend):
    call_the_rest(backend)
    call_a_layer(backend)


def call_other_shapes(backend):
    shapes = [(1024, 2048, 3072), (896, 896, 4864), (640, 1024, 2048), (2880, 4096, 2880), (8192, 8192, 28672)]
    for shape, activation in zip(shapes, ACTIVATIONS * 2, strict=False):
        call_a_layer(backend, *shape, activation)
    call_a_layer(backend, rank=16)
    call_a_layer(backend, 1024, 2048, 3072, rank=64)


def assert_sound(binaries):
    assert binaries and [binary for binary in binaries if binary.spills or not binary.fits] == []
    for binary in binaries:
        assert (binary.count("ACQBULK") > 0) == (binary.card == 90), binary  # the wait of a dependent launch


@pytest.mark.slow
def test_a_step_asks_for_its_weights_before_it_waits_and_changes_no_layout():
    binaries = compiled(call_a_step, 90)
    assert_sound(binaries)
    for binary in binaries[-3:]:
        before_the_wait = binary.instructions[: binary.instructions.index("ACQBULK")]
        assert before_the_wait.count("LDG.E.EF.128") >= 8, binary
        assert not any(name.startswith("STG") for name in before_the_wait)
        assert binary.shared <= 256, binary  # only for the sums across warps


@pytest.mark.release
@pytest.mark.parametrize(("call", "card"), list(product([call_a_step, call_other_shapes], [80, 89, 90])))
def test_no_kernel_of_a_step_spills(call, card):
    assert_sound(compiled(call, card))
