"""In a mixed batch, each adapter answers as it does by itself."""

import shutil
from dataclasses import replace

import peft
import pytest
import torch

import fakmodels
from fakmodels import ops
from fakmodels.generation import speculation
from fakmodels.generation.head_drafter import HeadDrafter
from fakmodels.layers.feed_forward import Experts
from fakmodels.layers.linear import Linear
from fakmodels.origin import Usage
from tests import checkpoints
from tests.generation.helpers import ENDLESS, QUESTION, blurred, finish_all, set_limits
from tests.gguf.helpers import add_draft_head, exported, write_model
from tests.standins import write_tokenizer
from tests.training.helpers import adapted, load

START = list(range(20, 40))
PROMPTS = [[*START, 5, 6, 7], [9], [*START, 8], [3, 4, 3, 4, 3, 4, 3]]
SCORED = {"max_new_tokens": 5, "logprobs": 0, **ENDLESS}


def write_adapters(base, folder, **options):
    """Of different ranks and targets. The last has routers, and a head that is not tied."""
    model = load(base)
    linears = {path: module for path, module in model.named_modules() if isinstance(module, Linear)}
    unusual = [path for path, each in linears.items() if each.is_router or (path == "lm_head" and not model.spec.tied)]
    kinds = {
        "all": {"rank": 5},
        "few": {"rank": 2, "targets": ["o_proj"], "std": 0.2},
        "odd": {"rank": 8, "alpha": 24, "targets": ["mlp", *unusual]},
    }
    for name, kind in kinds.items():
        fakmodels.save_adapter(adapted(base, **kind, **options), folder / name)
    return {name: folder / name for name in kinds}


@pytest.fixture(scope="module")
def served(checkpoint, tmp_path_factory):
    """A base's folder, and its adapters."""
    return checkpoint("qwen3"), write_adapters(checkpoint("qwen3"), tmp_path_factory.mktemp("adapters"))


@torch.no_grad()
def assert_as_alone(base, adapters, requests, **options):
    """Against one pass with no cache and no bank, of a model that was loaded with that adapter alone."""
    models = {name: load(base, adapter=adapters.get(name), **options) for name in [None, *adapters]}
    for request in requests:
        assert request.error is None and request.ids
        with ops.use_backend("portable"):
            logits = models[request.adapter and request.adapter.name](torch.tensor([request.tokens]))
        best = logits[0, len(request.prompt) - 1 : -1].log_softmax(dim=1).max(dim=1)
        assert best.indices.tolist() == request.ids
        assert [each.logprob for each in request.logprobs] == pytest.approx(best.values.tolist(), abs=1e-3)


def mixed(engine, prompts=PROMPTS):
    """Each prompt for each adapter and the base. Some arrive while others answer."""
    requests = []
    for ids in prompts:
        requests += [engine.add(ids, adapter=name, **SCORED) for name in [*engine.adapters, None]]
        engine.step()
    finish_all(engine)
    assert len({request.logprobs[0].logprob for request in requests}) == len(requests)
    return requests


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "qwen3_moe",
        pytest.param("deepseek_v32", marks=pytest.mark.slow),  # which folds one matrix into its attention
        "gemma4_text",  # whose last layers run on the kept tokens alone
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("gpt_oss", "qwen3_5_moe_text", "phi3", "granite")),
    ],
)
def test_a_mixed_batch_shares_replayed_steps(checkpoint, tmp_path, family, backend):
    base = checkpoint(family)
    adapters = write_adapters(base, tmp_path)
    engine = fakmodels.Engine(load(base), adapters=adapters)
    assert_as_alone(base, adapters, mixed(engine))
    assert engine.replay_obstacle is None and engine.stats.steps <= 10


@pytest.mark.parametrize("kind", ["int4", pytest.param("gguf", marks=pytest.mark.slow)])
def test_on_packed_experts(tmp_path, kind, backend):
    base = write_model(tmp_path / "base", "qwen3_moe")
    adapters = write_adapters(base, tmp_path)
    options = {"quantize": "int4"} if kind == "int4" else {}
    base = base if kind == "int4" else exported(base, tmp_path / "base.gguf", quantize="q8_0")
    model = load(base, **options)
    assert any(isinstance(each, Experts) and each.is_apart for each in model.modules()) == (kind == "gguf")
    with ops.precision("exact"):
        assert_as_alone(base, adapters, mixed(fakmodels.Engine(model, adapters=adapters)), **options)


def test_pairs_are_narrowed_only_where_inputs_are_rounded(tmp_path):
    base = write_model(tmp_path / "base", "qwen3")
    adapters = write_adapters(base, tmp_path)

    def dtype_of_pairs(precision, quantize):
        with ops.use_backend("cpu"):
            engine = fakmodels.Engine(load(base, quantize=quantize), adapters=adapters, precision=precision)
        return engine.adapters["all"].model.model.layers[0].mlp.up_proj.banked["weight"].bank.a.dtype

    assert dtype_of_pairs("fast", None) == dtype_of_pairs("exact", "int8") == torch.float32
    assert dtype_of_pairs("fast", "int8") == torch.bfloat16


@pytest.mark.parametrize("like", ["cpu", "cuda"])
def test_prefixes_are_shared_only_within_an_adapter(served, monkeypatch, like):
    base, adapters = served
    set_limits(monkeypatch, like, free_share=None)
    requests = mixed(fakmodels.Engine(load(base), adapters=adapters))
    assert [request.cached_tokens for request in requests] == [0] * 8 + [len(START)] * 4 + [0] * 4
    assert_as_alone(base, adapters, requests)


