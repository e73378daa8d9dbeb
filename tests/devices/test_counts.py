"""What the portable back end asks of a device, in published shapes: operator calls, waits and bytes written."""

import json
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from fakmodels.ops.backends.portable import fused

import fakmodels
from fakmodels import ops
from fakmodels.checkpoint.loading import find_architecture
from fakmodels.generation.runner import Runner
from fakmodels.layers.matrices import named_matrices
from tests.devices.counting import counted
from tests.generation.helpers import set_limits
from tests.ops.cases import WIDENED

QUICK = ["llama-3.2-1b", "qwen3-0.6b", "gemma-3-270m", "gpt-oss-20b"]
OTHERS = [
    "qwen3-30b-a3b",
    "qwen2.5-0.5b",
    "gemma-2b",
    "gemma-2-2b",
    "gemma-4-e2b",
    "gemma-4-26b-a4b",
    "qwen3.5-0.8b",
    "qwen3.5-35b-a3b",
    "mistral-7b-v0.1",
    "olmo-3-7b",
    "phi-3-mini-128k",
    "granite-4.1-30b",
    "smollm3-3b",
]
MORE_PASSES = ("q3_k", "q5_0", "q5_1", "q5_k", "q6_k", "nvfp4", *WIDENED)  # to join each code's bits, or to look it up
DEPTH = 1500  # tokens in the cache, which is past Gemma 3's window and gpt-oss's


@contextmanager
def counted_as(device):
    """Meta tensors take the paths of MPS, unless they are told that they have CUDA's kernels."""
    with (
        mock.patch.object(fused, "has_kernels", lambda q: device == "cuda"),
        mock.patch.object(ops.backends, "running", lambda device, dtype: ops.backends.chosen_backend()),
        mock.patch.object(torch, "is_autocast_enabled", lambda device: False),  # it does not know "meta"
        ops.backends.as_chosen(ops.backends.PORTABLE),
        counted() as counts,
    ):
        yield counts


def built(name, tmp_path=None, **changes):
    if changes:
        (tmp_path / "config.json").write_text(json.dumps(find_architecture(name).config | changes))
    return fakmodels.build(tmp_path if changes else name, device="meta", dtype=torch.bfloat16)


def our_step(model, device, capacity=2048, depth=DEPTH):
    """The forward pass of a step that follows others."""
    runner = Runner(model, model.new_cache())
    runner.cache.reserve(capacity)
    (row,) = runner.cache.rows
    runner.cache.make_room(row, depth)
    row.length = depth
    with counted_as(device):
        runner.step({0: [1]})
    with counted_as(device) as counts:
        runner.step({0: [1]})
    assert runner.replay_obstacle is None
    return counts


@torch.no_grad()
def their_step(config, device, dtype):
    """transformers' forward pass alone, with whichever way of running experts makes the fewest calls."""
    import transformers

    config = {key: value for key, value in config.items() if key != "quantization_config"}
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config), dtype=dtype)
    ids = torch.zeros(1, 1, dtype=torch.long, device=device)
    if any("experts" in name for name, _ in model.named_modules()):
        model.set_experts_implementation("batched_mm")
    with counted():
        cache = model.eval()(ids).past_key_values
    with counted() as counts:
        model(ids, past_key_values=cache)
    return counts


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_a_decode_step_makes_no_more_calls_than_transformers_and_never_waits(name, tmp_path):
    config = find_architecture(name).config
    changes = {"num_hidden_layers": 6}  # which hold a layer of each kind
    if config.get("num_kv_shared_layers"):
        changes = {"num_hidden_layers": 10, "num_kv_shared_layers": 5, "layer_types": config["layer_types"][:10]}
    theirs = their_step(config | changes, "meta", torch.bfloat16)
    model = built(name, tmp_path, **changes)
    for device in ("cuda", "mps"):
        ours = our_step(model, device)
        print(f"{name} on {device}: {ours.calls.total()} calls, and transformers {theirs.calls.total()}")
        assert ours.calls.total() <= theirs.calls.total()
        assert ours.waits == 0


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("family", ["tiny-gemma", "tiny-gpt-oss"])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1}])
def test_a_step_waits_once_for_sixteen_bytes_a_request(family, hooked, options, monkeypatch):
    """For two prompts at once, whether the steps are replayed or run through Python."""
    set_limits(monkeypatch, "cuda", free_share=None)
    model = built(family)
    if hooked:
        model.register_forward_hook(lambda *_: None)

    def traffic(tokens):
        with counted_as("cuda") as counts:
            fakmodels.generate(model, [[1, 2, 3], [4]], tokens, stop_ids=(), draft="off", **options)
        return np.array([counts.waits, counts.downloaded])

    assert (traffic(5) - traffic(2)).tolist() == [3, 3 * 2 * 16]


