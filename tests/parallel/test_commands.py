"""`generate` and `serve` in several real processes: what they answer, and how they end."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from fastapi.testclient import TestClient

import fakmodels
from fakmodels.cli import main
from fakmodels.server import Access, create_app
from tests import checkpoints
from tests.generation.test_many_adapters import write_adapters
from tests.models.test_embeddings import write_settings
from tests.posix import needs_posix
from tests.server.conftest import Server, wait_until

pytestmark = needs_posix
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_attention_heads": 6, "max_position_embeddings": 32768}
    return write_settings(checkpoints.write(tmp_path_factory.mktemp("model"), "qwen3", **sizes))


@pytest.fixture(autouse=True)
def _no_meeting_place_is_left(tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    yield
    assert list(temporary.glob("fakmodels-*")) == []


def endless(folder):
    return "--prompt", "a", "--raw", "--logit-bias", fakmodels.load_tokenizer(folder).token_id("a"), 100


@contextmanager
def generating(folder, size, *flags, **options):
    """In a group of its own, as a shell would start it."""
    flags = ["--model", folder, "--device", "cpu", "--tensor-parallel", size, *flags]
    command = [sys.executable, Path(__file__).parents[2] / "generate.py", *map(str, flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def followers_of(process):
    """Python's own helper, which tracks resources, is none."""
    return [child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())]


def wait_until_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, processes)))


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.release), pytest.param(4, marks=pytest.mark.slow)])
def test_generate_gives_one_processs_text(folder, tmp_path, capsys, size):
    """With more prompts than rows, draws from a seed, penalties, stop strings and an adapter."""
    (prompts := tmp_path / "prompts.txt").write_text("Hello\nWhy is the sky blue, and the sea too?\nA\nB\nC\n")
    flags = ["--prompts-file", prompts, "--batch-size", 2, "--max-new-tokens", 12, "--temperature", 0.8, "--seed", 3]
    flags += ["--repetition-penalty", 1.2, "--stop", "t", "--adapter", write_adapters(folder, tmp_path)["all"]]
    with generating(folder, size, *flags) as process:
        assert main(["generate", "--model", str(folder), "--device", "cpu", *map(str, flags)]) == 0
        text, notes = process.communicate(timeout=300)
    assert process.returncode == 0, notes
    assert text == capsys.readouterr().out
    assert {json.loads(line)["finish"] for line in text.splitlines()} == {"stop", "length"}
    assert f"Split over {size} processes" in notes and "not replayed" not in notes


def requests_to_compare():
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 9, "temperature": 0}
    shaped = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": SCHEMA}}
    return [
        ("chat/completions", chat | {"logprobs": True, "top_logprobs": 2}),
        ("chat/completions", chat | {"model": "odd", "temperature": 1.0, "seed": 5, "n": 2}),
        ("chat/completions", chat | {"response_format": shaped, "chat_template_kwargs": {"enable_thinking": False}}),
        (
            "completions",
            {"model": "all", "prompt": "a b " * 200, "max_tokens": 2, "temperature": 0, "echo": True, "logprobs": 1},
        ),
        ("embeddings", {"model": "few", "input": ["One text", "and another"]}),
    ]


def leaves(value):
    if isinstance(value, dict | list):
        return [leaf for each in (value.values() if isinstance(value, dict) else value) for leaf in leaves(each)]
    return [value]


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.release)])
def test_serve_answers_as_one_process_and_ends_with_one_line_if_one_is_killed(folder, tmp_path, size):
    adapters = write_adapters(folder, tmp_path)
    flags = [flag for name, each in adapters.items() for flag in ("--adapter", f"{name}={each}")]
    server = Server(folder, tmp_path / "log", "--tensor-parallel", size, *flags)
    try:
        tokenizer = fakmodels.load_tokenizer(folder)
        engine = fakmodels.Engine(fakmodels.load(folder, "cpu"), tokenizer, adapters=adapters)
        app = create_app(engine, tokenizer, name="tiny", access=Access(), capacity=4)
        with TestClient(app, base_url="http://127.0.0.1") as alone:
            expected = [alone.post(f"/v1/{path}", json=body).json() for path, body in requests_to_compare()]
        server.wait_until_ready()

        streamed = {"prompt": "a", "max_tokens": 30_000, "min_tokens": 30_000, "stream": True}
        dropped = server.send("/v1/completions", streamed)
        dropped.getresponse().readline()
        with ThreadPoolExecutor(5) as threads:
            responses = list(threads.map(lambda each: server.fetch(f"/v1/{each[0]}", each[1]), requests_to_compare()))
        for response, theirs in zip(responses, expected, strict=True):
            ours, key = json.loads(response.text), "data" if "data" in theirs else "choices"
            assert leaves(ours[key]) == pytest.approx(leaves(theirs[key]), abs=1e-4)
        dropped.close()
        wait_until(lambda: server.load() == 0)

        followers = followers_of(server.process)
        assert len(followers) == size - 1
        sockets = [each for process in (*followers, followers[0].parent()) for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}

        running = server.send("/v1/completions", streamed)
        running.getresponse().readline()
        before = server.log.read_text()
        followers[-1].kill()
        assert server.process.wait(60) == 1
        running.close()
        (line,) = [each for each in server.log.read_text().removeprefix(before).splitlines() if "POST" not in each]
        assert line == f"error: process {size} of {size} was ended by signal 9, so all have stopped"
        wait_until_gone(followers)
    finally:
        server.process.kill()
        server.process.wait()


@pytest.mark.slow
def test_ctrl_c_ends_all_quietly(folder):
    with generating(folder, 2, *endless(folder)) as process:
        process.stdout.read(1)
        followers = followers_of(process)
        os.killpg(process.pid, signal.SIGINT)
        _, notes = process.communicate(timeout=60)
    assert (process.returncode, notes.splitlines()[1:]) == (130, ["", "Interrupted."])
    wait_until_gone(followers)


@pytest.mark.slow
def test_a_killed_leader_leaves_no_follower(folder):
    with generating(folder, 2, *endless(folder)) as process:
        process.stdout.read(1)
        (follower,) = followers_of(process)
        process.kill()
        _, notes = process.communicate(timeout=60)  # which waits for whoever else has the pipes
    assert notes.splitlines()[1:] == []
    wait_until_gone([follower])


@pytest.mark.release
def test_a_follower_that_cannot_load_ends_all_with_its_cause(folder, tmp_path):
    """The leader maps the weights before it starts the others, so only they miss the file."""
    copy = shutil.copytree(folder, tmp_path / "copy")
    with generating(copy, 2, "--prompt", "a") as process:
        wait_until(lambda: followers_of(process))
        (copy / "model.safetensors").unlink()
        _, notes = process.communicate(timeout=120)
    (line,) = notes.splitlines()
    assert process.returncode == 1 and line.startswith("error: process 2 of 2 failed (") and "safetensors" in line


@pytest.mark.parametrize(("size", "cause"), [(3, "2 key/value heads do not divide among 3"), (0, "from 1 to 64")])
def test_a_refusal_starts_no_process(folder, capsys, monkeypatch, size, cause):
    monkeypatch.setattr("multiprocessing.get_context", pytest.fail)
    assert main(["generate", "--model", str(folder), "--tensor-parallel", str(size), "--prompt", "a"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
