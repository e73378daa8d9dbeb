"""Nothing that a run or a model needs is lost or mixed up on its way to disk."""

import json
import shutil

import pytest
import torch

import fakmodels
from fakmodels import Recipe, devices
from fakmodels.cli import main
from fakmodels.cli.prompts import read_prompts

ROWS = [{"prompt": "Hi", "completion": "Ahoy"}]
CHAT = [{"role": "user", "content": "Hi"}]


def train(model, output=None, method="lora", **options):
    return fakmodels.train(model, iter(ROWS), output, Recipe(steps=1, method=method), progress=False, **options)


def test_an_adapters_tokenizer_follows_it_through_training_and_export(checkpoint, tmp_path):
    other = fakmodels.load_tokenizer(checkpoint("llama"))
    train(fakmodels.load(checkpoint("qwen3")), tmp_path / "first", tokenizer=other)
    train(fakmodels.load(tmp_path / "first"), tmp_path / "second")
    assert main(["export", "--model", str(tmp_path / "second"), "--output", str(tmp_path / "merged")]) == 0
    assert fakmodels.load_tokenizer(tmp_path / "merged").encode_chat(CHAT) == other.encode_chat(CHAT)


def test_a_run_never_writes_over_its_inputs(checkpoint, tmp_path):
    train(fakmodels.load(checkpoint("qwen3")), tmp_path / "adapter")
    with pytest.raises(ValueError, match="being read from"):
        train(fakmodels.load(tmp_path / "adapter"), tmp_path / "adapter", overwrite=True)
    copy = shutil.copytree(checkpoint("llama"), tmp_path / "copy")
    with pytest.raises(ValueError, match="being read from"):
        train(fakmodels.load(checkpoint("qwen3")), copy, tokenizer=fakmodels.load_tokenizer(copy), overwrite=True)


def test_save_refuses_what_would_not_load_as_it_was(checkpoint, tmp_path):
    train(model := fakmodels.load(checkpoint("qwen3")), tmp_path / "adapter")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        fakmodels.save(model, tmp_path / "adapter")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2)
    with pytest.raises(ValueError, match="head would be lost"):
        fakmodels.save(model, tmp_path / "untied")
    del model.model.layers[-1]
    with pytest.raises(ValueError, match=r"lacks model\.layers\.1"):
        fakmodels.save(model, tmp_path / "shorter")


def test_an_adapter_on_retrained_weights_does_not_name_the_old_base(checkpoint, tmp_path):
    train(model := fakmodels.load(checkpoint("qwen3")), method="full")
    train(model, tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"] is None


def test_an_adapter_from_a_later_release_is_refused(checkpoint, tmp_path):
    train(fakmodels.load(checkpoint("qwen3")), tmp_path)
    (tmp_path / "adapter_notes.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="format_version 2"):
        fakmodels.load(tmp_path)


def test_a_fractional_count_is_refused():
    with pytest.raises(ValueError, match="whole number"):
        Recipe(steps=2.5)


def test_a_containers_memory_limit_counts(tmp_path):
    assert devices._container_room(tmp_path) == 2**63
    (tmp_path / "memory.max").write_text(f"{2**36}\n")
    assert 2**35 < devices._container_room(tmp_path) < 2**36


def test_a_prompts_file_keeps_its_system_prompts(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"system": "Be brief.", "prompt": "Hi"}')
    assert list(read_prompts(tmp_path / "p.jsonl").values()) == [[{"role": "system", "content": "Be brief."}, *CHAT]]
