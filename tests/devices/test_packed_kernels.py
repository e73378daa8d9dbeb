"""The kernels that read packed matrices: their values in every format, and their machine code."""

import re
from functools import partial
from itertools import pairwise

import pytest
import torch
from fakmodels.ops.core.activation import Gating
from fakmodels.ops.core.fusion import Fusion, Norm, Residual
from fakmodels.ops.core.weight import flatten

from fakmodels import ops
from fakmodels.ops import reference
from tests.devices.ahead_of_time import CARDS, compiled, empty
from tests.devices.cases import assert_close, normal
from tests.devices.test_fused_step import guarded, kernels_of, normed  # noqa: F401
from tests.ops import cases

pytest.importorskip("triton")

from fakmodels.ops.backends.triton import one_token, packed, products
from fakmodels.ops.backends.triton.stored import FORMATS

# ruff: noqa: F811


def matrix(device, format, *shape):
    """Packed, and in float64 from the reference's own decoder."""
    with torch.device("cpu"):
        made = cases.matrix(*shape, stored=format, group=64 if format in ("fp8", "affine4", "affine8") else None)
        exact = reference.unpack(made, torch.float64)
    return made.map(lambda tensor: tensor.to(device)), exact.to(device)


def width_of(format):
    """One that no tile divides. In three of GGUF's types, every other row then begins in the middle of a word."""
    return 768 if format.endswith("_k") else 288 if format.endswith("_0") else 320


@pytest.mark.parametrize("format", FORMATS)
def test_each_kernel_reads_each_format(format, guarded, device):
    width = width_of(format)
    w, exact = matrix(device, format, 3, width)
    x, bias, into, ids = normal(5, width), normal(3), normal(5, 3).bfloat16(), torch.tensor([2, 0, 2])
    assert_close([packed.unpack(w, None, torch.float32), packed.unpack(w, ids, torch.float32)], [exact, exact[ids]])
    assert_close([one_token.matmul(x[:1], w, bias)], [x[:1].double() @ exact.T + bias])
    expected = into + 0.5 * x.bfloat16().double() @ exact.T + bias
    assert_close([packed.few_tokens(x.bfloat16(), w, None, bias, 0.5, into)], [expected], 6e-3)


