"""The kernels of the gated delta rule and its convolution: their values, their launches and their compiled code."""

import numpy as np
import pytest
import torch

import fakmodels
from fakmodels import ops
from fakmodels.cache import Batch
from fakmodels.cache.keys import new_state
from fakmodels.checkpoint.loading import find_architecture
from fakmodels.families.qwen3_5.gated_delta import GatedDelta
from fakmodels.layers.context import Context
from tests.devices import ahead_of_time, interpreter
from tests.devices.ahead_of_time import empty
from tests.devices.cases import assert_close, results, tiny
from tests.devices.counting import counted
from tests.models import new_families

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


class Mixer:
    """Two value heads that share a key head, and their rings. What an earlier user of a row left must not matter."""

    def __init__(self, device, dtype, slots=4, gate="silu"):
        generator = torch.Generator().manual_seed(0)
        shapes = (512, 4), (2,), (2,), (128,)
        taps, log_rate, bias, gain = (torch.randn(x, generator=generator).bfloat16().to(device, dtype) for x in shapes)
        self.weights = ops.MixerWeights(taps, log_rate - 3, bias, gain, 1e-4, 0.5, True, gate)
        wide = torch.promote_types(dtype, torch.float32)
        self.windows = torch.full((3, slots, 3, 512), torch.nan, device=device, dtype=wide)
        self.states = torch.full((3, slots, 2, 128, 128), torch.nan, device=device, dtype=wide)

    def __call__(self, inputs, blocks):
        projections = inputs.to(self.weights.taps).split((512, 256, 2, 2), dim=1)
        places = places_of(blocks, self.states.device)
        return self.seen(ops.cached_delta_mixer(*projections, self.weights, self.windows, self.states, places))

    def by_reference(self, inputs, blocks):
        o, (taps, log_rate, bias, gain, eps, offset, _, gate) = ops.reference, self.weights
        outputs = []
        for part, block in zip(inputs.double().split([np.size(each) for each, _ in blocks]), blocks, strict=True):
            positions, rows = map(torch.tensor, block)
            qkv, z, a, b = part.unflatten(0, positions.shape).split((512, 256, 2, 2), dim=2)
            qkv = o.cached_causal_conv(qkv, taps, self.windows, positions, rows=rows)
            q, k, v = qkv.unflatten(2, (4, 128)).transpose(1, 2).split((1, 1, 2), dim=1)
            g = o.log_decay(a, log_rate, bias).mT
            out = o.cached_gated_delta(q, k, v, g, b.sigmoid().mT, self.states, positions, rows=rows, normalize=True)
            normed = o.rms_norm(out.transpose(1, 2), gain, eps=eps, offset=offset).flatten(2)
            outputs.append((normed * (z if gate == "silu" else 1) * z.sigmoid()).flatten(0, 1))
        return self.seen(torch.cat(outputs))

    def seen(self, out):
        return [out, self.windows.nan_to_num(0.01), self.states.nan_to_num(0.01)]


def places_of(blocks, device):
    """From each block's positions [entries, length] and rows [entries]."""
    shapes = [np.shape(positions) for positions, _ in blocks]
    columns = [[np.ravel(positions), np.repeat(rows, len(positions[0]))] for positions, rows in blocks]
    host = np.concatenate(columns, axis=1, dtype=np.int64)
    return ops.Places(*ops.upload(host, device), shapes, host)


def inputs_of(blocks):
    """With NaN in the padding's q, k and v."""
    positions = places_of(blocks, torch.device("cpu")).positions
    inputs = torch.randn(len(positions), 772).bfloat16()
    inputs[positions < 0, :512] = torch.nan
    return inputs


def singles(positions, rows):
    return [[position] for position in positions], rows


def chunk(start, stop, row):
    return [list(range(start, stop))], [row]


PASSES = [
    [([[-1, -1, 0, 1, 2], [0, -1, 1, -1, -1], [-1] * 5], [0, 1, 2])],
    [singles([3, 4, 5, 0, 2, -1], [0, 0, 0, 2, 1, 0])],
    [singles([-1, -1], [0, 1])],
    [singles([4, 1, 5, 2], [0, 2, 0, 2])],  # row 0 goes back to after position 3
    # Row 0's first chunk ends in the slot that it began from, and its second is shorter than the window.
    [singles([3], [1]), chunk(6, 74, 0), chunk(74, 76, 0), chunk(0, 1, 2)],
]


