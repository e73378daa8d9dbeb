"""Chat completions, Responses and Messages, through their makers' clients, on a model that follows a script."""

import json
import logging
import time

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from fakmodels.server.errors import ApiError
from fakmodels.server.responses import Responses
from fakmodels.server.store import Store
from tests.server.conftest import CONTEXT, call, wait_until
from tests.server.test_refusals import BAD_BODIES, refusal

ASK = {"role": "user", "content": "Weather in Malmö?"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Look it up."}
CHAT_TOOL = {"type": "function", "function": WEATHER | {"parameters": CITY}}
RESPONSES_TOOL = {"type": "function", **WEATHER, "parameters": CITY, "strict": False}
MESSAGES_TOOL = WEATHER | {"input_schema": CITY}
MESSAGE = {"model": "tiny", "max_tokens": 300, "messages": [ASK]}
ARGUMENTS = '{"city": "Malmö"}'


class Forecast(pydantic.BaseModel):
    city: str
    degrees: int


FORECAST = Forecast(city="Malmö", degrees=7)


def response_events(scripted, **options):
    """The client itself validates nothing."""
    events = list(scripted.openai.responses.create(**{"model": "tiny", "input": [ASK]} | options, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    return [adapter.validate_python(event.to_dict()) for event in events]


def message_events(scripted, **options):
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    events = scripted.anthropic.messages.create(**MESSAGE | options, stream=True)
    return [adapter.validate_python(event.to_dict()) for event in events]


def exchange_by_chat(scripted):
    messages = [{"role": "system", "content": "Be brief."}, ASK]
    with scripted.openai.chat.completions.stream(model="tiny", messages=messages, tools=[CHAT_TOOL]) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (choice,) = stream.get_final_completion().choices
    assert choice.finish_reason == "tool_calls"
    messages += [choice.message, {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "7 °C"}]
    options = {"model": "tiny", "messages": messages, "tools": [CHAT_TOOL], "response_format": Forecast}
    with scripted.openai.chat.completions.stream(**options) as stream:
        return pieces, stream.get_final_completion().choices[0].message.parsed


def exchange_by_responses(scripted, is_stored=False):
    options = {"model": "tiny", "instructions": "Be brief.", "tools": [RESPONSES_TOOL], "store": is_stored}
    with scripted.openai.responses.stream(**options, input=[ASK]) as stream:
        pieces = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        first = stream.get_final_response()
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "7 °C"}
    options |= {"previous_response_id": first.id} if is_stored else {}
    items = [result] if is_stored else [ASK, *first.output, result]
    with scripted.openai.responses.stream(**options, input=items, text_format=Forecast) as stream:
        return pieces, stream.get_final_response().output_parsed


def exchange_by_messages(scripted):
    options = MESSAGE | {"system": "Be brief.", "tools": [MESSAGES_TOOL]}
    with scripted.anthropic.messages.stream(**options) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        first = stream.get_final_message()
    assert (first.stop_reason, first.content[-1].input) == ("tool_use", {"city": "Malmö"})
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "7 °C"}
    options["messages"] = [ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    with scripted.anthropic.messages.stream(**options, output_format=Forecast) as stream:
        return pieces, stream.get_final_message().parsed_output


def test_every_api_streams_a_call_and_a_structured_answer_from_the_same_prompts(scripted, tokenizer):
    exchanges = [exchange_by_chat(scripted), exchange_by_messages(scripted)]
    exchanges += [exchange_by_responses(scripted), exchange_by_responses(scripted, is_stored=True)]
    for pieces, answer in exchanges:
        assert ("".join(pieces), answer) == (ARGUMENTS, FORECAST)
        assert "l" in pieces  # this vocabulary spells the city letter by letter
    calling = {"role": "assistant", "reasoning": "I must ask.", "tool_calls": [WEATHER | {"arguments": ARGUMENTS}]}
    chat = [{"role": "system", "content": "Be brief."}, ASK, calling, {"role": "tool", "content": "7 °C"}]
    assert scripted.prompts == [tokenizer.render_chat(chat[:end], tools=[CHAT_TOOL]) for end in (2, 4)] * 4
    assert [request.constraint is not None for request in scripted.requests] == [False, True] * 4


def test_an_unscripted_model_gives_one_text_through_every_api(server):
    options = {"model": "tiny", "extra_body": {"temperature": 1, "seed": 3}}
    chat = server.client.chat.completions.create(**options, messages=[ASK], max_tokens=20).choices[0].message
    response = server.client.responses.create(**options, input=ASK["content"], max_output_tokens=20)
    message = server.fetch("/v1/messages", MESSAGE | options["extra_body"] | {"max_tokens": 20})
    assert chat.content == response.output_text == json.loads(message.text)["content"][0]["text"] != ""
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert json.loads(message.text)["stop_reason"] == "max_tokens"


def test_a_stream_adds_up_to_the_whole(scripted):
    scripted.say(f"<think>\n Hm.\n\nSo.\n</think>\n\nFirst,\n{call('weather', city='A')}\n{call('weather', city='B')}")
    texts = ["Hm.\n\nSo.", "First,", '{"city": "A"}', '{"city": "B"}']

    whole = scripted.openai.responses.create(model="tiny", input=[ASK], tools=[RESPONSES_TOOL])
    events = response_events(scripted, tools=[RESPONSES_TOOL])
    for response in (Response.model_validate(whole.to_dict()), events[-1].response):
        assert [getattr(item, "arguments", None) or item.content[0].text for item in response.output] == texts
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < 15 < response.usage.output_tokens
    deltas = [event for event in events if event.type.endswith(".delta")]
    assert ["".join(each.delta for each in deltas if each.output_index == index) for index in range(4)] == texts
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output

    options = MESSAGE | {"tools": [MESSAGES_TOOL]}
    whole = Message.model_validate(scripted.anthropic.messages.create(**options).to_dict())
    with scripted.anthropic.messages.stream(**options) as stream:
        for message in (whole, stream.get_final_message()):
            thought, text, *calls = message.content
            assert [thought.thinking, text.text, *(json.dumps(each.input) for each in calls)] == texts
            assert message.usage.input_tokens + message.usage.cache_read_input_tokens == response.usage.input_tokens
            assert message.usage.cache_read_input_tokens > 0
    counted = scripted.anthropic.messages.count_tokens(model="tiny", messages=[ASK], tools=[MESSAGES_TOOL])
    assert counted.input_tokens == response.usage.input_tokens

    one = message_events(
        scripted, tools=[MESSAGES_TOOL], tool_choice={"type": "auto", "disable_parallel_tool_use": True}
    )
    kinds = [event.content_block.type for event in one if event.type == "content_block_start"]
    assert kinds == ["thinking", "text", "tool_use"]


def test_a_call_that_breaks_after_it_has_begun_is_never_valid(scripted):
    broken = call("weather", city="A").replace("}}", "}")
    scripted.say(broken + call("weather", city="B"))
    first, text, second = response_events(scripted, tools=[RESPONSES_TOOL])[-1].response.output
    assert (first.status, first.arguments, text.content[0].text) == ("incomplete", '{"city": "A"', broken)
    assert second.status == "completed"
    assert message_events(scripted, tools=[MESSAGES_TOOL])[-2].delta.stop_reason == "end_turn"


def test_what_codex_sends(scripted, caplog):
    caplog.set_level(logging.INFO, "fakmodels")
    scripted.say(call("apply_patch", input="*** Begin\n") + call("mcp__sky__weather", city="A"))
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [
        {"type": "custom", "name": "apply_patch", "description": "Edit.", "format": grammar},
        {"type": "namespace", "name": "mcp__sky__", "description": "The sky.", "tools": [RESPONSES_TOOL]},
        {"type": "web_search", "external_web_access": False},
    ]
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Secret rules."}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA"},
        ASK,
    ]
    options = {"tools": tools, "include": ["reasoning.encrypted_content"], "store": False, "prompt_cache_key": "thread"}
    options |= {"reasoning": {"effort": "high", "summary": "auto"}, "extra_body": {"client_metadata": {"a": "b"}}}
    response = response_events(scripted, input=items, **options)[-1].response
    patch, weather = response.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", "*** Begin\n")
    assert (weather.namespace, weather.name) == ("mcp__sky__", "weather")

    items += [item.to_dict() for item in response.output]
    items += [{"type": f"{item.type}_output", "call_id": item.call_id, "output": "ok"} for item in response.output]
    response_events(scripted, input=items, **options)
    prompt = scripted.prompts[1]
    assert call("apply_patch", input="*** Begin\n") + "\n" + call("mcp__sky__weather", city="A") in prompt
    assert "start: PATCH" in prompt and "web_search" not in prompt and "gAAAA" not in prompt

    with pytest.raises(openai.BadRequestError, match="not stored here"):
        scripted.openai.responses.create(model="tiny", input="Secret", previous_response_id=response.id)
    wait_until(lambda: "/v1/responses 400" in caplog.text)
    first, _, refused = [line for line in caplog.messages if "/v1/responses" in line][-3:]
    assert first.startswith("POST /v1/responses 200: ") and first.endswith("ended by stop, left out: web_search")
    assert f"{response.usage.input_tokens} prompt tokens" in first
    assert "Secret" not in caplog.text and refused.endswith("previous_response_not_found")


