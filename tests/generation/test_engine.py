"""Requests that come and go in one engine."""

import contextlib
import copy
import gc
import itertools
import math
import random
import threading
import weakref
from collections import Counter

import pytest
import torch

import fakmodels
from fakmodels import ops
from fakmodels.cache.keys import KVPages
from fakmodels.generation import scheduler, speculation
from fakmodels.generation.drafters import Guess
from tests.checkpoints import EVERY_FAMILY, tiered
from tests.generation.helpers import (
    ENDLESS,
    QUESTION,
    assert_greedy,
    blurred,
    bytes_for,
    finish_all,
    prompt,
    set_limits,
)


@pytest.fixture
def small_rooms(monkeypatch):
    """Short prompts then take several chunks, and short answers outgrow their cache."""
    set_limits(monkeypatch, pass_tokens=24, pass_tokens_while_decoding=12, step_tokens=12)
    monkeypatch.setattr(scheduler, "FIRST_ROOM", 2)
    monkeypatch.setattr(scheduler, "ROOM_MULTIPLE", 16)


@pytest.mark.parametrize("family", tiered(EVERY_FAMILY))
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_random_arrivals_cancellations_and_shared_prefixes_leave_each_its_solo_answer(
    checkpoint, small_rooms, monkeypatch, family, seed
):
    model = fakmodels.load(checkpoint(family), "cpu")
    check_random_traffic(model, monkeypatch, turn=seed + EVERY_FAMILY.index(family))


@pytest.mark.parametrize(
    ("family", "turn"),
    [  # by default, each family and each turn once
        pytest.param(family, turn, marks=() if turn == usual else pytest.mark.release)
        for family, usual in {"gpt_oss": 5, "qwen3_5_text": 3, "gemma4_text": 0}.items()
        for turn in (0, 3, 5)
    ],
)
def test_random_traffic_on_the_portable_back_end(checkpoint, small_rooms, monkeypatch, family, turn):
    with ops.use_backend("portable"):
        check_random_traffic(fakmodels.load(checkpoint(family), "cpu"), monkeypatch, turn)


def spoil_every_fifth_guess(monkeypatch):
    """A random model with a tied head repeats its input, and then even a blurred draft is always right."""
    extend = Guess.extend
    calls = itertools.count(1)

    def spoiled(guess, token, grade):
        extend(guess, token if next(calls) % 5 else abs(token - 1), grade)

    monkeypatch.setattr(Guess, "extend", spoiled)


def check_random_traffic(model, monkeypatch, turn):
    """`turn` is the seed. It also chooses the draft, whether memory is short, and whether the host is a step behind."""
    monkeypatch.setattr(speculation, "_token_cost", lambda model, limits: 0.02)  # or mixtures would seldom draft
    set_limits(monkeypatch, is_queued=turn % 3 == 0 or turn % 4 == 1)
    spoil_every_fifth_guess(monkeypatch)
    chance = random.Random(turn)
    draft = ("ngram", "off", blurred(model))[turn % 3]
    cache_bytes = None
    if turn % 2:  # room for little more than one text, and for the recurrent states of a few
        cache_bytes = (2 if turn % 3 == 2 else 1) * max(bytes_for(model, 150), 60 * model.new_cache().state_bytes)
    rope_changes = model.new_cache().short_context < math.inf  # then one pass over the whole text is no oracle
    engine = fakmodels.Engine(model, max_batch=5, draft=draft, cache_bytes=cache_bytes)
    texts = [prompt(length) for length in (1, 14, 60)]
    requests = {}
    streamed = Counter()
    while len(requests) < 20 or engine.busy:
        while len(requests) < 20 and chance.random() < 0.4:
            text = chance.choice(texts)
            ids = text[: chance.choice([len(text), chance.randint(1, len(text))])] + prompt(chance.choice([0, 1, 7]))
            options = {"max_new_tokens": chance.randint(1, 18), "stop_ids": range(5), "temperature": 0.0}
            if chance.random() < 0.3:
                options |= {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.2, "seed": len(requests)}
                options |= {"repetition_penalty": 1.2, "top_k": chance.choice([0, 9]), "logit_bias": {7: 2.0}}
            requests[engine.add(ids, **options)] = options
        if requests and chance.random() < 0.15:
            engine.cancel(chance.choice(list(requests)[-4:]))
        for event in engine.step():
            streamed[event.request] += event.token is not None
            if event.finish and len(event.request.tokens) < 70:
                texts.append(event.request.tokens)  # a later turn of the same chat
        assert cache_bytes is None or engine.cache_nbytes <= cache_bytes

    for request, options in requests.items():
        assert request.finish in ("stop", "length", "cancelled")
        assert streamed[request] == len(request.ids)
        if options["temperature"] or rope_changes:
            (solo,) = fakmodels.generate(model, [request.prompt], draft="off", **options)
            assert request.ids == (solo[: len(request.ids)] if request.finish == "cancelled" else solo)
        else:
            assert_greedy(model, request)
        assert request.finish != "length" or len(request.ids) == options["max_new_tokens"]
    assert engine.stats.cached_tokens > 0
    assert all(pool.pages.in_use == 0 for runner in engine._runners for pool in runner.cache.pools)
    assert isinstance(draft, str) or 0 < engine.stats.accepted < engine.stats.drafted
    assert engine.replay_obstacle is None or ops.backend() != "cpu"