@pytest.mark.parametrize("name", ["portable", "cpu", "triton"])
def test_a_layer_takes_prompts_drafts_and_padding_through_its_rings(name, device, dtype, monkeypatch):
    if name == "cpu" and device.type != "cpu":
        pytest.skip("the C kernels need CPU tensors")
    monkeypatch.setattr(recurrences.delta, "sweep_columns", lambda *_: 64)
    mixer, oracle = Mixer(device, dtype), Mixer("cpu", torch.float64)
    for blocks in PASSES:
        inputs = inputs_of(blocks)
        with ops.use_backend(name):
            assert_close(mixer(inputs, blocks), oracle.by_reference(inputs, blocks), tolerance(dtype))


def test_a_step_may_gate_with_a_sigmoid(device, dtype):
    mixer, oracle = Mixer(device, dtype, gate="sigmoid"), Mixer("cpu", torch.float64, gate="sigmoid")
    blocks = [singles([0, 1], [0, 0])]
    inputs = inputs_of(blocks)
    with ops.use_backend("triton"):
        assert_close(mixer(inputs, blocks), oracle.by_reference(inputs, blocks), tolerance(dtype))


def test_a_step_may_run_twice(device, dtype):
    mixer, first, second = Mixer(device, dtype), [singles([0, 1], [0, 0])], [singles([2, 3, 4, 0], [0, 0, 0, 1])]
    inputs = inputs_of(second)
    with ops.use_backend("triton"):
        mixer(inputs_of(first), first)
        assert all(map(torch.equal, mixer(inputs, second), mixer(inputs, second)))


@pytest.mark.slow
def test_the_guard_passes_the_cached_kernels_in_bfloat16(device, dtype, monkeypatch):
    monkeypatch.setattr(recurrences.delta, "sweep_columns", lambda *_: 64)
    blocks = [singles([0], [1]), chunk(0, 2, 0)]
    backend = guarded(device)
    with ops.backends.as_chosen(backend):
        Mixer(device, torch.bfloat16)(inputs_of(blocks), blocks)
    assert {"step", "_read_prompts"} <= {kernel.__name__ for kernel, _ in backend.guard._is_sound}
    assert not backend.guard.faults


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"z": torch.zeros(1, 128)}, "z must have shape"),
        ({"windows": torch.zeros(3, 2, 3, 512)}, "windows must have shape"),
        ({"states": torch.zeros(3, 4, 2, 96, 128)}, "512 channels are not the q, k and v"),
    ],
)
def test_a_layer_of_the_wrong_shapes_is_refused(changes, message):
    blocks = [singles([0], [0])]
    projections = dict(zip(("qkv", "z", "a", "b"), inputs_of(blocks).split((512, 256, 2, 2), dim=1), strict=True))
    arguments = projections | vars(Mixer("cpu", torch.bfloat16)) | {"places": places_of(blocks, torch.device("cpu"))}
    changes = {name: x.to(arguments[name].dtype) for name, x in changes.items()}
    with pytest.raises(ValueError, match=message):
        ops.cached_delta_mixer(**arguments | changes)


@pytest.mark.parametrize("part", ["conv1d", "norm"])
@torch.no_grad()
def test_a_hook_on_the_convolution_or_the_norm_is_called_through_a_cache(part):
    model = tiny("qwen3_5_text")
    ids = torch.tensor([[3, 4, 5, 6]])

    def logits():
        cache = model.new_cache()
        return torch.cat([model(piece, cache=cache) for piece in ids.split(3, dim=1)], dim=1)

    plain = logits()
    module = getattr(model.model.layers[0].linear_attn, part)
    module.register_forward_hook(lambda *_: None)
    assert torch.equal(logits(), plain)
    module.register_forward_hook(lambda _, __, out: out.flip(-1))
    assert not torch.allclose(logits(), plain, atol=1e-2)


