"""`fakmodels export`."""

import json
import shutil
from pathlib import Path

import filelock
import peft
import pytest
import torch

import fakmodels
from fakmodels.checkpoint import saving
from fakmodels.cli import main
from fakmodels.exporting import checks
from tests import checkpoints
from tests.checkpoints import FAMILIES, oracle, relative_error
from tests.flags import overridden
from tests.training.helpers import IDS, adapted, edit_json, load, train_once, write_mxfp4


@pytest.fixture
def export(tmp_path, capsys):
    """Into tmp_path/out, with the adapter of `model` if one is given. It returns stderr."""

    def run(*flags, model=None, status=0):
        if model is not None:
            fakmodels.save_adapter(model, tmp_path / "adapter")
            flags = ("--model", tmp_path / "adapter", *flags)
        capsys.readouterr()
        result = main(overridden("export", "--output", tmp_path / "out", "--device", "cpu", *flags))
        errors = capsys.readouterr().err
        assert result == status, errors
        return errors

    return run


@pytest.fixture(scope="module")
def packable(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("packable"), "llama", **checkpoints.BLOCKS_OF_32)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_merged_model_is_base_plus_adapter_in_transformers(export, checkpoint, tmp_path, family):
    assert "erased" not in export(model=adapted(checkpoint(family), std=0.02))
    merged = oracle(tmp_path / "out")(IDS).logits
    assert relative_error(merged, oracle(checkpoint(family))(IDS).logits) > 0.01
    expected = peft.PeftModel.from_pretrained(oracle(checkpoint(family)), tmp_path / "adapter")(input_ids=IDS).logits
    assert relative_error(merged, expected) < 5e-5


def test_save_refuses_what_would_not_load_as_it_was(checkpoint, tmp_path):
    train_once(model := fakmodels.load(checkpoint("qwen3")), tmp_path / "adapter")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        fakmodels.save(model, tmp_path / "adapter")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2)
    with pytest.raises(ValueError, match="head would be lost"):
        fakmodels.save(model, tmp_path / "untied")
    del model.model.layers[-1]
    with pytest.raises(ValueError, match=r"lacks model\.layers\.1"):
        fakmodels.save(model, tmp_path / "shorter")


@pytest.mark.parametrize("targets", [["experts"], ["layers.0.mlp.down_proj"]])
@fakmodels.ops.precision("exact")
def test_an_adapter_on_mxfp4_experts_unpacks_them(export, tmp_path, targets):
    model = adapted(write_mxfp4(tmp_path / "base"), targets=targets, std=0.02)
    assert "unpacks 4 matrices" in export(model=model)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    merged = oracle(tmp_path / "out")(IDS).logits
    assert relative_error(merged, model(IDS)) < 5e-5 < 0.01 < relative_error(merged, load(tmp_path / "base")(IDS))


def test_the_folder_is_complete(export, checkpoint, tmp_path):
    base, out = shutil.copytree(checkpoint("llama"), tmp_path / "base"), tmp_path / "out"
    edit_json(base / "generation_config.json", eos_token_id=[7, 8, 9], temperature=0.6, do_sample=True)
    export(model=adapted(base))
    assert {path.name for path in out.iterdir()} == {path.name for path in base.iterdir()}
    for path in (*base.glob("tokenizer*"), *base.glob("chat_template*")):
        assert (out / path.name).read_bytes() == path.read_bytes()
    assert json.loads((out / "generation_config.json").read_text()) == json.loads(
        (base / "generation_config.json").read_text()
    )
    config, original = (json.loads((folder / "config.json").read_text()) for folder in (out, base))
    assert config["eos_token_id"] == original["eos_token_id"]
    assert (config["rope_theta"], config["rope_scaling"]["rope_type"]) == (500000, "llama3")  # as transformers 4 reads


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_quantised_export_is_the_model_as_it_loads_quantised(export, packable, tmp_path, format):
    assert f"Quantising to {format} moves the logits by" in export("--model", packable, "--quantize", format)
    assert torch.equal(load(tmp_path / "out")(IDS), load(packable, quantize=format)(IDS))


def test_the_adapter_is_merged_before_quantising(export, packable, tmp_path):
    model = adapted(packable)
    assert "erased" not in export("--quantize", "int8", model=model)
    fakmodels.save(model, tmp_path / "merged")
    assert torch.equal(load(tmp_path / "out")(IDS), load(tmp_path / "merged", quantize="int8")(IDS))


