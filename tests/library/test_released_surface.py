"""The names, signatures, defaults and flags of the last release may only grow."""

import json
from pathlib import Path

import pytest

import fakmodels
from tests.library.surface import surface

RELEASED = json.loads((Path(__file__).parents[1] / "data" / "released-surface.json").read_text(encoding="utf-8"))
POSITIONAL, KEYWORD = "POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"


def accepts_every_call(released, current):
    """Whether each call that fitted the released parameters means the same with the current ones."""
    old_order = [name for name, kind, _ in released if kind == POSITIONAL]
    new_order = [name for name, kind, _ in current if kind == POSITIONAL]
    defaults = {name: default for name, _, default in current}
    kept = all(name in defaults and default in (None, defaults[name]) for name, _, default in released)
    old_names = {name for name, _, _ in released}
    added = [(kind, default) for name, kind, default in current if name not in old_names]
    optional = all(default is not None or kind.startswith("VAR_") for kind, default in added)
    return new_order[: len(old_order)] == old_order and kept and optional


def test_the_released_surface_only_grows():
    current = surface()
    assert sorted(RELEASED.keys() - current.keys()) == []
    called = {name: parameters for name, parameters in RELEASED.items() if parameters is not None}
    assert [name for name in called if not accepts_every_call(called[name], current[name])] == []


@pytest.mark.parametrize(
    ("current", "accepted"),
    [
        ([["x", POSITIONAL, None], ["eps", POSITIONAL, "1"], ["new", KEYWORD, "0"]], True),
        ([["x", POSITIONAL, None], ["eps", POSITIONAL, "2"]], False),
        ([["x", POSITIONAL, None], ["eps", KEYWORD, "1"]], False),
        ([["x", POSITIONAL, None], ["new", POSITIONAL, "0"], ["eps", POSITIONAL, "1"]], False),
        ([["x", POSITIONAL, None], ["eps", POSITIONAL, "1"], ["new", KEYWORD, None]], False),
        ([["y", POSITIONAL, None], ["eps", POSITIONAL, "1"]], False),
    ],
)
def test_a_break_is_noticed(current, accepted):
    assert accepts_every_call([["x", POSITIONAL, None], ["eps", POSITIONAL, "1"]], current) == accepted


def test_the_released_options_of_the_generating_functions_are_taken(checkpoint):
    """They pass through **options, so no signature shows them."""
    model = fakmodels.load(checkpoint("qwen3"))
    tokenizer = fakmodels.load_tokenizer(checkpoint("qwen3"))
    options = {"max_new_tokens": 3, "temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.01, "seed": 1}
    options |= {"repetition_penalty": 1.1, "stop_ids": (), "batch_size": 2, "cache": model.new_cache()}
    assert len(fakmodels.generate(model, [[1, 2]], **options)[0]) == 3
    assert fakmodels.complete(model, tokenizer, "Hi", stop="never", **options).finish == "length"
    options |= {"stop": ["never"], "thinking": False, "reasoning_effort": None}
    messages = [{"role": "user", "content": "Hi"}]
    reply = fakmodels.chat(model, tokenizer, messages, **options)
    assert fakmodels.stream_chat(model, tokenizer, messages, **options).reply.ids == reply.ids
    assert (reply.text, reply.tool_calls, reply.message["role"]) == (str(reply), [], "assistant")
