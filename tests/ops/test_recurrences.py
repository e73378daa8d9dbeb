"""The delta rule and the convolution: packing, memory, their rings of states, and steps that are replayed."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fakmodels import ops
from tests.ops import cases
from tests.ops.cases import assert_agrees, assert_identical, differentiate, expected, placed, results

KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, TAPS = 2, 4, 5, 147, 4
WIDTHS = (KEY_HEADS * KEY_DIM, KEY_HEADS * KEY_DIM, HEADS * VALUE_DIM)
CHANNELS = sum(WIDTHS)


class Mixer:
    """The ops of a gated delta layer, between its projections. Its input is [batch, length, CHANNELS + 2 HEADS]."""

    def __init__(self, o, device="cpu", dtype=torch.float32, rows=3, slots=4):
        generator = torch.Generator().manual_seed(0)
        self.o = o
        self.weight = torch.randn(CHANNELS, TAPS, generator=generator).to(device, dtype)
        self.log_rate, self.bias = (torch.randn(2, HEADS, generator=generator) - 1).to(device, dtype)
        # What an earlier user of a row left must not matter.
        self.windows = torch.full((rows, slots, TAPS - 1, CHANNELS), torch.nan, device=device, dtype=dtype)
        self.states = torch.full((rows, slots, HEADS, KEY_DIM, VALUE_DIM), torch.nan, device=device, dtype=dtype)

    def __call__(self, inputs, positions=None, rows=None):
        o = self.o
        x, a, b = inputs.split((CHANNELS, HEADS, HEADS), dim=2)
        where = self.where(positions, rows)
        if positions is None:
            mixed = o.causal_conv(x, self.weight)
        else:
            mixed = o.cached_causal_conv(x, self.weight, self.windows, **where)
        parts = zip(mixed.split(WIDTHS, dim=2), (KEY_HEADS, KEY_HEADS, HEADS), strict=True)
        q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part, heads in parts)
        g = o.log_decay(a, self.log_rate, self.bias).mT
        beta = o.sigmoid(b).mT
        if positions is None:
            return o.gated_delta(q, k, v, g, beta, normalize=True)
        return o.cached_gated_delta(q, k, v, g, beta, self.states, **where, normalize=True)

    def where(self, positions, rows):
        if positions is None or self.o is ops.reference:
            return {"positions": positions, "rows": rows}
        return {"places": ops.Places.of_block(positions, rows)}

    def rings(self):
        return {"windows": self.windows.nan_to_num(7.0), "states": self.states.nan_to_num(7.0)}


def tokens(batch, length):
    return torch.randn(batch, length, CHANNELS + 2 * HEADS)


def column(values):
    return [[value] for value in values]


@pytest.mark.parametrize("slots", [1, 4])
def test_chunks_and_steps_give_what_one_pass_does(slots, backend, device):
    inputs = tokens(3, 80)
    mixer = Mixer(ops, device, slots=slots)
    pieces = torch.arange(80, device=device).split((1, 1, 68, 1, 2, 7))
    out = torch.cat([mixer(inputs.to(device)[:, piece], piece.expand(3, -1)) for piece in pieces], dim=2)
    assert_agrees({"output": out}, {"output": Mixer(ops.reference, dtype=torch.float64)(inputs.double())})


def test_padding_shared_rows_and_drafts_taken_back(backend, device):
    mixer = Mixer(ops, device)
    oracle = Mixer(ops.reference, dtype=torch.float64)
    passes = [
        ([[-1, -1, 0, 1, 2], [0, -1, 1, -1, -1], [-1] * 5], None),
        (column([3, 4, 5, 0, 2, -1]), [0, 0, 0, 2, 1, 0]),
        (column([-1, -1]), [0, 1]),
        (column([4, 1, 5, 2]), [0, 2, 0, 2]),  # row 0 goes back to after position 3
        ([[3, 4, 5, 6], [-1, 6, 7, -1]], [1, 0]),
    ]
    for listed, listed_rows in passes:
        positions = torch.tensor(listed)
        rows = listed_rows and torch.tensor(listed_rows)
        inputs = tokens(*positions.shape).masked_fill(positions[..., None] < 0, torch.nan)
        out = mixer(inputs.to(device), positions.to(device), None if rows is None else rows.to(device))
        wanted = oracle(inputs.double(), positions, rows)
        assert_agrees({"output": out} | mixer.rings(), {"output": wanted} | oracle.rings())


def test_a_step_may_run_twice(backend, device):
    mixer = Mixer(ops, device)
    mixer(tokens(3, 2).to(device), torch.arange(2, device=device).expand(3, -1))
    step = tokens(4, 1).to(device), *(torch.tensor(x, device=device) for x in (column([2, 3, 4, 2]), [0, 0, 0, 1]))
    first, second = ({"output": mixer(*step)} | mixer.rings() for _ in range(2))
    assert_identical(second, first)


@torch.no_grad()
def test_a_step_replayed_in_c_has_the_bits_of_a_plain_one():
    inputs = tokens(4, 1)
    positions = torch.full((4, 1), -1)
    rows = torch.tensor([1, 1, 0, 0])
    rope = ops.Rope(4, growth=0.1, original_context=2)
    scale = torch.randn(1).bfloat16()

    def step(mixer):
        values, gate = mixer(inputs, positions, rows)[..., :146].chunk(2, dim=3)
        gated = ops.multiply(ops.rms_norm(values, None), ops.sigmoid(gate))
        return ops.rope(ops.multiply(ops.multiply(gated, scale), 0.3), *rope.table(positions), partial=True)

    with ops.use_backend("cpu"):
        recorded, plain = Mixer(ops), Mixer(ops)
        step(plain)
        replay = ops.backends.select(inputs.device, inputs.dtype).capture(lambda: step(recorded), {})
        for listed in ([0, 1, 0, -1], [2, 3, 1, 2], [3, -1, -1, -1]):
            inputs.normal_()
            positions.copy_(torch.tensor(column(listed)))
            assert_identical({"output": replay()} | recorded.rings(), {"output": step(plain)} | plain.rings())


@pytest.mark.parametrize(
    ("build", "axis"), [(lambda: cases.gated_delta(100, 4, 3), 2), (lambda: cases.causal_conv(100, 3), 1)]
)
def test_a_packed_example_is_untouched_by_its_neighbours(build, axis, backend, device):
    segments = torch.tensor([0] * 37 + [1] * 40 + [0] * 23).expand(2, -1)
    first, other = build(), build()
    inputs = [name for name in first.tensors if name != "weight"]
    other.tensors.update({name: tensor for name, tensor in first.tensors.items() if name not in inputs})
    for name in inputs:
        other.tensors[name].narrow(axis, 37, 40).copy_(first.tensors[name].narrow(axis, 37, 40))

    def middle(case):
        found = results(cases.Case(case.call, case.tensors | {"segments": segments}), device)
        return {name: found[name].narrow(axis, 37, 40) for name in ("output", *inputs)}

    assert_identical(middle(other), middle(first))


def test_the_gradient_of_a_steep_decay_keeps_its_digits(backend, device):
    case = cases.gated_delta(70, 4, 3, normalize=True)
    case.tensors["g"] -= 12
    assert_agrees(results(case, device), expected(case))


def test_the_rule_saves_only_its_inputs(backend, device):
    case = cases.gated_delta(130, 16, 16, normalize=True)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        case.call(ops, placed(case.tensors, device))
    assert sizes == [tensor.numel() for tensor in case.tensors.values()]


@pytest.mark.parametrize(
    ("op", "build"),
    [("gated_delta", lambda: cases.gated_delta(40, 16, 16)), ("causal_conv", lambda: cases.causal_conv(40, 16))],
)
def test_fast_precision_saves_bfloat16_and_leaves_the_output_alone(op, build, backend, device):
    case = build()
    tensors = placed(case.tensors, device)
    with ops.precision("fast"):
        out = getattr(ops, op)(**tensors, allow_rounding=True)
    assert out.grad_fn.saved_tensors[0].dtype == torch.bfloat16
    assert torch.equal(out, case.call(ops, tensors))
    assert_agrees(differentiate(out, tensors), expected(case), torch.bfloat16)


@pytest.mark.parametrize("build", [lambda: cases.gated_delta(0, 4, 3), lambda: cases.causal_conv(0, 3)])
def test_no_tokens(build, backend, device):
    found = results(build(), device)
    assert found["output"].numel() == 0
    assert not any(tensor.any() for tensor in found.values())


def test_compiled_and_fake_tensors():
    inputs = tokens(3, 5).requires_grad_()
    mixer = Mixer(ops)
    compiled = torch.compile(mixer.__call__, backend="aot_eager", fullgraph=True)
    wanted = differentiate(mixer(inputs), {"inputs": inputs})
    assert_agrees(differentiate(compiled(inputs), {"inputs": inputs}), wanted)

    with torch.no_grad():
        pieces = [compiled(inputs[:, piece], piece.expand(3, -1)) for piece in torch.arange(5).split(4)]
    assert_agrees({"output": torch.cat(pieces, dim=2)}, {"output": wanted["output"]})

    with FakeTensorMode(), ops.use_backend("portable"):
        fake = tokens(3, 70).requires_grad_()
        Mixer(ops)(fake).sum().backward()
    assert fake.grad.shape == fake.shape


def test_attention_can_read_what_another_layer_stored(backend, device):
    q = torch.randn(2, 4, 5, 16, device=device)
    k, v = torch.randn(2, 2, 2, 5, 16, device=device)
    keys, values = torch.zeros(2, 2, 2, 8, 16, device=device)
    positions = torch.arange(5, device=device).expand(2, -1)
    storing = ops.cached_attention(q, k, v, keys, values, positions)
    stored = keys.clone()
    assert torch.equal(ops.cached_attention(q, None, None, keys, values, positions), storing)
    assert torch.equal(keys, stored)


@pytest.mark.parametrize(
    "settings",
    [{"turning": 0.25}, {"divisors": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0, 9.0, 9.5]}, {"growth": 0.1, "original_context": 3}],
)
def test_rope_tables_that_stand_still_stretch_or_grow(settings, backend, device):
    rope = ops.Rope(16, **settings)
    positions = torch.arange(-1, 11, device=device)[None]
    table = torch.stack(rope.table(positions))
    torch.testing.assert_close(table, torch.stack(ops.reference.rope_table(rope, positions)))
    assert not torch.allclose(table, torch.stack(ops.Rope(16).table(positions)))


def delta(**changes):
    return ops.gated_delta(**cases.gated_delta(3, 4, 5).tensors | changes)


def conv_step(**changes):
    arguments = {
        "windows": torch.zeros(2, 2, 3, 5),
        "places": ops.Places.of_block(torch.zeros(2, 1, dtype=torch.int64)),
    }
    return ops.cached_causal_conv(**cases.causal_conv(1, 5).tensors | arguments | changes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: delta(k=torch.zeros(2, 2, 3, 5)), ValueError, "k must have shape"),
        (lambda: delta(g=torch.zeros(2, 2, 3)), ValueError, "g must have shape"),
        (lambda: delta(q=torch.zeros(2, 3, 3, 4), k=torch.zeros(2, 3, 3, 4)), ValueError, "cannot share 3 key heads"),
        (lambda: delta(mask=torch.ones(2, 3)), TypeError, "mask must be a bool"),
        (lambda: delta(segments=torch.ones(2, 4, dtype=torch.int64)), ValueError, "segments must have shape"),
        (lambda: conv_step(weight=torch.zeros(5, 0)), ValueError, "at least one tap"),
        (lambda: conv_step(windows=torch.zeros(2, 2, 4, 5)), ValueError, "windows must have shape"),
        (lambda: conv_step(windows=torch.zeros(2, 0, 3, 5)), ValueError, "one slot"),
        (lambda: conv_step(windows=torch.zeros(2, 2, 3, 5).half()), TypeError, "windows must be torch.float32"),
        (lambda: conv_step(x=torch.ones(2, 1, 5, requires_grad=True)).sum().backward(), RuntimeError, "cache"),
        (lambda: ops.multiply(torch.ones(3, 1), torch.ones(3)), ValueError, "does not broadcast"),
        (lambda: ops.Rope(4, divisors=(1.0,)), ValueError, "each of 2 pairs"),
        (lambda: ops.Rope(4, turning=1.5), ValueError, "from 0 to 1"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