def test_a_gpu_reads_many_prompts_in_a_pass_and_queues_the_next_step_before_it_waits(monkeypatch):
    set_limits(monkeypatch, "cuda", free_share=None)
    engine = fakmodels.Engine(built("tiny-llama"), draft="off")
    requests = [engine.add([token] * 500, max_new_tokens=3, stop_ids=(), temperature=0) for token in range(16)]
    with counted_as("cuda") as counts:
        engine.step()
        assert (engine.stats.prompt_tokens, counts.waits) == (8000, 0)
        engine.step()
    assert counts.waits == 1
    assert [len(request.ids) for request in requests] == [1] * 16
    assert set(engine._cache.lengths[:16]) == {501}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_count_sees_waits_and_hidden_copies(mode):
    x = torch.ones(2, 3, device="meta")
    with mode(), counted() as counts:
        x.tolist()
        int(x[0, 0])
        x.reshape(6).half()
        x.T.reshape(6)
    assert (counts.waits, counts.calls.total(), counts.written) == (2, 2, 12 + 24)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_decode_attention_reads_the_keys_in_use_where_they_lie(device, tmp_path):
    model = built("qwen3-0.6b", tmp_path, num_hidden_layers=1)
    roomy, tight = (our_step(model, device, capacity) for capacity in (32768, 1536))
    assert roomy.written == tight.written
    keys = roomy.arguments["scaled_dot_product_attention"][1]
    assert keys.numel() == 8 * (DEPTH + 2) * 128
    assert roomy.written < keys.nbytes / 2  # so no copy was made of them


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_the_step_that_is_traced_reads_no_more_of_a_larger_cache(device):
    def written(capacity):
        runner = Runner(built("tiny-llama"))
        runner.cache.reserve(capacity)
        with counted_as(device) as counts:
            runner.step({0: [1]})
        return counts.written

    written(64)  # fills the caches that last as long as the process
    assert written(32768) == written(64)


def test_the_mask_of_a_step_on_mps_has_an_axis_for_the_heads():
    q, new, ring = (torch.empty(2, *shape, 8, device="meta") for shape in ((4, 1), (2, 1), (2, 64)))
    host = np.array([[3, 9], [0, 1]])
    places = ops.Places(*ops.upload(host, q.device), [(2, 1)], host)
    with counted_as("mps") as counts:
        ops.paged_attention(q, new, new, ops.KeyValues(ring, ring), places)
    mask = counts.arguments["scaled_dot_product_attention"][3]
    assert mask.shape == (2, 2, 2, 64) and mask.is_contiguous()


def packed(model, format, only=""):
    """The bytes that its packed matrices would take in bfloat16."""
    unpacked = 0
    for path, module, name in list(named_matrices(model)):
        if only in path and "layers" in path and not getattr(module, "is_router", False):
            unpacked += module.matrix(name).nbytes
            module.pack(name, ops.Packed.empty(module.matrix(name).shape, format, torch.device("meta")))
    return unpacked


def written_by_prompt(model, tokens):
    with torch.no_grad(), counted_as("cuda") as counts:
        model(torch.zeros(1, tokens, dtype=torch.long, device="meta"), cache=model.new_cache(), logits_to_keep=0)
    return counts.written


@pytest.mark.parametrize("format", ops.formats.FORMATS)
def test_a_step_writes_a_few_times_the_unpacked_matrices(format, tmp_path):
    model = built("qwen3-8b", tmp_path, num_hidden_layers=1)
    dense = our_step(model, "cuda").written
    unpacked = packed(model, format)
    ratio = (our_step(model, "cuda").written - dense) / unpacked
    assert 1 <= ratio <= (4.5 if format in MORE_PASSES else 3)


@pytest.mark.parametrize(
    ("name", "format"), [("gpt-oss-20b", "mxfp4"), ("qwen3-30b-a3b", "int4"), ("qwen3-30b-a3b", "int8")]
)
def test_a_step_unpacks_the_chosen_experts_and_a_prompt_each_expert_once(name, format, tmp_path):
    model = built(name, tmp_path, num_hidden_layers=1, vocab_size=512, pad_token_id=None)
    ffn = model.spec.layers[0].ffn
    unpacked = packed(model, format, only="experts")
    chosen = unpacked * ffn.k // ffn.experts
    copied = chosen * ops.formats.FORMATS[format].bytes_per_weight / 2  # picking them out of the stack, still packed
    assert chosen <= our_step(model, "cuda").written - copied <= 3 * chosen
    assert unpacked <= written_by_prompt(model, 32) <= 3 * unpacked
