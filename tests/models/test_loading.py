"""Loading is strict, reads every spelling and layout, and makes no second copy."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fakmodels
from fakmodels import families, ops
from fakmodels.checkpoint import own_tokenizer
from fakmodels.layers.matrices import named_matrices
from tests import checkpoints
from tests.checkpoints import BLOCKS_OF_32, LLAMA3_ROPE, edit_config, edit_tensors, relative_error

IDS = torch.arange(64)[None] * 5
ROOT = Path(__file__).parents[2]


@torch.no_grad()
def logits(folder, **options):
    return fakmodels.load(folder, "cpu", **options)(IDS)


def old_rope(settings, key="rope_type"):
    scaling = {key if name == "rope_type" else name: value for name, value in settings.items()}
    return {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}


@pytest.mark.parametrize(
    ("family", "removed", "added"),
    [
        ("llama", ["rope_parameters", "dtype"], old_rope(LLAMA3_ROPE) | {"torch_dtype": "float32"}),
        ("llama", ["rope_parameters"], old_rope(LLAMA3_ROPE, "type")),
        ("qwen3", ["rope_parameters", "layer_types"], {"rope_theta": 10000, "rope_scaling": None}),
        ("qwen3_moe", ["num_local_experts"], {"num_experts": 5}),
        ("gemma", [], {"hidden_act": "gelu"}),
        ("gemma2", ["rope_parameters", "layer_types"], {}),
        (
            "gemma3_text",
            ["rope_parameters", "layer_types"],
            old_rope(checkpoints.GEMMA3_ROPE["full_attention"])
            | {"rope_local_base_freq": 100, "sliding_window_pattern": 2},
        ),
        ("gpt_oss", ["rope_parameters", "layer_types"], old_rope(checkpoints.YARN_ROPE)),
    ],
)
def test_both_config_spellings(family, removed, added, checkpoint, copy_of):
    folder = edit_config(copy_of(family), *removed, **added)
    assert torch.equal(logits(folder), logits(checkpoint(family)))
    theirs = checkpoints.oracle(folder)
    if getattr(theirs.config, "hidden_act", None) == "gelu":
        pytest.skip("this transformers does not know that Gemma's gelu is the tanh form")
    assert relative_error(logits(folder), theirs(IDS).logits) <= 1e-4


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_oss", {"rope_parameters": None}),
        ("gpt_oss", {"rope_parameters": None, "rope_scaling": None, "rope_theta": 1500}),
        ("llama", {"rope_theta": 100.0}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("qwen3", {"rope_parameters": {"rope_theta": 77.0}, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("qwen3", {"rope_parameters": {"rope_type": "default"}, "rope_theta": 77.0}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("gemma3_text", {"rope_theta": 50.0, "rope_local_base_freq": 20.0}),
    ],
    ids=str,
)
def test_mixed_rope_spellings_are_read_as_transformers_reads_them_or_refused(family, changes, copy_of):
    folder = edit_config(copy_of(family), **changes)
    if changes.get("rope_scaling"):  # beside the checkpoint's own rope_parameters
        with pytest.raises(ValueError, match="rope_parameters and rope_scaling"):
            logits(folder)
    else:
        assert relative_error(logits(folder), checkpoints.oracle(folder)(IDS).logits) <= 1e-4


def test_saved_rope_settings_are_in_the_spelling_that_transformers_4_reads(checkpoint, tmp_path):
    fakmodels.save(fakmodels.load(checkpoint("llama"), "cpu"), tmp_path)
    assert old_rope(LLAMA3_ROPE).items() <= json.loads((tmp_path / "config.json").read_text()).items()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "unsupported model_type 'mamba'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE type 'dynamic'"),
        ({"rope_parameters": checkpoints.YARN_ROPE | {"mscale": 0.7}}, "mscale"),
        ({"rope_parameters": LLAMA3_ROPE | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config 'hqq'"),
        ({"model_type": "fakmodels", "format_version": 2}, "format_version is 2"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(changes, message, copy_of):
    with pytest.raises(ValueError, match=message):
        logits(edit_config(copy_of("llama"), **changes))


NORM, EXPERT = "model.norm.weight", "model.layers.2.mlp.experts.4.up_proj.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(NORM), f"lacks {NORM}"),
        (lambda t: t.pop("lm_head.weight"), "lacks lm_head.weight"),
        (lambda t: t.pop(EXPERT), f"lacks {EXPERT}"),
        (lambda t: t.update(stray=torch.ones(1)), "holds stray"),
        (lambda t: t.update({EXPERT: t[EXPERT].T.contiguous()}), rf"{EXPERT} has shape \[72, 37\].*\[37, 72\]"),
        (lambda t: t.update({NORM: torch.ones(0)}), f"{NORM} has shape"),
        (lambda t: t.update({NORM: t[NORM].long()}), f"{NORM} has the unsupported dtype I64"),
        (lambda t: t.update({"lm_head.weight_blocks": torch.ones(1)}), "lacks lm_head.weight_scales"),
        (lambda t: t.clear(), "lacks model.embed_tokens.weight"),
    ],
)
def test_every_tensor_is_accounted_for(edit, message, copy_of):
    with pytest.raises(ValueError, match=message):
        logits(edit_tensors(copy_of("qwen3_moe"), edit))


def test_a_tied_head_may_be_stored_too(checkpoint, copy_of, caplog):
    table = "model.embed_tokens.weight"
    folder = edit_tensors(copy_of("qwen3"), lambda t: t.update({"lm_head.weight": t[table].clone()}))
    model = fakmodels.load(folder, "cpu")
    assert model.lm_head.weight is model.model.embed_tokens.weight and not caplog.text
    assert torch.equal(logits(folder), logits(checkpoint("qwen3")))
    edit_tensors(folder, lambda t: t["lm_head.weight"][-1].neg_())
    assert relative_error(logits(folder), checkpoints.oracle(folder)(IDS).logits) <= 1e-4
    assert "keeping both" in caplog.text


def test_shards(checkpoint, tmp_path, monkeypatch):
    folder = checkpoints.write(tmp_path / "theirs", "qwen3_moe", save_options={"max_shard_size": "200KB"})
    wanted, shards = logits(checkpoint("qwen3_moe")), sorted(folder.glob("*.safetensors"))
    assert len(shards) > 2 and torch.equal(logits(folder), wanted)

    monkeypatch.setattr("fakmodels.checkpoint.saving.SHARD_BYTES", 200_000)
    fakmodels.save(fakmodels.load(folder, "cpu"), tmp_path / "ours")
    assert len(list((tmp_path / "ours").glob("*.safetensors"))) > 2
    assert relative_error(checkpoints.oracle(tmp_path / "ours")(IDS).logits, wanted) <= 1e-4

    shards[1].write_bytes(shards[1].read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{shards[1].name} is cut off"):
        logits(folder)
    shards[1].unlink()
    with pytest.raises(FileNotFoundError, match=shards[1].name):
        logits(folder)


def test_per_expert_and_stacked_layouts_are_equal(checkpoint, tmp_path):
    checkpoints.write(tmp_path, "qwen3_moe", save_options={"save_original_format": False})
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert torch.equal(logits(tmp_path), logits(checkpoint("qwen3_moe")))


def test_a_pickle_is_never_opened(copy_of):
    folder = copy_of("llama")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="only safetensors"):
        logits(folder)


def test_the_file_is_safe_from_the_model_and_the_model_from_a_save(copy_of):
    folder = copy_of("llama")
    first, second, before = fakmodels.load(folder, "cpu"), fakmodels.load(folder, "cpu"), logits(folder)
    with torch.no_grad():
        first.lm_head.weight.mul_(2)
        assert torch.equal(logits(folder), before)
        fakmodels.save(first, folder)
        assert torch.equal(second(IDS), before) and torch.equal(logits(folder), 2 * before)


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gemma3_text", "gpt_oss"])
@ops.precision("exact")
def test_quantised_models(family, format, tmp_path, backend, device):
    """Equal to transformers holding the unpacked values, which are near the originals; saving loses nothing."""
    sizes = BLOCKS_OF_32 | ({"moe_intermediate_size": 64} if family == "qwen3_moe" else {})
    folder, ids = checkpoints.write(tmp_path / "dense", family, **sizes), IDS.to(device)
    model, theirs = fakmodels.load(folder, device, quantize=format), checkpoints.oracle(folder)
    originals = {name: tensor.clone() for name, tensor in theirs.state_dict().items()}
    for path, module, name in named_matrices(model):
        assert isinstance(module.matrix(name), ops.Packed) != path.endswith((".gate", ".router"))
        values = ops.reference.unpack(module.matrix(name), torch.float32).cpu()
        values = values.mT if module.inputs_first else values
        assert relative_error(values, originals[f"{path}.{name}"]) <= {"int8": 1 / 250, "int4": 1 / 4}[format]
        theirs.get_parameter(f"{path}.{name}").data.copy_(values)
    assert relative_error(model(ids), theirs(IDS).logits) <= 1e-4

    fakmodels.save(model, tmp_path / "packed")
    again = fakmodels.load(tmp_path / "packed", device)
    assert type(again) is type(model) and torch.equal(again(ids), model(ids))
    with pytest.raises(ValueError, match="fakmodels"):  # transformers must not take it for a dense model
        checkpoints.oracle(tmp_path / "packed")
    with pytest.raises(ValueError, match=f"already {format}"):
        fakmodels.load(tmp_path / "packed", device, quantize="int4" if format == "int8" else "int8")


def test_matrices_that_cannot_be_packed_are_named(checkpoint, caplog):
    assert torch.equal(logits(checkpoint("llama"), quantize="int8"), logits(checkpoint("llama")))
    assert "Not quantised" in caplog.text


def test_quantising_leaves_mxfp4_experts_as_they_are(tmp_path):
    model = fakmodels.load(checkpoints.write_mxfp4(tmp_path / "published"), "cpu", quantize="int8")
    assert (model.lm_head.matrix().format, model.model.layers[0].mlp.experts.matrix("down_proj").format) == (
        "int8",
        "mxfp4",
    )
    fakmodels.save(model, tmp_path / "saved")
    assert torch.equal(logits(tmp_path / "saved"), logits(tmp_path / "published", quantize="int8"))


def test_a_model_too_large_is_refused_with_advice(checkpoint, monkeypatch):
    monkeypatch.setattr("fakmodels.utils.devices.free_memory", lambda device: 100_000)
    with pytest.raises(MemoryError, match="What would fit: quantize int4"):
        logits(checkpoint("llama"), dtype="bfloat16")


MEASURE = """
import json, sys, torch, fakmodels
def kibibytes(field):
    return int(next(line for line in open("/proc/self/status") if line.startswith(field)).split()[1])
