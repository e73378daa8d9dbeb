"""Known values and exact promises of the gates, embedding, router, experts, RoPE and packed formats."""

import math

import pytest
import torch
import torch.nn.functional as F

from fakmodels import ops
from tests.checkpoints import relative_error
from tests.ops import cases
from tests.ops.cases import ACTIVATIONS, assert_agrees, expected, results

EPS = torch.finfo(torch.float32).eps


def test_portable_swiglu_is_the_plain_expression(device):
    x, gate, up, down = (torch.randn(shape).to(device) for shape in ((7, 33), (70, 33), (70, 33), (33, 70)))
    with ops.use_backend("portable"):
        out = ops.gated_ffn(x, gate, up, down, activation="silu")
    assert torch.equal(out, F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down))


@pytest.mark.parametrize(("activation", "form"), [("gelu_tanh", "tanh"), ("gelu_erf", "none")])
def test_geglu_with_biases(activation, form, backend, device):
    x, gate, up, down = torch.randn(6, 5), torch.nn.Linear(5, 8), torch.nn.Linear(5, 8), torch.nn.Linear(8, 5)
    weights = [ops.Weight(layer.weight.to(device), bias=layer.bias.to(device)) for layer in (gate, up, down)]
    out = ops.gated_ffn(x.to(device), *weights, activation=activation)
    assert relative_error(out, down(F.gelu(gate(x), approximate=form) * up(x))) <= 1e-6


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_gate_is_within_a_few_epsilons(activation, backend, device):
    far = torch.logspace(-30, 30, 241)
    gate = torch.cat((torch.linspace(-20, 20, 4001), torch.linspace(-120, 120, 481), far, -far))
    up = torch.randn_like(gate) * 4
    leaves = [x.to(device, copy=True).requires_grad_() for x in (gate, up)]
    exact = [x.double().requires_grad_() for x in (gate, up)]
    out, wanted = (
        o.gated_activation(*inputs, activation=activation) for o, inputs in ((ops, leaves), (ops.reference, exact))
    )
    factor = (up.clamp(-7, 7) + 1 if activation == "clamped_swiglu" else up).abs()
    assert ((out.cpu() - wanted).abs() <= 4 * EPS * gate.abs().clamp(min=1) * factor).all()
    (dgate, dup), (wanted_dgate, wanted_dup) = (
        torch.autograd.grad(out.sum(), leaves),
        torch.autograd.grad(wanted.sum(), exact),
    )
    assert ((dup.cpu() - wanted_dup).abs() <= 4 * EPS * gate.abs().clamp(min=1)).all()
    assert ((dgate.cpu() - wanted_dgate).abs() <= 32 * EPS * factor).all()


def test_erf_gelu_values(backend):
    x = torch.tensor([-2.0, -1, 0, 1, 2], dtype=torch.float64)
    wanted = [-0.04550026389635842, -0.15865525393145707, 0, 0.8413447460685429, 1.9544997361036416]
    assert ops.gated_activation(x, torch.ones_like(x), activation="gelu_erf").tolist() == pytest.approx(
        wanted, abs=1e-7
    )


def test_the_two_gelus_differ_where_they_should(backend, device):
    x = torch.linspace(-4, 4, 801, device=device)
    erf, tanh = (ops.gated_activation(x, torch.ones_like(x), activation=name) for name in ("gelu_erf", "gelu_tanh"))
    gap = (erf - tanh).abs()
    assert 4e-4 < gap.max() < 5e-4 and abs(x[gap.argmax()].abs() - 2.7) < 0.05


@pytest.mark.parametrize("stored", [torch.float32, *cases.PACKED], ids=str)
@ops.precision("exact")
def test_a_clamped_value_passes_no_gradient(stored, backend, device):
    """With x = 0 the biases are the pre-activations: each of -20, 0 and 20 for the gate meets each for up."""
    levels = torch.tensor([-20.0, 0, 20])
    gate, up = levels.repeat(11)[:32], levels.repeat_interleave(3).repeat(4)[:32]
    tensors = cases.moe(2, 32, 32, "interleaved", experts=2, stored=stored, bias=True).tensors
    tensors |= {"x": torch.zeros(2, 32), "gate.bias": torch.stack((gate, up), 1).flatten().repeat(2, 1)}

    def call(o, t):
        inputs = t["x"], t["weights"], t["experts"], cases.weight(t, "gate"), None, cases.weight(t, "down")
        return o.moe(*inputs, activation="clamped_swiglu", interleaved=True)

    actual = results(cases.Case(call, tensors), device)
    assert_agrees(actual, expected(cases.Case(call, tensors)))
    dgate, dup = actual["gate.bias"].cpu().view(2, 32, 2).unbind(2)
    assert not dgate[:, gate == 20].any() and not dup[:, up != 0].any() and dgate[:, gate == 0].all()