def test_a_lent_cache_tells_adapters_of_one_name_apart(served):
    base, adapters = served
    model = load(base)
    cache = model.new_cache()
    for folder in (adapters["all"], adapters["odd"]):
        engine = fakmodels.Engine(model, adapters={"tuned": folder}, cache=cache)
        request = engine.add(START, adapter="tuned", **SCORED)
        finish_all(engine)
        assert_as_alone(base, {"tuned": folder}, [request])


@pytest.mark.parametrize("draft", ["model", "mtp"])
def test_with_drafts(tmp_path, monkeypatch, draft):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    base = add_draft_head(write_model(tmp_path / "base", "qwen3_5_text", tie_word_embeddings=False, **layers))
    adapters = write_adapters(base, tmp_path)
    monkeypatch.setattr(HeadDrafter, "_worth_a_step", lambda drafter, rows, *_: rows)
    monkeypatch.setattr(speculation, "_LEAST_GAIN", 0)
    model = load(base)
    engine = fakmodels.Engine(model, adapters=adapters, draft=blurred(model) if draft == "model" else draft)
    assert_as_alone(base, adapters, mixed(engine, PROMPTS[:2]))
    assert engine.stats.drafted > 0


def test_a_hooked_model_and_that_it_is_not_changed(served):
    base, adapters = served
    model, calls = load(base), []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(None))
    model.model.layers[1].self_attn.q_proj.register_forward_hook(lambda *_: None)
    assert_as_alone(base, adapters, mixed(fakmodels.Engine(model, adapters=adapters)))
    ids = torch.tensor([START])
    assert calls and torch.equal(model(ids), load(base)(ids))
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_each_adapter_is_prompted_as_it_was_trained(served, tmp_path):
    base, adapters = served
    model, tokenizer = adapted(base), fakmodels.load_tokenizer(base)
    model.origin = replace(model.origin, usage=Usage(thinking=False, system="Be terse."))
    fakmodels.save_adapter(model, tmp_path)
    engine = fakmodels.Engine(load(base), tokenizer, adapters=adapters | {"terse": tmp_path})
    terse, usual, plain = (engine.chat_request(QUESTION, adapter=name).prompt for name in ("terse", "all", None))
    assert terse == tokenizer.encode_chat([{"role": "system", "content": "Be terse."}, *QUESTION], thinking=False)
    assert usual == plain == tokenizer.encode_chat(QUESTION)


def save_with_peft(base, folder, **options):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["q_proj"]} | options)
    peft.get_peft_model(checkpoints.oracle(base), config).save_pretrained(folder, save_embedding_layers=True)
    return folder


def test_copies_of_the_bases_own_head_and_tokenizer_are_no_obstacle(checkpoint, tmp_path):
    import transformers

    base = checkpoint("llama")
    adapters = {"head": save_with_peft(base, tmp_path, target_modules=["lm_head", "v_proj"])}
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path)
    engine = fakmodels.Engine(load(base), fakmodels.load_tokenizer(base), adapters=adapters)
    assert_as_alone(base, adapters, mixed(engine, PROMPTS[:1]))


@pytest.mark.parametrize(
    ("options", "tensor"),
    [({"modules_to_save": ["lm_head"]}, "lm_head"), ({"target_modules": ["embed_tokens"]}, "model.embed_tokens")],
)
def test_an_adapter_that_changes_a_whole_tensor_is_refused(checkpoint, tmp_path, options, tensor):
    base = checkpoint("llama")
    save_with_peft(base, tmp_path, **options)
    path = tmp_path / "adapter_model.safetensors"
    path.rename(tmp_path / "model.safetensors")
    checkpoints.edit_tensors(tmp_path, lambda held: [each.mul_(2) for name, each in held.items() if tensor in name])
    (tmp_path / "model.safetensors").rename(path)
    with pytest.raises(ValueError, match=f"cannot serve the adapter 'whole'.*changes all of {tensor}.weight"):
        fakmodels.Engine(load(base), adapters={"whole": tmp_path})


def test_other_refusals(served, checkpoint, tmp_path):
    base, adapters = served
    model, tokenizer = load(base), fakmodels.load_tokenizer(base)
    engine = fakmodels.Engine(model, tokenizer, adapters=adapters)
    with pytest.raises(ValueError, match="adapter 'al' is not one of the engine's: all, few, odd"):
        engine.add_text("Hello", adapter="al")
    with pytest.raises(ValueError, match="made with no `adapters`"):
        fakmodels.Engine(model).add([1], adapter="all")
    with pytest.raises(ValueError, match="another engine's adapter 'all'"):
        fakmodels.Engine(model).submit(engine.request([1], adapter="all"))
    with pytest.raises(ValueError, match="has an adapter already"):
        fakmodels.Engine(load(adapters["all"]), adapters=adapters)
    with pytest.raises(TypeError, match="must map names to folders"):
        fakmodels.Engine(model, adapters=[adapters["all"]])
    with pytest.raises(ValueError, match=r"cannot serve the adapter 'all'.*model"):
        fakmodels.Engine(load(checkpoint("qwen3_moe")), adapters=adapters)

    other = shutil.copytree(adapters["all"], tmp_path / "other")
    write_tokenizer(other, "llama3")
    with pytest.raises(ValueError, match="'other': it brings a tokenizer with another vocabulary"):
        fakmodels.Engine(model, tokenizer, adapters={"other": other})
    tokenizer.save(other)
    (other / "chat_template.jinja").write_text("{{ messages[0].content }}", encoding="utf-8")
    with pytest.raises(ValueError, match="another chat template"):
        fakmodels.Engine(model, tokenizer, adapters={"other": other})
