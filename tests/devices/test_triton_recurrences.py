"""The kernels of the gated delta rule and its convolution: their values, their launches and their compiled code."""

import pytest
import torch

from fakmodels import ops
from fakmodels.checkpoint.loading import find_architecture
from fakmodels.families.qwen3_5.gated_delta import GatedDelta
from fakmodels.layers.context import Context
from tests.devices import ahead_of_time, interpreter
from tests.devices.ahead_of_time import empty
from tests.devices.cases import assert_close, results
from tests.devices.counting import counted

pytest.importorskip("triton")

from fakmodels.ops.backends.triton import recurrences
from fakmodels.ops.backends.triton.backend import Triton

NAMED = ["qwen3.5-0.8b", "qwen3.5-9b", "qwen3.5-27b", "qwen3.5-35b-a3b", "qwen3.6-35b-a3b", "qwen3.8-27b"]


@pytest.fixture
def dtype(device, monkeypatch):
    """float32 shows the smallest slip, but only the interpreter has room for its tiles."""
    if device.type == "mps":
        pytest.skip("Triton does not run on MPS")
    if device.type == "cuda":
        return torch.bfloat16
    interpreter.quicken()
    monkeypatch.setattr(recurrences, "CHUNKED_DTYPES", (torch.float32, torch.bfloat16))
    return torch.float32


def tolerance(dtype):
    return 2e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps


def check(call, arguments, device, dtype):
    """Against the reference, token by token in float64, on the same rounded inputs."""
    arguments = [x.to(dtype) if x.is_floating_point() else x for x in arguments]
    with ops.use_backend("triton"), ops.precision("exact"):
        actual = results(lambda *tensors: call(ops, *tensors), arguments, device, dtype)
    expected = results(lambda *tensors: call(ops.reference, *tensors), arguments, dtype=torch.float64)
    assert_close(actual, expected, tolerance(dtype))


def packing(length, is_padded):
    """Two rows. Examples end inside a chunk, with one and just after one, and padding spans a chunk's edge."""
    tokens = torch.arange(length)
    segments = torch.stack([torch.bucketize(tokens, torch.tensor(ends)) for ends in ([20, 21, 63], [61, 64])])
    mask = torch.rand(2, length) > 0.2
    mask[1, 58:66] = False
    return [segments, mask] if is_padded else [segments]


def spoil_padding(x, mask):
    return x if mask is None else x.masked_fill(~mask[..., None], torch.nan)


@pytest.mark.parametrize(
    "extras", ["packed and padded", *(pytest.param(each, marks=pytest.mark.slow) for each in ("", "packed"))]
)
def test_the_convolution_and_its_gradients(extras, device, dtype):
    def call(o, x, weight, segments=None, mask=None):
        return o.causal_conv(spoil_padding(x, mask)[..., :5], weight, segments=segments, mask=mask)

    options = packing(70, "padded" in extras) if extras else []
    check(call, [torch.randn(2, 70, 7), torch.randn(5, 4), *options], device, dtype)


def rule(normalize):
    def call(o, qkv, g, beta, segments=None, mask=None):
        q, k, v = spoil_padding(qkv, mask).unflatten(2, (-1, 128)).transpose(1, 2).split((1, 1, g.shape[2]), dim=1)
        return o.gated_delta(q, k, v, g.mT, beta.mT, normalize=normalize, segments=segments, mask=mask)

    return call


def rule_inputs(batch, length, heads):
    rates = torch.logspace(-2, 0.5, heads)
    return [torch.randn(batch, length, (2 + heads) * 128) / 16, *torch.rand(2, batch, length, heads)], rates


@pytest.mark.parametrize(
    ("batch", "heads", "extras", "normalize"),
    [
        (2, 2, "packed and padded", True),
        pytest.param(2, 1, "packed", True, marks=pytest.mark.slow),
        pytest.param(1, 1, "", False, marks=pytest.mark.slow),
    ],
)
def test_the_rule_and_its_gradients(batch, heads, extras, normalize, device, dtype, monkeypatch):
    if extras:
        monkeypatch.setattr(recurrences.delta, "sweep_columns", lambda *_: 64)  # as for many rows: fewer programs
    (qkv, g, beta), rates = rule_inputs(batch, 70 if extras else 130, heads)
    options = packing(70, "padded" in extras) if extras else []
    check(rule(normalize), [qkv, -g * rates, beta, *options], device, dtype)


def test_the_decay_keeps_its_digits(device, dtype):
    x = torch.linspace(-20, 20, 150).view(50, 3)
    weights = [torch.randn(3), torch.randn(3)]
    check(lambda o, *tensors: o.log_decay(*tensors), [x, *weights], device, torch.float32)
    with ops.use_backend("triton"):
        g = ops.log_decay(*(each.to(device) for each in (x, *weights)))
    torch.testing.assert_close(g.cpu(), ops.reference.log_decay(x.double(), *weights).float(), rtol=2e-5, atol=0)


