"""One real `fakmodels serve` process on loopback, with a tiny model in float32, and the same model in this process."""

import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import anthropic
import numpy as np
import openai
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

import fakmodels
from fakmodels import server as serving
from tests import checkpoints

KEY = "a key"
PAGE = "http://localhost:3000"
CONTEXT = 32768
MAX_BATCH = 4
MAX_QUEUE = 8


class Server:
    def __init__(self, folder, log, *more_flags):
        flags = ["--model", folder, "--name", "tiny", "--port", 0, "--device", "cpu", "--threads", 1]
        flags += ["--allow-origin", PAGE, "--max-batch", MAX_BATCH, "--max-queue", MAX_QUEUE, *more_flags]
        program = "import sys, fakmodels.cli; sys.exit(fakmodels.cli.main())"
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-c", program, "serve", *map(str, flags)],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"FAKMODELS_API_KEY": KEY},
                stderr=file,
            )

    def wait_until_ready(self):
        wait_until(lambda: "/v1\n" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        self.port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", self.log.read_text())[1])
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1", api_key=KEY, max_retries=0, timeout=120
        )

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with the request sent. A body that is not bytes, or an iterator of them, goes as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        content = json.dumps(body) if isinstance(body, dict | list) else body
        headers = {"Authorization": f"Bearer {KEY}"} | (headers or {})
        connection.request(method or ("GET" if body is None else "POST"), path, content, headers)
        return connection

    def fetch(self, *request, **options):
        """The response, with its `text` read."""
        connection = self.send(*request, **options)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name == name and sample.labels == labels)

    def load(self):
        return self.metric("fakmodels_running") + self.metric("fakmodels_waiting")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("served"), "qwen3", max_position_embeddings=CONTEXT)


@pytest.fixture(scope="package")
def model(folder):
    return fakmodels.load(folder, "cpu")


@pytest.fixture(scope="package")
def tokenizer(folder):
    return fakmodels.load_tokenizer(folder)


@pytest.fixture(scope="package")
def started_servers():
    servers = []
    yield servers
    for server in servers:
        server.process.kill()
        server.process.wait()


@pytest.fixture
def server(started_servers, folder, tmp_path):
    """Shared between tests. A new one is started only if a test has ended the last."""
    if not started_servers or started_servers[-1].process.poll() is not None:
        started_servers.append(Server(folder, tmp_path / "server.log"))
        started_servers[-1].wait_until_ready()
    yield started_servers[-1]
    assert "Traceback" not in started_servers[-1].log.read_text()


@pytest.fixture
def endless(tokenizer):
    """A body whose answer goes on until the context is full."""
    return {"prompt": "On", "max_tokens": CONTEXT, "logit_bias": dict.fromkeys(tokenizer.end_of_turn_ids, -100)}


class Scripted:
    """A server on loopback, in this process. Its model writes what `script` makes of the prompt, if a schema allows."""

    def __init__(self, model, tokenizer, **options):
        self.tokenizer = tokenizer
        self.requests = []
        self.engine = fakmodels.Engine(model, tokenizer, draft="off", **options)
        self.engine.submit = self._submit
        self.listener = serving.bind("127.0.0.1", 0)
        self.listener.listen()
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        app = serving.create_app(self.engine, tokenizer, name="tiny", access=serving.Access(api_key=KEY), capacity=8)
        self.server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
        self.thread = threading.Thread(target=self.server.run, args=[[self.listener]], daemon=True)
        self.thread.start()
        options = {"api_key": KEY, "max_retries": 0, "timeout": 120}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **options)

    @property
    def prompts(self):
        return [self.tokenizer.decode(request.prompt) for request in self.requests]

    def say(self, text):
        self.script = lambda prompt: text

    def _submit(self, request):
        self.requests.append(request)
        ids = self.tokenizer.encode(self.script(self.prompts[-1]) + "<|im_end|>")
        request.adjusts_logits = True
        request.biases = lambda position: (np.array(ids[position - len(request.prompt) :][:1], int), np.float32([1e4]))
        return fakmodels.Engine.submit(self.engine, request)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def forecaster(prompt):
    """It calls for the weather, and answers once it has it."""
    if "<tool_response>" not in prompt:
        return f"<think>\nI must ask.\n</think>\n\n{call('weather', city='Malmö')}"
    if "final_result" in prompt:  # pydantic-ai's way to a structured answer
        return call("final_result", city="Malmö", degrees=7)
    return '<think>\nNow I know.\n</think>\n\n{"city": "Malmö", "degrees": 7}'


@pytest.fixture(scope="package")
def scripted_server(model, tokenizer):
    scripted = Scripted(model, tokenizer)
    yield scripted
    scripted.server.should_exit = True
    scripted.thread.join()


@pytest.fixture
def scripted(scripted_server):
    scripted_server.requests.clear()
    scripted_server.script = forecaster
    return scripted_server
