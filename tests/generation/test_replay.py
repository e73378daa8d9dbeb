"""A recorded decode step gives what the modules give, and steps aside when it could not."""

import copy
import dataclasses
import functools

import pytest
import torch

import fakmodels
from fakmodels import ops
from fakmodels.generation.runner import Runner
from fakmodels.layers import Linear, RMSNorm
from tests import checkpoints
from tests.checkpoints import BLOCKS_OF_32, FAMILIES
from tests.generation.helpers import QUESTION, read


@pytest.fixture(autouse=True)
def _on_the_kernels():
    with ops.use_backend("cpu"):
        yield


@pytest.fixture
def python_calls(monkeypatch):
    """Counts the norms that run through Python."""
    calls, original = [], ops.rms_norm
    monkeypatch.setattr(ops, "rms_norm", lambda *args, **options: calls.append(1) or original(*args, **options))
    return calls


def logits_of_steps(model, python_calls):
    runner = Runner(model, model.new_cache(2))
    runner.cache.reserve(40)
    read(runner, 0, [5, 6, 7])
    read(runner, 1, list(range(11)))
    runner.step({0: [1], 1: [2]})
    runner.step({0: [4]})
    python_calls.clear()
    steps = [{0: [3 * token], 1: [token]} if token < 8 else {0: [token]} for token in range(12)]
    return torch.cat([runner.step(step) for step in steps])


@pytest.mark.parametrize("family", checkpoints.tiered(FAMILIES))
def test_replay_is_bit_identical_and_runs_no_python(tmp_path, python_calls, family):
    changes = BLOCKS_OF_32 | ({"moe_intermediate_size": 32} if family == "qwen3_moe" else {})
    checkpoints.write(tmp_path, family, dtype=torch.bfloat16, **changes)
    for quantize, adapted in [(None, False), (None, True), ("int8", False), ("int4", True)]:
        model = fakmodels.load(tmp_path, "cpu", quantize=quantize)
        if adapted:
            fakmodels.add_lora(model, rank=3)
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.data.normal_(std=0.1)
        replayed = logits_of_steps(model, python_calls)
        assert not python_calls
        model.register_forward_hook(lambda *_: None)
        assert torch.equal(replayed, logits_of_steps(model, python_calls))
        assert python_calls


def test_replay_works_under_inference_mode_and_with_large_buffers(checkpoint, python_calls, monkeypatch):
    model = fakmodels.load(checkpoint("gpt_oss"), "cpu")
    expected = logits_of_steps(model, python_calls)
    monkeypatch.setattr(ops.backends.cpu.arguments, "_LARGE_BYTES", 1)
    with torch.inference_mode():
        assert torch.equal(logits_of_steps(model, python_calls), expected)
    assert not python_calls


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_recording_notices_a_torch_call(mode):
    x, backend = torch.ones(3, 2), ops.backends.select(torch.device("cpu"), torch.float32)
    with mode():
        with pytest.raises(ops.backends.NotReplayable, match="calls torch"):
            backend.capture(lambda: ops.add(x, x) * 2, {})
        with pytest.raises(ops.backends.NotReplayable, match="calls torch"):
            backend.capture(lambda: ops.add(x, x).mul_(2), {})
        with pytest.raises(ops.backends.NotReplayable, match="calls torch"):
            backend.capture(lambda: ops.add(x.T, x.T), {})  # a copy, to make it contiguous
        replay = backend.capture(lambda: ops.add(x, x), {})
        x += 1
        assert replay().tolist() == [[4, 4]] * 3


def test_a_module_of_the_users_is_called_for_every_token(checkpoint):
    calls = []

    class Counting(RMSNorm):
        def forward(self, x):
            calls.append(x.shape[1])
            return super().forward(x)

    model = fakmodels.load(checkpoint("llama"), "cpu")
    model.model.norm = Counting(72)
    fakmodels.generate(model, [[1, 2, 3]], 4, stop_ids=())
    assert calls == [3, 1, 1, 1]


