"""Bad requests, strangers, and clients that leave."""

import asyncio
import errno
import json
import signal
import socket
from types import SimpleNamespace
from unittest.mock import MagicMock

import openai
import pytest
from fastapi.testclient import TestClient
from openai.types import ErrorObject
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParams

import fakmodels
from fakmodels import server as serving
from fakmodels.cli import main
from fakmodels.server.connection import MAX_BODY_BYTES
from fakmodels.server.errors import ApiError
from fakmodels.server.metrics import Metrics
from fakmodels.server.protocol import ChatBody, CompletionBody
from fakmodels.server.worker import Worker
from tests.generation.test_constraint import chain
from tests.posix import needs_posix
from tests.server.conftest import CONTEXT, MAX_BATCH, MAX_QUEUE, PAGE, wait_until

CHAT = "/v1/chat/completions"
GOOD = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
IMAGE = {"type": "image_url", "image_url": {"url": "picture.png"}}
TOOL = {"type": "function", "function": {"name": "now"}}


def refusal(response):
    error = ErrorObject.model_validate(json.loads(response.text)["error"], strict=True)
    assert error.message
    return response.status, error.param


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": definition}}}


BAD_FIELDS = [
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": "Hi"}, "messages"),
    ({"messages": [*GOOD["messages"], {"role": "robot", "content": "x"}]}, "messages[1]"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0]"),
    ({"messages": [{"role": "user", "content": "x" * CONTEXT}]}, "messages"),
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": -1}, "temperature"),
    ({"repetition_penalty": 1e-300}, "repetition_penalty"),
    ({"max_tokens": True}, "max_tokens"),
    ({"n": 0}, "n"),
    ({"n": MAX_BATCH + MAX_QUEUE + 1}, "n"),
    ({"n": 10**9}, "n"),
    ({"stop": ["a", ""]}, "stop[1]"),
    ({"logit_bias": {"x": 1}}, "logit_bias.x"),
    ({"logit_bias": {"999999": 1}}, "logit_bias"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"stream_options": {"usage": True}}, "stream_options.usage"),
    ({"temprature": 1}, "temprature"),
    ({"store": True}, "store"),
    ({"modalities": ["audio"]}, "modalities"),
    ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "tools[0]"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": "now", "tools": [TOOL]}, "tool_choice"),
    ({"tool_choice": {"type": "function", "function": {"name": "then"}}, "tools": [TOOL]}, "tool_choice"),
    ({"tool_choice": {"type": "function", "function": {"name": "none"}}, "tools": [TOOL]}, "tool_choice"),
    ({"tool_choice": {"type": "function", "function": {"name": ""}}, "tools": [TOOL]}, "tool_choice"),
    ({"tool_choice": "required", "tools": [{"function": {"name": "x", "parameters": {"type": 3}}}]}, "tools"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"response_format": {"schema": {}}}, "response_format"),
    ({"guided_regex": "("}, "structured_outputs"),
    ({"guided_regex": "a", "json_schema": {}}, "guided_regex"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
    (schema({"type": "null"}) | {"min_tokens": 2}, "min_tokens"),
    (schema({"type": "null"}) | {"ignore_eos": True}, "ignore_eos"),
    (schema(chain(3500)), "response_format"),
    ({"stop_token_ids": [999_999]}, "stop_token_ids"),
    ({"mirostat": 2}, "mirostat"),
    ({"think": True, "thinking": {"type": "disabled"}}, "thinking"),
    ({"reasoning": 3}, "thinking"),
    ({"messages": GOOD["messages"] * 4097}, "messages"),
    ({"logit_bias": dict.fromkeys(range(4097), 0)}, "logit_bias"),
    ({"n": 8, "logprobs": True, "top_logprobs": 20, "max_tokens": CONTEXT}, "max_tokens"),
    (schema({"$ref": "schema.json"}), "response_format"),
    (schema({"description": "x" * 2**20}), "response_format"),
    ({"chat_template_kwargs": {"colour": 1}}, "chat_template_kwargs"),
    ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ({"reasoning_effort": "hihg"}, "reasoning_effort"),
    ({"continue_final_message": True}, "continue_final_message"),
]
BAD_BODIES = [b"", b"{", b"[]", b"\xff\xfe", b'{"top_p": NaN}', b'{"user": "\\ud800"}', b"[" * 100_000]
BAD_BODIES += [json.dumps(body).encode() for body in ({"metadata": [[]] * 500_000}, dict.fromkeys(range(257)))]


@pytest.mark.parametrize(("change", "field"), BAD_FIELDS, ids=[field for _, field in BAD_FIELDS])
def test_a_bad_field_is_named(server, change, field):
    assert refusal(server.fetch(CHAT, GOOD | change)) == (400, field)


@pytest.mark.parametrize("prompt", [[], "", [1, "a"], [[]], [999_999], [-1], [True], 7])
def test_a_bad_prompt_is_named(server, prompt):
    assert refusal(server.fetch("/v1/completions", {"prompt": prompt})) == (400, "prompt")


