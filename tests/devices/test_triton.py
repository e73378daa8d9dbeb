"""The Triton kernels against the portable back end: in the interpreter, or for real with --device cuda."""

import os
import subprocess
import sys

import pytest
import torch

import fakmodels
from fakmodels import ops
from tests.devices import interpreter
from tests.devices.cases import (
    CASES,
    assert_close,
    loss_and_gradients,
    normal,
    pack_and_adapt,
    packed,
    results,
    tiny,
)
from tests.ops import cases as op_cases

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _triton_is_ready(device):
    if device.type == "mps":
        pytest.skip("Triton does not run on MPS")
    interpreter.quicken()


def on_both(compute):
    with ops.use_backend("triton"):
        actual = compute()
    with ops.use_backend("portable"):
        return actual, compute()


@ops.precision("exact")
def check(call, arguments, device, dtype=torch.float32):
    """Against float32 on the same rounded inputs. 16-bit results may be off by a few roundings."""
    arguments = [x.to(dtype) if x.is_floating_point() else x for x in arguments]
    with ops.use_backend("triton"):
        actual = results(call, arguments, device, dtype)
    with ops.use_backend("portable"):
        expected = results(call, arguments)
    assert_close(actual, expected, max(1e-5, 2 * torch.finfo(dtype).eps))


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_each_op_equals_the_portable_one(name, dtype, device):
    call, draw = CASES[name]
    check(call, draw(7), device, dtype)


@pytest.mark.parametrize(("window", "newest"), [(None, 399), (300, 1000)])
def test_decoding_with_split_keys(window, newest, device):
    def call(q, k, v, keys, values, sinks, positions):
        with torch.no_grad():
            return ops.cached_attention(q, k, v, keys.clone(), values.clone(), positions, sinks=sinks, window=window)

    new = [torch.randn(3, heads, 1, 16) for heads in (4, 2, 2)]
    check(call, [*new, *torch.randn(2, 3, 2, 400, 16), normal(4), torch.tensor([[newest], [2], [-1]])], device)


@pytest.mark.parametrize("format", ["dense", "int8", "int4", "mxfp4"])
@pytest.mark.parametrize("rows", [1, 70])
def test_products_over_several_tiles(format, rows, device):
    def call(x, data, scales=None):
        return ops.linear(x, data.bfloat16().detach() if scales is None else ops.Packed(data, scales))

    check(
        call,
        [normal(rows, 544), *([torch.randint(-9, 9, (70, 544))] if format == "dense" else packed(format, 70, 544))],
        device,
    )


@pytest.mark.parametrize("tokens", [1, 90])
def test_experts_over_several_tiles(tokens, device):
    call, draw = CASES["moe mxfp4 with LoRA"]
    x, weights, experts, *others = draw(tokens)
    experts[:, 0] = 4  # one busy expert
    check(call, [x, weights, experts, *others], device)


def test_the_loss_over_several_tiles(device):
    check(ops.linear_cross_entropy, [normal(3, 16), 9 * normal(9000, 16), torch.tensor([0, 8999, 8192])], device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "format"),
    [("tiny-gemma", None), ("tiny-gpt-oss", "int4"), pytest.param("deepseek_v32", None, marks=pytest.mark.release)],
)
@ops.precision("exact")
def test_a_model_has_the_same_gradients(family, format, device):
    model = pack_and_adapt(tiny(family, device), format) if format else tiny(family, device)
    ids, positions = torch.randint(419, (1, 12), device=device), torch.arange(12, device=device)[None] % 9
    assert_close(*on_both(lambda: loss_and_gradients(model, ids, position_ids=positions)), 5e-5)


@pytest.mark.slow
def test_an_engine_with_several_rows_decodes_the_same(device):
    model, prompts = tiny("gemma4_text", device), [[5, 6, 7, 5, 6], [9, 8]]
    actual, expected = on_both(lambda: fakmodels.generate(model, prompts, 2, stop_ids=(), draft="off"))
    assert actual == expected


def test_offsets_past_2_to_the_31(device):
    """Only the two rows are ever touched, so a CPU does not commit the memory between them."""
    x = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device).as_strided((3, 32), (2**30 + 8, 1))
    x.copy_(normal(3, 32))
    weight = ops.quantize(normal(8, 32).to(device), "int8")
    calls = [
        lambda x: ops.linear(x, weight),
        lambda x: ops.rms_norm(x, torch.ones(32, device=device)),
        lambda x: ops.gated_activation(x, x, activation="silu"),
        lambda x: ops.attention(*[x[None, None]] * 3),
    ]
    with ops.use_backend("triton"):
        assert all(torch.equal(call(x), call(x.contiguous())) for call in calls)


def without_the_interpreter(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def test_forcing_triton_on_a_cpu_without_the_interpreter_is_an_error():
    code = "from fakmodels import ops\nwith ops.use_backend('triton'): ops.backend('cpu')"
    assert "ValueError: the triton back end needs CUDA tensors" in without_the_interpreter("-c", code).stderr


@pytest.mark.parametrize("format", ["q4_1", "nf4", "mxfp4_gguf"])
def test_a_format_without_a_kernel_goes_to_the_portable_matmul(format, device):
    stack = op_cases.matrix(2, 32, 256, stored=format).map(lambda stored: stored.to(device))
    x, offsets = normal(3, 256).to(device), torch.tensor([0, 1, 3], device=device)

    def products():
        backend = ops.backends.select(x.device, x.dtype)
        y = backend.matmul(x, stack, offsets)
        return [y, backend.matmul(y, stack.mT, offsets), backend.matmul(x[:1], stack[0])]

    assert all(map(torch.equal, *on_both(products)))
