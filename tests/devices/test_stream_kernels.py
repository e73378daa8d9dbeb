"""The kernels for several residual streams, under the guard and as machine code. tests/ops checks their values."""

import pytest
import torch

from fakmodels import ops
from tests.devices import interpreter
from tests.devices.ahead_of_time import compiled, empty
from tests.ops import cases

pytest.importorskip("triton")


@torch.no_grad()
def test_the_guard_accepts_the_kernels(device):
    guarded = interpreter.guarded_backend(device)
    for build in (cases.stream_norm, cases.read_streams, cases.write_streams, cases.silu):
        call, tensors = build(1, 2, 1100, dtype=torch.bfloat16)
        with ops.backends.as_chosen(guarded):
            call(ops, cases.placed(tensors, device))
    assert list(guarded.guard._is_sound.values()) == [True] * 4


def call_flash_next(backend):
    x = empty(1, 4, 2560)
    backend.read_streams(backend.stream_norm(x, x[0], 1e-6, 1.0), x)
    backend.write_streams(x, empty(1, 2560), empty(1, 4))
    backend.silu(empty(1, 320), 0.25)


@pytest.mark.parametrize(
    "card", [pytest.param(card, marks=pytest.mark.slow if card == 90 else pytest.mark.release) for card in (80, 89, 90)]
)
def test_no_kernel_spills(card):
    binaries = compiled(call_flash_next, card)
    assert len(binaries) == 4 and [binary for binary in binaries if binary.spills or not binary.fits] == []
