"""Ops behave as torch's own do: under autocast, with odd strides, frozen inputs and empty tensors."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fakmodels import ops
from tests.ops import cases
from tests.ops.cases import ONE_EACH, assert_agrees, assert_identical, case, differentiate, expected, placed, results


@pytest.mark.parametrize(
    "build",
    [
        case(cases.embedding, 7, 11, 33),
        *(case(cases.linear, 13, 33, 17, bias=bias, rank=2) for bias in (False, True)),
        case(cases.ffn, 13, 33, 40),
        case(cases.moe, 13, 33, 40, bias=True),
        *(case(cases.loss, 13, 33, 70, bias=bias) for bias in (False, True)),
        case(cases.attention, 13, 16, heads=(16, 4), window=5, extras="sinks"),  # four sinks are too few to average
        case(cases.norm, 13, 33),
    ],
)
def test_autocast_is_as_close_to_float32_as_plain_torch(build, backend, device):
    example, runs = build(), []
    for implementation in (ops, ops.reference):
        tensors = placed(example.tensors, device)
        with torch.autocast(device.type, torch.bfloat16):
            out = example.call(implementation, tensors)
        runs.append(differentiate(out, tensors))
    ours, plain = runs
    for name, wanted in expected(example).items():
        assert name == "output" or ours[name].dtype == torch.float32
        # Two roundings of one computation differ by chance, so allow twice plain torch's error, or one rounding.
        error, plain_error = ((run[name].cpu() - wanted).norm() / wanted.norm() for run in (ours, plain))
        assert error <= max(2 * plain_error, 2**-8), name


def spaced(tensor):
    """The same values as a slice of something larger, with a stride of 2."""
    return torch.stack((torch.zeros_like(tensor), tensor), -1)[..., 1]


def transposed(tensor):
    axes = list(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def padded_rows(tensor):
    return torch.cat((tensor, tensor), -1)[..., : tensor.shape[-1]] if tensor.dim() else tensor


@pytest.mark.parametrize("layout", [spaced, transposed, padded_rows])
@pytest.mark.parametrize(
    "build", [*ONE_EACH, *(case(cases.linear, 2, 64, 32, stored=stored) for stored in cases.PACKED)]
)
@ops.precision("exact")
def test_strided_inputs_and_gradients(build, layout, backend, device):
    example = build()
    tensors = placed(example.tensors, device)
    strided = {name: t.map(layout) if isinstance(t, ops.Packed) else layout(t) for name, t in tensors.items()}
    out = example.call(ops, strided)
    assert_agrees(differentiate(out, tensors, layout(cases.upstream(out))), expected(example))


@pytest.mark.parametrize("build", ONE_EACH)
def test_the_stride_zero_gradient_of_a_sum(build, backend, device):
    example = build()
    tensors = placed(example.tensors, device)
    out = example.call(ops, tensors)
    one = torch.ones((), device=device)
    assert_agrees(differentiate(out, tensors, one.expand(out.shape)), differentiate(out, tensors, torch.ones_like(out)))


@pytest.mark.parametrize("build", ONE_EACH)
def test_nothing_is_mutated_and_a_second_backward_repeats_the_first(build, backend, device):
    example = build()
    tensors = placed(example.tensors, device)
    out = example.call(ops, tensors)
    grad, before = cases.upstream(out), out.detach().clone()
    first = {name: tensor.clone() for name, tensor in differentiate(out, tensors, grad).items()}
    (assert_identical if device.type == "cpu" else assert_agrees)(differentiate(out, tensors, grad), first)
    assert_identical(tensors, placed(example.tensors, device))
    assert torch.equal(grad, cases.upstream(out)) and torch.equal(out, before)


@pytest.mark.parametrize("build", ONE_EACH)
def test_inputs_that_another_backward_needs(build, device):
    """exp saves its own output, so an op that wrote over its input would spoil exp's gradient."""
    call, tensors = build()
    example = cases.Case(
        lambda o, t: call(o, {name: (x / 4).exp() if cases.is_float(x) else x for name, x in t.items()}),
        tensors,
    )
    wanted = expected(example)
    for name, tensor in results(example, device).items():  # inputs that are all near 1 make the gradients cancel
        assert (tensor.cpu() - wanted[name]).abs().max() <= 1e-5 * max(x.abs().max() for x in wanted.values())


@pytest.mark.parametrize("build", ONE_EACH)
def test_freezing_one_input_leaves_the_other_gradients(build, device):
    example = build()
    wanted = expected(example)
    for name in [name for name in wanted if name != "output"][:10]:
        assert_agrees(results(example, device, frozen=[name]), {key: x for key, x in wanted.items() if key != name})


class LargestNewTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        from_numpy = function is torch.ops.aten.lift_fresh.default
        if isinstance(out, torch.Tensor) and (from_numpy or not (function.is_view or function._schema.is_mutable)):
            self.size = max(self.size, out.numel())
        return out


@pytest.mark.parametrize(
    ("build", "bases"),
    [
        (lambda: cases.linear(2, 64, 48, rank=2), ["w"]),
        (lambda: cases.ffn(2, 64, 48, rank=2), ["gate", "up", "down"]),
        (lambda: cases.moe(2, 64, 48, experts=8, rank=2), ["gate", "up", "down"]),
        (lambda: cases.loss(2, 64, 48, rank=2), ["head"]),
    ],
)
def test_a_frozen_weight_gets_no_buffer(build, bases, backend, device):
    example = build()
    size = 64 * 48 if device.type == "cpu" else example.tensors[bases[0]].numel()  # a GPU copies the chosen experts
    for frozen in (bases, []):
        tensors = placed(example.tensors, device, frozen=frozen)
        with LargestNewTensor() as largest:
            differentiate(example.call(ops, tensors), tensors)
        assert (largest.size < size) == bool(frozen)


@pytest.mark.parametrize("extras", ["sinks", "indices"])
def test_attention_saves_memory_linear_in_length(extras, device):
    def saved(length):
        example, sizes = cases.attention(length, 4, heads=(1, 1), extras=extras), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            example.call(ops, placed(example.tensors, device))
        return sum(sizes)

    assert 0 < saved(64) <= 4 * saved(16)


@pytest.mark.parametrize("extras", ["sinks", "indices"])
def test_attention_never_makes_a_square_matrix(extras, backend, device):
    cases.needs_speed(backend)
    length = 1500 if device.type == "cpu" else 6000  # a GPU's tiles of queries are four times as long
    with LargestNewTensor() as largest:
        results(cases.attention(length, 4, heads=(1, 1), extras=extras), device)
    assert largest.size < length**2 / 4


@pytest.mark.parametrize(
    "build",
    [
        case(cases.embedding, 0, 5, 3),
        case(cases.embedding, 2, 5, 0),
        *(case(cases.linear, *sizes, bias=True, rank=2) for sizes in ((0, 5, 4), (3, 0, 4), (3, 5, 0))),
        *(case(cases.linear, 0, 32, 4, stored=stored) for stored in cases.PACKED),
        case(cases.norm, 0, 5),
        case(cases.norm, 3, 0),
        case(cases.rope, 0, 4),
        case(cases.add, 0, 3),
        case(cases.softcap, 0, 3),
        case(cases.gate, 0, 3, activation="silu"),
        case(cases.gate, 3, 0, activation="silu"),
        case(cases.ffn, 0, 5, 4, bias=True, rank=2),
        case(cases.ffn, 3, 5, 0, bias=True),
        case(cases.attention, 0, 4, extras="sinks"),
        case(cases.attention, 0, 4, past=3, extras="mask segments"),
        case(cases.attention, 3, 4, top=0, extras="indices"),
        case(cases.multiply, 0, 3, by=(3,)),
        case(cases.sigmoid, 0, 3),
        case(cases.log_decay, 0, 3),
        case(cases.causal_conv, 3, 0),
        case(cases.route, 0, 4, 2, True),
        *(case(cases.moe, 0, 3, 2, layout=layout, bias=True, rank=2) for layout in ("stacked", "listed", "halves")),
        case(cases.moe, 2, 3, 2, k=0),
        case(cases.loss, 0, 4, 7, bias=True),
    ],
)
def test_empty_tensors(build, backend, device):
    example = build()
    assert_agrees(results(example, device), expected(example))


@pytest.mark.parametrize("length", [4, 4096])
def test_outputs_of_any_size_can_be_changed_in_place_on_the_cpu(length):
    x = torch.randn(1, 2, length, 64, requires_grad=True)
    for op in (lambda o: o.linear(x, torch.eye(64)), lambda o: o.rope(x, *torch.ones(2, 1, length, 32))):
        with ops.use_backend("cpu"), LargestNewTensor() as largest:
            out = op(ops).mul_(2)
        assert largest.size >= x.numel()
        actual, wanted = (torch.autograd.grad(y.sum(), x) for y in (out, op(ops.reference) * 2))
        torch.testing.assert_close(actual, wanted)
