"""`fakmodels serve` and `llama-server` on loopback, with the same real weights, and the client that times both."""

import json
import os
import random
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import huggingface_hub
import openai

from . import llama_cpp
from .harness import WORK, Figures, Samples, threads
from .workers import RunRound, Sides, race
from .workloads import Chat

CONTEXT = 768  # tokens for each client of llama-server
_START_SECONDS = 300
_NAME = "benchmark"


@dataclass
class Answer:
    tokens: int
    first_token_seconds: float
    decode_seconds: float  # from the first token to the last


def ask(client: openai.OpenAI, chat: Chat, max_tokens: int) -> Answer:
    started = time.perf_counter()
    arrivals = []
    for chunk in client.chat.completions.create(
        model=_NAME,
        messages=chat,
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.choices and chunk.choices[0].delta.content:
            arrivals.append(time.perf_counter())
    return Answer(chunk.usage.completion_tokens, arrivals[0] - started, arrivals[-1] - arrivals[0])


def our_weights(model: str, format: str) -> Path:
    """Quantised once, so that each start only maps the file."""
    published = Path(huggingface_hub.snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
    if format == "bf16":
        return published
    folder = WORK / f"{Path(model).name}-{format}"
    if not folder.exists():
        _run(*FAKMODELS, "export", "--model", published, "--quantize", format, "--output", folder)
    return folder


def their_weights(model: str, format: str) -> Path:
    """A GGUF file with its vocabulary, from llama.cpp's own converter. Every matrix is in the one format."""
    kind = llama_cpp.FORMATS[format]
    path = WORK / f"{Path(model).name}-{kind}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if format == "bf16":
            _convert(our_weights(model, "bf16"), partial)
        else:
            _run(llama_cpp.program("llama-quantize"), "--pure", their_weights(model, "bf16"), partial, kind)
        partial.rename(path)
    return path


def _convert(folder: Path, path: Path) -> None:
    converter = WORK / f"llama_cpp_python-{llama_cpp.VERSION}/vendor/llama.cpp/convert_hf_to_gguf.py"
    if not converter.exists():
        llama_cpp.program("llama-server")  # fetches the source
    packages = WORK / "converter-packages"
    if not packages.exists():
        _run(sys.executable, "-m", "pip", "install", "--target", packages, "sentencepiece")
    _run(sys.executable, converter, folder, "--outtype", "bf16", "--outfile", path, PYTHONPATH=str(packages))


FAKMODELS = [sys.executable, "-c", "import sys, fakmodels.cli; sys.exit(fakmodels.cli.main())"]


def _run(*command: object, **environment: str) -> None:
    subprocess.run([str(word) for word in command], env=os.environ | environment, check=True, stdout=sys.stderr)


@contextmanager
def ours(model: str, format: str, draft: str | Path, clients: int = 1) -> Iterator[openai.OpenAI]:
    flags = ["--model", our_weights(model, format), "--device", "cpu", "--draft", draft, "--max-batch", clients]
    with _serving(*FAKMODELS, "serve", "--name", _NAME, *flags) as client:
        yield client


@contextmanager
def theirs(model: str, format: str, *flags: object, clients: int = 1) -> Iterator[openai.OpenAI]:
    sizes = ["--threads", threads(), "--parallel", clients, "--ctx-size", CONTEXT * clients]
    program = llama_cpp.program("llama-server")
    with _serving(program, "--model", their_weights(model, format), "--no-ui", *sizes, *flags) as client:
        yield client


def race_llama_cpp(
    rounds: int, sides: Sides, path: Path, flash: str, prompt: int, new: int
) -> tuple[dict[str, Samples], str, list[float]]:
    """Race llama-bench and llama-server on this file too. Returns all samples, and the faster one's name and speeds."""
    ways: Sides = {
        "llama-bench": lambda: {"speed": llama_cpp.bench(path, flash, prompt, new)[0]},
        "llama-server": _completing(path, flash, prompt, new),
    }
    samples = race(rounds, {**sides, **ways})
    faster = max(ways, key=lambda way: median(samples[way]["speed"]))
    return samples, faster, samples[faster]["speed"]


@contextmanager
def _completing(path: Path, flash: str, prompt: int, new: int) -> Iterator[RunRound]:
    """llama-server's own figure for a prompt or for new tokens, which leaves out the time of HTTP."""
    flags = ["--threads", threads(), "--parallel", 1, "--ctx-size", CONTEXT + prompt, "--flash-attn", flash]
    with _listening(llama_cpp.program("llama-server"), "--model", path, "--no-ui", "--cache-ram", 0, *flags) as url:

        def complete(prompt: int, new: int) -> Figures:
            ids = random.choices(range(300, 8000), k=max(prompt, 1))
            body = {"prompt": ids, "n_predict": new + 1, "temperature": 0, "ignore_eos": True, "cache_prompt": False}
            with urllib.request.urlopen(f"{url}/completion", json.dumps(body).encode()) as response:
                timings = json.load(response)["timings"]
            if prompt:
                return {"speed": timings["prompt_per_second"]}
            return {"speed": 1000 * new / timings["predicted_ms"]}  # the prompt gave the first token

        complete(8, 1)
        yield partial(complete, prompt, new)


@contextmanager
def _serving(*command: object) -> Iterator[openai.OpenAI]:
    with _listening(*command) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        ask(client, [{"role": "system", "content": "Count."}, {"role": "user", "content": "To ten."}], 8)
        yield client  # with its weights paged in


@contextmanager
def _listening(*command: object) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    words = [str(word) for word in (*command, "--host", "127.0.0.1", "--port", port)]
    log = WORK / "servers.log"
    with log.open("a") as file, subprocess.Popen(words, stdout=file, stderr=file) as process:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{' '.join(words)} did not start: see {log}")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def _is_ready(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False
