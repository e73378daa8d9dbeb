"""Drafts save passes, and change nothing else."""

import dataclasses
import itertools
from collections import Counter

import pytest
import torch

import fakmodels
from fakmodels.generation import request as request_module
from tests.generation.helpers import ENDLESS, assert_greedy, blurred, finish_all, prompt, set_limits

TOP_K = 2
LENGTH = 4


@torch.no_grad()
def exact_distribution(model, ids):
    """Of every answer of LENGTH tokens under top-k, from passes with no cache."""
    answers = {(): 1.0}
    for _ in range(LENGTH):
        logits = model(torch.tensor([[*ids, *answer] for answer in answers]))[:, -1]
        top = logits.topk(TOP_K)
        answers = {
            (*answer, int(token)): so_far * float(share)
            for (answer, so_far), tokens, shares in zip(
                answers.items(), top.indices, top.values.softmax(1), strict=True
            )
            for token, share in zip(tokens, shares, strict=True)
        }
    return answers


@pytest.mark.parametrize("broken", [False, True])
def test_speculation_keeps_the_distribution_and_the_test_sees_broken_acceptance(checkpoint, monkeypatch, broken):
    if broken:
        monkeypatch.setattr(request_module, "_confirms", lambda drawn, drafted: True)
    model = fakmodels.load(checkpoint("llama"), "cpu")
    ids = prompt(3)
    draws = 600
    engine = fakmodels.Engine(model, max_batch=4, draft=blurred(model), exclusive=True)
    options = {"max_new_tokens": LENGTH, "temperature": 1.0, "top_k": TOP_K, "stop_ids": ()}
    requests = [engine.add(ids, seed=seed, **options) for seed in range(draws)]
    finish_all(engine)
    assert engine.stats.accepted > draws / 2
    assert broken or engine.stats.drafted - engine.stats.accepted > draws / 10

    counts = Counter(tuple(request.ids) for request in requests)
    expected = {answer: draws * share for answer, share in exact_distribution(model, ids).items()}
    impossible = counts.keys() - expected.keys()
    chi_squared = sum((counts[answer] - count) ** 2 / count for answer, count in expected.items())
    fits = not impossible and chi_squared < 37.7  # passed once in 1,000 with 15 degrees of freedom
    assert fits != broken


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.0}, {"temperature": 0.9, "top_p": 0.8, "repetition_penalty": 1.2, "presence_penalty": 0.3}],
    ids=["greedy", "sampled"],
)
def test_a_draft_model_changes_no_text_and_saves_passes_even_past_a_window(checkpoint, family, options):
    model = fakmodels.load(checkpoint(family), "cpu")
    ids = prompt(12)
    options = options | {"max_new_tokens": 40, "seed": 5, "stop_ids": ()}
    engine = fakmodels.Engine(model, draft=blurred(model))
    request = engine.add(ids, **options)
    finish_all(engine)
    assert [request.ids] == fakmodels.generate(model, [ids], draft="off", **options)
    assert engine.stats.steps == 39 - engine.stats.accepted < 33
    assert engine.stats.prompt_tokens == 12


def looping(checkpoint):
    """A model whose next token depends on the last alone, and a prompt that already holds its loop."""
    model = fakmodels.load(checkpoint("llama"), "cpu")
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    return model, fakmodels.generate(model, [[1]], 100, draft="off", stop_ids=())[0]


def test_ngrams_draft_by_default_unless_the_model_is_hooked(checkpoint):
    model, ids = looping(checkpoint)

    def steps(**options):
        engine = fakmodels.Engine(model, **options)
        request = engine.add(ids, max_new_tokens=41, **ENDLESS)
        finish_all(engine)
        assert_greedy(model, request)
        return engine.stats.steps

    assert steps() <= 8
    assert steps(draft="off") == 40
    model.model.norm.register_forward_hook(lambda *_: None)
    assert steps() == 40
    assert steps(draft="ngram") <= 8


def test_where_a_draft_has_a_price_ngrams_must_first_prove_right(checkpoint, monkeypatch):
    set_limits(monkeypatch, "cuda", free_share=None)
    model, ids = looping(checkpoint)

    def stats(model, ids, **options):
        engine = fakmodels.Engine(model)
        engine.add(ids, max_new_tokens=80, stop_ids=(), **options)
        finish_all(engine)
        return engine.stats

    assert stats(model, ids, temperature=0.0).steps < 30
    misleading = [first for pair in itertools.product(range(6), repeat=2) for first in pair]  # every pair has a match
    assert stats(model, misleading, temperature=1e9, seed=0, logit_bias=dict.fromkeys(range(6), 1e12)).drafted == 0


def test_a_stop_inside_an_accepted_draft_ends_the_answer_there(checkpoint):
    model, ids = looping(checkpoint)
    (free,) = fakmodels.generate(model, [ids], 8, draft="off", stop_ids=())
    place = max(free.index(token) for token in free)
    cache = model.new_cache()
    assert fakmodels.generate(model, [ids], 30, stop_ids=[free[place]], cache=cache) == [free[:place]]
    assert place > 1
    assert cache.lengths == (len(ids) + place,)


def test_drafting_dies_down_when_it_is_wrong_and_when_the_batch_is_full(checkpoint):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    engine = fakmodels.Engine(model, draft=fakmodels.build(checkpoint("llama")))
    engine.add(prompt(5), max_new_tokens=150, **ENDLESS)
    finish_all(engine)
    assert 0 < engine.stats.drafted < 30

    engine = fakmodels.Engine(model, draft=model)
    for token in range(16):
        engine.add([token], max_new_tokens=5, **ENDLESS)
    finish_all(engine)
    assert engine.stats.drafted == 0


def test_a_draft_model_follows_the_schema_so_even_a_random_one_guesses_what_that_forces(checkpoint):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    engine = fakmodels.Engine(
        model, fakmodels.load_tokenizer(checkpoint("llama")), draft=fakmodels.build(checkpoint("llama"))
    )
    forced = "0123456789" * 3
    request = engine.add_text("Count:", schema={"const": forced}, temperature=0.0)
    finish_all(engine)
    assert request.reply == f'"{forced}"'
    assert engine.stats.drafted == engine.stats.accepted > len(request.ids) / 2


@pytest.mark.parametrize("change", [{"vocab_size": 417}, {"vocab_size": 421}, {"context": 10}], ids=str)
def test_a_draft_model_may_have_other_padding_or_a_shorter_context(checkpoint, change):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    draft = fakmodels.Decoder(dataclasses.replace(model.spec, **change))
    prompts = [[418, 3, 4], [5, 6]]
    assert fakmodels.generate(model, prompts, 12, draft=draft) == fakmodels.generate(model, prompts, 12, draft="off")


def test_a_draft_model_with_another_vocabulary_is_refused(checkpoint):
    with pytest.raises(ValueError, match="share the vocabulary"):
        fakmodels.generate(fakmodels.load(checkpoint("llama"), "cpu"), [[1]], draft=fakmodels.build("tiny-llama"))
