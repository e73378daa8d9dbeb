"""Downloads and their failures, against a small hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch
from huggingface_hub import constants

import fakmodels
from tests import checkpoints

REPOSITORY, COMMIT = "Qwen/Qwen3-0.6B", "c0" * 20


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        name = path.rpartition("/")[2]
        hub.requests.append(name)
        if REPOSITORY not in path:
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/revision/" in path and name != "main":
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(b), "oid": digest(b)} for n, b in hub.files.items()]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode())
        elif hub.gated:
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            body = hub.files[name]
            self.answer(200, body, {"X-Repo-Commit": COMMIT, "ETag": digest(body)}, whole=name != hub.breaks_off)

    do_HEAD = do_GET

    def answer(self, status, body, headers=(), whole=True):
        self.send_response(status)
        for header in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET" and whole:
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("sharded"), "qwen3", save_options={"max_shard_size": "200KB"})


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {path.name: path.read_bytes() for path in sharded.iterdir()}
    server.files |= {"consolidated.safetensors": b"the weights again", "pytorch_model.bin": b"a pickle"}
    server.requests, server.gated, server.breaks_off = [], False, None
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def assert_loads(folder):
    model, wanted, ids = fakmodels.load("qwen3-0.6b", "cpu"), fakmodels.load(folder, "cpu"), torch.arange(5)[None]
    assert torch.equal(model(ids), wanted(ids))
    assert model.origin.generation_config == wanted.origin.generation_config != {}
    assert fakmodels.load_tokenizer("qwen3-0.6b").has_chat_template


def test_a_name_downloads_only_what_it_needs_and_only_once(hub, sharded):
    assert_loads(sharded)
    assert not {"consolidated.safetensors", "pytorch_model.bin"} & set(hub.requests)
    hub.requests.clear()
    assert_loads(sharded)
    assert hub.requests == []


@pytest.mark.parametrize("part", ["00002-of", "generation_config", "tokenizer_config"])
def test_an_interrupted_download_is_reported_and_then_finished(part, hub, sharded):
    hub.breaks_off = next(name for name in hub.files if part in name)
    with pytest.raises(ConnectionError, match=f"{REPOSITORY} is not in the cache, and the hub did not send it"):
        assert_loads(sharded)
    hub.breaks_off = None
    assert_loads(sharded)


def test_a_gated_repository(hub):
    hub.gated = True
    with pytest.raises(PermissionError, match=r"is gated.*hf auth login"):
        fakmodels.load("qwen3-0.6b")


def test_an_unknown_repository_or_revision(hub):
    with pytest.raises(FileNotFoundError, match="no folder or hub repository someone/nothing"):
        fakmodels.load("someone/nothing")
    with pytest.raises(FileNotFoundError, match="no revision 'v9'"):
        fakmodels.load("qwen3-0.6b", revision="v9")


def test_a_repository_without_a_model(hub):
    hub.files = {"model.gguf": b""}
    with pytest.raises(FileNotFoundError, match=r"config\.json is missing"):
        fakmodels.load("qwen3-0.6b")


@pytest.mark.parametrize("offline", [False, True])
def test_no_network(offline, hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    monkeypatch.setattr(Handler, "do_GET", lambda self: None)  # hangs up without a word
    with pytest.raises(ConnectionError, match="is not in the cache") as refusal:
        fakmodels.load("qwen3-0.6b")
    assert "\n" not in str(refusal.value)
