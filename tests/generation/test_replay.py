"""A recorded decode step gives what the modules give, and steps aside when it could not."""

import pytest
import torch

import fakmodels
from fakmodels import ops
from fakmodels.generation.runner import Runner
from fakmodels.layers import RMSNorm
from tests import checkpoints
from tests.checkpoints import BLOCKS_OF_32, FAMILIES

QUESTION = [{"role": "user", "content": "Hello there"}]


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
    runner.read(0, [5, 6, 7], predict=False)
    runner.read(1, list(range(11)), predict=False)
    runner.step({0: [1], 1: [2]})
    runner.step({0: [4]})
    python_calls.clear()
    steps = [{0: [3 * token], 1: [token]} if token < 8 else {0: [token]} for token in range(12)]
    return torch.cat([torch.tensor(runner.step(step)) for step in steps])


@pytest.mark.parametrize("family", FAMILIES)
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
            backend.capture(lambda: ops.add(x, x) * 2)
        with pytest.raises(ops.backends.NotReplayable, match="calls torch"):
            backend.capture(lambda: ops.add(x, x).mul_(2))
        with pytest.raises(ops.backends.NotReplayable, match="calls torch"):
            backend.capture(lambda: ops.add(x.T, x.T))  # a copy, to make it contiguous
        replay = backend.capture(lambda: ops.add(x, x))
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