def test_a_finished_row_is_given_to_a_waiting_request_at_once(checkpoint):
    engine = fakmodels.Engine(fakmodels.load(checkpoint("llama"), "cpu"), max_batch=4, draft="off")
    for token, length in enumerate([30] + [3] * 30):
        engine.add([token], max_new_tokens=length, **ENDLESS)
    finish_all(engine)
    assert (engine.stats.new_tokens, engine.stats.steps) == (120, 30)


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_a_start_that_a_burst_shares_is_read_once(checkpoint, family):
    model = fakmodels.load(checkpoint(family), "cpu")
    engine = fakmodels.Engine(model)
    system = prompt(100)
    requests = [engine.add([*system, 300 + i, *prompt(19)], max_new_tokens=3, **ENDLESS) for i in range(5)]
    finish_all(engine)
    assert [request.cached_tokens for request in requests] == [0, 100, 100, 100, 100]
    assert engine.stats.prompt_tokens == 100 + 5 * 20
    for request in requests:
        assert_greedy(model, request)


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_samples_of_one_prompt_read_it_once(checkpoint, family):
    engine = fakmodels.Engine(fakmodels.load(checkpoint(family), "cpu"))
    ids = prompt(30)
    requests = [engine.add(ids, max_new_tokens=5, temperature=1.0, seed=seed, stop_ids=()) for seed in range(4)]
    finish_all(engine)
    assert engine.stats.prompt_tokens == 30 + 3
    assert len({tuple(request.ids) for request in requests}) == 4


def test_chats_that_take_turns_each_keep_their_keys(checkpoint):
    engine = fakmodels.Engine(fakmodels.load(checkpoint("qwen3"), "cpu"), max_batch=2)
    system = prompt(10)
    chats = [[*system, 301], [*system, 302]]
    for turn in range(6):
        history = chats[turn % 2]
        request = engine.add(history + prompt(5), max_new_tokens=3, **ENDLESS)
        finish_all(engine)
        assert turn < 2 or request.cached_tokens == len(history) - 1
        chats[turn % 2] = request.tokens


def test_a_long_prompt_is_read_between_the_steps_of_others(checkpoint, small_rooms):
    engine = fakmodels.Engine(fakmodels.load(checkpoint("llama"), "cpu"), draft="off")
    short = engine.add([1], max_new_tokens=50, **ENDLESS)
    long = engine.add(prompt(200), max_new_tokens=1, **ENDLESS)
    while long.finish is None:
        assert short in [event.request for event in engine.step()]
    assert len(short.ids) > 10


