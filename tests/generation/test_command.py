"""generate.py, as a user meets it."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import fakmodels
from fakmodels.cli import COMMANDS, main
from fakmodels.cli.options import ModelOptions, cpu_limit
from tests.flags import overridden
from tests.generation.scripted import script
from tests.posix import needs_posix
from tests.standins import write_tokenizer

ROOT = Path(__file__).parents[2]
GENERATE = [sys.executable, str(ROOT / "generate.py")]


@pytest.fixture
def run(checkpoint, capsys, monkeypatch):
    def command(*flags, model=None, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        model = model or checkpoint("qwen3")
        capsys.readouterr()
        code = main(overridden("generate", "--model", model, "--max-new-tokens", 8, *flags))
        return code, *capsys.readouterr()

    return command


@pytest.fixture
def answer(checkpoint):
    model, tokenizer = fakmodels.load(checkpoint("qwen3")), fakmodels.load_tokenizer(checkpoint("qwen3"))

    def to(text, system=(), **options):
        return fakmodels.chat(
            model, tokenizer, [*system, {"role": "user", "content": text}], max_new_tokens=8, **options
        )

    return to


@pytest.mark.parametrize("text", ["Hello", "None", "[bold]x[/bold] {a}"])
def test_the_answer_alone_goes_to_stdout(run, answer, text):
    code, out, err = run("--prompt", text, "--device", "cpu")
    assert (code, out) == (0, answer(text) + "\n")
    assert "cut off by --max-new-tokens 8" in err
    assert all(word in err.splitlines()[-1] for word in ("device cpu", "back end", "tokens/s"))


def test_flags_reach_the_template_and_the_sampler(run, answer):
    flags = "--system Brief. --thinking off --temperature 0.9 --top-k 40 --top-p 0.9 --min-p 0.01 --seed 5"
    options = {"thinking": False, "temperature": 0.9, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": 5}
    expected = answer("Hi", [{"role": "system", "content": "Brief."}], repetition_penalty=1.3, **options)
    assert run("--prompt", "Hi", "--repetition-penalty", 1.3, *flags.split())[1] == expected + "\n"


def test_with_no_prompt_it_reads_stdin_or_asks_its_own(run, answer):
    assert run(stdin="\ufeffcafé\r\nau lait\r\n".encode())[1] == answer("café\nau lait") + "\n"
    _, out, err = run()
    assert out == answer(err.splitlines()[0].partition("asking: ")[2]) + "\n"


def test_reasoning_goes_to_stderr_without_markers(run, checkpoint, monkeypatch):
    model, tokenizer = fakmodels.load(checkpoint("gpt_oss")), fakmodels.load_tokenizer(checkpoint("gpt_oss"))
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes. No.<|return|>"
    script(model, tokenizer.encode(text))
    monkeypatch.setattr(ModelOptions, "load", lambda _: model)
    _, out, err = run(
        "--prompt", "?", "--max-new-tokens", 99, "--stop", "Z", "--stop", " No", model=checkpoint("gpt_oss")
    )
    assert out == "Yes.\n"
    assert err.startswith("Hm.\n")
    assert "<|" not in err
    assert "cut off" not in err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeffHello\r\n\r\nA\u2028b"),
        ("p.JSONL", '\ufeff{"Prompt": "Hello"}\r\n\r\n{"messages": [{"role": "user", "content": "A\u2028b"}]}\r\n'),
    ],
)
def test_a_file_of_prompts(run, answer, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    _, out, _ = run("--prompts-file", tmp_path / name)
    assert [json.loads(line)["text"] for line in out.split("\n")[:-1]] == [answer("Hello"), answer("A\u2028b")]


def test_faults_end_in_one_line(run, checkpoint, tmp_path):
    cut = shutil.copytree(checkpoint("qwen3"), tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 30_000)
    (tmp_path / "p.jsonl").write_text('{"prompt": "a"}\n\n{"messages": [{"role": "robot", "content": "b"}]}\n')
    for flags, model, cause in [
        ([], "smolm2-135m", "Did you mean smollm2-135m?"),
        ([], cut, "cut off"),
        (["--prompt", "é" * 600], None, "past the model's context of 512"),
        (["--prompts-file", tmp_path / "p.jsonl"], None, "p.jsonl:3"),
        (["--prompts-file", tmp_path / "absent.txt"], None, "absent.txt"),
        (["--raw", "--system", "x"], None, "need a chat template"),
        (["--device", "cuda:99"], None, "no device"),
    ]:
        code, out, err = run(*flags, model=model, stdin=b"Hi")
        assert (code, out, err.count("\n")) == (1, "", 1)
        assert cause in err


def test_help_does_not_import_torch():
    program = f"""
import contextlib, sys
from fakmodels.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
from fakmodels.cli import train
train.parse([])
sys.exit("torch" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0
    assert result.stdout.count("usage:") == len(COMMANDS)
    assert "--tokens" in result.stdout  # of verify


def test_a_chat_on_a_terminal_keeps_its_cache(smollm2, monkeypatch, capsys):
    keyboard = io.StringIO("What is the capital of Italy?\nAnd of Spain?\n/exit\n")
    keyboard.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", keyboard)
    assert main(["generate", "--model", "smollm2-135m", "--max-new-tokens", "20"]) == 0
    out, err = capsys.readouterr()
    assert "Rome" in out
    assert "Madrid" in out
    first, second = (int(line.split("prompt: ")[1].split()[0]) for line in err.splitlines() if "|" in line)
    assert second < 20 < first


@needs_posix
def test_ctrl_c_ends_in_a_short_message(smollm2):
    flags = ["--model", smollm2, "--raw", "--prompt", "1, 2, 3,"]
    with subprocess.Popen([*GENERATE, *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)  # so it streams
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1].strip() == b"Interrupted."
    assert process.returncode == 130


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"cpu.max": "150000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_threads_respect_the_containers_limit(tmp_path, monkeypatch, files, limit):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert cpu_limit(tmp_path) == limit


@pytest.mark.slow
def test_qwen3_by_name_from_a_hub_cache_in_the_published_layout(tmp_path):
    import safetensors.torch

    repository, commit = tmp_path / "models--Qwen--Qwen3-0.6B", "a" * 40
    folder = repository / "snapshots" / commit
    folder.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    shutil.copy(ROOT / "tests/data/published-configs/qwen3-0.6b.json", folder / "config.json")
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    tensors = {
        name: (torch.randn(t.shape) * 0.02 + ("norm" in name)).bfloat16() for name, t in shapes.state_dict().items()
    }
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    # Random weights never choose to stop, so let one id in twenty be a stop id.
    stops = [*write_tokenizer(folder, "qwen3"), *range(1000, 151936, 20)]
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "eos_token_id": stops}
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    result = subprocess.run(
        [*GENERATE, "--model", "qwen3-0.6b"],
        env=os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (result.returncode, len(tensors)) == (0, 311), result.stderr
    assert "tokens/s" in result.stderr.splitlines()[-1]
