"""The matmuls of many tokens' experts, in the H100's tiles: their values, their machine code, and no wait."""

from itertools import pairwise
from unittest import mock

import pytest
import torch

from fakmodels import ops
from tests.devices import interpreter
from tests.devices.ahead_of_time import compiled, empty, meta_backend, noted_launches
from tests.devices.cases import assert_close, normal
from tests.devices.counting import counted

pytest.importorskip("triton")

from fakmodels.ops.backends.triton import matmul

EDGES = [0, 150, 150, 390]  # an expert with no rows, and two whose last tiles run into other rows


@pytest.fixture(autouse=True)
def _triton_is_ready(device):
    if device.type == "mps":
        pytest.skip("Triton does not run on MPS")
    interpreter.quicken()


@pytest.mark.parametrize("by_columns", [False, True])
def test_tiles_that_the_copy_engine_feeds(by_columns, device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(matmul, "capability", lambda device: (9, 0))
    x, into, bias = (normal(*shape).to(device, torch.float16) for shape in ((390, 128), (390, 264), (3, 264)))
    stack = (normal(3, 128, 264).mT if by_columns else normal(3, 264, 128)).to(device, torch.float16)
    stack[1] = torch.nan
    products = [0.5 * x[a:b].float() @ stack[e].float().T + bias[e] for e, (a, b) in enumerate(pairwise(EDGES))]
    expected = into + torch.cat(products)
    assert device.type != "cpu" or matmul.tile_shape(x, stack) == (128, 256, 64)
    assert_close([matmul.matmul(x, stack, torch.tensor(EDGES, device=device), bias, 0.5, into)], [expected], 1e-3)


def test_the_gradient_of_a_stack_over_several_tiles(device):
    grad, x = (normal(390, width).to(device, torch.float16) for width in (136, 20))
    expected = torch.stack([grad[a:b].float().T @ x[a:b].float() for a, b in pairwise(EDGES)])
    assert_close([matmul.grouped_outer(grad, x, torch.tensor(EDGES, device=device))], [expected], 1e-3)


def test_both_passes_of_a_mixture_never_wait_for_the_host():
    backend = meta_backend()
    x, logits, both, down = (
        empty(*shape).requires_grad_() for shape in ((4096, 2048), (4096, 128), (128, 1536, 2048), (128, 2048, 768))
    )
    with (
        mock.patch.object(ops.backends, "running", lambda device, dtype: backend),
        noted_launches() as launches,
        counted() as counts,
    ):
        chosen = ops.route(logits, 8, renormalize=True)
        ops.moe(x, *chosen, both, None, down, activation="silu", check_experts=False).sum().backward()
    names = [kernel.fn.__name__ for kernel, _, _ in launches]
    assert (counts.waits, counts.calls["sort"], names.count("_matmul"), names.count("_outer")) == (0, 0, 4, 2)


def call_gpt_oss(backend):
    x, stack, offsets = empty(16384, 2880), empty(32, 5760, 2880), empty(33, dtype=torch.long)
    y = backend.matmul(x, stack, offsets, bias=empty(32, 5760))
    backend.outer(y, x, offsets)


def call_backward(backend):
    grad, stack, offsets = empty(32768, 1536), empty(128, 1536, 2048), empty(129, dtype=torch.long)
    dx = backend.matmul(grad, stack.mT, offsets)
    backend.matmul(grad, stack.mT, offsets, into=dx)
    backend.outer(grad, empty(32768, 16), offsets)
    backend.outer(empty(32768, 16), grad, offsets)


@pytest.mark.slow
def test_an_h100_gets_its_copy_engine_and_spills_nothing():
    product, outer = compiled(call_gpt_oss, 90)
    assert product.count("UTMALDG") and product.count("HGMMA.64x256") and outer.count("HGMMA.64x128")
    assert [binary for binary in (product, outer) if binary.spills or not binary.fits] == []


@pytest.mark.release
@pytest.mark.parametrize("call", [call_gpt_oss, call_backward])
def test_no_card_spills(call):
    assert [binary for binary in compiled(call) if binary.spills or not binary.fits] == []