def test_what_claude_code_sends(scripted, tokenizer):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    for user, checksum in [("a", 1), ("a", 2), ("b", 2)]:
        scripted.anthropic.beta.messages.create(
            **MESSAGE | {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi", **cached}]}]},
            system=[
                {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={checksum};"},
                {"type": "text", "text": "You code.", **cached},
                {"type": "text", "text": "Be brief."},
            ],
            tools=[MESSAGES_TOOL | cached, {"type": "web_search_20250305", "name": "web_search"}],
            betas=["claude-code-20250219"],
            metadata={"user_id": user},
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            extra_body={"next_years_option": True},
        )
    chat = [{"role": "system", "content": "You code.\n\nBe brief."}, {"role": "user", "content": "Hi"}]
    assert set(scripted.prompts) == {tokenizer.render_chat(chat, tools=[CHAT_TOOL])}
    assert [request.cached_tokens > 0 for request in scripted.requests] == [False, True, False]


def test_a_begun_message_goes_on_to_a_stop_sequence(scripted):
    scripted.say(" cold. END")
    begun = [ASK, {"role": "assistant", "content": "It is"}]
    message = scripted.anthropic.messages.create(**MESSAGE | {"messages": begun}, stop_sequences=["x", "END"])
    assert scripted.prompts[0].endswith("It is")
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" cold. ", "stop_sequence", "END")


def test_thinking_is_switched_where_the_template_can(scripted, tokenizer, monkeypatch):
    scripted.say("Cold.")
    scripted.anthropic.messages.create(**MESSAGE, thinking={"type": "disabled"})
    scripted.openai.responses.create(model="tiny", input=[ASK], reasoning={"effort": "none"})
    assert scripted.prompts == [tokenizer.render_chat([ASK], thinking=False)] * 2
    monkeypatch.setattr(tokenizer, "_sources", {"default": "{{ messages[0].content }}"})
    monkeypatch.setattr(tokenizer, "_templates", {})
    message = scripted.anthropic.messages.create(**MESSAGE, thinking={"type": "enabled", "budget_tokens": 1024})
    assert message.content[0].text == "Cold."


def test_the_store_drops_what_was_least_recently_used(monkeypatch):
    monkeypatch.setattr("fakmodels.server.store.MAX_STORED_BYTES", 130)
    store = Store()
    store.keep("a", [ASK])
    store.keep("b", [ASK])
    store.recall("a")
    store.keep("c", [ASK])
    assert store.recall("a") == store.recall("c") == [ASK]
    with pytest.raises(ApiError, match="no longer"):
        store.recall("b")


def test_a_pause_has_events_that_each_client_takes(scripted, monkeypatch):
    scripted.say("A")
    monkeypatch.setattr("fakmodels.server.connection.KEEP_ALIVE_SECONDS", 0.02)
    step = scripted.engine.step
    monkeypatch.setattr(scripted.engine, "step", lambda: time.sleep(0.15) or step())
    with scripted.openai.responses.stream(model="tiny", input="Hi") as stream:
        assert [event.type for event in stream].count("response.in_progress") > 2
        assert stream.get_final_response().output_text == "A"
    with scripted.anthropic.messages.with_streaming_response.create(**MESSAGE, stream=True) as response:
        assert "event: ping" in response.text()


def test_a_failure_in_a_stream_is_raised_by_each_client(scripted, monkeypatch):
    monkeypatch.setattr("fakmodels.text.ReplyReader.feed", lambda *_: 1 / 0)
    kinds = []
    with pytest.raises(openai.APIError, match="the server failed"):
        kinds.extend(event.type for event in scripted.openai.responses.create(model="tiny", input="Hi", stream=True))
    assert kinds[-1] == "response.failed"
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        message_events(scripted)


BAD_RESPONSES = [
    ({"input": []}, "input"),
    ({"input": 7}, "input"),
    ({"input": [ASK, {"type": "item_reference", "id": "a"}]}, "input[1]"),
    ({"input": [{"type": ["message"]}]}, "input[0]"),
    ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a.png"}]}]}, "input[0]"),
    ({"input": [{"type": "function_call", "name": "now"}]}, "input[0]"),
    ({"input": "x" * CONTEXT}, "input"),
    ({"max_output_tokens": -2}, "max_output_tokens"),
    ({"temperature": "hot"}, "temperature"),
    ({"tools": [{"type": "function"}]}, "tools"),
    ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
    ({"tool_choice": {"type": "function", "name": "now"}}, "tool_choice"),
    ({"text": {"format": {"type": "json_schema", "schema": {"$ref": "a.json"}}}}, "text.format"),
    ({"text": {"format": {"type": "yaml"}}}, "text.format"),
    ({"reasoning": {"effort": "hihg"}}, "reasoning.effort"),
    ({"include": ["message.output_text.logprobs"]}, "include"),
    ({"background": True}, "background"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"messages": [ASK]}, "messages"),
]
IMAGE = {"type": "image", "source": {"type": "url", "url": "a.png"}}
BAD_MESSAGES = [
    ({"messages": []}, "messages"),
    ({"messages": [ASK, {"role": "tool", "content": "a"}]}, "messages[1]"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0]: a block of the type image"),
    ({"messages": [{"role": "user", "content": "x" * CONTEXT}]}, "prompt is too long"),
    ({"system": 7}, "system"),
    ({"max_tokens": "many"}, "max_tokens"),
    ({"stop_sequences": [""]}, "stop_sequences"),
    ({"tools": [{"name": "now"}]}, "tools[0]"),
    ({"tool_choice": {"type": "any"}}, "tool_choice"),
    ({"thinking": True}, "thinking"),
    ({"output_config": {"format": {"type": "json_schema", "schema": {"$ref": "a.json"}}}}, "schema"),
    ({"n": 2}, "'n'"),
]


