"""`fakmodels export`."""

import json
import shutil
from pathlib import Path

import filelock
import peft
import pytest
import torch

import fakmodels
from fakmodels import exporting
from fakmodels.checkpoint import saving
from fakmodels.checkpoint.rounding import round_unbiased
from fakmodels.cli import main
from fakmodels.exporting import checks
from tests import checkpoints
from tests.checkpoints import FAMILIES, oracle, relative_error
from tests.flags import overridden
from tests.training.helpers import IDS, adapted, edit_json, examples, fit, load, train_once, write_mxfp4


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
    assert "no effect" not in export(model=adapted(checkpoint(family), std=0.02))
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


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_float32_merge_is_what_is_quantised(export, tmp_path, family):
    sizes = checkpoints.BLOCKS_OF_32 | ({"moe_intermediate_size": 64} if family == "qwen3_moe" else {})
    base = checkpoints.write(tmp_path / "base", family, dtype=torch.bfloat16, **sizes)
    assert "drown" not in export("--quantize", "int8", model=adapted(base))
    fakmodels.save(load(tmp_path / "adapter", dtype="float32"), tmp_path / "merged")
    expected = dict(load(tmp_path / "merged", quantize="int8").named_buffers())
    torch.testing.assert_close(dict(load(tmp_path / "out").named_buffers()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("stored", [None, "int4"])
def test_it_says_when_quantising_drowns_an_adapter(export, packable, tmp_path, stored):
    fakmodels.save(load(packable, quantize=stored), tmp_path / "base")
    errors = export("--quantize", "int4", model=adapted(tmp_path / "base", std=1e-5))
    assert "Quantising to int4 may drown the adapter's effect" in errors


def share_kept(saved, base, trained):
    """How far the saved weights went along the update. Each argument is a state dict."""
    kept = whole = 0.0
    for name, before in base.items():
        update = trained[name].double() - before.double()
        kept += ((saved[name].double() - before.double()) * update).sum()
        whole += update.square().sum()
    return float(kept / whole)


@pytest.fixture
def gentle(tmp_path):
    """A 16-bit base, and an adapter that rounding to the nearest would mostly erase, with their float32 sum."""

    def make(dtype):
        base = checkpoints.write(tmp_path / "base", "qwen3", dtype=dtype, **checkpoints.BLOCKS_OF_32)
        fakmodels.save_adapter(adapted(base, std=torch.finfo(dtype).eps / 400), tmp_path / "adapter")
        fakmodels.save(load(tmp_path / "adapter", dtype="float32"), tmp_path / "sum")
        before, after = load(base).state_dict(), load(tmp_path / "sum").state_dict()
        assert share_kept({name: each.to(dtype) for name, each in after.items()}, before, after) < 0.5
        return before, after

    return make


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("source", "output"), [("adapter", "out"), ("adapter", "a.gguf"), ("sum", "a.gguf")])
def test_a_gentle_update_survives_16_bits(gentle, tmp_path, source, output, dtype):
    before, after = gentle(getattr(torch, dtype))
    exporting.export(tmp_path / source, tmp_path / output, device="cpu", dtype=dtype if source == "sum" else None)
    saved = load(tmp_path / output)
    assert saved.dtype == getattr(torch, dtype)
    assert share_kept(saved.state_dict(), before, after) == pytest.approx(1, abs=0.06)


def test_rounding_is_seeded_and_moves_nothing_exact():
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    state = torch.get_rng_state()
    assert round_unbiased(values, torch.bfloat16, "a").equal(round_unbiased(values, torch.bfloat16, "a"))
    assert torch.get_rng_state().equal(state)
    exact = torch.cat([values, torch.tensor([0.0, -torch.inf, torch.inf])]).bfloat16()
    assert round_unbiased(exact.float(), torch.bfloat16, "a").equal(exact)


def test_the_check_refuses_rounding_to_the_nearest(export, gentle, tmp_path, monkeypatch):
    gentle(torch.bfloat16)
    monkeypatch.setattr(saving, "round_unbiased", lambda exact, dtype, name: exact.to(dtype))
    assert "on average" in export("--model", tmp_path / "adapter", status=1)


def test_a_full_fine_tune_keeps_updates_below_bfloat16s_gaps(tmp_path):
    base = checkpoints.write(tmp_path / "base", "qwen3", dtype=torch.bfloat16, **checkpoints.BLOCKS_OF_32)
    narrow, wide = load(base), load(base, dtype="float32")
    for model, output in ((narrow, tmp_path / "run"), (wide, None)):
        fit(model, examples(12, 12), output, method="full", steps=1, lr=3e-5, warmup=0.0, precision="exact")
    saved = load(tmp_path / "run").state_dict()
    torch.testing.assert_close(saved, narrow.state_dict(), rtol=0, atol=0)
    assert share_kept(saved, load(base).state_dict(), wide.state_dict()) == pytest.approx(1, abs=0.06)


def test_a_wrong_merge_is_caught_and_nothing_is_written(export, packable, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_merged", lambda path, module, name, dtype: module.matrix(name))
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

    def merged_too_weakly(path, module, name, dtype):
        module.adapter(name).scale *= share
        return merged(path, module, name, dtype)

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
