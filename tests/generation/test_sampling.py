import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import fakmodels
from fakmodels import ops
from fakmodels.generation.request import Request
from fakmodels.generation.sampling import Pick, Sampler
from fakmodels.generation.settings import Settings, settings_for

OFF = {"max_new_tokens": 1, "temperature": 1.0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


def draws(logits, count, prompt=(0,), **settings):
    """The next token of so many requests, which differ in their seeds, in one pass."""
    requests = [Request(list(prompt), Settings(**OFF | settings, stop_ids=(), seed=seed), 99) for seed in range(count)]
    picks = [Pick(request, row, len(prompt)) for row, request in enumerate(requests)]
    return [token for token, _ in Sampler().choose(logits.expand(count, -1), picks).wait()]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7},
        {"top_k": 5},
        {"top_p": 0.6},
        {"min_p": 0.2},
        {"temperature": 1.3, "top_k": 30, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers_processors(backend, device, settings):
    logits, count, given = torch.randn(2500) * 4, 4000, OFF | settings
    prompt = [*logits.topk(3).indices.tolist(), int(logits.argmin())]
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(float(given["repetition_penalty"])),
            transformers.TemperatureLogitsWarper(given["temperature"]),
            transformers.TopKLogitsWarper(given["top_k"] or 2500),
            transformers.TopPLogitsWarper(given["top_p"]),
            transformers.MinPLogitsWarper(given["min_p"]),
        ]
    )
    expected = processors(torch.tensor([prompt]), logits[None].clone())[0].softmax(dim=0).numpy()
    counts = np.bincount(draws(logits.to(device), count, prompt, **settings), minlength=2500)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - count * expected) <= 4.5 * np.sqrt(count * expected) + 2).all()


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-40}], ids=str
)
def test_the_extremes_are_greedy(backend, device, settings):
    logits = torch.randn(30, 3000, device=device)
    assert draws(logits, 30, **settings) == logits.argmax(dim=1).tolist()


def test_a_filtered_token_is_never_drawn_from_a_large_vocabulary(backend, device):
    logits = torch.randn(152_000, device=device)
    assert set(draws(logits, 100, top_k=5)) == set(logits.topk(5).indices.tolist())


def test_each_back_end_makes_the_same_draws_whatever_else_is_in_the_batch(backend, device):
    logits = (torch.randn(240, 1000) * 3).bfloat16()  # with many ties
    chance = np.random.default_rng(0)
    settings = np.zeros(240, ops.DRAW)
    settings["key"] = chance.integers(2**63, size=240)
    for name, values in {"temperature": [0, 0.6, 2], "top_k": [0, 3, 40, 500], "top_p": [1, 0.3, 0.95]}.items():
        settings[name] = chance.choice(values, 240)
    settings["min_p"] = chance.choice([0, 0.1], 240)
    with ops.use_backend("portable"):
        alone = torch.cat([ops.sample(logits[row, None], settings[row, None]) for row in range(240)], dim=1)
    assert ops.sample(logits.to(device), settings).tolist() == alone.tolist()


def test_top_k_draws_the_same_from_the_best_blocks_as_from_all():
    logits = (torch.randn(201, 5000) * 2).round()  # ties with the k-th best lie in many blocks
    settings = np.array([(key, 2, (1, 0.8)[key % 2], 0, 5) for key in range(201)], ops.DRAW)
    settings["top_k"][-1] = 0  # so the whole batch has no block left out
    with ops.use_backend("portable"):
        alone = torch.cat([ops.sample(logits[row, None], settings[row, None]) for row in range(201)], dim=1)
        assert ops.sample(logits, settings).tolist() == alone.tolist()


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(backend, device, temperature):
    logits = torch.randn(5, 300)
    logits[0, 299] = torch.nan
    logits[1, 7] = torch.inf
    logits[2] = -torch.inf
    logits[3, 1:] = -torch.inf
    assert draws(logits.to(device), 5, temperature=temperature, top_p=0.9)[:4] == [None, None, None, 0]
    assert draws(logits.to(device), 5, temperature=temperature, top_k=2)[:4] == [None, None, None, 0]


def test_penalties_count_the_answers_tokens_and_a_drafts(device):
    settings = {"temperature": 0, "presence_penalty": 0.5, "frequency_penalty": 1, "repetition_penalty": 2}
    request = Request([0], Settings(**OFF | settings | {"max_new_tokens": 9}, stop_ids=()), 99)
    request.tokens += [1, 1]
    # Token 0 stays at 2, and token 3 at 2.3. The draft takes token 2 from 4.5 to 0.75, and token 1 from 2.5 to 1.5.
    logits = torch.tensor([4, 10, 4.5, 2.3], device=device).expand(3, -1)
    choices = Sampler().choose(logits, [Pick(request, 0, 3, draft=[2, 1])]).wait()
    assert [token for token, _ in choices] == [2, 1, 3]


def test_one_seed_gives_one_text(checkpoint):
    model = fakmodels.load(checkpoint("qwen3"))

    def text(seed):
        return fakmodels.generate(model, [[1, 2], [1, 2]], 12, temperature=1.0, seed=seed, stop_ids=())

    assert text(1) == text(1) != text(2)
    assert text(1)[0] != text(1)[1]
    unseeded = [(torch.manual_seed(seed), text(None))[1] for seed in (0, 0, 1)]
    assert unseeded[0] == unseeded[1] != unseeded[2]


def test_the_models_defaults_apply_unless_overridden(checkpoint, tmp_path, caplog):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    assert settings_for(fakmodels.load(folder), {}).temperature == 0
    assert settings_for(fakmodels.load(folder), {"top_p": 0.5}).temperature == 1
    published = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.05, "num_beams": 4}
    (folder / "generation_config.json").write_text(json.dumps(published))
    settings = settings_for(fakmodels.load(folder), {})
    assert (settings.temperature, settings.top_p, settings.top_k, settings.repetition_penalty) == (0.6, 0.9, 50, 1.05)
    assert "num_beams" in caplog.text
    settings = settings_for(fakmodels.load(folder), {"temperature": 0.0, "top_k": 0, "top_p": None})
    assert (settings.temperature, settings.top_p, settings.top_k) == (0, 0.9, 0)


@torch.no_grad()
def test_the_models_suppressed_tokens_never_come_as_in_transformers(checkpoint, tmp_path, caplog):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    ids = [[5, 6, 7]]
    (free,) = fakmodels.generate(fakmodels.load(folder), ids, 8, stop_ids=())
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [*free[:4], 100_000]}))
    model = fakmodels.load(folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = theirs.generate(torch.tensor(ids), max_new_tokens=8, eos_token_id=None)[:, 3:].tolist()
    assert fakmodels.generate(model, ids, 8, stop_ids=(), logit_bias={free[0]: 1e30}) == expected != [free]
    assert fakmodels.generate(model, ids, 8, stop_ids=(), suppress_tokens=()) == [free]
    assert "suppress_tokens" not in caplog.text


@pytest.mark.parametrize(
    "published", [{"begin_suppress_tokens": [3]}, {"forced_bos_token_id": 0}, {"eta_cutoff": 0.01}], ids=min
)
def test_a_published_setting_that_is_left_out_is_named(checkpoint, tmp_path, caplog, published):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    neutral = {"bad_words_ids": [], "num_beams": 1, "epsilon_cutoff": 0.0, "forced_eos_token_id": None}
    (folder / "generation_config.json").write_text(json.dumps(published | neutral))
    settings_for(fakmodels.load(folder), {})
    assert caplog.messages[-1].endswith(f"generation_config.json: {min(published)}")