def guarded(device):
    return Triton(torch.empty(0, device=device).device, is_guarded=True)


@pytest.mark.slow
def test_the_guard_passes_the_training_kernels_in_bfloat16(device, dtype, monkeypatch):
    monkeypatch.setattr(recurrences.delta, "sweep_columns", lambda *_: 64)

    def call(qkv, a, beta, taps, log_rate, bias, segments, mask):
        mixed = ops.causal_conv(qkv, taps, segments=segments, mask=mask).repeat(1, 1, 3).roll(1)
        return rule(True)(ops, mixed, ops.log_decay(a, log_rate, bias), beta, segments, mask)

    floats = [torch.randn(2, 3, 128), *torch.rand(2, 2, 3, 1), torch.randn(128, 4), *torch.randn(2, 1)]
    backend = guarded(device)
    with ops.backends.as_chosen(backend):
        results(call, floats + packing(3, is_padded=True), device, torch.bfloat16)
    assert list(backend.guard._is_sound.values()) == [True] * 6


def layer_of(name):
    spec = find_architecture(name).spec
    with torch.device("meta"):
        return GatedDelta(256, spec.layers[0].attention).bfloat16()


def launches_in(work, monkeypatch):
    """The names of our kernels, and the count of torch's own calls."""
    backend = ahead_of_time.meta_backend()
    monkeypatch.setattr(ops.backends, "running", lambda device, dtype: backend)
    with ahead_of_time.noted_launches() as launches, counted() as counts:
        work()
    assert counts.waits == 0
    ours = [kernel.__name__.removesuffix("_kernel") for kernel, _, _ in launches]
    return ours, sum(count for name, count in counts.calls.items() if "empty" not in name)


def without_projections(layer, monkeypatch, *leading):
    """Returns the layer's input."""
    projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_a, layer.in_proj_b
    projected = [empty(*leading, each.out_features).requires_grad_() for each in projections]
    monkeypatch.setattr("fakmodels.families.qwen3_5.gated_delta.project", lambda *_: projected)
    layer.out_proj = torch.nn.Identity()
    return empty(*leading, 256)


@pytest.mark.parametrize("name", NAMED)
def test_the_launches_of_a_layer_in_training(name, monkeypatch):
    layer = layer_of(name).requires_grad_(False)
    x = without_projections(layer, monkeypatch, 1, 4096)
    positions = empty(1, 4096, dtype=torch.long)
    context = Context(positions, (), x.dtype, segments=positions)

    def step():
        out = layer(x, context)
        out.backward(torch.empty_like(out))

    ours, torchs = launches_in(step, monkeypatch)
    forward = ["log_decay", "conv", "prepare", "sweep", "rms_norm", "gate"]
    backward = ["gate", "rms_norm", "prepare", "sweep", "sweep_back", "gradients", "conv_backward", "log_decay"]
    assert ours == forward + backward
    assert torchs <= 34  # most of which keep a NaN inside its example


def train(backend, rows=1, heads=16, is_padded=False, normalize=True):
    qkv = empty(rows, 4096, (32 + heads) * 128)
    starts = empty(rows, 4096, dtype=torch.long)
    mask = empty(rows, 4096, dtype=torch.bool) if is_padded else None
    taps, a, rates = empty(qkv.shape[2], 4), empty(rows * 4096, heads), empty(heads)
    backend.causal_conv_backward(backend.causal_conv(qkv, taps, starts, mask), qkv, taps, starts, mask)
    g = backend.log_decay(a, rates, rates)
    backend.log_decay_backward(g, a, rates, rates)
    q, k, v = qkv.unflatten(2, (-1, 128)).transpose(1, 2).split((16, 16, heads), dim=1)
    inputs = recurrences.DeltaInputs(q, k, v, *(x.view(rows, -1, heads).mT for x in (g, a)), normalize)
    backend.gated_delta_backward(backend.gated_delta(inputs, starts, mask), inputs, starts, mask)


def train_widely(backend):
    train(backend, heads=48, is_padded=True)


def train_in_every_way(backend):
    train(backend)
    train(backend, heads=32)
    train(backend, rows=4, normalize=False)
    train_widely(backend)


def check_compiled(call, card):
    """The sweeps must prefetch, which is what LDGSTS does. Before sm_90 the widest tiles spill a little."""
    binaries = ahead_of_time.compiled(call, card)
    assert binaries
    for binary in binaries:
        assert binary.fits and binary.spills <= (64 if card == 90 else 320), binary
        assert binary.count("LDGSTS") or "sweep" not in binary.name, binary


@pytest.mark.slow
def test_the_widest_training_kernels_fit_the_smallest_card():
    check_compiled(train_widely, 89)


@pytest.mark.release
@pytest.mark.parametrize("card", ahead_of_time.CARDS)
def test_every_training_kernel_fits(card):
    check_compiled(train_in_every_way, card)