def test_samples_that_wait_for_their_long_prompt_hold_up_nobody_and_keep_their_places(checkpoint, small_rooms):
    model = fakmodels.load(checkpoint("gpt_oss"), "cpu")
    engine = fakmodels.Engine(model, max_batch=4, draft="off")
    ids = prompt(200)
    samples = [engine.add(start, max_new_tokens=2, **ENDLESS) for start in (ids, [*ids[:100], 300], ids)]
    short = engine.add([301], max_new_tokens=2, **ENDLESS)
    others = [engine.add([token], max_new_tokens=40, **ENDLESS) for token in (302, 303, 304)]
    engine.step()
    engine.step()
    assert short.finish == "length"
    while not all(sample.finish for sample in samples):
        engine.step()
    assert not any(other.finish for other in others)
    assert [sample.cached_tokens for sample in samples] == [0, 100, 199]
    for sample in samples:
        assert_greedy(model, sample)


@pytest.mark.filterwarnings("ignore:overflow")
def test_settings_that_overflow_on_a_drafts_logits_touch_no_request(checkpoint):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    draft = copy.deepcopy(model)
    draft.lm_head.weight.data *= 1e20
    engine = fakmodels.Engine(model, draft=draft)
    healthy = engine.add(prompt(5), max_new_tokens=6, **ENDLESS)
    extreme = engine.add(prompt(20), max_new_tokens=6, repetition_penalty=1e-20, **ENDLESS)
    finish_all(engine)
    assert (healthy.finish, extreme.finish) == ("length", "length")
    assert_greedy(model, healthy)


def test_one_requests_failure_touches_no_other(checkpoint, backend):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    model.model.embed_tokens.weight.data[400] = torch.nan
    engine = fakmodels.Engine(model, max_batch=2)
    healthy = engine.add(prompt(5), max_new_tokens=9, **ENDLESS)
    broken = engine.add([1, 2, 3, 400, 5], max_new_tokens=9, **ENDLESS)
    heir = engine.add([7], max_new_tokens=9, **ENDLESS)  # of the broken one's row
    finish_all(engine)
    assert (broken.finish, type(broken.error)) == ("error", FloatingPointError)
    for request in (healthy, heir):
        assert len(request.ids) == 9
        assert_greedy(model, request)


def test_requests_are_evicted_and_resume_within_the_memory_limit(checkpoint, small_rooms):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    limit = bytes_for(model, 80)
    engine = fakmodels.Engine(model, max_batch=4, cache_bytes=limit)
    with pytest.raises(ValueError, match="81 tokens, past the context of 80"):
        engine.add(prompt(81))
    requests = [engine.add(prompt(5), max_new_tokens=count, **ENDLESS) for count in (30, 30, 30, None)]
    requests += [engine.add(prompt(5), max_new_tokens=9, **ENDLESS) for _ in range(8)]
    running = []
    while engine.busy:
        engine.step()
        running.append(engine.running)
        assert engine.cache_nbytes <= limit
    assert running[0] == 3  # each leaves a page for those before it to grow by
    assert engine.stats.prompt_tokens > 12 * 5  # so some were read again
    assert (requests[3].finish, len(requests[3].tokens)) == ("context", 81)
    for request in requests:
        assert_greedy(model, request)


def test_a_request_that_the_machine_has_no_memory_for_fails_alone(checkpoint, small_rooms, monkeypatch):
    resize = KVPages.resize

    def stingy(layer, pages, kept):
        if pages > 12:
            raise MemoryError
        resize(layer, pages, kept)

    monkeypatch.setattr(KVPages, "resize", stingy)
    model = fakmodels.load(checkpoint("llama"), "cpu")
    engine = fakmodels.Engine(model)
    small = engine.add(prompt(5), max_new_tokens=9, **ENDLESS)
    engine.step()
    large = engine.add(prompt(300), max_new_tokens=9, **ENDLESS)
    finish_all(engine)
    assert (type(large.error), small.finish) == (MemoryError, "length")
    assert_greedy(model, small)


