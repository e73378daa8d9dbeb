"""Penalties, bias, log-probabilities, schemas and template options, through the public functions."""

import dataclasses
import json
import shutil

import pytest
import torch

import fakmodels
from tests.generation.helpers import QUESTION, blurred, prompt
from tests.generation.scripted import script

PARAMETERS = {
    "type": "object",
    "properties": {"n": {"enum": [1, 22]}},
    "required": ["n"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("add", "halve")]


@pytest.fixture
def loaded(checkpoint):
    def load(family):
        model = fakmodels.load(checkpoint(family), "cpu")
        model.spec = dataclasses.replace(model.spec, context=4096)  # stand-in tokens are single bytes
        return model, fakmodels.load_tokenizer(checkpoint(family))

    return load


@torch.no_grad()
def test_penalties_count_the_answer_alone_and_the_bias_is_added(loaded):
    model, _ = loaded("llama")
    ids = [7, 8, *prompt(4)]
    bias = {7: 9.0, 8: 8.0, 9: -100.0}
    options = {"presence_penalty": 1.5, "frequency_penalty": 0.7, "logit_bias": bias, "stop_ids": ()}
    (new,) = fakmodels.generate(model, [ids], 30, **options)
    for place, logits in enumerate(model(torch.tensor([ids + new]))[0, len(ids) - 1 : -1]):
        counts = torch.bincount(torch.tensor(new[:place], dtype=torch.long), minlength=len(logits))
        logits[list(bias)] += torch.tensor(list(bias.values()))
        assert (logits - 1.5 * (counts > 0) - 0.7 * counts).argmax() == new[place]
    assert 2 < new.count(7) < 15


@torch.no_grad()
def test_logprobs_are_the_models_own_even_with_a_draft(loaded):
    model, tokenizer = loaded("llama")
    options = {"max_new_tokens": 9, "temperature": 0.5, "repetition_penalty": 1.3, "seed": 0, "stop_ids": ()}
    reply = fakmodels.chat(model, tokenizer, QUESTION, logprobs=3, draft=blurred(model), **options)
    expected = model(torch.tensor([tokenizer.encode_chat(QUESTION) + reply.ids]))[0, -10:-1].log_softmax(dim=1)
    for entry, token, row in zip(reply.logprobs, reply.ids, expected, strict=True):
        assert (entry.id, entry.logprob) == (token, pytest.approx(float(row[token]), abs=1e-4))
        assert [top.id for top in entry.top] == row.topk(3).indices.tolist()
        assert [top.logprob for top in entry.top] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
    assert fakmodels.complete(model, tokenizer, "a", logprobs=0, **options).logprobs[0].top == ()
    assert fakmodels.complete(model, tokenizer, "a", stop=None, **options).logprobs is None


def test_a_schema_holds_even_a_random_model_and_its_draft(loaded):
    model, tokenizer = loaded("llama")
    options = {"schema": PARAMETERS, "temperature": 1.0, "seed": 1}
    replies = fakmodels.chat(model, tokenizer, [QUESTION] * 4, **options)
    replies.append(fakmodels.complete(model, tokenizer, "JSON:", **options))
    assert all(json.loads(reply) in ({"n": 1}, {"n": 22}) and reply.finish == "stop" for reply in replies)
    assert fakmodels.chat(model, tokenizer, QUESTION, draft=blurred(model), **options).ids == replies[0].ids


def test_tool_choice(loaded):
    model, tokenizer = loaded("qwen3")
    options = {"thinking": False, "parallel_tool_calls": False, "max_new_tokens": 200}
    for choice, names in [("required", ("add", "halve")), ("halve", ("halve",))]:
        (call,) = fakmodels.chat(model, tokenizer, QUESTION, TOOLS, tool_choice=choice, **options).tool_calls
        assert call["function"]["name"] in names
        assert call["function"]["arguments"] in ({"n": 1}, {"n": 22})
    engine = fakmodels.Engine(model, tokenizer)
    assert engine.chat_request(QUESTION, TOOLS, tool_choice="none").prompt == tokenizer.encode_chat(QUESTION)
    with pytest.raises(ValueError, match="no such tool: add, halve"):
        engine.add_chat(QUESTION, TOOLS, tool_choice="double")


@pytest.mark.parametrize("name", ["auto", "none", "required"])
def test_a_tool_that_is_called_like_a_mode_is_chosen_in_openais_form(loaded, name):
    tools = [*TOOLS, {"type": "function", "function": {"name": name}}]
    choice = {"type": "function", "function": {"name": name}}
    options = {"thinking": False, "parallel_tool_calls": False, "max_new_tokens": 200}
    (call,) = fakmodels.chat(*loaded("qwen3"), QUESTION, tools, tool_choice=choice, **options).tool_calls
    assert call["function"]["name"] == name


def test_a_begun_reply_goes_on_and_variables_reach_the_template(loaded):
    model, tokenizer = loaded("qwen3")
    begun = [*QUESTION, {"role": "assistant", "content": "One, two"}]
    engine = fakmodels.Engine(model, tokenizer)
    assert tokenizer.decode(engine.chat_request(begun, continue_final_message=True).prompt).endswith("One, two")
    by_variable = engine.chat_request(QUESTION, variables={"enable_thinking": False})
    assert by_variable.prompt == tokenizer.encode_chat(QUESTION, thinking=False) != tokenizer.encode_chat(QUESTION)
    script(model, tokenizer.encode(", three<|im_end|>", add_special_tokens=False))
    assert fakmodels.chat(model, tokenizer, begun, continue_final_message=True) == ", three"


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {419: 1.0}},
        {"logit_bias": {3: float("nan")}},
        {"presence_penalty": float("inf")},
        {"logprobs": -1},
        {"top_k": 1.5},
        {"seed": "x"},
        {"batch_size": 0},
        {"max_new_tokens": -1},
    ],
    ids=str,
)
def test_a_bad_value_is_named(loaded, options):
    with pytest.raises(ValueError, match=f"^{min(options)}"):
        fakmodels.chat(*loaded("llama"), QUESTION, **options)


def test_the_notice_about_the_generation_config_is_given_once(checkpoint, tmp_path, caplog):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"no_repeat_ngram_size": 3}')
    model = fakmodels.load(folder, "cpu")
    for _ in range(2):
        fakmodels.generate(model, [[1], [2]], 1)
    assert caplog.text.count("no_repeat_ngram_size") == 1