def test_a_body_that_is_no_json_object(server):
    assert {refusal(server.fetch(CHAT, body)) for body in BAD_BODIES} == {(400, None)}


def test_the_client_raises_the_matching_error(server):
    create = server.client.chat.completions.create
    with pytest.raises(openai.NotFoundError, match="tiny"):
        create(**GOOD | {"model": "other"})
    with pytest.raises(openai.BadRequestError) as caught:
        create(**GOOD | {"messages": [{"role": "user", "content": "x" * CONTEXT}]}, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        server.client.moderations.create(model="tiny", input="Hi")
    assert refusal(server.fetch("/v1/files", {})) == (404, None)
    assert refusal(server.fetch(CHAT)) == (405, None)


def test_neutral_values_and_labels_are_taken(server):
    neutral = {"store": False, "modalities": ["text"], "audio": None, "stop": None, "tools": [], "user": "u", "x": None}
    assert server.fetch(CHAT, b"\xef\xbb\xbf" + json.dumps(GOOD | neutral).encode()).status == 200
    assert server.fetch("/v1/completions", {"prompt": "a", "best_of": 1, "echo": False, "suffix": ""}).status == 200


@pytest.mark.parametrize(("body_type", "params"), [(ChatBody, ChatParams), (CompletionBody, CompletionParams)])
def test_every_option_of_the_client_is_known_or_refused_as_unsupported(body_type, params):
    for name in params.__annotations__:
        with pytest.raises(ApiError) as caught:
            body_type.read({name: {}})
        assert caught.value.code != "unknown_parameter", name


def test_a_large_body_is_refused_by_its_header_or_as_it_comes(server):
    assert refusal(server.fetch(CHAT, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})) == (413, None)
    assert refusal(server.fetch(CHAT, iter([b" " * MAX_BODY_BYTES, b"{}"]))) == (413, None)