def test_a_short_request_runs_beside_one_that_holds_much_of_the_cache(checkpoint):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    engine = fakmodels.Engine(model, cache_bytes=bytes_for(model, 256), draft="off")
    long = engine.add(prompt(200), max_new_tokens=30, **ENDLESS)
    engine.step()
    short = engine.add(prompt(3), max_new_tokens=2, **ENDLESS)
    engine.step(), engine.step()
    assert (long.finish, short.finish) == (None, "length")


def test_a_shared_prefix_is_stored_once(checkpoint):
    engine = fakmodels.Engine(fakmodels.load(checkpoint("llama"), "cpu"), draft="off")
    system = prompt(160)
    for token in range(8):
        engine.add([*system, token], max_new_tokens=5, **ENDLESS)
    engine.step(), engine.step()
    (pool,) = engine._cache.pools
    assert (engine.running, pool.pages.in_use) == (8, 10 + 8)


def test_only_requests_with_one_salt_share_a_prefix(checkpoint):
    engine = fakmodels.Engine(fakmodels.load(checkpoint("llama"), "cpu"))
    ids = prompt(40)
    salts = ["a", "b", None, "a", None, "None"]
    together = [engine.add(ids, max_new_tokens=1, cache_salt=salt) for salt in salts]
    finish_all(engine)
    assert [request.cached_tokens for request in together] == [0, 0, 0, 39, 39, 0]


def test_a_cancelled_requests_nan_does_not_reach_one_that_shares_its_start(checkpoint, backend, small_rooms):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    model.model.embed_tokens.weight.data[400] = torch.nan
    engine = fakmodels.Engine(model)
    start = prompt(20)
    broken = engine.add([*start, 9, 400, *prompt(30)], **ENDLESS)
    engine.step()
    engine.cancel(broken)
    sound = engine.add([*start, 8], max_new_tokens=4, **ENDLESS)
    finish_all(engine)
    assert sound.finish == "length"
    assert_greedy(model, sound)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_an_exception_that_one_requests_token_causes_ends_that_request_alone(checkpoint, family):
    model = fakmodels.load(checkpoint(family), "cpu")

    def refuse(_, arguments):
        if (arguments[0] == 400).any():
            raise RuntimeError("token 400")

    model.model.embed_tokens.register_forward_pre_hook(refuse)
    engine = fakmodels.Engine(model)
    sound = engine.add(prompt(20), max_new_tokens=9, suppress_tokens=[400], **ENDLESS)
    broken = engine.add(prompt(5), max_new_tokens=9, logit_bias={400: 100}, **ENDLESS)
    finish_all(engine)
    assert (sound.finish, str(broken.error)) == ("length", "token 400")
    assert_greedy(model, sound)


def test_a_step_behind_gives_the_same_schema_logprobs_and_stops(checkpoint, monkeypatch):
    model = fakmodels.load(checkpoint("qwen3"), "cpu")
    tokenizer = fakmodels.load_tokenizer(checkpoint("qwen3"))
    asked = [
        {"schema": {"type": "array", "items": {"type": "boolean"}}},
        {"logprobs": 2, "presence_penalty": 2.0},
        {"stop_ids": range(0, 400, 3), "min_tokens": 4},
    ]

    def answers():
        engine = fakmodels.Engine(model, tokenizer, precision="exact")
        requests = [engine.add_text("Hi", max_new_tokens=20, temperature=0.7, seed=1, **each) for each in asked]
        finish_all(engine)
        return [(each.ids, each.finish, [[top.id for top in at.top] for at in each.logprobs]) for each in requests]

    expected = answers()
    assert expected[2][1] == "stop" and len(expected[2][0]) >= 4
    set_limits(monkeypatch, "cuda", free_share=None)
    assert answers() == expected