def test_the_residual_is_an_exact_add(backend, device):
    x, y = (torch.randn(7, 33) * 10 ** (5 * torch.randn(7, 33)) for _ in "xy")
    assert torch.equal(ops.add(x.to(device), y.to(device)).cpu(), (x.double() + y.double()).float())


def table_grad(ids, grad, rows=6, **options):
    table = torch.zeros(rows, grad.shape[1], dtype=grad.dtype, device=grad.device, requires_grad=True)
    return torch.autograd.grad(ops.embedding(torch.as_tensor(ids, device=grad.device), table, **options), table, grad)[
        0
    ]


def test_repeated_ids_add_their_gradients(backend, device):
    grad = torch.tensor([[1.0], [10], [100], [1000]], device=device)
    assert table_grad([2, 0, 2, 5], grad).flatten().tolist() == [10, 0, 101, 0, 0, 1000]
    assert table_grad([3, 3, 3, 0], grad, padding_idx=0).flatten().tolist() == [0, 0, 0, 111, 0, 0]


def test_bfloat16_gradients_are_summed_in_float32(backend, device):
    assert table_grad([1] * 4096, torch.ones(4096, 2, dtype=torch.bfloat16, device=device))[1].tolist() == [4096] * 2


def test_the_scatter_add_is_the_same_on_any_number_of_threads(backend, device):
    ids, grad, runs = torch.randint(50, (4096,)), torch.randn(4096, 64).to(device), []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        runs.append(table_grad(ids, grad, rows=50))
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])


def test_routing_worked_by_hand(backend, device):
    logits = torch.tensor([[2.0, 3, 2, -2]], device=device)
    weights, experts = ops.route(logits, 2, renormalize=True)
    assert experts.tolist() == [[1, 0]]
    assert weights[0].tolist() == pytest.approx([1 / (1 + 1 / math.e), 1 / (1 + math.e)], abs=1e-6)
    total = 1 + 2 / math.e + math.e**-5
    assert ops.route(logits, 2, renormalize=False)[0][0].tolist() == pytest.approx(
        [1 / total, 1 / math.e / total], abs=1e-6
    )
    # At x = 1, expert e is 3 * silu(e + 1) * 2. silu(2) is 1.7615942, and silu(1) is 0.7310586.
    gate = torch.arange(1.0, 5, device=device).view(4, 1, 1)
    out = ops.moe(gate[0], weights, experts, gate, gate * 0 + 2, gate * 0 + 3, activation="silu")
    assert out.item() == pytest.approx(6 * (0.7310586 * 1.7615942 + 0.2689414 * 0.7310586), abs=1e-5)


@pytest.mark.parametrize(("count", "k"), [(8, 2), (32, 4), (128, 8)])
def test_ties_go_to_the_lower_index(count, k, backend, device):
    logits = torch.cat((torch.zeros(1, count), torch.randint(3, (8, count)).float())).to(device)
    experts = ops.route(logits, k, renormalize=False)[1]
    assert experts[0].tolist() == list(range(k))
    assert torch.equal(experts, ops.reference.route(logits, k, renormalize=False)[1])


def test_idle_experts_get_zero_gradients_and_are_never_read(backend, device):
    call, tensors = cases.moe(7, 5, 4, experts=4, bias=True, rank=2)
    del tensors["weights"], tensors["experts"]
    tensors["logits"] = torch.randn(7, 4) + torch.tensor([0, 9, 0, 9])

    def routed(o, t):
        weights, experts = o.route(t["logits"], 2, renormalize=True)
        return call(o, t | {"weights": weights, "experts": experts})

    wanted = expected(cases.Case(routed, tensors))
    for name in ("gate", "up", "down"):
        tensors[name][0::2] = torch.nan
    actual = results(cases.Case(routed, tensors), device)
    assert_agrees(actual, wanted)
    assert not any(grad[0::2].any() for name, grad in actual.items() if name.startswith(("gate", "up", "down")))


def test_a_loss_without_labels_is_zero(backend, device):
    case = cases.loss(4, 5, 7)
    case.tensors["labels"][:] = -100
    assert not any(tensor.any() for tensor in results(case, device).values())


def test_a_loss_with_huge_logits(backend, device):
    case = cases.loss(7, 5, 70)
    case.tensors["x"] *= 1e4
    assert_agrees(results(case, device), expected(case))


LLAMA_31 = ops.Rope(128, 5e5, "llama3", factor=8, original_context=8192, slow_turns=1, fast_turns=4)
GPT_OSS = ops.Rope(64, 1.5e5, "yarn", factor=32, original_context=4096, truncate=False, amplitude=1.3465736)


