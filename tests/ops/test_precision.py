"""`ops.precision` reaches every matmul in both passes, whatever the grad mode, and decides what is saved."""

import threading

import pytest
import torch

from fakmodels import ops
from tests.devices.cases import pack_and_adapt, tiny
from tests.ops import cases
from tests.ops.cases import ALL, BF16, FP16, FP32, differentiate, placed

WITH_WEIGHTS = {
    "linear": lambda stored: cases.linear(3, 32, 64, stored=stored, **ALL),
    "ffn": lambda stored: cases.ffn(3, 32, 64, stored=stored, **ALL),
    "moe": lambda stored: cases.moe(3, 32, 64, stored=stored, **ALL),
    "loss": lambda stored: cases.loss(3, 32, 64, stored=stored, **ALL),
}


class Spy(ops.backends.Backend):
    """The portable back end, which notes each matmul's matrix and rounding."""

    def __init__(self):
        self.calls = []

    def matmul(self, x, matrix, offsets=None, *, rounding="none", **options):
        self.calls.append((matrix, rounding))
        return super().matmul(x, matrix, offsets, **options)

    def outer(self, grad, x, offsets=None, *, rounding="none", **options):
        if grad.shape[1] > 1:  # not a bias's sum
            self.calls.append((None, rounding))
        return super().outer(grad, x, offsets, **options)

    def attention(self, inputs):
        self.calls.append((None, inputs.rounding))
        return super().attention(inputs)

    def attention_backward(self, grad, inputs, out, lse):
        self.calls.append((None, inputs.rounding))
        return super().attention_backward(grad, inputs, out, lse)

    @property
    def roundings(self):
        return {rounding for _, rounding in self.calls}

    def uses(self, tensor):
        """How many matmuls read this tensor, or its transpose."""
        dense = [matrix for matrix, _ in self.calls if isinstance(matrix, torch.Tensor)]
        return sum(matrix.data_ptr() == tensor.data_ptr() for matrix in dense)


@pytest.fixture
def spy():
    backend = Spy()
    with ops.backends.as_chosen(backend):
        yield backend


def model_in(stored, family="tiny-qwen3"):
    model = tiny(family, "cpu")
    return pack_and_adapt(model, stored) if stored in cases.PACKED else model.to(stored)


def gradients(model, ids, precision):
    """The backward pass runs outside the block."""
    with ops.precision(precision):
        loss = model(ids, labels=ids)
    return torch.autograd.grad(loss, [parameter for parameter in model.parameters() if parameter.requires_grad])


@pytest.mark.parametrize("op", WITH_WEIGHTS)
@pytest.mark.parametrize(
    ("precision", "stored", "wanted"),
    [
        ("fast", BF16, "fast"),
        ("fast", "int4", "fast"),
        ("fast", FP32, "none"),
        ("fast", FP16, "none"),
        ("exact", "int4", "none"),
    ],
)
def test_both_passes_get_the_precision_of_the_forward_pass(op, precision, stored, wanted, spy):
    example = WITH_WEIGHTS[op](stored)
    tensors = placed(example.tensors)
    with ops.precision(precision):
        out = example.call(ops, tensors)
    with ops.precision("exact" if precision == "fast" else "fast"):
        differentiate(out, tensors)
    assert spy.roundings == {wanted}


@pytest.mark.parametrize("op", WITH_WEIGHTS)
@pytest.mark.parametrize("autograd", [True, False])
def test_the_default_is_fast_with_and_without_autograd(op, autograd, spy):
    example = WITH_WEIGHTS[op]("int4")
    with torch.set_grad_enabled(autograd):
        example.call(ops, placed(example.tensors))
    assert spy.roundings == {"fast"}


@pytest.mark.parametrize(("stored", "wanted"), [(BF16, "fast"), ("int4", "fast"), (FP32, "none")])
def test_a_whole_model_follows_its_weights_when_a_layer_runs_again_too(stored, wanted, spy):
    gradients(model_in(stored).checkpoint_activations(), torch.randint(512, (1, 5)), "fast")
    assert spy.roundings == {wanted}


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("stored", [BF16, "int4"])
@pytest.mark.parametrize("family", ["tiny-qwen3", "tiny-gpt-oss", "qwen3_5_text"])
def test_grad_mode_changes_no_bit(family, stored, precision, backend):
    cases.needs_speed(backend)
    model = model_in(stored, family)
    ids = torch.randint(model.spec.vocab_size, (2, 33))
    with ops.precision(precision):
        with_autograd = model(ids), model(ids, labels=ids)
        with torch.no_grad():
            without = model(ids), model(ids, labels=ids)
    assert all(result.requires_grad for result in with_autograd)
    assert all(map(torch.equal, with_autograd, without))


def test_float32_weights_give_the_same_bits_in_every_precision(backend):
    cases.needs_speed(backend)
    model = model_in(FP32)
    ids = torch.randint(512, (2, 33))
    assert all(map(torch.equal, gradients(model, ids, "fast"), gradients(model, ids, "exact")))


