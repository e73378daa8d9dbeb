"""The guard passes right kernels and turns off wrong ones: in Triton's interpreter, or for real with --device cuda."""

from types import SimpleNamespace

import pytest
import torch
from fakmodels.ops.backends.guard import Guard, mismatch

from fakmodels import ops
from tests.devices import interpreter
from tests.devices.cases import CASES, assert_close, normal, results

triton = pytest.importorskip("triton")
tl = triton.language

from fakmodels.ops.backends.triton import norm, scratch  # noqa: E402


@pytest.fixture
def guarded(device):
    backend = interpreter.guarded_backend(device)
    with ops.backends.as_chosen(backend):
        yield backend


@triton.jit
def copies(x, out, WIDTH: tl.constexpr):
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + places, tl.load(x + places))


def norm_that_copies(x, *_):
    """Wrong at any width that is a power of two, and Triton refuses to compile it for any other."""
    out = torch.empty_like(x)
    copies[(len(x),)](x, out, x.shape[1])
    return out


@pytest.mark.parametrize(("width", "cause"), [(32, "rms_norm gives wrong values (off by"), (24, "power of 2")])
def test_a_bad_kernel_is_named_once_and_the_portable_path_serves(width, cause, guarded, device, monkeypatch, caplog):
    monkeypatch.setattr(norm, "forward", norm_that_copies)
    for rows, dtype in ((3, torch.float32), (50, torch.float32), (3, torch.bfloat16)):
        x, weight = normal(rows, width).to(device, dtype), normal(width).to(device, dtype)
        assert torch.equal(guarded.rms_norm(x, weight, 1e-6, 0.0, False), torch.rms_norm(x, [width], weight, 1e-6))
    (notice,) = caplog.messages
    assert cause in notice and "portable" in notice and "\n" not in notice
    assert list(guarded.guard.faults.values()) == [notice]


def test_a_variant_is_checked_once_on_few_rows_and_apart_from_the_others(guarded, device, monkeypatch):
    right, shapes = norm.forward, []

    def wrong_if_wide(x, *arguments):
        shapes.append(tuple(x.shape))
        return right(x, *arguments) * (1.02 if x.shape[1] == 48 else 1)

    monkeypatch.setattr(norm, "forward", wrong_if_wide)
    for rows, width in ((64, 48), (64, 24), (5, 24), (5, 48)):
        x, weight = normal(rows, width).to(device), normal(width).to(device)
        assert_close([ops.rms_norm(x, weight)], [ops.reference.rms_norm(x, weight)])
    assert shapes == [(16, 48), (16, 24), (64, 24), (5, 24)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str)
def test_the_real_kernels_pass_and_the_check_leaves_no_trace(dtype, guarded, device):
    names = ["embedding", "gated_ffn", "rms_norm", "rope", "attention with every option", "cached_attention"]
    for name in [*names, "moe mxfp4 with LoRA", "linear_cross_entropy"]:
        call, draw = CASES[name]
        arguments = draw(7)
        seed = torch.get_rng_state()
        first = results(call, arguments, device, dtype)
        assert torch.equal(seed, torch.get_rng_state())
        with ops.use_backend("triton"):
            assert all(map(torch.equal, first, results(call, arguments, device, dtype))), name
    assert not guarded.guard.faults
    checked = {kernel for kernel, _ in guarded.guard._is_sound}
    assert len(checked) == (20 if dtype == torch.bfloat16 else 19)  # so the calls above did reach the kernels


def test_a_matrix_of_zeros_does_not_hide_a_fault(guarded, device, monkeypatch):
    """As an adapter's second matrix is at first."""
    monkeypatch.setattr("fakmodels.ops.backends.triton.matmul.matmul", lambda x, matrix, *_: -x @ matrix.T)
    guarded.matmul(normal(1, 9).to(device), torch.zeros(4, 9, device=device))
    assert "matmul" in guarded.guard.faults


def double(x):
    return 2 * x


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: x.mul_(2),
        lambda x: (2 * x).index_fill(0, torch.tensor([9]), 0),
        lambda x: (2 * x).index_fill(1, torch.tensor([3]), torch.nan),
        lambda x: 2 * x[:1],
    ],
    ids=["writes to its input", "one row", "NaN", "shape"],
)
def test_each_kind_of_fault_is_caught_before_it_meets_the_callers_tensors(kernel):
    guard, x = Guard(torch.device("cpu")), torch.ones(40, 8)
    assert guard.run(kernel, double, scratch.by_rows, (), x).eq(2).all() and x.eq(1).all()
    assert list(guard.faults) == ["double"]


def test_results_in_two_dtypes_agree_and_indices_must_be_equal():
    x, ids = torch.randn(4, 64), torch.tensor([50_000, 7])
    assert mismatch(x.bfloat16(), x) is None and mismatch((x, ids), (x.half(), ids.clone())) is None
    assert mismatch(ids + 1, ids)


def test_a_kernel_that_fails_later_is_turned_off_but_not_for_lack_of_memory(caplog):
    guard, errors = Guard(torch.device("cpu")), []

    def kernel(x):
        if errors:
            raise errors.pop()
        return x + x

    def run():
        return guard.run(kernel, double, scratch.by_rows, (), torch.ones(1, 2)).tolist()

    for _ in range(2):  # in the check, and after it
        errors.append(torch.OutOfMemoryError())
        with pytest.raises(torch.OutOfMemoryError):
            run()
        assert run() == [[2, 2]] and not guard.faults
    errors += [RuntimeError("no registers")] * 2
    assert run() == run() == [[2, 2]] and len(errors) == 1
    assert caplog.text.count("RuntimeError: no registers") == 1


@pytest.mark.parametrize(
    ("capability", "starts", "expected"),
    [((8, 0), True, "triton"), ((7, 5), True, "portable"), ((9, 0), False, "portable")],
)
def test_a_gpu_gets_guarded_triton_by_its_capability(capability, starts, expected, monkeypatch, caplog):
    def target():
        if not starts:
            raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr("triton.runtime.driver", SimpleNamespace(active=SimpleNamespace(get_current_target=target)))
    unused = torch.device("cuda", sum(capability) + 100)  # each device's back end is chosen once
    backend = ops.backends.running(unused, torch.bfloat16)
    assert backend is ops.backends.running(unused, torch.float32) and isinstance(backend, ops.backends.Graphed)
    assert backend.name == expected and (expected != "triton" or backend.run == backend.guard.run)
    assert caplog.text.count("Failed to find C compiler") == len(caplog.messages) == (not starts)
