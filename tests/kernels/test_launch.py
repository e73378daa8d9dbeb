"""Kernel arguments by name, formats that a kernel does not know, the optimiser's kernels, and forking."""

import multiprocessing

import pytest
import torch
from fakmodels.ops.backends.cpu import arguments

from fakmodels import ops


@pytest.fixture
def cpu():
    with ops.use_backend("cpu"):
        return ops.backends.running(torch.device("cpu"), torch.float32)


def test_arguments_go_by_name_in_any_order(cpu):
    x, out = torch.tensor([3.0, -50.0]), torch.empty(2)
    cpu.launch("softcap", out=out, cap=2, count=2, x=x)
    torch.testing.assert_close(out, 2 * (x / 2).tanh())


def test_wrong_names_and_wrong_pointees_are_refused(cpu):
    x = torch.ones(2)
    with pytest.raises(TypeError, match="wrong fields: count, size"):
        cpu.launch("add", x=x, y=x, size=2, out=x)
    with pytest.raises(TypeError, match=r"Add\.y points to float, not to torch\.bfloat16"):
        cpu.launch("add", x=x, y=x.bfloat16(), count=2, out=x)


def test_an_unknown_format_is_an_error_in_python_and_in_c(cpu):
    out = torch.zeros(1, 32)
    table = arguments.matrix(ops.quantize(torch.ones(1, 32), "int4"))
    fields = {
        "shard": table,
        "first": 0,
        "shard_rows": 1,
        "table_rows": 1,
        "width": 32,
        "ids": torch.tensor([0]),
        "count": 1,
        "scale": 1,
        "out": out,
    }
    with pytest.raises(ValueError, match="no format 'tq1_0'"):
        cpu.launch("gather_rows", **fields | {"shard": table | {"format": "tq1_0"}})
    words = cpu.kernels._known["gather_rows"].layout.words(fields)
    with pytest.raises(ValueError, match="format that it does not take"):
        cpu.kernels.submit("gather_rows", [99, *words[1:]])
    assert not out.any()


def test_one_adamw_step_equals_torchs_in_float64(cpu):
    weight, grad = torch.randn(2, 70_001).bfloat16()
    exp_avg, exp_avg_sq = torch.zeros(2, 70_001).bfloat16()
    low = torch.zeros(70_001, dtype=torch.int16)
    wanted = weight.double().requires_grad_()
    wanted.grad = grad.double() / 2
    torch.optim.AdamW([wanted], lr=1e-4, weight_decay=0.1).step()

    step = ops.backends.AdamWStep(0.5, 0.9, 0.999, 1e-8, 1 - 1e-5, 1e-4 / 0.1, 0.001**0.5, threshold=2**15)
    cpu.adamw(weight, low, grad, exp_avg, exp_avg_sq, step)
    whole = (weight.float().view(torch.int32) + low).view(torch.float32)
    torch.testing.assert_close(whole.double(), wanted.detach(), rtol=3e-7, atol=1e-9)
    torch.testing.assert_close(exp_avg_sq.double(), 0.001 * wanted.grad.square(), rtol=2**-8, atol=0)
    torch.testing.assert_close(cpu.squared_norm(grad).double(), grad.double().square().sum(), rtol=1e-5, atol=0)


def _multiply(x, wanted):
    assert torch.equal(ops.linear(x, x), wanted)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_kernels_after_its_parent_has(cpu):
    torch.set_num_threads(2)
    x = torch.randn(300, 300)
    child = multiprocessing.get_context("fork").Process(target=_multiply, args=(x, ops.linear(x, x)))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