def test_an_interrupted_step_can_be_taken_again(checkpoint):
    model = fakmodels.load(checkpoint("gemma3_text"), "cpu")
    calls = []

    def interrupt(*_):
        calls.append(1)
        if len(calls) % 3 == 0:
            raise KeyboardInterrupt

    engine = fakmodels.Engine(model)
    requests = [engine.add(prompt(length), max_new_tokens=6, **ENDLESS) for length in (3, 20)]
    with model.model.layers[0].register_forward_hook(interrupt):
        while engine.busy:
            with contextlib.suppress(KeyboardInterrupt):
                engine.step()
    for request in requests:
        assert len(request.ids) == 6
        assert_greedy(model, request)


def test_keys_of_weights_since_trained_are_not_reused(checkpoint):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    engine = fakmodels.Engine(model)
    ids = prompt(20)

    def ask():
        request = engine.add(ids, max_new_tokens=5, **ENDLESS)
        finish_all(engine)
        assert_greedy(model, request)
        return request.cached_tokens

    assert (ask(), ask()) == (0, 19)
    weight = model.model.layers[0].self_attn.v_proj.weight
    with torch.no_grad():
        weight.neg_()
    assert (ask(), ask()) == (0, 19)
    weight.data.neg_()  # which torch does not count
    engine.forget_prefixes()
    assert ask() == 0


def test_the_functions_keep_no_keys_between_calls(checkpoint):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    ids = prompt(20)
    before = fakmodels.generate(model, [ids], 5, **ENDLESS)
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    after = fakmodels.generate(model, [ids], 5, **ENDLESS)
    assert before != after == fakmodels.generate(copy.deepcopy(model), [ids], 5, **ENDLESS)


def test_other_threads_may_add_and_cancel_while_one_steps(checkpoint):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    engine = fakmodels.Engine(model, max_batch=4)
    requests = []

    def client(first):
        for token in range(first, first + 6):
            requests.append(engine.add([token, 5], max_new_tokens=4, **ENDLESS))
            engine.cancel(engine.add([token], **ENDLESS))

    clients = [threading.Thread(target=client, args=(first,)) for first in (10, 20)]
    for thread in clients:
        thread.start()
    while any(thread.is_alive() for thread in clients) or engine.busy:
        engine.step()
    assert [len(request.ids) for request in requests] == [4] * 12


@pytest.mark.parametrize(
    ("outer", "given", "used"), [(None, None, "fast"), ("exact", None, "exact"), ("exact", "fast", "fast")]
)
def test_precision_is_the_argument_or_the_enclosing_one_or_fast(checkpoint, outer, given, used):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    seen = set()
    model.register_forward_hook(lambda *_: seen.add(ops.current_precision()))
    with ops.precision(outer) if outer else contextlib.nullcontext():
        fakmodels.generate(model, [[1, 2]], 2, precision=given, stop_ids=())
    assert seen == {used}


def test_an_abandoned_stream_and_a_dropped_model_are_freed_without_the_cycle_collector(checkpoint, monkeypatch):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    tokenizer = fakmodels.load_tokenizer(checkpoint("llama"))
    caches = weakref.WeakSet()
    make = fakmodels.Cache.__init__
    monkeypatch.setattr(fakmodels.Cache, "__init__", lambda cache, *args: caches.add(cache) or make(cache, *args))
    gc.disable()
    try:
        streams = [fakmodels.stream_chat(model, tokenizer, QUESTION, stop_ids=()) for _ in range(4)]
        for index in range(4):
            next(streams[index]), next(streams[index])
        assert len(caches) == 4
        del streams
        assert len(caches) == 1  # which the model keeps, with its recordings
        weight = weakref.ref(model.lm_head.weight)
        del model
        assert (len(caches), weight()) == (0, None)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batch": 0}, "max_batch must be 1 or more"),
        ({"cache_bytes": 10}, "cache_bytes must be at least"),
        ({"draft": "smollm2"}, "draft must be"),
        ({"precision": "quick"}, "precision must be"),
    ],
)
def test_a_bad_engine_option_is_named(checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        fakmodels.Engine(fakmodels.load(checkpoint("llama"), "cpu"), **options)
