"""A LoRA step on Triton: its values against the reference, its launches, and its machine code for each card."""

from collections import Counter
from unittest import mock

import pytest
import torch

import fakmodels
from fakmodels import ops
from tests.devices import interpreter
from tests.devices.ahead_of_time import compiled, empty, meta_backend, noted_launches
from tests.devices.counting import counted
from tests.devices.test_counts import built
from tests.ops import cases
from tests.ops.cases import ALL, BF16, FP16, FP32, case

pytest.importorskip("triton")

from fakmodels.ops.backends.triton import low_rank
from fakmodels.ops.backends.triton.backend import Triton


@pytest.fixture
def on_triton(device):
    if device.type == "mps":
        pytest.skip("Triton does not run on MPS")
    interpreter.quicken()
    with ops.use_backend("triton"), ops.precision("exact"):
        yield


def with_ranks(*ranks, **kind):
    """Projections of one input. A rank of 0 is one without a pair."""
    call, tensors = cases.multi_linear(7, 32, (33, 5, 8), **kind)
    for index, rank in enumerate(ranks):
        tensors |= cases.projection(f"w{index}", tensors[f"w{index}"].shape[0], 32, rank=rank, **kind)
    return cases.Case(call, tensors)


@pytest.mark.parametrize(
    "build",
    [
        case(cases.multi_linear, 70, 32, (300, 5), **ALL),
        case(cases.multi_linear, 7, 32, (33, 5), dtype=FP16, stored="int4", rank=17),
        case(with_ranks, 3, 0, 3, bias=True),
        case(with_ranks, 1, 2, 40, stored="q8_0"),
        case(cases.ffn, 7, 16, 24, activation="clamped_swiglu", **ALL),
        case(cases.loss, 7, 16, 40, **ALL),
    ],
)
def test_stacked_adapters_give_the_reference(build, on_triton, device):
    example = build()
    cases.assert_agrees(cases.results(example, device), cases.expected(example), cases.activation_dtype(build))


@pytest.mark.parametrize("trained", [".a", ".b"])
def test_one_matrix_of_each_pair_may_train_alone(trained, on_triton, device):
    example = cases.ffn(3, 16, 24, rank=2)
    frozen = [name for name in example.tensors if not name.endswith(trained)]
    wanted = {name: tensor for name, tensor in cases.expected(example).items() if name not in frozen}
    cases.assert_agrees(cases.results(example, device, frozen), wanted)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP32, marks=pytest.mark.slow)], ids=str)
def test_the_guard_passes_each_kernel(dtype, on_triton, device):
    backend = Triton(torch.empty(0, device=device).device, is_guarded=True)
    with ops.backends.as_chosen(backend):
        cases.results(cases.ffn(3, 16, 24, dtype=dtype, stored=dtype, rank=2), device)
    assert not backend.guard.faults
    assert {"concatenated", "thin_grads", "both_ways"} <= {kernel.__name__ for kernel, _ in backend.guard._is_sound}


def launches_of_a_step(layers, tmp_path, adapt=fakmodels.add_lora):
    """Triton's launches and torch's calls, by name, in both passes over a packed row."""
    model = adapt(built("qwen3-0.6b", tmp_path, num_hidden_layers=layers))
    ids = empty(1, 4096, dtype=torch.long)
    backend = meta_backend()
    with mock.patch.object(ops.backends, "running", lambda device, dtype: backend), noted_launches() as launches:
        for _ in range(2):  # the first fills the caches of the process
            launches.clear()
            with counted() as counts:
                loss = model(ids, labels=ids, position_ids=ids, num_items=1)
                torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])
    assert counts.waits == 0
    return counts.calls + Counter(kernel.__name__ for kernel, _, _ in launches)


def with_peft(model):
    peft = pytest.importorskip("peft")
    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets))


@pytest.mark.parametrize("adapt", [fakmodels.add_lora, pytest.param(with_peft, marks=pytest.mark.slow)])
def test_the_launches_of_a_layer(adapt, tmp_path):
    layer = launches_of_a_step(3, tmp_path, adapt) - launches_of_a_step(2, tmp_path, adapt)
    assert layer.total() == 64, layer  # 30 forward and 34 backward


def call_low_rank(backend, ranks=(16,)):
    for rank in ranks:
        low_rank.concatenated([empty(rank, 1024, dtype=FP32), empty(3072, rank, dtype=FP32)], BF16)
        lows = empty(4096, 2 * rank).split(rank, dim=1)
        low_rank.thin_grads([empty(4096, 3072)] * 2, [empty(3072, rank)] * 2, lows, [2.0, 2.0])


def call_every_variant(backend):
    call_low_rank(backend, (1, 8, 16, 32))
    one = empty(1, 1, dtype=FP32)
    low_rank.concatenated([one, one], FP16)
    low_rank.thin_grads([one], [one], [one], [1.0])


@pytest.mark.parametrize(
    ("call", "cards"),
    [
        pytest.param(call_low_rank, (89,), marks=pytest.mark.slow),
        pytest.param(call_every_variant, (80, 89, 90), marks=pytest.mark.release),
    ],
)
def test_the_kernels_fit_each_card_without_spills(call, cards):
    binaries = compiled(call, *cards)
    assert binaries and [binary for binary in binaries if binary.spills or not binary.fits] == []
