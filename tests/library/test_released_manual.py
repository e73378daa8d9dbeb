"""What the last release's manual shows still works: its programs run, and its flags are taken."""

import runpy
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

import fakmodels
from fakmodels.cli import main
from fakmodels.families import family

MANUAL = tomllib.loads((Path(__file__).parents[1] / "data" / "released-manual.toml").read_text(encoding="utf-8"))
# What they print that does not depend on SmolLM2's weights.
PRINTED = {
    "ops.md": "cpu",
    "python.md": "torch.Size([2, 10, 64])",
    "new_architecture.py": "[[3, 4, 5, 6, 7]]",
    "new_family.py": "Mistral agrees: True",
    "read_activations.py": "after layer 6",
}


@pytest.mark.parametrize("name", MANUAL["programs"])
def test_a_released_program_runs(name, on_a_tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["program.py"])
    monkeypatch.setattr(family, "_FAMILIES", dict(family._FAMILIES))
    for file, text in (MANUAL["files"] | {"program.py": on_a_tiny_model(MANUAL["programs"][name])}).items():
        Path(file).write_text(text, encoding="utf-8")
    runpy.run_path("program.py", run_name="__main__")
    assert PRINTED.get(name, "") in capsys.readouterr().out


@pytest.mark.parametrize("line", MANUAL["commands"])
def test_released_flags_are_taken(line, monkeypatch):
    command, *flags = shlex.split(line)
    parsed = []
    monkeypatch.setattr(f"fakmodels.cli.{command}.run", parsed.append)
    assert main([command, *flags]) == 0
    assert len(parsed) == 1


def test_the_released_options_of_the_generating_functions_are_taken(checkpoint):
    """The manual lists them in a table."""
    model = fakmodels.load(checkpoint("qwen3"))
    tokenizer = fakmodels.load_tokenizer(checkpoint("qwen3"))
    options = {"max_new_tokens": 3, "temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.01, "seed": 1}
    options |= {"repetition_penalty": 1.1, "stop_ids": (), "batch_size": 2, "cache": model.new_cache()}
    assert len(fakmodels.generate(model, [[1, 2]], **options)[0]) == 3
    assert fakmodels.complete(model, tokenizer, "Hi", stop="never", **options).finish == "length"
    options |= {"stop": ["never"], "thinking": False, "reasoning_effort": None}
    messages = [{"role": "user", "content": "Hi"}]
    reply = fakmodels.chat(model, tokenizer, messages, **options)
    assert fakmodels.stream_chat(model, tokenizer, messages, **options).reply.ids == reply.ids
    assert (reply.text, reply.tool_calls, reply.message["role"]) == (str(reply), [], "assistant")
