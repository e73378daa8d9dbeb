"""A checkpoint's own draft head. A wrong one would only guess badly, so its logits are what is compared."""

import pytest
import torch
from transformers.modeling_layers import MtpModel

import fakmodels
from fakmodels.exporting import export
from fakmodels.generation import speculation
from fakmodels.generation.head_drafter import HeadDrafter
from tests import checkpoints
from tests.checkpoints import relative_error
from tests.generation.helpers import ENDLESS, assert_greedy, finish_all, prompt, set_limits
from tests.gguf.helpers import add_draft_head, write_model

IDS = torch.randint(250, (1, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=["qwen3_5_text", "qwen3_5_moe_text"])
def folder(request, tmp_path_factory):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}  # the last as published
    return add_draft_head(write_model(tmp_path_factory.mktemp("head"), request.param, **layers))


@pytest.fixture(autouse=True)
def _always_drafting(monkeypatch):
    """A random head is seldom right, and would soon be given up."""
    monkeypatch.setattr(HeadDrafter, "_worth_a_step", lambda drafter, rows, *_: rows)
    monkeypatch.setattr(speculation, "_LEAST_GAIN", 0)


@torch.no_grad()
def head_logits(model, ids=IDS):
    head = model.draft_head
    inputs = head.inputs(model.model.embed_tokens(ids[:, 1:]), model.model(ids[:, :-1]))
    return model.logits_of(head.model(inputs_embeds=inputs))


@torch.no_grad()
def their_guesses(folder):
    """A function from a text and some guesses to the logits of transformers' head for the next guess."""
    theirs = checkpoints.oracle(folder)
    theirs.config.num_mtp_layers = 1
    theirs.config.mtp_layer_types = ["full_attention"]
    head = MtpModel.from_pretrained(theirs).eval()

    @torch.no_grad()
    def logits(tokens, guessed):
        ids = torch.tensor([tokens + guessed])
        states = theirs.model(ids[:, : len(tokens) - 1]).last_hidden_state
        for count in range(len(tokens) - 1, ids.shape[1]):
            positions = torch.arange(1, count + 1)[None]
            own = head.forward_layer(0, states, positions, None, input_ids=ids[:, 1 : count + 1])[:, -1:]
            states = torch.cat([states, own], dim=1)
        return theirs.lm_head(own)[0, 0]

    return logits


@pytest.mark.parametrize("like", ["cpu", "cuda"])
def test_each_guess_in_the_engine_has_the_logits_of_transformers_head(folder, like, monkeypatch):
    set_limits(monkeypatch, like, free_share=None, pass_tokens=50)
    seen = []
    choose = fakmodels.generation.sampling.Sampler.choose

    def noted(sampler, logits, picks):
        if sampler is not engine._sampler:
            pairs = zip(picks, logits.clone(), strict=True)
            seen.extend((list(pick.request.tokens), list(pick.guessed), row) for pick, row in pairs)
        return choose(sampler, logits, picks)

    monkeypatch.setattr(fakmodels.generation.sampling.Sampler, "choose", noted)
    model = fakmodels.load(folder, "cpu")
    engine = fakmodels.Engine(model)
    options = {"max_new_tokens": 6, "logit_bias": {7: 100}, **ENDLESS}  # so that this one's guesses are right
    requests = [engine.add(prompt(110), max_new_tokens=4, **ENDLESS), engine.add(prompt(1), **options)]
    finish_all(engine)
    assert_greedy(model, requests[0])
    assert 0 < engine.stats.accepted < engine.stats.drafted
    assert engine.replay_obstacle is None
    assert {len(guessed) for _, guessed, _ in seen} == {0, 1, 2}
    expected = their_guesses(folder)
    for tokens, guessed, logits in seen:
        assert relative_error(logits, expected(tokens, guessed)) < 1e-4


def test_it_changes_no_text_with_shared_prefixes_or_short_memory(folder):
    model = fakmodels.load(folder, "cpu")
    start = prompt(40)
    prompts = [start + prompt(length) for length in (0, 3, 30, 0)]
    options = {"max_new_tokens": 12, "temperature": 0.8, "top_k": 3, "stop_ids": ()}
    engine = fakmodels.Engine(model, max_batch=3, draft="mtp", cache_bytes=60 * model.new_cache().state_bytes)
    requests = [engine.add(ids, seed=seed, **options) for seed, ids in enumerate(prompts)]
    finish_all(engine)
    assert [each.ids for each in requests] == fakmodels.generate(model, prompts, seed=0, draft="off", **options)
    assert engine.stats.cached_tokens and engine.stats.drafted
    assert all(pool.pages.in_use == 0 for runner in engine._runners for pool in runner.cache.pools)


@pytest.mark.parametrize("name", ["model", "model.gguf"])
def test_it_survives_export(folder, tmp_path, name):
    export(folder, tmp_path / name, device="cpu", dtype="float32")
    expected = head_logits(fakmodels.load(folder, "cpu"))
    assert relative_error(head_logits(fakmodels.load(tmp_path / name, "cpu")), expected) < 1e-5


def test_it_is_quantised_and_moved_with_the_model_and_is_no_part_of_its_state(folder, tmp_path):
    model = fakmodels.load(folder, "cpu", quantize="int8")
    assert model.draft_head.fc.matrix().format == "int8"
    assert model.state_dict().keys() == {name for name in model.state_dict() if name.startswith(("model.", "lm_head"))}
    fakmodels.save(model, tmp_path)
    assert torch.equal(head_logits(fakmodels.load(tmp_path, "cpu")), head_logits(model))
    assert model.to(torch.bfloat16).draft_head.dtype == torch.bfloat16


def test_a_head_that_lacks_a_tensor_is_left_out_aloud_and_cannot_be_asked_for(tmp_path, caplog):
    folder = add_draft_head(write_model(tmp_path, "qwen3_5_text"))
    checkpoints.edit_tensors(folder, lambda tensors: tensors.pop("mtp.fc.weight"))
    model = fakmodels.load(folder, "cpu")
    assert "left out, since the checkpoint lacks fc.weight" in caplog.text
    with pytest.raises(ValueError, match="no draft head"):
        fakmodels.Engine(model, draft="mtp")