@pytest.mark.parametrize("stored", [BF16, "int4"])
def test_checkpointing_changes_no_bit_of_a_fast_gradient(stored):
    model = model_in(stored)
    ids = torch.randint(512, (2, 33))
    plain = gradients(model, ids, "fast")
    assert all(map(torch.equal, gradients(model.checkpoint_activations(), ids, "fast"), plain))


def test_a_checkpointed_function_runs_again_on_its_first_back_end():
    seen = []

    def function(x):
        seen.append(ops.backend())
        return x.exp()

    with ops.use_backend("portable"):
        y = ops.checkpoint(function, torch.ones(2, requires_grad=True))
    with ops.use_backend("cpu"):
        y.sum().backward()
    assert seen == ["portable", "portable"]


def test_a_checkpointed_function_that_chose_no_back_end_ignores_one_chosen_around_backward():
    seen = []

    def function(x):
        seen.append(ops.backend())
        return x.exp()

    y = ops.checkpoint(function, torch.ones(2, requires_grad=True))
    with ops.use_backend("portable" if ops.backend() == "cpu" else "cpu"):
        y.sum().backward()
    assert seen == [ops.backend()] * 2


def test_a_checkpointed_layer_does_not_repeat_its_down_projection(spy):
    model = model_in(FP32).checkpoint_activations()
    gradients(model, torch.randint(512, (1, 5)), "exact")
    ffn = model.model.layers[0].mlp
    assert spy.uses(ffn.up_proj.weight) == 3  # forward, again, and backward
    assert spy.uses(ffn.down_proj.weight) == 2


def test_each_half_of_a_lora_pair_is_multiplied_once_in_each_pass(spy):
    example = cases.ffn(3, 32, 64, rank=2)
    tensors = placed(example.tensors)
    differentiate(example.call(ops, tensors), tensors)
    assert {spy.uses(tensor) for name, tensor in tensors.items() if name.endswith((".a", ".b"))} == {2}


def test_projections_of_one_format_round_their_input_once_on_the_cpu(monkeypatch):
    model = model_in("int4")
    with ops.use_backend("cpu"), ops.precision("fast"):
        kernels = ops.backends.running(torch.device("cpu"), torch.float32).kernels
        launched = []
        launch = kernels.launch
        monkeypatch.setattr(kernels, "launch", lambda name, **fields: launched.append(name) or launch(name, **fields))
        model.model(torch.randint(512, (1, 5)))
        assert launched.count("round_to_int8") == 4 * len(model.model.layers)  # q, k and v; o; gate and up; down
        launched.clear()
        ops.multi_linear(torch.randn(3, 32), [cases.matrix(4, 32, stored=name) for name in ("int4", "int8", "int4")])
        assert launched.count("round_to_int8") == 2


def saved_bytes(build, precision, frozen=()):
    """Of the activations alone: the weights are held anyway."""
    example = build()
    tensors = placed(example.tensors, frozen=frozen)
    weights = {tensor.data_ptr() for name, tensor in tensors.items() if name not in ("x", "q", "k", "v")}
    sizes = {}

    def note(tensor):
        if tensor.data_ptr() not in weights:
            sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with ops.precision(precision), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        example.call(ops, tensors)
    return sum(sizes.values())


@pytest.mark.parametrize(
    ("build", "values", "kept_wide"),
    [
        (lambda: cases.multi_linear(5, 32, (64, 16, 16), stored=BF16), 5 * 32, 0),
        (lambda: cases.ffn(5, 32, 64, stored=BF16, rank=2), 5 * (32 + 64 + 64), 3 * 5 * 2),  # each x Aᵀ
        (lambda: cases.norm(5, 32, stored=BF16), 5 * 32, 0),
        (lambda: cases.attention(5, 8, allow_rounding=True), 2 * 5 * 8 * (4 + 2 + 2 + 4), 2 * 4 * 5),  # lse
    ],
)
def test_fast_saves_each_activation_once_and_in_16_bits(build, values, kept_wide):
    assert saved_bytes(build, "exact") == 4 * values + 4 * kept_wide
    assert saved_bytes(build, "fast") == 2 * values + 4 * kept_wide


def test_a_frozen_projection_saves_no_input():
    assert saved_bytes(lambda: cases.linear(5, 32, 64), "exact", frozen=["w"]) == 0


@pytest.mark.parametrize("op", ["ffn", "loss"])
def test_compiled_code_follows_the_precision(op, spy):
    example = WITH_WEIGHTS[op]("int4")
    torch.compiler.reset()
    compiled = torch.compile(lambda tensors: example.call(ops, tensors), fullgraph=True, backend="aot_eager")
    for precision, wanted in (("fast", "fast"), ("exact", "none")):
        spy.calls.clear()
        tensors = placed(example.tensors)
        with ops.precision(precision):
            out = compiled(tensors)
        differentiate(out, tensors)
        assert spy.roundings == {wanted}


def test_precision_nests_and_belongs_to_its_thread():
    seen = []
    with ops.precision("exact"):
        with ops.precision("fast"):
            seen.append(ops.current_precision())
        other = threading.Thread(target=lambda: seen.append(ops.current_precision()))
        other.start()
        other.join()
        seen.append(ops.current_precision())
    assert [*seen, ops.current_precision()] == ["fast", "fast", "exact", "fast"]
