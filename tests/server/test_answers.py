"""What the `openai` client gets. Every body is checked against that package's types, and against the model run here."""

import json
import re
import time
from typing import Literal

import pydantic
import pytest
import torch
from fastapi.testclient import TestClient
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import fakmodels
from fakmodels.cli import main
from fakmodels.server import Access, create_app
from tests.training.helpers import adapted

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où est 日本?"}]


class Switch(pydantic.BaseModel, extra="forbid"):
    room: Literal["hall", "küche"]
    on: bool


TOOLS = [
    {"type": "function", "function": {"name": "switch", "parameters": Switch.model_json_schema()}},
    {"type": "function", "function": {"name": "now"}},
]


def checked(kind, received):
    """The client itself validates nothing."""
    return kind.model_validate(received.to_dict(), strict=True)


@pytest.fixture
def chat(server):
    def create(messages=CHAT, **options):
        options = {"model": "tiny", "messages": messages, "max_tokens": 12} | options
        if options.get("stream"):
            return [checked(ChatCompletionChunk, chunk) for chunk in server.client.chat.completions.create(**options)]
        return checked(ChatCompletion, server.client.chat.completions.create(**options))

    return create


def test_the_model_is_listed(server):
    (listed,) = server.client.models.list()
    assert checked(Model, listed).id == server.client.models.retrieve("tiny").id == "tiny"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1.3, "top_p": 0.8, "seed": 7},
        {"presence_penalty": 1.5, "frequency_penalty": -0.5, "logit_bias": {70: 2.5}},
        {"temperature": 1, "top_k": 9, "min_p": 0.1, "repetition_penalty": 1.4, "seed": -3},
    ],
)
def test_a_chat_gets_the_librarys_answer(chat, model, tokenizer, settings):
    expected = fakmodels.chat(model, tokenizer, CHAT, max_new_tokens=12, **settings)
    response = chat(extra_body=settings)
    (choice,) = response.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish)
    assert response.usage.prompt_tokens == len(tokenizer.encode_chat(CHAT))
    assert response.usage.completion_tokens == len(expected.ids)


def test_samples_differ_and_stream_as_they_come_whole(chat):
    options = {"n": 3, "temperature": 1, "seed": 4, "logprobs": True}
    whole = chat(**options)
    *chunks, last = chat(**options, stream=True, stream_options={"include_usage": True})
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert whole.choices[2].message.content == chat(temperature=1, seed=6).choices[0].message.content
    for choice in whole.choices:
        changes = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert changes[0].delta.role == "assistant"
        assert "".join(change.delta.content or "" for change in changes) == choice.message.content
        assert [change.finish_reason for change in changes] == [None] * (len(changes) - 1) + [choice.finish_reason]
        streamed = [token.bytes for change in changes if change.logprobs for token in change.logprobs.content]
        assert streamed == [token.bytes for token in choice.logprobs.content]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in chunks}) == 1


def test_logprobs_are_the_models(chat, model, tokenizer):
    with torch.no_grad():
        expected = model(torch.tensor([tokenizer.encode_chat(CHAT)]))[0, -1].log_softmax(-1).topk(3)
    first = chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content[0]
    assert [bytes(top.bytes) for top in first.top_logprobs] == list(
        map(tokenizer.token_bytes, expected.indices.tolist())
    )
    assert [top.logprob for top in first.top_logprobs] == pytest.approx(expected.values.tolist(), rel=1e-4)
    assert first.logprob == first.top_logprobs[0].logprob


def test_a_stop_string_and_the_token_limit(chat, tokenizer):
    letters = {"logit_bias": {tokenizer.token_id("a"): 60, tokenizer.token_id("b"): 40}}
    letters["extra_body"] = {"repetition_penalty": 1}
    (choice,) = chat(**letters, max_completion_tokens=5).choices
    assert (choice.message.content, choice.finish_reason) == ("aaaaa", "length")
    (choice,) = chat(**letters, max_tokens=40, frequency_penalty=2, stop="ab").choices
    assert (set(choice.message.content), choice.finish_reason) == ({"a"}, "stop")


