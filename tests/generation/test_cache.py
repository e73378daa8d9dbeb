"""A cache gives the right answer or an error, whatever happened to it before."""

import copy
import pickle

import pytest
import torch

import fakmodels
from fakmodels.cache import keys as layer_state
from fakmodels.generation.runner import Runner
from tests.checkpoints import relative_error
from tests.generation.helpers import ENDLESS, QUESTION, finish_all, prompt, read

IDS = torch.randint(300, (1, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _without_autograd():
    with torch.no_grad():
        yield


def failing(module):
    def fail(*_):
        raise ZeroDivisionError

    return module.register_forward_hook(fail)


@pytest.mark.parametrize("where", ["model.layers.0", "lm_head"])
@pytest.mark.parametrize(("family", "length"), [("llama", 4), ("gemma3_text", 1), ("gemma3_text", 24)])
def test_a_pass_that_fails_is_not_counted(checkpoint, family, length, where):
    model = fakmodels.load(checkpoint(family), "cpu")
    cache = model.new_cache()
    model(IDS[:, :20], cache=cache)
    with failing(model.get_submodule(where)), pytest.raises(ZeroDivisionError):
        model(IDS[:, :length], cache=cache)
    assert cache.lengths == (20,)
    assert relative_error(model(IDS[:, 20:], cache=cache), model(IDS)[:, 20:]) < 1e-5


def test_a_sliding_layer_gives_back_the_pages_of_a_long_chunk(checkpoint):
    model = fakmodels.load(checkpoint("gpt_oss"), "cpu")
    ids = torch.randint(300, (2, 210))
    cache = model.new_cache(2)
    model(ids[:, :200], cache=cache)
    assert {pool.window: pool.pages.size for pool in cache.pools}[model.spec.layers[0].attention.window] == 2 * 4
    assert relative_error(model(ids[:, 200:], cache=cache), model(ids)[:, 200:]) < 1e-5


def test_a_pass_of_ones_own_after_a_chat_is_not_taken_for_that_chats_next_token(checkpoint):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    cache = model.new_cache()
    ids = prompt(12)
    ids += fakmodels.generate(model, [ids], 4, cache=cache, stop_ids=())[0]
    model(IDS[:, :3], cache=cache)
    ids += prompt(3)
    assert fakmodels.generate(model, [ids], 9, cache=cache) == fakmodels.generate(model, [ids], 9)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize("intruder", ["chat", "pass"])
def test_a_paused_stream_is_right_after_its_cache_has_served_another(checkpoint, family, intruder):
    model = fakmodels.load(checkpoint(family), "cpu")
    tokenizer = fakmodels.load_tokenizer(checkpoint(family))
    options = {"max_new_tokens": 20, "stop_ids": ()}
    other = [{"role": "user", "content": "Hello you. " * 25}]
    cache = model.new_cache()
    stream = fakmodels.stream_chat(model, tokenizer, QUESTION, cache=cache, **options)
    next(stream), next(stream)
    if intruder == "chat":
        reply = fakmodels.chat(model, tokenizer, other, cache=cache, **options)
        assert reply.ids == fakmodels.chat(model, tokenizer, other, **options).ids
    else:
        model(IDS, cache=cache)
    assert stream.reply.ids == fakmodels.chat(model, tokenizer, QUESTION, **options).ids


def test_a_cache_in_the_middle_of_a_pass_refuses_a_second_user(checkpoint):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    twin = copy.deepcopy(model)
    cache = model.new_cache()
    model.lm_head.register_forward_hook(lambda *_: fakmodels.generate(twin, [[1]], cache=cache))
    with pytest.raises(RuntimeError, match="in use"):
        model(IDS, cache=cache)
    with pytest.raises(RuntimeError, match="in use"):
        fakmodels.generate(model, [[2]], cache=cache)


@pytest.mark.parametrize("lazy_bytes", [1, 2**20])
def test_a_cache_made_in_inference_mode_works_outside_it_and_can_be_copied(checkpoint, monkeypatch, lazy_bytes):
    monkeypatch.setattr(layer_state, "_LAZY_BYTES", lazy_bytes)
    model = fakmodels.load(checkpoint("gemma3_text"), "cpu")
    ids = prompt(27)
    with torch.inference_mode():
        cache = model.new_cache()
        ids += fakmodels.generate(model, [ids], 9, cache=cache, stop_ids=())[0] + prompt(9)
    expected = fakmodels.generate(model, [ids], 5, stop_ids=())
    for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        assert fakmodels.generate(model, [ids], 5, cache=each, stop_ids=()) == expected


def scaled_past_float16(model, large, small):
    """The same function exactly, with keys or values that float16 cannot hold."""
    attention = model.model.layers[1].self_attn
    getattr(attention, large).weight.mul_(2**19)
    getattr(attention, small).weight.div_(2**19)


@pytest.mark.parametrize(("large", "small"), [("k_proj", "q_proj"), ("v_proj", "o_proj")])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@fakmodels.ops.precision("exact")
def test_keys_and_values_past_float16s_range(checkpoint, backend, family, large, small):
    model = fakmodels.load(checkpoint(family), "cpu", torch.bfloat16)
    expected = model(IDS)[0]
    scaled_past_float16(model, large, small)
    assert relative_error(model(IDS, cache=model.new_cache())[0], expected) < 2e-3

    engine = fakmodels.Engine(model, draft="off")  # here the first to overflow is a replayed step
    request = engine.add(IDS[0, :1].tolist(), max_new_tokens=6, logprobs=0, **ENDLESS)
    finish_all(engine)
    logprobs = model(torch.tensor([request.tokens]))[0, :-1].log_softmax(dim=1)[range(6), request.ids]
    assert relative_error(torch.tensor([each.logprob for each in request.logprobs]), logprobs) < 2e-3
    assert [state.held.keys.dtype for state in engine._cache.states] == [torch.float16, torch.float32]


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
@pytest.mark.parametrize("sign", [1, -1])
def test_one_key_past_float16s_range_is_noticed_by_a_replayed_step_whatever_its_score(
    checkpoint, backend, family, sign
):
    """An infinite key could score minus infinity, or be capped, and leave no NaN to tell of it."""
    model = fakmodels.load(checkpoint(family), "cpu", torch.bfloat16)
    attention = model.model.layers[1].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.bias = torch.nn.Parameter(torch.zeros(projection.out_features))
    attention.q_proj.weight.zero_()
    attention.q_proj.bias[6::14] = sign * 2**-20  # in each head, the channel that RoPE turns least
    engine = fakmodels.Engine(model, draft="off")
    request = engine.add([5], max_new_tokens=3, **ENDLESS)
    engine.step()
    attention.k_proj.bias[6] = 70_000
    finish_all(engine)
    assert request.finish == "length"
    assert engine._cache.states[1].held.keys.dtype == torch.float32


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_moe"])
def test_the_last_ffn_runs_only_for_wanted_logits_unless_it_is_hooked(checkpoint, monkeypatch, family):
    model = fakmodels.load(checkpoint(family), "cpu")
    expected = model(IDS)[:, -2:]
    tokens = []  # of each feed-forward block that runs
    for owner, name in ((fakmodels.ops, "gated_ffn"), (fakmodels.ops.fusion, "gated_ffn"), (fakmodels.ops, "moe")):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner,
            name,
            lambda x, *args, op=original, **options: tokens.append(x.shape[-2]) or op(x, *args, **options),
        )
    earlier = [24] * (len(model.spec.layers) - 1)

    assert relative_error(model(IDS, cache=model.new_cache(), logits_to_keep=2), expected) < 1e-5
    assert tokens == [*earlier, 2]
    runner = Runner(model)
    runner.cache.reserve(24)
    tokens.clear()
    read(runner, 0, IDS[0].tolist())
    assert tokens == earlier
    for module in (model.model, model.model.norm, model.model.layers[-1], model.model.layers[-1].mlp):
        tokens.clear()
        with module.register_forward_hook(lambda *_: None):
            model(IDS, cache=model.new_cache(), logits_to_keep=2)
        assert tokens == [*earlier, 24]


def test_a_prompts_attention_is_rounded_only_where_that_is_allowed_and_the_precision_is_fast(backend):
    q, k, v = torch.randn(3, 1, 2, 40, 32)

    def attend(precision, allowed):
        rings = torch.zeros(2, 1, 2, 40, 32, dtype=torch.float16)
        with fakmodels.ops.precision(precision):
            return fakmodels.ops.cached_attention(q, k, v, *rings, torch.arange(40)[None], allow_rounding=allowed)

    exact = attend("exact", True)
    assert torch.equal(attend("fast", False), exact)
    assert relative_error(attend("fast", True), exact) < 2 * torch.finfo(torch.bfloat16).eps