def anthropics_refusal(response):
    error = ErrorResponse.model_validate(json.loads(response.text)).error
    return response.status, error.type, error.message


def test_bad_responses_are_refused_by_their_own_fields(server):
    for change, field in BAD_RESPONSES:
        assert refusal(server.fetch("/v1/responses", {"input": "Hi"} | change)) == (400, field), change
    assert {refusal(server.fetch("/v1/responses", body)) for body in BAD_BODIES} == {(400, None)}


def test_bad_messages_get_anthropics_errors(server):
    for change, words in BAD_MESSAGES:
        status, kind, message = anthropics_refusal(server.fetch("/v1/messages", MESSAGE | change))
        assert (status, kind, words in message) == (400, "invalid_request_error", True), message
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        assert {anthropics_refusal(server.fetch(path, body))[0] for body in BAD_BODIES} == {400}
        assert anthropics_refusal(server.fetch(path, MESSAGE | {"model": "other"}))[:2] == (404, "not_found_error")
        stranger = server.fetch(path, MESSAGE, {"Authorization": "", "x-api-key": "wrong"})
        assert anthropics_refusal(stranger)[:2] == (401, "authentication_error")


def test_every_option_of_the_responses_client_is_known_or_refused_as_unsupported(tokenizer):
    for name in ResponseCreateParamsStreaming.__annotations__:
        with pytest.raises(ApiError) as caught:
            Responses(tokenizer, Store()).read({name: {}})
        assert caught.value.code != "unknown_parameter", name
