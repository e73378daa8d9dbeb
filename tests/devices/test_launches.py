"""How many kernels a layer launches on a GPU, in published shapes. They are counted on the meta device."""

from unittest import mock

import pytest
import torch

from fakmodels import ops
from fakmodels.checkpoint.loading import find_architecture
from fakmodels.generation.adapters import banks_of, with_banks
from fakmodels.generation.runner import Runner
from fakmodels.layers.lora import LoRA
from fakmodels.layers.matrices import named_matrices
from tests.devices.ahead_of_time import empty, meta_backend, noted_launches
from tests.devices.counting import counted
from tests.devices.test_counts import DEPTH, built

pytest.importorskip("triton")

# For one token, in each kind of layer. Attention takes three, or two in a short window.
LAUNCHES = {
    "llama-3.2-1b": {7},
    "qwen2.5-0.5b": {7},
    "qwen3-0.6b": {7},
    "mistral-7b-v0.1": {7},
    "smollm3-3b": {7},
    "phi-3-mini-128k": {7},
    "granite-4.1-30b": {7},
    "gemma-2b": {7},
    "gemma-2-2b": {9},  # a norm after a body needs all of its output
    "gemma-3-270m": {9},
    "olmo-3-7b": {11},
    "gemma-4-e2b": {14},
    "qwen3.5-0.8b": {5, 9},
    "qwen3-30b-a3b": {10},
    "gpt-oss-20b": {14, 15},  # unquantised, its experts are stored by columns and go through the sort
    "qwen3.5-35b-a3b": {15, 19},
    "gemma-4-26b-a4b": {21},
}


def shortened(name, tmp_path):
    """Six layers hold one of each kind."""
    config = find_architecture(name).config
    if config.get("num_kv_shared_layers"):
        return built(
            name, tmp_path, num_hidden_layers=10, num_kv_shared_layers=5, layer_types=config["layer_types"][:10]
        )
    return built(name, tmp_path, num_hidden_layers=6)


def launches_in_layers(model, requests=1):
    """Of Triton's kernels and of torch's. The first layer also does what is done once a step, and is left out."""
    cache = model.new_cache(requests)
    cache.reserve(2048)
    for row in cache.rows:
        cache.make_room(row, DEPTH)
        row.length = DEPTH
    backend, marks = meta_backend(), []
    for layer in model.model.layers[1:]:
        layer.register_forward_pre_hook(lambda *_: marks.append(len(launches) + counts.calls.total()))
        layer.register_forward_hook(lambda *_: marks.append(len(launches) + counts.calls.total()))
    with (
        mock.patch.object(ops.backends, "running", lambda device, dtype: backend),
        mock.patch.object(torch, "is_autocast_enabled", lambda device: False),  # it does not know "meta"
        noted_launches() as launches,
        counted() as counts,
    ):
        Runner(model, cache).step({row: [1] for row in range(requests)})
    assert counts.waits == 0
    return {after - before for before, after in zip(marks[::2], marks[1::2], strict=True)}


@pytest.mark.parametrize("name", LAUNCHES)
def test_one_token(name, tmp_path):
    assert launches_in_layers(shortened(name, tmp_path)) == LAUNCHES[name]


@pytest.mark.parametrize(
    ("name", "formats", "one", "several"),
    [
        ("qwen3-0.6b", ["q4_k", "q4_k", "q6_k", "q4_k", "q4_k", "q4_k", "q6_k"], {7}, {21}),  # as in a Q4_K_M file
        ("qwen3-0.6b", ["fp8"], {7}, {21}),
        ("gpt-oss-20b", ["mxfp4"], {9, 10}, {22, 23}),
    ],
)
def test_packed_weights_take_no_more_for_one_token(name, formats, one, several, tmp_path):
    for requests, expected in ((1, one), (8, several)):
        model = shortened(name, tmp_path)
        matrices = [
            (module, matrix) for _, module, matrix in named_matrices(model.model.layers) if not module.is_router
        ]
        for index, (module, matrix) in enumerate(matrices):
            format = formats[index % len(formats)]
            module.pack(matrix, ops.Packed.empty(module.matrix(matrix).shape, format, torch.device("meta")))
        assert launches_in_layers(model, requests) == expected


def test_several_tokens(tmp_path):
    """Seven matmuls, the last of which adds to the stream, two norms, the gate, one sum, and attention."""
    assert launches_in_layers(shortened("qwen3-0.6b", tmp_path), requests=4) == {14}


def test_lora_doubles_the_projections_of_one_token(tmp_path):
    model = shortened("qwen3-0.6b", tmp_path)
    for _, module, name in list(named_matrices(model.model.layers)):
        outputs, inputs = module.matrix(name).shape
        module.adapt(name, LoRA(empty(16, inputs, dtype=torch.float32), empty(outputs, 16, dtype=torch.float32), 2.0))
    assert launches_in_layers(model) == {11}


@pytest.mark.parametrize(("name", "requests"), [("qwen3-0.6b", 1), ("qwen3-0.6b", 16), ("qwen3-30b-a3b", 16)])
def test_many_adapters_add_two_launches_to_each_of_a_layers_four_projections(name, requests, tmp_path):
    model, pairs = shortened(name, tmp_path), {}
    for path, module, matrix in named_matrices(model):
        *stack, outputs, inputs = module.matrix(matrix).shape
        if ".layers." in path and not module.is_router:
            pairs[path, matrix] = empty(*stack, 16, inputs), empty(*stack, outputs, 16), 2.0
    slots = empty(requests, dtype=torch.int64)
    (plain,) = launches_in_layers(shortened(name, tmp_path), requests)
    mixed = with_banks(model, banks_of(model, [{}, *[pairs] * 8]), lambda tokens: slots)
    assert launches_in_layers(mixed, requests) == {plain + 4 * 2}