@pytest.mark.parametrize(("format", "tokens"), [("q4_k", 20), ("nvfp4", 64)])
def test_few_tokens_in_float16_and_in_an_h100s_tiles(format, tokens, guarded, device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(packed, "capability", lambda device: (9, 0))
    w, exact = matrix(device, format, 70, 256)
    x = normal(tokens, 256).half()
    assert_close([guarded.matmul(x, w)], [x.double() @ exact.T], 1e-3)
    assert kernels_of(guarded) == {"few_tokens"}


def test_mixed_formats_share_a_launch_with_the_norm(guarded, device):
    """As q, k and v of a Q4_K_M file do, or a recurrent layer's gates, which stay unquantised."""
    weights, exact = zip(*(matrix(device, format, 3, 256) for format in ("q4_k", "q6_k", "q8_0")), strict=True)
    dense, x, norm = normal(2, 256), normal(1, 256), Norm(normal(256), 1e-6, 1.0, False)
    actual = ops.fusion.multi_linear(x, [ops.Weight(each) for each in (*weights, dense)], norm)
    assert_close(actual, [normed(x, norm) @ each.T for each in (*exact, dense.double())])
    assert kernels_of(guarded) == {"project"}


@pytest.mark.parametrize("formats", [("q4_k", "q5_k"), ("int4", "int8")])
def test_a_gate_and_an_up_in_two_formats(formats, guarded, device):
    (gate, exact_gate), (up, exact_up) = (matrix(device, format, 8, 256) for format in formats)
    x = normal(1, 256)
    flat = [flatten("weight", each, x, 8, 256) for each in (gate, up)]
    expected = torch.nn.functional.silu(x.double() @ exact_gate.T) * (x.double() @ exact_up.T)
    assert_close(guarded.fused_project(x, flat, Fusion(gating=Gating("silu"))), [expected])
    assert ("project" in kernels_of(guarded)) == (formats[0] == "q4_k")  # those two read x in the same order


@pytest.mark.parametrize(("up", "down", "inner"), [("mxfp4", "mxfp4", 32), (None, "q6_k", 256)])
def test_packed_experts_of_one_token(up, down, inner, guarded, device):
    both, exact_both = matrix(device, up, 3, 2 * inner, 32) if up else [normal(3, 2 * inner, 32)] * 2
    down, exact_down = matrix(device, down, 3, 4, inner)
    x, shares, experts = normal(1, 32), torch.rand(1, 2), torch.tensor([[2, 1]])
    options = {"activation": "clamped_swiglu", "interleaved": True}
    expected = reference.moe(x.double(), shares.double(), experts, exact_both.double(), None, exact_down, **options)
    assert_close([ops.moe(x, shares, experts, both, None, down, **options)], [expected])
    assert kernels_of(guarded) == {"mix"}


@pytest.mark.parametrize(
    ("format", "edges", "kernel"),
    [("int4", [0, 19, 19, 22], "few_tokens"), ("q4_0", [0, 9, 9, 260], "_by_pieces"), ("nf4", [0, 260], "_by_pieces")],
)
def test_packed_experts_of_more_tokens_in_both_directions(format, edges, kernel, guarded, device, monkeypatch):
    monkeypatch.setattr(products, "_MOST_UNPACKED", 2 * 2 * 8 * 64)  # two experts at a time
    stack, exact = matrix(device, format, len(edges) - 1, 8, 64)
    x, bias, offsets = normal(edges[-1], 64).half(), normal(len(edges) - 1, 8), torch.tensor(edges)
    spans = list(enumerate(slice(*ends) for ends in pairwise(edges)))
    y = guarded.matmul(x, stack, offsets, bias=bias)
    assert kernel in kernels_of(guarded)
    assert_close([y], [torch.cat([x[span].double() @ exact[e].T + bias[e] for e, span in spans])], 1e-3)
    expected = x + torch.cat([y[span].double() @ exact[e] for e, span in spans])
    assert_close([guarded.matmul(y, stack.mT, offsets, into=x)], [expected], 1e-3)


@pytest.mark.parametrize("most", [2**28, 64])
def test_many_tokens_and_the_backward_pass_unpack_the_matrix(most, guarded, device, monkeypatch):
    monkeypatch.setattr(products, "_MOST_UNPACKED", most)
    w, exact = matrix(device, "q4_k", 6, 256)
    x, ids = normal(70, 256), torch.tensor([5, 1])
    y = guarded.matmul(x, w)
    actual = y, guarded.matmul(y, w.mT), ops.embedding(ids, w, scale=2.0)
    assert_close(actual, [x.double() @ exact.T, y.double() @ exact, 2 * exact[ids]])
    assert kernels_of(guarded) == {"unpack"}


# The machine code


def meta(format, *shape):
    return ops.Packed.empty(shape, format, torch.device("meta"))


def call_format(backend, format, tokens=(1, 16, 4096)):
    for count in tokens:
        backend.matmul(empty(count, 4096), meta(format, 4096, 4096))


def call_formats(backend, tokens):
    for format in FORMATS:
        call_format(backend, format, tokens)


def call_layer(backend, format, width=4096, inner=12288):
    x, norm = empty(1, width), Norm(empty(width), 1e-6, 0.0, True)

    def flat(format, *shape):
        return flatten("weight", meta(format, *shape), x, *shape)

    other = "q6_k" if format == "q4_k" else format
    backend.fused_project(x, [flat(format, 4096, width), flat(other, 1024, width)], Fusion(norm))
    backend.fused_project(x, [flat(format, inner, width)] * 2, Fusion(norm, Gating("silu")))
    backend.fused_project(empty(1, inner), [flat(other, width, inner)], Fusion(residual=Residual(x)))


def call_experts(backend, format="mxfp4", width=2880, inner=2880):
    """gpt-oss-20b's by default."""
    x, offsets = empty(1, width), empty(33, dtype=torch.long)
    stacks = [
        ops.Weight(meta(format, 32, *shape), bias=empty(32, shape[0])) for shape in ((2 * inner, width), (width, inner))
    ]
    flat = [flatten("weight", each, x, *each.base.shape) for each in stacks]
    backend.mix(x, empty(1, 4), empty(1, 4, dtype=torch.long), flat, Gating("clamped_swiglu"), True, Residual(x))
    backend.matmul(empty(64, width), stacks[0].base, offsets, bias=stacks[0].bias)


def call_models(backend):
    call_layer(backend, "q4_k")
    call_experts(backend)
    call_format(backend, "int4", (32,))


def assert_sound(binaries):
    assert binaries and [binary for binary in binaries if binary.spills or not binary.fits] == []
    for binary in binaries:
        if binary.name.endswith("_one"):  # dozens would mean that two loads disagree on their layout
            assert binary.count("BAR") <= 16, binary
        if binary.name == "few_kernel":  # no step begins before the tensor core has read the registers of the last
            assert set(re.findall(r"gsb0, (0x\w+)", binary.sass)) == ({"0x0"} if binary.card == 90 else set()), binary


@pytest.mark.slow
def test_int4_keeps_the_code_that_was_measured():
    one, few, _, unpack = binaries = compiled(partial(call_format, format="int4"), 90)
    assert_sound(binaries)
    assert one.count("LDG.E.128") == 12 and one.count("BAR") <= 4 and one.count("STS") <= 10 and one.registers <= 96
    assert len(one.instructions) < 1300  # for a thread's 256 weights
    assert few.count("HGMMA") == 16 and few.count("LDG.") == 0 and few.registers <= 168 and few.shared <= 60 * 1024
    assert unpack.count("STG") == unpack.count("STG.E.128") and unpack.count("BAR") == 0


@pytest.mark.release
@pytest.mark.parametrize("card", CARDS)
def test_a_q4_k_m_layer_and_gpt_oss_spill_on_no_card(card):
    assert_sound(compiled(call_models, card))


@pytest.mark.release
@pytest.mark.parametrize(("card", "tokens"), [(90, (1, 16, 64, 4096)), (89, (64,))], ids=["90", "89"])
def test_no_format_spills(card, tokens):
    """sm_80 has the tiles of sm_89, and more shared memory."""
    assert_sound(compiled(partial(call_formats, tokens=tokens), card))
