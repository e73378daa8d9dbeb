"""Drafts, chats and shared prompts on layers whose state cannot drop a token."""

import random

import pytest
import torch

import fakmodels
from tests.generation.helpers import ENDLESS, assert_greedy, blurred, finish_all, prompt
from tests.models.new_families import write


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    write(folder, "qwen3_5_text")
    return fakmodels.load(folder, "cpu")


def answered(engine, *prompts, tokens=6):
    requests = [engine.add(ids, max_new_tokens=tokens, **ENDLESS) for ids in prompts]
    finish_all(engine)
    for request in requests:
        assert_greedy(engine.model, request)
    return requests


def test_rejected_drafts_leave_no_trace(model):
    engine = fakmodels.Engine(model, draft=blurred(model, 0.03), precision="exact")
    answered(engine, prompt(20), prompt(9), tokens=40)
    assert 0 < engine.stats.accepted < engine.stats.drafted


@pytest.mark.parametrize("max_batch", [1, 3])
def test_a_turn_goes_on_from_before_the_reasoning_that_its_template_dropped(model, max_batch):
    engine = fakmodels.Engine(model, precision="exact", max_batch=max_batch)
    chat = prompt(40)
    think = [400, 401]
    answered(engine, chat + think)
    for _ in range(5):  # more turns than a row has snapshots
        snapshot = len(chat + think) - 9
        chat = chat + prompt(15)
        (request,) = answered(engine, chat + think)
        assert request.cached_tokens == snapshot


def test_a_turn_that_keeps_the_reply_reads_none_of_it_again(model):
    engine = fakmodels.Engine(model, precision="exact")
    (first,) = answered(engine, prompt(30))
    (second,) = answered(engine, first.tokens + prompt(5))
    assert second.cached_tokens == len(first.tokens) - 1


def test_a_system_prompt_is_kept_once_it_has_come_twice(model):
    engine = fakmodels.Engine(model, precision="exact", max_batch=2)
    system = prompt(50)
    requests = [answered(engine, [*system, 310 + index, *prompt(20)])[0] for index in range(5)]
    assert [request.cached_tokens for request in requests] == [0, 0, 50, 50, 50]


def test_requests_that_arrive_together_share_their_start(model):
    engine = fakmodels.Engine(model, precision="exact")
    system = prompt(60)
    requests = answered(engine, *([*system, 310 + index, *prompt(20)] for index in range(3)))
    assert [request.cached_tokens for request in requests] == [0, 60, 60]


def test_snapshots_are_taken_in_a_pass_of_several_prompts(model):
    engine = fakmodels.Engine(model, precision="exact")
    first, _ = answered(engine, prompt(30), prompt(25))
    (again,) = answered(engine, first.prompt)
    assert again.cached_tokens == 21


@pytest.mark.parametrize("drafts", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_random_arrivals_and_cancellations_leave_each_its_solo_answer(model, drafts):
    draw = random.Random(0)
    engine = fakmodels.Engine(model, precision="exact", max_batch=3, draft=blurred(model) if drafts else None)
    requests = [engine.add(prompt(50), max_new_tokens=5, **ENDLESS)]
    while len(requests) < 25:
        engine.step()
        earlier = draw.choice(requests)
        if draw.random() < 0.1:
            engine.cancel(earlier)
        if draw.random() < 0.4:
            start = earlier.tokens[: len(earlier.tokens) - draw.choice([0, 2, 7, 12, 20])]
            ids = start[:120] + prompt(draw.choice([1, 3, 30]))
            requests.append(engine.add(ids, max_new_tokens=draw.randint(1, 8), **ENDLESS))
    finish_all(engine)
    assert engine.stats.cached_tokens > 300
    for request in requests:
        assert request.error is None
        assert_greedy(model, request)


@torch.no_grad()
def test_a_failed_pass_spoils_the_cache_aloud(model):
    cache = model.new_cache()
    ids = torch.tensor([prompt(4)])
    model(ids, cache=cache)
    with model.model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(ids, cache=cache)
    with pytest.raises(RuntimeError, match="recurrent layers"):
        model(ids, cache=cache)
