"""Every case, on every back end, against the reference in float64."""

import re

import pytest
import torch

from fakmodels import ops
from tests.checkpoints import relative_error
from tests.ops import cases
from tests.ops.cases import BF16, FP16, FP32, LARGE, PACKED, SMALL, assert_agrees, expected, placed, results


@ops.precision("exact")
def check(build, backend, device):
    case, dtype = build(), cases.activation_dtype(build)
    actual = results(case, device)
    assert_agrees(actual, expected(case), dtype)
    assert actual["output"].dtype == (FP32 if build.func is cases.loss else dtype)
    if not cases.is_interpreted(backend):
        with torch.no_grad():
            assert torch.equal(case.call(ops, placed(case.tensors, device)), actual["output"])


@pytest.mark.parametrize("build", SMALL)
def test_outputs_and_gradients_equal_the_reference(build, backend, device):
    check(build, backend, device)


@pytest.mark.parametrize("build", LARGE)
def test_sizes_that_cross_tiles(build, backend, device):
    cases.needs_speed(backend)
    check(build, backend, device)


@pytest.mark.parametrize("stored", [BF16, FP16, *PACKED])
@ops.precision("exact")
def test_a_matrix_too_large_to_convert_at_once(stored, backend, device):
    cases.needs_speed(backend)
    case = cases.linear(3, 2080, 2100, stored=stored)
    tensors = placed(case.tensors, dtype=torch.float64, frozen=["w"])
    wanted = cases.differentiate(case.call(ops.reference, tensors), tensors)
    assert_agrees(results(case, device, frozen=["w"]), wanted)


def test_a_loss_in_several_chunks(backend, device, monkeypatch):
    for name in ("_CPU_CHUNK", "_GPU_CHUNK"):
        monkeypatch.setattr(ops.core.head_chunks, name, 3 * 17)
    case = cases.loss(13, 5, 17, softcap=2.0, bias=True, rank=2)
    assert_agrees(results(case, device), expected(case))


# Sparse attention and the largest recurrences have no C kernel. The rest
# that are left out take the same paths as their neighbours.
THREADED = [
    entry
    for entry in LARGE
    if not re.search("indices|taps=17|delta-5x300|listed|linear-(2|7|13|70)x|moe-(17|70)x", entry.id)
]


@pytest.mark.parametrize("build", THREADED)
def test_c_kernels_give_the_same_bits_on_any_number_of_threads_on_the_cpu(build):
    case, runs = build(), []
    for threads in (1, 7):
        torch.set_num_threads(threads)
        with ops.use_backend("cpu"):
            runs.append(results(case, "cpu"))
            with ops.precision("exact"):
                runs[-1] |= {f"exact {name}": result for name, result in results(case, "cpu").items()}
        cases.assert_identical(runs[-1], runs[0])


@pytest.mark.slow
def test_offsets_past_two_to_the_31(backend, device):
    """Only three rows are ever touched, so on a CPU the 8 GiB between them are never given pages."""
    cases.needs_speed(backend)
    spread = torch.empty(2**31 + 128, device=device).as_strided((3, 64), (2**30 + 32, 1))
    spread.copy_(torch.randn(3, 64))
    small, ids = torch.randn(5, 64, device=device), torch.tensor([2], device=device)
    for op in (
        lambda x: ops.linear(x, small),
        lambda x: ops.linear(small, x).T,
        lambda x: ops.rms_norm(x, small[0]),
        lambda x: ops.gated_activation(x, x, activation="silu"),
        lambda x: ops.embedding(ids.clamp(max=len(x) - 1), x),
    ):
        assert relative_error(op(spread)[-1], op(spread[-1:].clone())[-1]) <= 1e-6