def test_a_second_turn_reports_its_cached_tokens(chat):
    messages = [{"role": "system", "content": "Quite unlike the others. " * 8}, CHAT[1]]
    first = chat(messages)
    second = chat([*messages, first.choices[0].message.to_dict(), {"role": "user", "content": "And?"}])
    assert first.usage.prompt_tokens_details.cached_tokens < 10
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_reasoning_comes_apart_from_the_answer(chat, tokenizer):
    bias = {tokenizer.token_id("<think>"): 100, tokenizer.token_id("</think>"): 90}
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": 42}}}
    options = {"logit_bias": bias, "frequency_penalty": 2, "response_format": schema, "max_tokens": 40}
    message = chat(**options).choices[0].message
    assert message.content == "42"
    assert message.reasoning_content.startswith("<think><think>")
    assert message.reasoning == message.reasoning_content
    assert "reasoning" not in chat(**options, extra_body={"reasoning": {"exclude": True}}).choices[0].message.to_dict()
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chat(**options, stream=True)]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == message.reasoning_content
    assert "".join(delta.get("content", "") for delta in deltas) == "42"
    assert "reasoning_content" not in chat(**options, reasoning_effort="none").choices[0].message.to_dict()


@pytest.mark.parametrize("form", [{"guided_choice": ["a.b/c", "é (x)"]}, {"guided_regex": r"a\.b/c|é \(x\)"}])
def test_an_answer_is_one_of_the_choices(chat, form):
    choices = chat(n=8, temperature=9, seed=0, reasoning_effort="none", max_tokens=20, extra_body=form).choices
    assert {choice.message.content for choice in choices} == {"a.b/c", "é (x)"}


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_an_allowed_tool_is_called_though_all_are_in_the_prompt(chat, tokenizer, mode):
    options = {"tools": TOOLS, "reasoning_effort": "none", "max_tokens": 80, "parallel_tool_calls": False}
    options |= {"n": 4, "temperature": 2, "seed": 0, "logit_bias": {tokenizer.token_id("<tool_call>"): 100}}
    allowed = {"mode": mode, "tools": TOOLS[1:]}
    response = chat(**options, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert {choice.message.tool_calls[0].function.name for choice in response.choices} == {"now"}
    assert response.usage.prompt_tokens == len(tokenizer.encode_chat(CHAT, tools=TOOLS, thinking=False))


def test_usage_may_come_with_every_chunk(chat):
    chunks = chat(stream=True, logprobs=True, max_tokens=3, stream_options={"continuous_usage_stats": True})
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and set(counts) == {1, 2, 3}


@pytest.mark.parametrize("slow", ["text_requests", "step"])
def test_a_stream_that_has_nothing_to_say_sends_comments(model, tokenizer, monkeypatch, slow):
    monkeypatch.setattr("fakmodels.server.connection.KEEP_ALIVE_SECONDS", 0.01)
    engine = fakmodels.Engine(model, tokenizer)
    work = getattr(engine, slow)
    monkeypatch.setattr(engine, slow, lambda *given, **options: time.sleep(0.3) or work(*given, **options))
    app = create_app(engine, tokenizer, name="tiny", access=Access(), capacity=1)
    with TestClient(app, base_url="http://127.0.0.1") as client:
        text = client.post("/v1/completions", json={"prompt": "On", "max_tokens": 1, "stream": True}).text
    assert text.startswith(": keep-alive\n\n")
    assert '"finish_reason": "length"' in text


def test_the_client_parses_a_structured_answer(server):
    options = {"model": "tiny", "messages": CHAT, "reasoning_effort": "none", "temperature": 2, "seed": 0, "n": 4}
    response = server.client.chat.completions.parse(**options, response_format=Switch)
    assert all(isinstance(choice.message.parsed, Switch) for choice in response.choices)


def test_a_tool_is_called_and_its_result_taken(chat, server):
    options = {"tools": TOOLS, "reasoning_effort": "none", "max_tokens": 200}
    named = options | {"tool_choice": {"type": "function", "function": {"name": "switch"}}}
    (choice,) = chat(**named).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "switch")
    assert Switch.model_validate_json(call.function.arguments)

    with server.client.chat.completions.stream(model="tiny", messages=CHAT, **named) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == ("switch", call.function.arguments)
    assert streamed.id != call.id

    history = [*CHAT, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    (again,) = chat(history, **options, tool_choice="required", parallel_tool_calls=False).choices
    assert [call.function.name for call in again.message.tool_calls] in (["switch"], ["now"])
    assert chat(history, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None


def test_a_strict_tool_holds_a_call_that_the_model_chooses_to_make(chat, tokenizer):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    bias = {tokenizer.token_id("<tool_call>"): 100}
    (choice,) = chat(tools=tools, logit_bias=bias, max_tokens=200, parallel_tool_calls=False).choices
    assert Switch.model_validate_json(choice.message.tool_calls[0].function.arguments)


def test_a_begun_reply_goes_on(chat, model, tokenizer):
    begun = [*CHAT, {"role": "assistant", "content": "It is"}]
    expected = fakmodels.complete(
        model, tokenizer, tokenizer.render_chat(begun, continue_final_message=True), max_new_tokens=12
    )
    assert chat(begun, extra_body={"continue_final_message": True}).choices[0].message.content == expected


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, for this endpoint
def test_completions_take_texts_or_ids(server, model, tokenizer):
    texts = ["Once upon", "a time"]
    expected = fakmodels.complete(model, tokenizer, texts, max_new_tokens=16)
    for prompts in (texts, [tokenizer.encode(text) for text in texts]):
        response = checked(Completion, server.client.completions.create(model="tiny", prompt=prompts, n=2, logprobs=2))
        assert [choice.text for choice in response.choices] == [reply for reply in expected for _ in range(2)]
        assert response.usage.prompt_tokens == sum(len(tokenizer.encode(text)) for text in texts)
    logprobs = response.choices[0].logprobs
    assert len(logprobs.tokens) == len(expected[0].ids)
    assert logprobs.text_offset[:2] == [0, len(logprobs.tokens[0])]
    assert logprobs.token_logprobs == [max(top.values()) for top in logprobs.top_logprobs]

    chunks = list(server.client.completions.create(model="tiny", prompt=texts[0], stream=True, logprobs=0))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]
    assert checked(Completion, chunks[-1]).choices[0].finish_reason == expected[0].finish
    assert [chunk.choices[0].logprobs.text_offset[0] for chunk in chunks[:-1]] == logprobs.text_offset


def test_a_stream_is_server_sent_events_to_the_end(server):
    response = server.fetch("/v1/completions", {"prompt": "Hi", "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert {json.loads(event.removeprefix("data: "))["object"] for event in events} == {"text_completion"}


def test_metrics_count_what_was_served(server, chat):
    names = ["fakmodels_generated_tokens_total", "fakmodels_first_token_seconds_count"]
    before = [server.metric(name) for name in names]
    usage = chat(n=2).usage
    assert [server.metric(name) for name in names] == [before[0] + usage.completion_tokens, before[1] + 2]


@pytest.mark.parametrize("by_flag", [False, True])
def test_an_adapter_is_served(folder, model, tokenizer, tmp_path, monkeypatch, by_flag):
    tuned = adapted(folder, dropout=0.5).eval()
    fakmodels.save_adapter(tuned, tmp_path)
    apps = []
    monkeypatch.setattr("fakmodels.server.run", lambda app, listener: apps.append(app))
    monkeypatch.delenv("FAKMODELS_API_KEY", raising=False)
    source = ["--model", folder, "--adapter", tmp_path] if by_flag else ["--model", tmp_path]
    assert main(["serve", *map(str, source), "--port", "0", "--device", "cpu"]) == 0
    with TestClient(apps[0], base_url="http://127.0.0.1") as client:
        answer = client.post("/v1/completions", json={"prompt": "On", "n": 2, "temperature": 0}).json()
    base, expected = (fakmodels.complete(each, tokenizer, "On", max_new_tokens=16) for each in (model, tuned))
    assert [choice["text"] for choice in answer["choices"]] == [expected] * 2 != [base] * 2


def test_a_draft_model_is_announced_and_shows_in_the_metrics(folder, monkeypatch, capsys):
    apps = []
    monkeypatch.setattr("fakmodels.server.run", lambda app, listener: apps.append(app))
    monkeypatch.delenv("FAKMODELS_API_KEY", raising=False)
    assert main(["serve", "--model", str(folder), "--draft", str(folder), "--port", "0", "--device", "cpu"]) == 0
    assert f"Drafting with {folder}" in capsys.readouterr().err
    with TestClient(apps[0], base_url="http://127.0.0.1") as client:
        client.post("/v1/completions", json={"prompt": "On", "temperature": 0})
        assert re.search(r"^fakmodels_accepted_tokens_total [1-9]", client.get("/metrics").text, re.MULTILINE)
