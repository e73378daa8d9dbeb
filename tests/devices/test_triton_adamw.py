"""The kernel that updates bfloat16 weights."""

import pytest
import torch

from fakmodels import ops
from tests.devices import ahead_of_time, interpreter
from tests.devices.ahead_of_time import empty

pytest.importorskip("triton")
STEP = ops.backends.AdamWStep(
    0.3, 0.9, 0.999, 1e-8, shrink=0.9999, step_size=1e-4, sqrt_correction2=0.2, threshold=40503
)


@pytest.mark.parametrize("grad_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_it_equals_the_portable_update_down_to_the_lower_halves(device, grad_dtype):
    from fakmodels.ops.backends.triton.backend import Triton

    if device.type == "mps":
        pytest.skip("Triton does not run on MPS")
    interpreter.quicken()
    weight, exp_avg, root, grad = torch.randn(4, 30, 50, device=device)
    low = torch.randint(-(2**15), 2**15, weight.shape, device=device).short()
    start = weight.bfloat16(), low, grad.to(grad_dtype), exp_avg.bfloat16(), (root.square() + 0.1).bfloat16()
    backend, results = Triton(device, is_guarded=True), []
    for each in (backend, ops.backends.PORTABLE):
        weight, low, grad, *moments = tensors = [x.clone() for x in start]
        each.adamw(*tensors, STEP)
        whole = weight.float().view(torch.int32).add_(low).view(torch.float32)
        results.append((whole, each.squared_norm(grad), torch.stack(moments)))
    (whole, norm, moments), (expected_whole, expected_norm, expected_moments) = results
    assert backend.guard.faults == {}
    torch.testing.assert_close(whole, expected_whole, rtol=5e-7, atol=1e-9)
    torch.testing.assert_close(norm, expected_norm, rtol=1e-5, atol=0)
    torch.testing.assert_close(moments, expected_moments)
    assert (moments != expected_moments).float().mean() < 0.01


def update(backend):
    count = 3 * 2**30
    backend.adamw(empty(count), empty(count, dtype=torch.int16), empty(count), empty(count), empty(count), STEP)


@pytest.mark.slow
def test_it_compiles_to_wide_loads_without_spills():
    binaries = ahead_of_time.compiled(update)
    assert len(binaries) == 3
    assert all(each.spills == 0 and each.count("LDG.E.128") == each.count("LDG") == 5 for each in binaries)
