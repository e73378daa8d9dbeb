"""Files as Ollama's own converter writes them, and what export hands to Ollama."""

import logging
import shutil
from dataclasses import replace

import pytest

import fakmodels
from fakmodels.origin import Usage
from tests.gguf.helpers import exported, load, logits, read, rewritten, write
from tests.training.helpers import edit_json

TEXT = "the user's 1234567 camelCase"


def rename(entries, renames):
    for old, new in renames.items():
        names = [name for name in entries if old in name]
        assert names, old
        entries.update({name.replace(old, new): entries.pop(name) for name in names})


def qwen35(keys, tensors):
    name = keys["general.architecture"]
    count = keys[f"{name}.attention.head_count_kv"]
    keys[f"{name}.attention.head_count_kv"] = [
        count * (not each) for each in keys[f"{name}.attention.recurrent_layers"]
    ]
    keys |= {f"{name}.{key}": True for key in ("rope.mrope_interleaved", "ssm.v_head_reordered")}
    keys |= {f"{name}.rope.mrope_section": [1, 1, 1], f"{name}.image_token_id": 5}
    if name.endswith("moe"):
        keys[f"{name}.feed_forward_length"] = 0
    rename(tensors, {"ssm_dt.bias": "ssm_dt"})


def gpt_oss(keys, tensors):
    del keys["gpt-oss.expert_feed_forward_length"], keys["gpt-oss.rope.scaling.type"]
    keys["general.architecture"] = "gptoss"
    rename(keys, {"gpt-oss.": "gptoss."})
    rename(tensors, {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"})


def ministral3(keys, tensors):
    rename(keys, {"yarn_beta": "beta", "attention.temperature_scale": "rope.scaling_beta"})
    rename(keys, {"yarn_log_multiplier": "mscale_all_dim"})
    keys["mistral3.rope.scaling.mscale"] = 1.0


def gemma4(keys, tensors):
    del keys["tokenizer.ggml.add_space_prefix"]
    keys |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4"}
    rename(tensors, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"})
    tensors["model.vision_tower.std_bias"] = tensors["output_norm.weight"]


RESPELLINGS = {
    "qwen3_5_text": qwen35,
    "qwen3_5_moe_text": qwen35,
    "gpt_oss": gpt_oss,
    "ministral3": ministral3,
    "gemma4_text:moe": gemma4,
}


@pytest.mark.parametrize("name", RESPELLINGS)
def test_ollamas_spelling_is_the_same_model(name, file_of, tmp_path, caplog):
    blob = rewritten(file_of(name), tmp_path / "blob", RESPELLINGS[name])
    caplog.clear()
    assert logits(load(blob)).equal(logits(load(file_of(name))))
    assert not caplog.text
    assert fakmodels.load_tokenizer(blob).encode(TEXT) == fakmodels.load_tokenizer(file_of(name)).encode(TEXT)


def test_value_heads_in_another_order_are_refused(file_of, tmp_path):
    keys, tensors = read(file_of("qwen3_5_text"))
    with pytest.raises(ValueError, match="v_head_reordered = False"):
        load(write(tmp_path / "blob", keys | {"qwen35.ssm.v_head_reordered": False}, tensors))


@pytest.mark.parametrize(
    ("architecture", "pre"), [("llama", "llama-bpe"), ("mistral3", "tekken"), ("gptoss", "gpt-4o")]
)
def test_a_pre_tokenizer_that_is_left_out_is_the_familys(architecture, pre, file_of, tmp_path):
    keys, _ = read(file_of("llama"))
    keys["general.architecture"] = architecture
    words = []
    for name in (pre, "default"):
        tokenizer = fakmodels.load_tokenizer(write(tmp_path / name, keys | {"tokenizer.ggml.pre": name}, {}))
        words.append(tokenizer.published.backend.pre_tokenizer.pre_tokenize_str(TEXT))
    assert words[0] == words[1]


def test_an_edited_modelfile_is_kept(folder_of, tmp_path, caplog):
    caplog.set_level(logging.INFO, "fakmodels")
    exported(folder_of("qwen2"), tmp_path / "a.gguf")
    written = (tmp_path / "Modelfile").read_bytes()
    (tmp_path / "Modelfile").write_bytes(written + b"PARAMETER num_ctx 8192\n")
    exported(folder_of("qwen2"), tmp_path / "a.gguf", overwrite=True)
    assert (tmp_path / "Modelfile").read_bytes().endswith(b"num_ctx 8192\n")
    assert (tmp_path / "a.Modelfile").read_bytes() == written
    assert "a.Modelfile" in caplog.text


def test_gemma_4_names_its_renderer(file_of):
    assert "\nRENDERER gemma4-small\n" in file_of("gemma4_text").with_name("Modelfile").read_text(encoding="utf-8")
    assert "\nRENDERER gemma4-large\n" in file_of("gemma4_text:moe").with_name("Modelfile").read_text(encoding="utf-8")


@pytest.mark.parametrize("thinking", [None, False])
def test_a_run_that_did_not_think_is_run_so(folder_of, tmp_path, caplog, thinking):
    caplog.set_level(logging.INFO, "fakmodels")
    model = load(folder_of("qwen3"))
    model.origin = replace(model.origin, usage=Usage(thinking=thinking))
    fakmodels.save(model, tmp_path / "tuned")
    modelfile = exported(tmp_path / "tuned", tmp_path / "a.gguf").with_name("Modelfile").read_text(encoding="utf-8")
    assert ("ollama run a --think=false" in caplog.text) == (thinking is False)
    assert ("</think>" in modelfile) == (thinking is False)


def test_the_system_prompt_of_training_replaces_the_templates_own(folder_of, tmp_path):
    model = load(folder_of("qwen2"))
    model.origin = replace(model.origin, usage=Usage(system="Sort the ticket."))
    fakmodels.save(model, tmp_path / "tuned")
    modelfile = exported(tmp_path / "tuned", tmp_path / "a.gguf").with_name("Modelfile").read_text(encoding="utf-8")
    assert [line for line in modelfile.splitlines() if line.startswith("SYSTEM")] == ['SYSTEM """Sort the ticket."""']


@pytest.mark.parametrize(("settings", "differs"), [({}, False), ({"truncate": False}, True), ({"beta_fast": 2}, True)])
def test_yarn_that_llama_cpp_runs_otherwise_is_reported(folder_of, tmp_path, caplog, settings, differs):
    folder = shutil.copytree(folder_of("qwen2"), tmp_path / "folder")
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
    edit_json(folder / "config.json", rope_parameters=yarn | settings)
    exported(folder, tmp_path / "a.gguf")
    assert ("llama.cpp" in caplog.text) == differs