@pytest.mark.slow
@ops.precision("exact")
def test_an_engine_gives_the_same_text_with_the_kernels(device, dtype, monkeypatch):
    """Two prompts share a pass, and the steps are replayed."""
    monkeypatch.setattr(recurrences.delta, "sweep_columns", lambda *_: 64)
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 1}
    sizes |= {"linear_num_value_heads": 1, "num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    monkeypatch.setitem(new_families.TINY, "qwen3_5_text", new_families.TINY["qwen3_5_text"] | sizes)

    def answers(backend):
        with ops.use_backend(backend):
            return fakmodels.generate(tiny("qwen3_5_text", device), [[5, 6, 7, 5, 6], [9, 8]], 4, stop_ids=())

    assert answers("triton") == answers("portable")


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


def context_of(layer, blocks):
    state = new_state(layer.spec, torch.device("meta"), torch.bfloat16)
    state.resize(16, 4)
    places = places_of(blocks, torch.device("meta"))
    batch = Batch([state], places, (1, len(places.positions)))
    return Context(batch.positions, (), torch.bfloat16, batch=batch), state


STEP = [singles(range(9, 25), range(16))]
PROMPTS = [chunk(0, 500, row) for row in range(8)]
ENDINGS = [chunk(500, 505, row) for row in range(8)]
ROUND = ["conv", "prepare", "sweep"]


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize(
    ("blocks", "kernels", "calls"),
    [
        (STEP, ["delta_step"], 0),
        (PROMPTS, ["log_decay", *ROUND, "rms_norm", "gate"], 1),
        ([singles([7], [9]), *PROMPTS, *ENDINGS], ["delta_step", "log_decay", *ROUND, *ROUND, "rms_norm", "gate"], 2),
    ],
    ids=["step", "prompts", "both"],
)
@torch.no_grad()
def test_the_launches_of_a_layer_through_its_cache(name, blocks, kernels, calls, monkeypatch):
    layer = layer_of(name)
    context, state = context_of(layer, blocks)
    x = without_projections(layer, monkeypatch, *context.batch.shape)
    launches_in(lambda: layer(x, context, state), monkeypatch)  # the first layer of a pass finds what all share
    assert launches_in(lambda: layer(x, context, state), monkeypatch) == (kernels, calls)


def generate(backend, name="qwen3.5-27b", blocks=(*STEP, *PROMPTS)):
    layer = layer_of(name)
    context, state = context_of(layer, blocks)
    places = context.batch.places
    widths = (each.out_features for each in (layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_a, layer.in_proj_b))
    projections = (empty(len(places.positions), width) for width in widths)
    backend.cached_delta_mixer(*projections, layer._fusable_weights(), *state.rings, places)


def decode(backend):
    generate(backend, blocks=STEP)


def generate_in_every_way(backend):
    generate(backend)
    for name in NAMED[:2]:
        generate(backend, name, [*STEP, PROMPTS[0]])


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
    """The sweeps and the convolution must prefetch, with LDGSTS. Before sm_90 the widest tiles spill a little."""
    binaries = ahead_of_time.compiled(call, card)
    assert binaries
    for binary in binaries:
        assert binary.fits and binary.spills <= (64 if card == 90 else 320), binary
        assert binary.count("LDGSTS") or not binary.name.startswith(("sweep", "conv")), binary


@pytest.mark.slow
def test_the_widest_training_kernels_fit_the_smallest_card():
    check_compiled(train_widely, 89)


@pytest.mark.release
@pytest.mark.parametrize("card", ahead_of_time.CARDS)
def test_every_training_kernel_fits(card):
    check_compiled(train_in_every_way, card)


@pytest.mark.slow
def test_the_step_keeps_its_state_in_registers_and_starts_early():
    _link, step = ahead_of_time.compiled(decode, 90)
    assert step.fits and not step.spills and step.count("ACQBULK")  # which is the wait for the kernel before


@pytest.mark.release
@pytest.mark.parametrize("card", ahead_of_time.CARDS)
def test_every_cached_kernel_fits(card):
    check_compiled(generate_in_every_way, card)
