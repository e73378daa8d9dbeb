"""Triton's attention over whole rows: its values in both of its forms, and its machine code for each card."""

from functools import partial

import pytest
import torch
from fakmodels.ops.attention.scoring import AttentionInputs, Scoring

from fakmodels import ops
from tests.devices import interpreter
from tests.devices.ahead_of_time import compiled, empty
from tests.devices.cases import assert_close, results

pytest.importorskip("triton")

from fakmodels.ops.backends.triton import common

HEADS = {128: (16, 8), 64: (64, 8), 256: (8, 4)}  # by their width: Qwen3-0.6B, gpt-oss-20b and Gemma 2 2B
# The bytes of stack of the forms that were timed on an H100, compiled for it and for sm_89. Any other took none.
SM90_SPILLS = {("flash_query_grads", 256): 112, ("flash_key_grads", 256): 328}
OLDER_SPILLS = {
    ("flash_forward", 128): 24,
    ("flash_query_grads", 128): 144,
    ("flash_key_grads", 64): 512,
    ("flash_key_grads", 128): 416,
    ("flash_key_grads", 256): 216,
}


@pytest.fixture(params=["pointers", "descriptors"])
def dtype(request, device, monkeypatch):
    """Only 16-bit heads on sm_90 are read through descriptors."""
    if device.type == "mps":
        pytest.skip("Triton does not run on MPS")
    interpreter.quicken()
    if device.type == "cpu":
        monkeypatch.setattr(common, "_capability", lambda device: (9, 0))
    with ops.use_backend("triton"):
        yield torch.float32 if request.param == "pointers" else torch.float16


@pytest.mark.parametrize(
    ("length", "keys", "edges", "options"),
    [
        (270, 270, [3, 4, 200], {}),
        (140, 270, [], {"window": 140, "softcap": 2.0}),
        (70, 130, [64], {"scale": -0.3, "is_padded": True}),
    ],
    ids=["packed", "window and cap", "padded"],
)
def test_clear_blocks_and_edges_give_the_reference(length, keys, edges, options, dtype, device):
    options = dict(options)
    mask = torch.rand(1, keys) > 0.3 if options.pop("is_padded", False) else None
    segments = torch.bucketize(torch.arange(keys), torch.tensor(edges), right=True)[None] if edges else None

    def on(library):
        def call(q, k, v, sinks):
            layout = {name: x.to(q.device) for name, x in (("mask", mask), ("segments", segments)) if x is not None}
            return library.attention(q, k, v, sinks=sinks, **layout, **options)

        return call

    shapes = (1, 2, length, 20), (1, 1, keys, 20), (1, 1, keys, 32), (2,)
    arguments = [torch.randn(shape).to(dtype) for shape in shapes]
    expected = results(on(ops.reference), arguments, dtype=torch.float64)
    assert_close(results(on(ops), arguments, device, dtype), expected, max(1e-5, 2 * torch.finfo(dtype).eps))


@pytest.mark.parametrize(("name", "value"), [("k", torch.nan), ("v", torch.nan), ("v", torch.inf)])
def test_a_nan_spoils_the_rest_of_its_example_alone(name, value, dtype, device):
    """The example ends in the next tile of queries. The other bad token is padding."""
    tensors = {each: torch.randn(1, 1, 100, 16, device=device, dtype=dtype) for each in "qkv"}
    places = torch.arange(100, device=device)[None]
    layout = {"segments": (places + 20) // 45, "mask": places != 5}
    sound = ops.attention(**tensors, **layout)
    tensors[name][0, 0, [5, 30], 3] = value
    out = ops.attention(**tensors, **layout)
    is_spoilt = (places[0] >= 30) & (places[0] < 70)
    assert torch.equal(~out[0, 0].isfinite().all(dim=1), is_spoilt)
    assert torch.equal(out[0, 0, ~is_spoilt], sound[0, 0, ~is_spoilt])


def call_attention(backend, dim, dtype=torch.bfloat16, is_padded=False):
    q, k = (empty(1, 4096, count, dim, dtype=dtype).transpose(1, 2) for count in HEADS[dim])
    sinks = empty(q.shape[1]) if dim == 64 else None
    mask = empty(1, 4096, dtype=torch.bool) if is_padded else None
    scoring = Scoring(0.1, 50.0 if dim == 256 else None, None)
    inputs = AttentionInputs(q, k, k, sinks, empty(1, 4096, dtype=torch.long), mask, scoring)
    out, lse = backend.attention(inputs)
    backend.attention_backward(out, inputs, out, lse)


def check_machine_code(dim, *cards):
    binaries = compiled(partial(call_attention, dim=dim), *cards)
    assert len(binaries) == 3 * len(cards)
    for binary in binaries:
        allowed = SM90_SPILLS if binary.card == 90 else OLDER_SPILLS
        assert binary.fits and binary.spills <= allowed.get((binary.name, dim), 0), binary
        assert bool(binary.count("UTMALDG")) == (binary.card == 90), binary  # a descriptor's load
        assert binary.count("LDG.E.U16") <= 2, binary  # only a sink is read two bytes at a time


@pytest.mark.slow
def test_heads_of_128_fit_with_few_spills():
    check_machine_code(128, 89, 90)


@pytest.mark.release
@pytest.mark.parametrize("dim", HEADS)
def test_each_head_fits_each_card(dim):
    check_machine_code(dim, 80, 89, 90)


@pytest.mark.release
@pytest.mark.parametrize("dtype_of_heads", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("dim", HEADS)
def test_padded_rows_fit_each_card(dim, dtype_of_heads):
    binaries = compiled(partial(call_attention, dim=dim, dtype=dtype_of_heads, is_padded=True), 89, 90)
    assert [binary for binary in binaries if not binary.fits] == []