@pytest.mark.parametrize("characters", [300_000, 3_000_000])
@pytest.mark.parametrize("place", ["messages", "tools"])
def test_a_text_that_cannot_fit_is_never_tokenised_whole(model, tokenizer, monkeypatch, place, characters):
    spy = MagicMock(wraps=tokenizer.vocabulary.encode)
    monkeypatch.setattr(tokenizer.vocabulary, "encode", spy)
    text = "a b" * (characters // 3)
    long = {"messages": [{"role": "user", "content": text}], "tools": [{"name": "f", "description": text}]}
    with pytest.raises(ApiError) as caught:
        ChatBody(**GOOD | {place: long[place]}).requests(fakmodels.Engine(model, tokenizer))
    assert caught.value.code == "context_length_exceeded"
    assert sum(len(call.args[0]) for call in spy.call_args_list) < 2**18


def test_choices_are_prepared_once_and_their_logprobs_are_bounded(model, tokenizer, monkeypatch):
    spy = MagicMock(wraps=tokenizer.encode_chat)
    monkeypatch.setattr(tokenizer, "encode_chat", spy)
    body = ChatBody(messages=GOOD["messages"], n=64, seed=5, logprobs=True, top_logprobs=15)
    requests = body.requests(fakmodels.Engine(model, tokenizer))
    assert spy.call_count == 1
    assert [request.settings.seed for request in requests] == list(range(5, 69))
    assert {request.settings.max_new_tokens for request in requests} == {4096}


def test_while_many_bytes_are_arriving_only_small_bodies_are_taken(model, tokenizer, monkeypatch):
    monkeypatch.setattr("fakmodels.server.connection.MAX_BYTES_ARRIVING", 2**19)
    engine = fakmodels.Engine(model, tokenizer)
    app = serving.create_app(engine, tokenizer, name="tiny", access=serving.Access(), capacity=4)
    with TestClient(app, base_url="http://127.0.0.1") as client:
        statuses = [client.post(CHAT, json=GOOD | {"user": "u" * size}).status_code for size in (2**19, 2**18, 2**18)]
    assert statuses == [429, 200, 200]


def test_a_body_that_trickles_is_given_up(model, tokenizer, monkeypatch):
    monkeypatch.setattr("fakmodels.server.connection.BODY_SECONDS", 0.05)
    engine = fakmodels.Engine(model, tokenizer)
    app = serving.create_app(engine, tokenizer, name="tiny", access=serving.Access(), capacity=4)

    async def with_endless_body(scope, _, send):
        async def receive():
            await asyncio.sleep(0.01)
            return {"type": "http.request", "body": b" ", "more_body": True}

        await asyncio.wait_for(app(scope, receive, send), 10)

    response = TestClient(with_endless_body, base_url="http://127.0.0.1").post(CHAT)
    assert (response.status_code, response.json()["error"]["type"]) == (408, "invalid_request_error")


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has the option")
def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr("fakmodels.server.listening.STALL_SECONDS", 0.1)
    with serving.bind("127.0.0.1", 0) as listener:
        listener.listen()
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as connection:
            connection.settimeout(10)
            with pytest.raises(TimeoutError) as raised:
                connection.sendall(bytes(2**25))
    assert raised.value.errno == errno.ETIMEDOUT  # the system's, where Python's own has no number


def test_only_health_needs_no_key(server):
    statuses = [
        server.fetch(path, headers={"Authorization": ""}).status for path in ("/health", "/metrics", "/v1/models")
    ]
    assert statuses == [200, 401, 401]


def test_only_an_allowed_web_page_is_served(server):
    for headers in ({"Origin": "https://example.com"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}):
        assert refusal(server.fetch(CHAT, GOOD, headers)) == (403, None)
    allowed = server.fetch(CHAT, GOOD, {"Origin": PAGE, "Sec-Fetch-Site": "same-site"})
    assert (allowed.status, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    preflight = {"Origin": PAGE, "Access-Control-Request-Method": "POST", "Authorization": ""}
    assert server.fetch(CHAT, headers=preflight, method="OPTIONS").status == 200


def test_with_no_key_a_foreign_name_for_this_machine_is_refused():
    for host in ("127.0.0.1:8000", "localhost", "LOCALHOST:80", "[::1]:8000"):
        serving.Access().check_page({"host": host})
    for host in ("example.com:8000", "localhost.example.com", "127.0.0.1.example.com", "[", ""):
        with pytest.raises(ApiError, match="not this server's name"):
            serving.Access().check_page({"host": host})
    with pytest.raises(ApiError, match="web page"):
        serving.Access().check_page({"origin": PAGE})


@pytest.mark.parametrize(
    ("address", "flags", "warns"),
    [("127.0.0.1", [], False), ("0.0.0.0", [], True), ("0.0.0.0", ["--api-key=k"], False)],
)
def test_a_wide_address_with_no_key_is_warned_of(monkeypatch, capsys, tmp_path, address, flags, warns):
    monkeypatch.delenv("FAKMODELS_API_KEY", raising=False)
    unbound = MagicMock()
    unbound.__enter__.return_value = SimpleNamespace(getsockname=lambda: (address, 8000))
    monkeypatch.setattr(serving, "bind", lambda *_: unbound)
    assert main(["serve", "--model", str(tmp_path), "--host", address, *flags]) == 1  # there is no model to load
    assert ("--api-key" in capsys.readouterr().err) == warns


def test_a_port_in_use_is_one_line(server, capsys):
    assert main(["serve", "--model", "any", "--port", str(server.port)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"port {server.port}" in line


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_clients_leave(server, endless, stream):
    capacity = MAX_BATCH + MAX_QUEUE
    cancelled = server.metric("fakmodels_answers_total", finish="cancelled")
    connections = [server.send("/v1/completions", endless | {"n": 2, "stream": stream}) for _ in range(capacity // 2)]
    wait_until(lambda: server.metric("fakmodels_running") == MAX_BATCH and server.load() == capacity)
    response = server.fetch(CHAT, GOOD)
    assert (refusal(response), response.headers["retry-after"]) == ((429, None), "1")
    for connection in connections:
        connection.close()
    wait_until(lambda: server.load() == 0)
    assert server.metric("fakmodels_answers_total", finish="cancelled") == cancelled + capacity
    assert server.fetch(CHAT, GOOD).status == 200


def test_a_failure_touches_one_request_and_a_broken_engine_shows_in_health(model, tokenizer, monkeypatch):
    engine = fakmodels.Engine(model, tokenizer)
    app = serving.create_app(engine, tokenizer, name="tiny", access=serving.Access(), capacity=4)
    monkeypatch.setattr("fakmodels.generation.constraint.Constraint.mask", MagicMock(side_effect=KeyError("private")))
    failing = GOOD | schema({"type": "null"})
    with TestClient(app, base_url="http://127.0.0.1") as client:
        response = client.post(CHAT, json=failing)
        assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
        assert "private" not in response.text
        assert '"server_error"' in client.post(CHAT, json=failing | {"stream": True}).text
        assert client.post(CHAT, json=GOOD).status_code == client.get("/health").status_code == 200
        monkeypatch.setattr(engine, "step", MagicMock(side_effect=KeyError))
        assert client.post(CHAT, json=GOOD).status_code == client.get("/health").status_code == 503


def test_an_engine_that_panics_leaves_no_client_waiting(model, tokenizer, monkeypatch):
    engine = fakmodels.Engine(model, tokenizer)
    monkeypatch.setattr(engine, "step", MagicMock(side_effect=BaseException))  # as a library in Rust raises
    worker = Worker(engine, Metrics(engine), capacity=4)

    async def ask():
        worker.start()
        job = await worker.submit(ChatBody(**GOOD))
        return await asyncio.wait_for(job.inbox.get(), 10)

    assert asyncio.run(ask()).status == 503
    worker.stop()


@needs_posix
def test_sigterm_lets_a_running_answer_finish(server, endless):
    response = server.send("/v1/completions", endless | {"max_tokens": 400, "stream": True}).getresponse()
    assert response.readline().startswith(b"data: ")
    server.process.send_signal(signal.SIGTERM)
    assert b'"finish_reason": "length"' in response.read()
    assert server.process.wait(60) == 0
