"""Downloads and their failures, against a small hub on the loopback interface."""

import hashlib
import io
import json
import logging
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

import fakmodels
from fakmodels.cli import main
from tests import checkpoints
from tests.models.test_embeddings import write_settings

REPOSITORY, COMMIT = "Qwen/Qwen3-0.6B", "c0" * 20


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        revision, _, file = path.partition("/resolve/")[2].partition("/")
        name = file or path.rpartition("/")[2]
        hub.requests.append(name)
        if REPOSITORY not in path:
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/revision/" in path and len(name) == len(COMMIT):
            self.answer(200, json.dumps({"id": REPOSITORY, "sha": name}).encode())
        elif "/revision/" in path and name != "main":
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(b), "oid": digest(b)} for n, b in hub.files.items()]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": REPOSITORY, "sha": hub.commit}).encode())
        elif name not in hub.files:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.commit})
        elif hub.gated:
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            body = hub.files[name]
            commit = hub.commit if revision == "main" else revision
            self.answer(200, body, {"X-Repo-Commit": commit, "ETag": digest(body)}, whole=name != hub.breaks_off)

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
    server.commit = COMMIT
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


def test_an_embedding_models_settings_come_with_its_weights(hub, tmp_path_factory):
    settings = write_settings(tmp_path_factory.mktemp("settings"), transformer={"max_seq_length": 8})
    files = {path.relative_to(settings).as_posix(): path.read_bytes() for path in settings.rglob("*.json")}
    hub.files |= files
    folder = fakmodels.load("qwen3-0.6b", "cpu").origin.folder
    assert {name: (folder / name).read_bytes() for name in files} == files


@pytest.mark.parametrize("part", ["00002-of", "generation_config", "tokenizer_config"])
def test_an_interrupted_download_is_reported_and_then_finished(part, hub, sharded):
    hub.breaks_off = next(name for name in hub.files if part in name)
    with pytest.raises(ConnectionError, match=f"{REPOSITORY} is not in the cache, and the hub did not send it"):
        assert_loads(sharded)
    hub.breaks_off = None
    assert_loads(sharded)


def test_a_client_that_keeps_no_listing_finishes_a_download_and_then_asks_nothing(hub, sharded, monkeypatch):
    monkeypatch.setattr("fakmodels.checkpoint.sources.hub._CLIENT_KEEPS_LISTINGS", False)
    hub.breaks_off = "generation_config.json"
    with pytest.raises(ConnectionError):
        assert_loads(sharded)
    hub.breaks_off = None
    assert_loads(sharded)
    hub.requests.clear()
    assert_loads(sharded)
    assert hub.requests == []
    assert huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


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
    hub.files = {"model.onnx": b""}
    with pytest.raises(FileNotFoundError, match=r"config\.json is missing"):
        fakmodels.load("qwen3-0.6b")