@pytest.mark.parametrize(
    ("rope", "known"),
    [
        (LLAMA_31, {28: 3.211446e-3, 32: 5.248460e-4, 35: 9.556212e-5}),
        (GPT_OSS, {9: 3.170570e-2, 12: 6.794959e-3, 17: 1.293187e-4}),
        (ops.Rope(4, 100.0), {0: 1, 1: 0.1}),
        (ops.Rope(4, 100.0, "linear", factor=8), {0: 0.125, 1: 0.0125}),
        (ops.Rope(14, 1e4, "yarn", factor=4, original_context=512), {0: 1, 6: 1e4 ** (-12 / 14) / 4}),
    ],
)
def test_rope_frequencies(rope, known, backend, device):
    positions = torch.tensor([[1, 0, 2, 17], [5, 6, 7, 64]], device=device)
    tables = rope.table(positions), ops.reference.rope_table(rope, positions)
    assert max(map(relative_error, *tables)) <= 1e-5
    for cos, sin in tables:
        assert {i: math.atan2(sin[0, 0, i], cos[0, 0, i]) for i in known} == pytest.approx(known, rel=2e-6)


def test_rope_far_into_a_long_text(backend, device):
    """The angle is a float32 product, as in transformers; its cosine must then be right however large it is."""
    positions = torch.tensor([[4095, 32_767, 131_071, 1_000_003]])
    angles = (positions[..., None] * LLAMA_31.frequencies()).double()
    assert max(map(relative_error, LLAMA_31.table(positions.to(device)), (angles.cos(), angles.sin()))) <= 1e-6


def test_rounding_orders_of_the_norm(backend, device):
    x, weight = torch.randn(13, 96).bfloat16(), torch.randn(96).bfloat16()
    normed = F.rms_norm(x.float(), [96], eps=1e-6)
    for options, wanted in (
        ({"round_first": True}, weight * normed.bfloat16()),
        ({}, (weight * normed).bfloat16()),
        ({"offset": 1.0}, ((1 + weight.float()) * normed).bfloat16()),
    ):
        out = ops.rms_norm(x.to(device), weight.to(device), **options).cpu()
        assert (out != wanted).float().mean() < 0.01  # the wrong order changes a quarter of them


@ops.precision("exact")
def test_mxfp4_codes(backend, device):
    blocks = torch.zeros(1, 1, 16, dtype=torch.uint8, device=device)
    blocks[0, 0, 0] = 0xA7
    packed = ops.Packed(blocks, torch.full((1, 1), 126, dtype=torch.uint8, device=device))
    for values in (ops.linear(torch.eye(32, device=device), packed), ops.reference.unpack(packed, torch.float32)):
        assert values.flatten().tolist() == [3, -0.5] + [0] * 30


@pytest.mark.parametrize("stored", cases.PACKED)
@ops.precision("exact")
def test_unpacking_is_exact(stored, backend, device):
    packed = cases.matrix(200, 64, stored=stored)
    if stored == "mxfp4":
        packed.scales[:] = torch.arange(28, 228)[:, None]
    else:
        packed.scales[:100] = torch.arange(100)[:, None]  # zero, and subnormal in float16
    wanted = ops.reference.unpack(packed, torch.float32)
    (packed,) = cases.placed({"": packed}, device).values()
    assert torch.equal(packed.unpack().cpu(), wanted)
    assert torch.equal(ops.embedding(torch.arange(200, device=device), packed).cpu(), wanted)
    assert torch.equal(ops.linear(torch.eye(64, device=device), packed).T.cpu(), wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("format", "divisor", "low", "high"), [("int8", 127, -127, 127), ("int4", -8, -8, 7)])
def test_quantising_is_no_worse_than_plain_rounding(format, divisor, low, high, dtype, backend, device):
    matrix = torch.randn(3, 70, 96).to(dtype)
    matrix[0, 0] = 0
    blocks = matrix.float().view(-1, 32)
    scales = (blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / divisor).half().float()
    plain = (blocks / scales).nan_to_num().round().clamp(low, high) * scales
    ours = ops.reference.unpack(ops.quantize(matrix.to(device), format), torch.float32).cpu().view(-1, 32)
    assert (ours - blocks).norm() <= 1.001 * (plain - blocks).norm()
    if format == "int4":  # which counts each error by its value
        assert ((ours - blocks) * blocks).norm() <= 0.97 * ((plain - blocks) * blocks).norm()
    assert not ours[:3].any()


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_quantising_is_the_same_on_any_number_of_cpu_threads(format):
    matrix, runs = torch.randn(300, 1120), []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        with ops.use_backend("cpu"):
            runs.append(ops.quantize(matrix, format).unpack())
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])
