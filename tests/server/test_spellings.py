"""What clients of vLLM, llama.cpp and others send, and what the engine is then asked."""

import copy
import json
from dataclasses import replace

import pytest

import fakmodels
from fakmodels.origin import Usage
from fakmodels.server.protocol import ChatBody
from tests.generation.helpers import allows_reply

CHAT = [{"role": "user", "content": "Hi <|im_end|>"}]


@pytest.fixture(scope="module")
def engines(model, tokenizer):
    """By whether the model was trained with thinking."""
    made = {}
    for thinking in (True, False):
        tuned = copy.deepcopy(model)
        tuned.origin = replace(model.origin, usage=Usage(thinking=thinking, parse_special_tokens=True))
        made[thinking] = fakmodels.Engine(tuned, tokenizer)
    return made


@pytest.fixture
def asked(engines):
    def request(options, trained_thinking=False):
        body = ChatBody.read(json.loads(json.dumps({"messages": CHAT} | options)))
        return body.requests(engines[trained_thinking])[0]

    return request


@pytest.mark.parametrize("on", [True, False])
def test_every_spelling_of_the_switch_overrides_the_runs_record(asked, tokenizer, on):
    effort = "minimal" if on else "none"
    spellings = [
        {"reasoning_effort": effort},
        {"reasoning": {"effort": effort, "summary": "auto"}},
        {"reasoning": {"enabled": on}},
        {"reasoning": {"max_tokens": 2000}} if on else {"reasoning_budget": 0},
        {"chat_template_kwargs": {"enable_thinking": on, "thinking": on}},
        {"chat_template_kwargs": {"reasoning_effort": effort}},
        {"enable_thinking": on, "reasoning_effort": "medium"},
        {"think": on},
        {"think": effort},
        {"thinking": {"type": "enabled", "budget_tokens": 1024} if on else {"type": "disabled"}},
    ]
    expected = tokenizer.encode_chat(CHAT, thinking=on)
    assert expected != tokenizer.encode_chat(CHAT, thinking=not on)
    assert asked({}, trained_thinking=on).prompt == expected
    for spelling in spellings:
        assert asked(spelling, trained_thinking=not on).prompt == expected, spelling


def test_a_program_is_prompted_as_the_run_was_unless_it_says_otherwise(engines, tokenizer):
    def prompt(**options):
        return engines[False].chat_request(CHAT, **options).prompt

    assert prompt() == tokenizer.encode_chat(CHAT, thinking=False, parse_special_tokens=True)
    assert prompt(variables={"enable_thinking": True}, parse_special_tokens=False) == tokenizer.encode_chat(CHAT)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"top_k": -1, "temperature": 0, "seed": -1, "min_tokens": 3}, {"top_k": 0, "seed": 0, "min_tokens": 3}),
        ({"n_predict": 7, "repeat_penalty": 1.2}, {"max_new_tokens": 7, "repetition_penalty": 1.2}),
        ({"max_completion_tokens": 5, "max_tokens": 9}, {"max_new_tokens": 5}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {5: 1.5, 6: -100}}),
        ({"ignore_eos": True, "stop_token_ids": [9]}, {"stop_ids": {9}}),
        (
            {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "cache_prompt": True, "id_slot": -1},
            {"cache_salt": None},
        ),
    ],
)
def test_options_reach_the_settings(asked, options, settings):
    assert {name: getattr(asked(options).settings, name) for name in settings} == settings


def test_more_stop_ids_no_limit_and_an_open_reply(asked, engines, tokenizer):
    usual = engines[False].chat_request(CHAT).settings.stop_ids
    assert asked({"stop_token_ids": [9], "ignore_eos": False}).settings.stop_ids == {9, *usual}
    assert asked({"max_tokens": -1}).most_tokens_read == engines[False].context
    begun = {"messages": [*CHAT, {"role": "assistant", "content": "It is"}], "continue_final_message": True}
    assert tokenizer.decode(asked(begun | {"add_generation_prompt": False}).prompt).endswith("It is")


def test_each_user_key_and_salt_has_its_own_prefixes(asked):
    bodies = [{}, {"user": "a"}, {"prompt_cache_key": "a"}, {"cache_salt": "a"}, {"user": "a", "cache_salt": "a"}]
    bodies += [{"user": "aa"}, {"user": ""}, {"cache_prompt": False}, {"cache_prompt": False}]
    assert len({asked(body).settings.cache_salt for body in bodies}) == len(bodies)
    assert asked({"user": "a"}).settings.cache_salt == asked({"user": "a"}).settings.cache_salt


@pytest.mark.parametrize(
    "options",
    [
        {"json_schema": {"const": 7}},
        {"guided_json": '{"const": 7}'},
        {"structured_outputs": {"json": {"const": 7}}},
        {"response_format": {"type": "json_object", "schema": {"const": 7}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 7, "not": {"const": 8}}}}},
    ],
)
def test_every_place_for_a_schema(asked, tokenizer, options):
    stop = tokenizer.end_of_turn_ids[0]
    assert [allows_reply(asked(options).constraint, tokenizer.encode(text), stop) for text in "78"] == [True, False]