torch.set_grad_enabled(False)
fakmodels.load(sys.argv[1], "cpu", "bfloat16")(torch.tensor([[1, 2]]))
open("/proc/self/clear_refs", "w").write("5")  # forget the peak so far
before = kibibytes("VmRSS")
model = fakmodels.load(sys.argv[2], "cpu", **json.loads(sys.argv[3]))
model(torch.tensor([[1, 2]]))
held = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
print(1024 * (kibibytes("VmHWM") - before) - sum(held.values()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"quantize": "int8"}], ids=str)
def test_there_is_no_second_copy_of_the_weights(smollm2, checkpoint, options):
    """Mapped, converted or quantised, the peak is what the model holds and a little room to work in."""
    command = [sys.executable, "-c", MEASURE, checkpoint("llama"), smollm2, json.dumps(options)]
    overhead = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert int(overhead) < (Path(smollm2) / "model.safetensors").stat().st_size / 3


@pytest.mark.parametrize(
    ("settings", "ignored"),
    [
        (checkpoints.YARN_ROPE | {"attn_factor": 0.88, "finetuned": True}, "attn_factor, rope_scaling.finetuned"),
        (checkpoints.YARN_ROPE | {"mscale": 0.7, "mscale_all_dim": 1.3}, None),
        (checkpoints.YARN_ROPE | {"mscale": 1.0}, None),
        ({"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0, "low_freq_factor": 1.0}, "low_freq_factor"),
        ({"rope_type": "default", "rope_theta": 1e4, "factor": 8.0}, "factor"),
    ],
)
def test_keys_that_other_tools_add_are_read_as_transformers_reads_them(settings, ignored, copy_of, caplog):
    folder = edit_config(copy_of("qwen3"), rope_parameters=settings, unsloth_fixed=True)
    ours = logits(folder)
    notices = [record.getMessage().rpartition(": ")[2] for record in caplog.records if record.name == "fakmodels"]
    assert notices == ([f"rope_scaling.{ignored}"] if ignored else [])
    assert relative_error(ours, checkpoints.oracle(folder)(IDS).logits) <= 1e-4


def test_blocks_and_scales_of_no_known_format_are_refused(tmp_path):
    name = "model.layers.0.mlp.experts.down_proj_scales"
    edit_tensors(checkpoints.write_mxfp4(tmp_path), lambda t: t.update({name: t[name].float()}))
    with pytest.raises(ValueError, match="U8 blocks and F32 scales, which is no packed format"):
        logits(tmp_path)


def test_the_origin_is_frozen_and_can_be_copied(checkpoint):
    origin = fakmodels.load(checkpoint("llama"), "cpu").origin
    assert isinstance(origin, fakmodels.Origin) and origin.folder == checkpoint("llama")
    for each in (origin, copy.deepcopy(origin), pickle.loads(pickle.dumps(origin))):
        assert each == origin
        with pytest.raises(AttributeError):
            each.source = None


def test_an_adapters_tokenizer_comes_before_its_bases(checkpoint, tmp_path):
    base = checkpoint("qwen3")
    fakmodels.save_adapter(fakmodels.add_lora(fakmodels.load(base, "cpu")), tmp_path)
    for expected in (base, tmp_path):
        assert fakmodels.load_tokenizer(tmp_path).folder == expected
        assert fakmodels.load_tokenizer(base, adapter=tmp_path).folder == expected
        assert own_tokenizer(fakmodels.load(tmp_path, "cpu")).folder == expected
        fakmodels.load_tokenizer(checkpoint("llama")).save(tmp_path)


def test_a_family_that_replaces_another_says_so(monkeypatch, caplog):
    monkeypatch.setattr(families.family, "_FAMILIES", dict(families.family._FAMILIES))
    type("New", (fakmodels.Llama,), {"model_types": ("new",)})
    assert not caplog.text
    mine = type("Mine", (fakmodels.Llama,), {"model_types": ("llama",)})
    assert "Mine replaces fakmodels.families.llama.Llama" in caplog.text
    assert type(fakmodels.build("tiny-llama")) is mine
