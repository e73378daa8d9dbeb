"""The norms that are fused with a residual sum or with RoPE: their values, their use by layers, and their code."""

import pytest
import torch

from fakmodels import ops
from tests.devices import interpreter
from tests.devices.ahead_of_time import compiled, empty, meta_backend, noted_launches
from tests.devices.cases import assert_close, loss_and_gradients, tiny
from tests.ops import cases
from tests.ops.cases import BF16, FP16, FP32, case
from tests.ops.test_gradients import gradcheck

pytest.importorskip("triton")

from fakmodels.ops.backends.triton.backend import Triton
from fakmodels.ops.core.activation import Gating

TINY = [
    case(cases.residual_norm, 3, 5, offset=1.0),
    case(cases.residual_norm, 2, 2, 5, has_branch=False),
    case(cases.normed_rope, 2, 3, 6, offset=1.0, table_rows=1),
]
SMALL = [
    *TINY,
    case(cases.residual_norm, 70, 33, dtype=BF16, stored=BF16, round_first=True),
    case(cases.normed_rope, 2, 17, 14, dtype=FP16, stored=FP16, round_first=True),
]


class Fusing(ops.backends.Backend):
    """The portable forms, which no layer would choose by itself."""

    fuses_norms = True


@pytest.mark.parametrize("build", TINY)
def test_gradcheck(build):
    assert gradcheck(build())


@pytest.mark.parametrize("name", ["portable", "triton"])
@pytest.mark.parametrize("build", SMALL)
def test_each_gives_the_reference(build, name, device):
    if (name, device.type) == ("triton", "mps"):
        pytest.skip("Triton does not run on MPS")
    interpreter.quicken()
    example = build()
    with ops.use_backend(name):
        cases.assert_agrees(cases.results(example, device), cases.expected(example), cases.activation_dtype(build))


@pytest.mark.slow
def test_the_guard_passes_each_kernel(device):
    interpreter.quicken()
    backend = Triton(torch.empty(0, device=device).device, is_guarded=True)
    with ops.backends.as_chosen(backend):
        cases.results(cases.residual_norm(3, 16, dtype=BF16, stored=BF16), device)
        cases.results(cases.normed_rope(1, 2, 16, dtype=BF16, stored=BF16), device)
    assert not backend.guard.faults
    checked = {kernel.__name__ for kernel, _ in backend.guard._is_sound}
    assert checked >= {"add_forward", "add_backward", "rotate_forward", "rotate_backward", "weight_grad"}


@pytest.mark.parametrize("family", ["tiny-qwen3", "tiny-gemma", "tiny-gpt-oss", "granite", "olmo3", "qwen3_5_text"])
def test_a_model_has_the_same_gradients_with_them(family):
    model, ids = tiny(family), torch.randint(64, (1, 6))
    with ops.use_backend("portable"):
        expected = loss_and_gradients(model, ids)
    model.checkpoint_activations()
    with ops.backends.as_chosen(Fusing()):
        assert_close(loss_and_gradients(model, ids), expected, 5e-5)


@pytest.mark.parametrize("path", ["input_layernorm", "post_attention_layernorm", "self_attn.k_norm"])
def test_a_hooked_norm_is_still_called(path):
    model, ids = tiny("tiny-qwen3"), torch.randint(64, (1, 6))
    model.model.layers[1].get_submodule(path).register_forward_hook(lambda _, __, out: out * torch.nan)
    with ops.backends.as_chosen(Fusing()):
        assert model(ids, labels=ids).isnan()


@pytest.mark.parametrize("card", [89, 90])
def test_a_decoding_steps_norms_and_gates_start_early_where_the_card_allows(card):
    backend, x = meta_backend(), empty(1, 1024)
    with noted_launches(card) as launches:
        backend.rms_norm(x, x[0], 1e-6, 0.0, True)
        backend.gate(x, x, Gating("silu"))
    assert [(options["PDL"], options["launch_pdl"]) for _, _, options in launches] == [(card == 90,) * 2] * 2


def call_norms(backend, width=1024, heads=16, dim=128, dtype=BF16):
    x, q = empty(4096, width, dtype=dtype), empty(1, 4096, heads, dim, dtype=dtype)
    table = empty(2, 1, 4096, dim // 2, dtype=FP32)
    backend.add_norm(x, x, x[0], 1e-6, 0.0, True)
    backend.add_norm_backward(x, x, x, x[0], 1e-6, 0.0)
    backend.norm_weight_grad(x, x, 1e-6)
    backend.norm_rotate(q, empty(dim), *table, 1e-6, 0.0, True)
    backend.norm_rotate_backward(q, q, empty(dim), *table, 1e-6, 0.0)


def call_every_variant(backend):
    call_norms(backend)
    call_norms(backend, 5376, 32, 256, FP32)
    call_norms(backend, 1, 1, 2)


@pytest.mark.parametrize(
    ("call", "cards"),
    [
        pytest.param(call_norms, (90,), marks=pytest.mark.slow),
        pytest.param(call_every_variant, (80, 89, 90), marks=pytest.mark.release),
    ],
)
def test_the_kernels_fit_each_card_without_spills(call, cards):
    binaries = compiled(call, *cards)
    assert binaries and [binary for binary in binaries if binary.spills or not binary.fits] == []
