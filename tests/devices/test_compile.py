"""torch.compile and autocast. The default suite traces both passes; the slow one also generates code."""

import subprocess
import sys

import pytest
import torch
from fakmodels.ops.core.function import Op

from fakmodels import ops
from tests.devices.cases import CASES, assert_close, loss_and_gradients, pack_and_adapt, results, tiny

COMPILERS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
QUICK = ["embedding", "gated_ffn", "attention with every option", "moe mxfp4 with LoRA", "token_logprobs", "linear_kl"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "compiler"),
    [*((name, "aot_eager") for name in QUICK), *(pytest.param(n, "inductor", marks=pytest.mark.slow) for n in CASES)],
)
def test_a_compiled_op_equals_eager(name, compiler, device):
    call, draw = CASES[name]
    compiled = torch.compile(call, fullgraph=True, backend=compiler)
    for length in (7, 13) if compiler == "inductor" else (7,):  # the second is compiled for any length
        arguments = draw(length)
        assert_close(results(compiled, arguments, device), results(call, arguments, device))


@pytest.mark.parametrize(
    ("family", "compiler", "lengths"),
    [
        ("tiny-qwen3", "aot_eager", [7]),
        pytest.param("tiny-llama", "inductor", [7], marks=pytest.mark.slow),
        pytest.param("tiny-gemma", "aot_eager", [7], marks=pytest.mark.slow),
        pytest.param("tiny-qwen3-moe", "aot_eager", [7], marks=pytest.mark.slow),
        pytest.param("tiny-gpt-oss", "aot_eager", [7, 13], marks=pytest.mark.slow),
        pytest.param("deepseek_v32", "aot_eager", [13], marks=pytest.mark.release),
    ],
)
def test_a_model_compiles_without_a_graph_break(family, compiler, lengths, device):
    model = tiny(family, device)
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    for length in lengths:
        ids = torch.randint(419, (2, length), device=device)
        with torch.no_grad():
            assert_close([compiled(ids)], [model(ids)])
        packing = {"position_ids": torch.arange(length, device=device)[None] % 5}
        assert_close(loss_and_gradients(model, ids, compiled, **packing), loss_and_gradients(model, ids, **packing))


def test_a_result_that_is_also_an_intermediate_value_gets_its_gradient():
    class Doubling(Op):
        @staticmethod
        def forward(ctx, x):
            return (x + 0).mul_(2).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    x = torch.ones(3, requires_grad=True)
    torch.compile(lambda x: Doubling.apply(x), fullgraph=True, backend="aot_eager")(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.slow
@ops.precision("exact")
def test_a_packed_model_with_adapters_and_checkpointing_compiles(device):
    model = pack_and_adapt(tiny("tiny-llama", device), "int4").checkpoint_activations()
    ids = torch.randint(512, (2, 7), device=device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(loss_and_gradients(model, ids, compiled), loss_and_gradients(model, ids))


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("name", "place", "message"),
    [("embedding", 0, "token id 99"), ("linear_cross_entropy", 2, "label 99"), ("moe", 2, "expert 99")],
)
def test_bad_ids_raise_under_compile_and_the_device_stays_usable(name, place, message, compiler, device):
    call, draw = CASES[name]
    compiled, arguments = torch.compile(call, fullgraph=True, backend=compiler), draw(7)
    bad = [x.clone().fill_(99) if index == place else x for index, x in enumerate(arguments)]
    with pytest.raises(IndexError, match=message):
        results(compiled, bad, device)
    assert_close(results(compiled, arguments, device), results(call, arguments, device))


@pytest.mark.parametrize("name", ["linear", "gated_ffn", "attention", "moe", "linear_cross_entropy"])
def test_autocast_compiled_or_not_is_bfloat16_with_float32_gradients(name, device):
    call, draw = CASES[name]
    arguments = draw(7)

    def under_autocast(*tensors):
        with torch.autocast(device.type, torch.bfloat16):
            return call(*tensors)

    exact = results(call, arguments, device)
    for function in (under_autocast, torch.compile(under_autocast, fullgraph=True, backend="aot_eager")):
        out, *grads = results(function, arguments, device)
        assert out.dtype == (torch.float32 if name == "linear_cross_entropy" else torch.bfloat16)
        assert {grad.dtype for grad in grads} == {torch.float32}
        assert_close([out, *grads], exact, 4 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("family", ["tiny-gemma", "tiny-gpt-oss"])
def test_a_model_trains_and_decodes_under_autocast(family, device):
    model, ids = tiny(family, device), torch.randint(512, (2, 20), device=device)
    with torch.autocast(device.type, torch.bfloat16):
        loss = model(ids, labels=ids)
        with torch.no_grad():
            assert model(ids, cache=model.new_cache(2)).dtype == torch.bfloat16
    loss.backward()
    assert_close([loss], [model(ids, labels=ids)], torch.finfo(torch.bfloat16).eps)
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters())


def test_eager_use_imports_neither_the_compiler_nor_triton():
    code = (
        "import sys, torch, fakmodels; ids = torch.ones(1, 4, dtype=torch.long);"
        "fakmodels.build('tiny-gpt-oss')(ids, labels=ids).backward();"
        "assert not {'torch._dynamo', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