@pytest.mark.parametrize("stored", [None, "int4"])
def test_it_says_when_quantising_erases_an_adapter(export, packable, tmp_path, stored):
    fakmodels.save(load(packable, quantize=stored), tmp_path / "base")
    errors = export("--quantize", "int4", model=adapted(tmp_path / "base", std=1e-5))
    assert "Quantising to int4 may have erased the adapter's effect" in errors


def test_it_says_when_rounding_erases_an_adapter(export, tmp_path):
    model = adapted(checkpoints.write(tmp_path / "base", "qwen3", dtype=torch.bfloat16), std=1e-5)
    assert "Rounding the merged weights may have erased" in export(model=model)
    assert "erased" not in export("--dtype", "float32", "--overwrite", model=model)


def test_a_wrong_merge_is_caught_and_nothing_is_written(export, packable, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_merged", lambda module, name, dtype: module.matrix(name))
    assert "nothing was exported" in export(model=adapted(packable), status=1)
    assert not list((tmp_path / "out").iterdir())


def test_other_work_is_never_overwritten_unasked(export, packable, tmp_path):
    out = tmp_path / "out"
    fakmodels.save_adapter(adapted(packable), out)
    (out / "notes.txt").write_text("mine")
    assert "already holds" in export("--model", packable, status=1)
    assert "being read from" in export("--model", packable, "--adapter", out, "--overwrite", status=1)
    export("--model", packable, "--overwrite")
    assert {path.name for path in out.iterdir()} == {"notes.txt", *(path.name for path in packable.iterdir())}


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("share", [0.0, 0.5])
@fakmodels.ops.precision("exact")
def test_a_wrong_merge_of_a_gentle_adapter_is_caught_in_16_bits(export, tmp_path, monkeypatch, family, share):
    """The adapter moves the logits by less than rounding may."""
    base = checkpoints.write(tmp_path / "base", family, dtype=torch.bfloat16)
    model = adapted(base, std=1e-4, targets=["down_proj"])
    assert relative_error(model(IDS), load(base)(IDS)) < 0.05
    export(model=model)
    merged = saving._merged

    def merged_too_weakly(module, name, dtype):
        module.adapter(name).scale *= share
        return merged(module, name, dtype)

    monkeypatch.setattr(saving, "_merged", merged_too_weakly)
    assert "is not the base's plus the adapter's" in export("--overwrite", model=model, status=1)


@pytest.mark.parametrize("name", ["x.onnx", "x.ONNX", "x.safetensors"])
def test_a_file_as_the_output_is_refused(packable, tmp_path, capsys, name):
    assert main(["export", "--model", str(packable), "--output", str(tmp_path / name)]) == 1
    assert "cannot write a" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("moved", [0, 2, None], ids=["before moving", "while moving", "while checking"])
def test_the_next_export_removes_what_a_killed_one_left(export, packable, tmp_path, monkeypatch, moved):
    """A killed process cleans nothing up, so it leaves the folder as it was at that moment."""
    out, left = tmp_path / "out", tmp_path / "left"
    replace, reloaded = Path.replace, checks._check

    def replace_and_copy(path, target):
        if target.parent == out and len(list(out.glob("[!.]*"))) == moved:
            shutil.copytree(out, left)
        return replace(path, target)

    def reload_and_copy(*arguments):
        if moved is None:
            shutil.copytree(out, left)
        return reloaded(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_copy)
        patch.setattr(checks, "_check", reload_and_copy)
        export("--model", packable)
    shutil.rmtree(out)
    left.rename(out)
    assert list(out.glob(".*/**/*.safetensors")) or moved
    export("--model", packable)
    assert {path.name for path in out.iterdir()} == {path.name for path in packable.iterdir()}


def test_a_folder_that_another_process_holds_is_left_alone(export, packable, tmp_path):
    (tmp_path / "out/.export.partial").mkdir(parents=True)
    with filelock.FileLock(tmp_path / "out/.lock"):
        assert "another process" in export("--model", packable, status=1)
    assert (tmp_path / "out/.export.partial").exists()


def test_a_base_model_tuned_on_chats_stops_at_the_end_of_a_turn(export, checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("qwen3"), tmp_path / "base")
    end_of_text, end_of_turn = map(fakmodels.load_tokenizer(base).token_id, ["<|endoftext|>", "<|im_end|>"])
    edit_json(base / "tokenizer_config.json", eos_token="<|endoftext|>")
    edit_json(base / "generation_config.json", eos_token_id=end_of_text)
    export(model=adapted(base))
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [
        end_of_text,
        end_of_turn,
    ]
