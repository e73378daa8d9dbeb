"""An engine that is short of pages, always busy, or sharing its cache with a user's own passes."""

import gc
import json
from contextlib import nullcontext

import pytest
import torch

import fakmodels
from fakmodels import ops
from tests.generation.helpers import ENDLESS, assert_greedy, bytes_for, finish_all, prompt, set_limits

CONFIG = {
    "model_type": "mistral",
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "initializer_range": 0.5,
}


@pytest.fixture
def with_window(tmp_path):
    def build(window):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"sliding_window": window}))
        return fakmodels.build(tmp_path / "config.json", device="cpu", dtype=torch.float32).eval()

    return build


def test_prompts_are_read_in_smaller_chunks_when_a_window_has_few_pages(with_window):
    model = with_window(32)
    engine = fakmodels.Engine(model, max_batch=4, cache_bytes=bytes_for(model, 37 * 16), draft="off")
    starts = [prompt(40) for _ in range(4)]
    for start in starts:
        engine.add(start, max_new_tokens=2, **ENDLESS)
    finish_all(engine)
    requests = [engine.add(start + prompt(540), max_new_tokens=2, **ENDLESS) for start in starts]
    for _ in range(100):
        engine.step()
    assert [request.finish for request in requests] == ["length"] * 4
    for request in requests:
        assert_greedy(model, request)


def test_a_stream_of_short_prompts_does_not_starve_a_long_one(with_window, monkeypatch):
    set_limits(monkeypatch, pass_tokens=24, pass_tokens_while_decoding=24)
    engine = fakmodels.Engine(with_window(None), max_batch=4, draft="off")
    long = engine.add(prompt(96), max_new_tokens=1, **ENDLESS)
    for _ in range(20):
        while engine.waiting < 4:
            engine.add(prompt(30), max_new_tokens=1, **ENDLESS)
        engine.step()
    assert long.finish == "length"


def test_short_prompts_after_a_long_one_do_not_take_ever_more_memory(with_window):
    engine = fakmodels.Engine(with_window(None), draft="off")
    sizes = []
    for length in [2000] + [100] * 150:
        engine.add(prompt(length), max_new_tokens=1, **ENDLESS)
        finish_all(engine)
        sizes.append(engine.cache_nbytes)
    assert sizes[-1] == sizes[30] <= 4 * sizes[0]


@pytest.mark.parametrize("window", [32, None])
def test_a_lent_cache_is_whole_after_a_pass_that_failed_on_its_first_tokens(with_window, window):
    model = with_window(window)
    ids = prompt(60)
    options = {"stop_ids": [], "draft": "off"}
    cache = model.new_cache()
    fakmodels.generate(model, [ids], 2, cache=cache, **options)
    cache.release(cache.rows[0])  # as an interrupted call leaves it
    with pytest.raises(IndexError):
        model(torch.tensor([[*prompt(90), 999]]), cache=cache)
    answer = fakmodels.generate(model, [ids], 80, cache=cache, **options)
    assert answer == fakmodels.generate(model, [ids], 80, **options)
    cache.clear()
    assert cache.pools[0].pages.in_use == 0


@torch.no_grad()
def test_a_lent_cache_grows_as_needed_once_its_engine_is_closed(with_window):
    model = with_window(32)
    cache = model.new_cache()
    fakmodels.Engine(model, cache=cache, cache_bytes=2**30).close()
    model(torch.tensor([prompt(1500)]), cache=cache)
    assert cache.lengths == (1500,)


def test_a_request_that_is_cancelled_during_its_last_step_gets_no_event(with_window, monkeypatch):
    engine = fakmodels.Engine(with_window(None), draft="off")
    request = engine.add(prompt(10), max_new_tokens=1, **ENDLESS)
    advance = request.advance

    def cancel_and_advance(*arguments):
        engine.cancel(request)
        return advance(*arguments)

    monkeypatch.setattr(request, "advance", cancel_and_advance)
    assert finish_all(engine) == []
    assert request.finish == "cancelled"


def test_a_capture_that_runs_out_of_memory_empties_torchs_cache_and_tries_again(monkeypatch):
    calls = []

    def captured(pool, step):
        calls.append(f"collector {gc.isenabled()}")
        if "emptied" not in calls:
            raise torch.OutOfMemoryError
        return step

    monkeypatch.setattr(ops.backends.GraphPool, "_on_side_stream", lambda pool: nullcontext())
    monkeypatch.setattr(ops.backends.GraphPool, "_captured", captured)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append("emptied"))
    assert ops.backends.GraphPool(torch.device("cpu")).capture(lambda: 7)() == 7
    assert calls == ["collector False", "emptied", "collector False"]
    assert gc.isenabled()
