"""What is stored with trained weights: how the run used them, and which base an adapter had."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import fakmodels
from fakmodels import ops
from fakmodels.exporting import export
from fakmodels.origin import Usage
from tests import checkpoints
from tests.training.helpers import adapted, edit_json, load, train_once

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def base(tmp_path):
    return checkpoints.write(tmp_path / "base", "llama", **checkpoints.BLOCKS_OF_32)


def change_weights(folder, name, where):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors[name][where] += 1
    save_file(tensors, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")


def test_the_usage_goes_with_an_adapter_and_its_exports(checkpoint, tmp_path):
    usage = Usage("Frage", "Größe", thinking=False, parse_special_tokens=True)
    model = adapted(checkpoint("qwen2"))
    model.origin = replace(model.origin, usage=usage)
    fakmodels.save_adapter(model, tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "merged")
    export(tmp_path / "merged", tmp_path / "merged.gguf")
    assert [load(tmp_path / name).origin.usage for name in ("adapter", "merged", "merged.gguf")] == [usage] * 3
    fakmodels.save(load(checkpoint("qwen2")), tmp_path / "merged")
    assert load(tmp_path / "merged").origin.usage == Usage()


def test_the_fingerprint_is_of_the_source_alone(base, tmp_path):
    first = load(base).origin.fingerprint
    moved = shutil.copytree(base, tmp_path / "moved")
    edit_json(moved / "config.json", transformers_version="9.0", eos_token_id=5)
    assert load(moved, dtype="bfloat16", quantize="int4").origin.fingerprint == first
    edit_json(moved / "config.json", rms_norm_eps=0.01)
    change_weights(base, "model.embed_tokens.weight", slice(1, None))
    assert len({first, load(moved).origin.fingerprint, load(base).origin.fingerprint}) == 3


@pytest.mark.parametrize("quantize", ops.formats.QUANTIZABLE)
def test_a_run_records_how_its_base_was_quantised(base, tmp_path, quantize):
    train_once(load(base, quantize=quantize), tmp_path / "run")
    assert load(tmp_path / "run").origin.usage.start.quantize == quantize


def test_a_changed_base_is_refused_unless_it_is_named(base, tmp_path):
    fakmodels.save_adapter(adapted(base), tmp_path / "adapter")
    change_weights(base, "model.layers.1.mlp.up_proj.weight", -1)
    with pytest.raises(ValueError, match="has changed since the adapter"):
        load(tmp_path / "adapter")
    assert load(base, adapter=tmp_path / "adapter").origin.adapter == tmp_path / "adapter"


def test_an_earlier_release_s_adapter_is_checked_by_its_run(tmp_path, caplog):
    base = shutil.copytree(STORED / "int4", tmp_path / "base")
    run = shutil.copytree(STORED / "lora-run", tmp_path / "run")
    edit_json(run / "adapter_config.json", base_model_name_or_path=str(base))
    load(run)
    assert not caplog.text
    change_weights(base, "model.norm.weight", 0)
    load(run)
    assert "base has changed" in caplog.text  # int4 is not the same on every processor

    (run / "adapter_notes.json").write_text('{"format_version": 1, "quantize": null}')
    edit_json(run / "adapter_config.json", base_model_name_or_path=str(STORED / "bfloat16"))
    assert json.loads((run / "run.json").read_text())["settings"]["dtype"] == "bfloat16"
    with pytest.raises(ValueError, match="has changed since the adapter"):
        load(run)