@pytest.mark.parametrize("offline", [False, True])
def test_no_network(offline, hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    monkeypatch.setattr(Handler, "do_GET", lambda self: None)  # hangs up without a word
    with pytest.raises(ConnectionError, match="is not in the cache") as refusal:
        fakmodels.load("qwen3-0.6b")
    assert "\n" not in str(refusal.value)


def weights_asked_for(hub):
    return [name for name in hub.requests if name.endswith(".safetensors")]


def cut_off(hub, monkeypatch, offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    monkeypatch.setattr(Handler, "do_GET", lambda self: None)
    monkeypatch.setattr(Handler, "do_HEAD", lambda self: None)


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("filled_by", ["patterns", "single files"])
def test_a_cache_that_lacks_optional_files_works_without_the_hub(filled_by, offline, hub, sharded, monkeypatch):
    wanted = [path.name for path in sharded.iterdir()]
    hub.files |= {"tokenizer.model": b"unused", "chat_template.json": b"{}"}
    if filled_by == "patterns":
        huggingface_hub.snapshot_download(REPOSITORY, allow_patterns=wanted)
    else:
        for name in wanted:
            huggingface_hub.hf_hub_download(REPOSITORY, name)
    cut_off(hub, monkeypatch, offline)
    assert_loads(sharded)


@pytest.mark.skipif(not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="this client keeps no listing")
def test_a_file_that_the_cache_lacks_is_named_when_the_hub_is_away(hub, monkeypatch, caplog):
    huggingface_hub.snapshot_download(REPOSITORY, ignore_patterns=["generation_config.json"])
    cut_off(hub, monkeypatch, offline=True)
    assert fakmodels.load("qwen3-0.6b", "cpu").origin.generation_config == {}
    assert caplog.text.count("lacks generation_config.json") == 1


def test_a_download_is_finished_after_a_new_commit(hub, sharded):
    hub.breaks_off = next(name for name in hub.files if "00002-of" in name)
    with pytest.raises(ConnectionError):
        assert_loads(sharded)
    hub.breaks_off = None
    hub.commit = "d1" * 20
    assert_loads(sharded)


def test_a_late_tokenizer_is_of_the_commit_that_the_weights_are(hub, sharded, monkeypatch):
    model = fakmodels.load("qwen3-0.6b", "cpu")
    hub.commit = "d1" * 20
    assert fakmodels.load_tokenizer("qwen3-0.6b").folder == model.origin.folder
    cut_off(hub, monkeypatch, offline=True)
    assert_loads(sharded)


@pytest.mark.parametrize("failure", ["broken off", "xet"])
def test_a_failed_download_is_one_line(failure, hub, monkeypatch, capsys, caplog):
    def fail_as_xet_does(*arguments, **options):
        raise RuntimeError("Data processing error: CAS service error\nCaused by: timeout")

    if failure == "xet":
        monkeypatch.setattr("huggingface_hub.file_download.http_get", fail_as_xet_does)
    hub.breaks_off = "config.json"
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [caplog.handler])
    assert main(["verify", "--model", "qwen3-0.6b"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "the hub did not send it" in line and not caplog.records


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}], ids=str)
def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_downloaded(options, hub, monkeypatch):
    monkeypatch.setattr("fakmodels.utils.devices.free_memory", lambda device: 100_000)
    with pytest.raises(MemoryError, match="No weights were downloaded"):
        fakmodels.load("qwen3-0.6b", "cpu", **options)
    assert not weights_asked_for(hub)


def test_so_is_one_that_the_disk_has_no_room_for(hub, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match="on disk"):
        fakmodels.load("qwen3-0.6b", "cpu")
    assert not weights_asked_for(hub)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_download_is_announced_and_has_bars_on_a_terminal(is_terminal, hub, sharded, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "fakmodels")
    terminal = io.StringIO()
    terminal.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", terminal)
    huggingface_hub.utils.enable_progress_bars()  # `verify` turns them off for the whole process
    monkeypatch.setattr("fakmodels.checkpoint.sources.hub.gibibytes", lambda size: f"{size} bytes")
    assert_loads(sharded)
    size = sum(path.stat().st_size for path in sharded.glob("*.safetensors"))
    assert caplog.messages == [f"Downloading {REPOSITORY} ({size} bytes)"]
    assert ("100%" in terminal.getvalue()) == is_terminal


@pytest.mark.parametrize("beside", ["config", "weights"])
def test_an_adapter_on_the_hub_beside_other_files(beside, hub, sharded, tmp_path):
    model = fakmodels.add_lora(fakmodels.load(sharded, "cpu"), targets=["q_proj"])
    fakmodels.save_adapter(model, tmp_path / "adapter")
    if beside == "config":
        hub.files = {"config.json": hub.files["config.json"]}
    hub.files |= {path.name: path.read_bytes() for path in (tmp_path / "adapter").iterdir()}
    again = fakmodels.load(REPOSITORY, "cpu")
    assert again.state_dict().keys() == model.state_dict().keys()
    assert again.origin.source == (str(sharded) if beside == "config" else REPOSITORY)