CHANGES = {
    "in place": lambda model: model.model.norm.weight.data.neg_(),
    "new data": lambda model: setattr(model.model.norm.weight, "data", -model.model.norm.weight.data),
    "new parameter": lambda model: setattr(model.model.norm, "weight", torch.nn.Parameter(-model.model.norm.weight)),
    "new module": lambda model: setattr(model.model, "norm", RMSNorm(72, offset=-2).requires_grad_(False)),
    "new attribute": lambda model: setattr(model.model.norm, "offset", -3.0),
    "new hook": lambda model: model.model.norm.register_forward_hook(lambda _, inputs, output: -output),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_stream_is_seen_by_the_next_token(checkpoint, change):
    def stream(*, changed, replayed):
        model = fakmodels.load(checkpoint("llama"), "cpu")
        if not replayed:
            model.register_forward_hook(lambda *_: None)
        tokenizer = fakmodels.load_tokenizer(checkpoint("llama"))
        pieces = fakmodels.stream_chat(model, tokenizer, QUESTION, max_new_tokens=24, stop_ids=())
        next(pieces), next(pieces), next(pieces)
        if changed:
            CHANGES[change](model)
        return pieces.reply.ids

    assert stream(changed=True, replayed=True) == stream(changed=True, replayed=False)
    assert stream(changed=True, replayed=True) != stream(changed=False, replayed=True)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_no_family_stops_replaying_at_any_size_of_step(tmp_path, family, quantize):
    changes = BLOCKS_OF_32 | ({"moe_intermediate_size": 32} if family == "qwen3_moe" else {})
    checkpoints.write(tmp_path, family, dtype=torch.bfloat16, **changes)
    runner = Runner(fakmodels.load(tmp_path, "cpu", quantize=quantize))
    runner.cache.arrange(48, 2)
    with ops.precision("fast"):
        for size in (1, 3, 16, 32, 48):
            runner.step({row: [row] for row in range(size)})
            assert runner.replay_obstacle is None


def subclass_a_projection(model, calls, monkeypatch):
    class Counting(Linear):
        def as_weight(self, name, bias):
            calls.append(1)
            return super().as_weight(name, bias)

    model.lm_head.__class__ = Counting


def patch_a_class(model, calls, monkeypatch):
    original = Linear.forward

    @functools.wraps(original)
    def counting(module, x):
        calls.extend([1] if module is model.model.layers[0].mlp.up_proj else [])
        return original(module, x)

    monkeypatch.setattr(Linear, "forward", counting)


def patch_an_instance(model, calls, monkeypatch):
    original = model.lm_head.matrix
    model.lm_head.matrix = lambda name: calls.append(1) or original(name)


def wrap_a_module(model, calls, monkeypatch):
    class Wrapper(torch.nn.Sequential):
        def forward(self, x):
            calls.append(1)
            return super().forward(x)

    model.lm_head = Wrapper(model.lm_head)


@pytest.mark.parametrize(
    ("change", "obstacle"),
    [
        (subclass_a_projection, "lm_head has a changed as_weight"),
        (patch_a_class, "q_proj has a changed forward"),
        (patch_an_instance, "lm_head has a changed matrix"),
        (wrap_a_module, "lm_head is a tests.generation.test_replay.Wrapper"),
    ],
)
def test_a_users_code_runs_for_every_token_and_is_named_once(checkpoint, monkeypatch, caplog, change, obstacle):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    expected = fakmodels.generate(model, [[1, 2, 3]], 6, stop_ids=())  # which leaves recordings
    calls = []
    change(model, calls, monkeypatch)
    for _ in range(2):
        assert fakmodels.generate(model, [[1, 2, 3]], 6, stop_ids=()) == expected
    assert len(calls) == 12
    assert caplog.text.count(obstacle) == 1
    assert obstacle in fakmodels.Engine(model).replay_obstacle


def test_the_first_pass_of_a_process_can_be_a_recorded_step(checkpoint):
    spec = fakmodels.load(checkpoint("llama"), "cpu").spec
    attention = dataclasses.replace(spec.layers[0].attention, rope=ops.Rope(14, theta=123.0))  # used by no other test
    layer = dataclasses.replace(spec.layers[0], attention=attention)
    runner = Runner(fakmodels.Decoder(dataclasses.replace(spec, layers=(layer,))))
    runner.cache.reserve(8)
    runner.step({0: [1]})
    assert runner.replay_obstacle is None


def test_torchs_arithmetic_in_a_layer_is_named(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(ops, "rms_norm", lambda x, weight, **_: x + weight)
    fakmodels.generate(fakmodels.load(checkpoint("llama"), "cpu"), [[1]], 3, stop_ids=())
    assert caplog.text.count("cannot be replayed: the step calls torch's add") == 1


@pytest.mark.parametrize("lend", [False, True])
def test_recordings_outlive_a_call(checkpoint, python_calls, lend):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    options = {"cache": model.new_cache() if lend else None, "draft": "off", "stop_ids": ()}
    fakmodels.generate(model, [[1]], 5, **options)
    python_calls.clear()
    fakmodels.generate(model, [[2]], 9, **options)
    assert not python_calls
    fakmodels.generate(model, [[2]], 9, precision="exact", **options)
    assert python_calls


def adapt(model):
    fakmodels.add_lora(model, rank=2)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3)


@pytest.mark.parametrize("change", [*CHANGES.values(), adapt], ids=[*CHANGES, "new adapter"])
def test_a_change_between_calls_is_seen(checkpoint, change):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    before = fakmodels.generate(model, [[1]], 8, stop_ids=())
    change(model)
    after = fakmodels.generate(model, [[1]], 8, stop_ids=())
    assert before != after == fakmodels.generate(copy.deepcopy(model), [[1]], 8, stop_ids=())


def test_the_least_used_recordings_give_way(checkpoint, python_calls):
    runner = Runner(fakmodels.load(checkpoint("llama"), "cpu"))
    runner.cache.reserve(400)

    def records(size):
        python_calls.clear()
        runner.step({0: [1] * size})
        return bool(python_calls)

    assert [records(size) for size in (32, 24, 48, 16, 12, 24, 32)] == [True] * 5 + [False, True]
