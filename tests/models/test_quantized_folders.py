"""Folders that other tools quantised, as tests/data/quantized holds them, and what is refused among them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fakmodels
from fakmodels import ops
from fakmodels.checkpoint.loading import find_architecture
from fakmodels.checkpoint.packing import formats_held, weight_bytes
from fakmodels.data import Example
from fakmodels.exporting import export
from fakmodels.layers.matrices import named_matrices
from fakmodels.verification import verify
from tests import checkpoints
from tests.checkpoints import edit_config, edit_tensors, relative_error
from tests.gguf.helpers import add_draft_head, write_model
from tests.training.helpers import fit

DATA = Path(__file__).parents[1] / "data" / "quantized"
IDS = torch.arange(3, 43)[None] * 7 % 64
FORMATS = {
    "block-fp8": {"fp8"},
    "compressed-fp8": {"fp8"},
    "compressed-w4a16": {"int4"},
    "compressed-nvfp4": {"nvfp4"},
    "compressed-mixed": {"fp8", "affine8", "affine4"},
    "compressed-experts": {"nvfp4"},
    "modelopt-fp8": {"fp8"},
    "modelopt-nvfp4": {"nvfp4"},
    "modelopt-mixed": {"fp8", "nvfp4"},
    "awq": {"affine4"},
    "gptq": {"int4"},
    "gptq-reordered": {"affine4_reordered"},
    "auto-round-8-bits": {"affine8"},
    "nf4": {"nf4"},
    "nf4-nested": {"nf4"},
    "mlx": {"affine4", "affine8"},
    "mlx-qwen3.5": {"affine4", "affine8"},
}
OF_EACH_FORMAT = ["block-fp8", "compressed-mixed", "compressed-experts", "gptq-reordered", "nf4", "mlx"]
Q = "model.layers.0.self_attn.q_proj"


def load(folder, device="cpu", **options):
    return fakmodels.load(folder, device, "float32", **options)


@torch.no_grad()
@ops.precision("exact")
def logits(model):
    return model(IDS.to(model.device))[0].cpu()


def error_of(model, name):
    return relative_error(logits(model), torch.from_numpy(np.load(DATA / name / "logits.npy")))


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(DATA / name, tmp_path / name)


def edit_settings(folder, *removed, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"] | changes
    settings = {key: value for key, value in settings.items() if key not in removed}
    return edit_config(folder, "quantization", quantization_config=settings)


@pytest.mark.parametrize("name", FORMATS)
def test_it_stays_packed_and_gives_the_logits_of_its_writers_values(name, backend, device):
    model = load(DATA / name, device)
    assert set(formats_held(model)) == FORMATS[name]
    assert error_of(model, name) < 1e-5


@pytest.mark.parametrize("name", OF_EACH_FORMAT)
def test_verify_passes_and_save_loses_nothing(name, tmp_path):
    model = fakmodels.load(DATA / name, "cpu")
    runs = verify(model, IDS[0].tolist())
    assert "quantised" in runs.pop("transformers")
    assert all(stage.agrees for stages in runs.values() for stage in stages)
    fakmodels.save(model, tmp_path)
    again = fakmodels.load(tmp_path, "cpu")
    assert formats_held(again) == formats_held(model)
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize("name", OF_EACH_FORMAT)
def test_lora_trains_and_its_adapter_fits_the_unquantised_model(name, tmp_path):
    export(DATA / name, tmp_path / "dense", dtype="float32", device="cpu")
    assert error_of(load(tmp_path / "dense"), name) < 1e-5
    model = load(DATA / name)
    rows = [Example(IDS[0].tolist(), IDS[0].tolist())]
    first, second = fit(model, rows, tmp_path / "run", steps=2, rank=2, lr=1e-2, warmup=0.0).metrics
    assert second["loss"] < first["loss"]
    assert torch.equal(logits(load(tmp_path / "run")), logits(model))
    original = load(tmp_path / "dense", adapter=tmp_path / "run")
    assert not formats_held(original)
    assert relative_error(logits(original), logits(model)) < 1e-5 < 1e-2 < error_of(model, name)


def test_export_merges_into_a_folder_that_transformers_reads_and_can_quantise_again(tmp_path):
    model = fakmodels.add_lora(load(DATA / "mlx"), rank=2, targets=["q_proj"])
    model.model.layers[0].self_attn.q_proj.weight_lora.b.data.normal_(0, 0.1)
    fakmodels.save_adapter(model, tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "merged", dtype="float32", device="cpu")
    assert relative_error(checkpoints.oracle(tmp_path / "merged")(IDS).logits[0], logits(model)) < 1e-5
    export(tmp_path / "adapter", tmp_path / "small", quantize="fp8", device="cpu")
    assert set(formats_held(load(tmp_path / "small", quantize="fp8"))) == {"fp8"}
    with pytest.raises(ValueError, match="already MLX: make int4 from the original"):
        load(DATA / "mlx", quantize="int4")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
def test_quantising_to_fp8_as_a_model_loads(family, tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 1}
    folder = checkpoints.write(tmp_path, family, **sizes)
    model, dense = load(folder, quantize="fp8"), load(folder)
    assert set(formats_held(model)) == {"fp8"}
    for path, module, name in named_matrices(model):
        if isinstance(packed := module.matrix(name), ops.Packed):
            wanted = ops.quantize(dense.get_submodule(path).matrix(name), "fp8")
            assert torch.equal(packed.unpack(), wanted.unpack())


@pytest.mark.parametrize("name", ["block-fp8", "compressed-w4a16", "compressed-experts", "awq", "nf4"])
def test_the_config_alone_tells_the_memory(name):
    held = sum(tensor.nbytes for tensor in fakmodels.load(DATA / name, "cpu", "bfloat16").state_dict().values())
    assert weight_bytes(find_architecture(DATA / name).on_meta(), None) == held


@pytest.mark.parametrize("stacked", [False, True])
def test_fp8_experts_with_partial_blocks_and_exponents_for_scales(stacked, tmp_path):
    sizes = {"hidden_size": 96, "moe_intermediate_size": 96, "num_hidden_layers": 1}
    dense = checkpoints.write(tmp_path / "dense", "qwen3_moe", **sizes)
    packed = shutil.copytree(dense, tmp_path / "packed")
    tensors = load_file(dense / "model.safetensors")
    experts = {name: tensors.pop(name) for name in list(tensors) if ".experts." in name}
    values, stored = {}, {}
    for name in experts:
        codes = (torch.randn(96, 96) * 50).clamp(-448, 448).to(torch.float8_e4m3fn)
        exponents = torch.randint(116, 120, (3, 2), dtype=torch.uint8)
        scales = 2.0 ** (exponents - 127.0)
        values[name] = codes.float() * scales.repeat_interleave(32, 0).repeat_interleave(64, 1)[:, :96]
        stored |= {name: codes.view(torch.uint8), f"{name}_scale_inv": exponents}
    if stacked:
        path, count = "model.layers.0.mlp.experts", len(experts) // 3
        stored = {
            f"{path}.{stack}{end}": torch.stack(
                [torch.cat([stored[f"{path}.{e}.{part}_proj.weight{end}"] for part in parts]) for e in range(count)]
            )
            for stack, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",)))
            for end in ("", "_scale_inv")
        }
    stored = {name: each if "scale" in name else each.view(torch.float8_e4m3fn) for name, each in stored.items()}
    edit_tensors(dense, lambda held: held.update(values))
    edit_tensors(packed, lambda held: (held.clear(), held.update(tensors | stored)))
    edit_config(
        packed, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 64], "scale_fmt": "ue8m0"}
    )
    assert relative_error(logits(load(packed)), checkpoints.oracle(dense)(IDS).logits[0]) < 1e-5


def test_a_draft_head_in_fp8_is_imported_and_exported_too(tmp_path):
    def narrow(tensors):
        for name in [name for name in tensors if name.endswith("q_proj.weight")]:
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.tensor(0.5)

    folder = edit_tensors(add_draft_head(write_model(tmp_path / "model", "qwen3_5_text")), narrow)
    model = load(edit_config(folder, quantization_config={"quant_method": "fp8"}))
    stored = load_file(folder / "model.safetensors")["mtp.layers.0.self_attn.q_proj.weight"]
    assert torch.equal(model.draft_head.model.layers[0].self_attn.q_proj.matrix().unpack(), stored.float() / 2)
    export(folder, tmp_path / "model.gguf", device="cpu")
    again = load(tmp_path / "model.gguf")
    assert torch.equal(again.draft_head.model.layers[0].self_attn.q_proj.weight, stored.float() / 2)
    assert relative_error(logits(again), logits(model)) < 1e-5


def test_reordered_experts_each_keep_their_own_order(copy_of):
    """GPTQ's up_proj, cut into experts, stands in for them. One of them has its inputs in order."""
    source = load_file(DATA / "gptq-reordered/model.safetensors")
    layer = "model.layers.0.mlp.up_proj"
    whole = load(DATA / "gptq-reordered").get_submodule(layer).matrix().unpack()
    orders = [source[f"{layer}.g_idx"], torch.arange(64, dtype=torch.int32) // 32, source[f"{layer}.g_idx"]]

    def replace_experts(tensors):
        dense = checkpoints.write(folder.with_name("dense"), "qwen3_moe", **sizes)
        tensors.clear()
        tensors |= load_file(dense / "model.safetensors")
        shutil.copy(dense / "config.json", folder)
        for expert, groups in enumerate(orders):
            for part, start in (("gate", 0), ("up", 32)):
                name = f"model.layers.0.mlp.experts.{expert}.{part}_proj"
                del tensors[f"{name}.weight"]
                tensors[f"{name}.g_idx"] = groups.clone()
                for end, each in (("qweight", 1), ("scales", 1), ("qzeros", 8)):
                    tensors[f"{name}.{end}"] = source[f"{layer}.{end}"][:, start // each : (start + 32) // each].clone()

    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 3, "num_hidden_layers": 1}
    folder = copy_of("gptq-reordered")
    edit_tensors(folder, replace_experts)
    edit_config(folder, quantization_config={"quant_method": "gptq", "group_size": 32, "desc_act": True})
    stack = load(folder).model.layers[0].mlp.experts.matrix("gate_up_proj").unpack()
    assert torch.equal(stack[0], whole[:64]) and torch.equal(stack[2], whole[:64])
    assert not torch.equal(stack[1], whole[:64])
    same_group = orders[0] == orders[1]
    assert torch.equal(stack[1][:, same_group], whole[:64, same_group])


def test_older_and_newer_spellings_give_the_same_model(copy_of):
    old_mlx = edit_config(copy_of("mlx"), "quantization_config")
    old_modelopt = edit_config(copy_of("modelopt-nvfp4"), "quantization_config")
    old_gptq = copy_of("gptq")
    (old_gptq / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    edit_tensors(edit_config(old_gptq, "quantization_config"), lambda held: held.update({f"{Q}.bias": torch.zeros(64)}))
    second_gptq = edit_settings(copy_of("gptq-reordered"), checkpoint_format="gptq_v2")
    edit_tensors(second_gptq, lambda held: [each.add_(0x11111111) for name, each in held.items() if "qzeros" in name])
    for folder in (old_mlx, old_modelopt, old_gptq, second_gptq):
        assert error_of(load(folder), folder.name) < 1e-5


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "hqq"}, "unsupported quantization_config 'hqq'"),
        ("awq", {"version": "GEMV"}, "AWQ's version = 'GEMV' is not implemented"),
        ("awq", {"group_size": 16}, "AWQ's group_size = 16"),
        ("awq", {"group_size": 64}, "int of 4 bits, with 128 scales: not what the config says"),
        ("gptq", {"bits": 3}, "GPTQ's bits = 3"),
        ("gptq", {"bits": 8}, "not what the config says"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        ("auto-round-8-bits", {"packing_format": "auto_round:llm_compressor"}, "packing_format"),
        ("auto-round-8-bits", {"desc_act": True}, "lacks model.layers.0.self_attn.q_proj.g_idx"),
        ("block-fp8", {"fmt": "e5m2"}, "FP8's fmt = 'e5m2'"),
        ("block-fp8", {"weight_block_size": [0, 32]}, "weight_block_size"),
        ("block-fp8", {"weight_block_size": [16, 64]}, "has shape [2, 2], but the config implies [4, 1]"),
        ("compressed-fp8", {"transform_config": {"config_groups": {}}}, "transform_config is not implemented"),
        ("compressed-fp8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        ("compressed-fp8", {"format": "marlin-24"}, "format = 'marlin-24'"),
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}, "ModelOpt's quant_algo = 'W4A8_AWQ'"),
        ("modelopt-nvfp4", {"quant_algo": "FP8"}, "not what the config says"),
        ("nf4", {"bnb_4bit_quant_type": "fp4"}, "bnb_4bit_quant_type = 'fp4'"),
        ("nf4", {"load_in_8bit": True}, "load_in_8bit is not implemented"),
        ("mlx", {"mode": "mxfp4"}, "MLX's mode = 'mxfp4'"),
        ("mlx", {"lm_head": {"mode": "nvfp4"}}, "MLX's lm_head.mode = 'nvfp4'"),
    ],
)
def test_a_config_that_is_not_implemented_or_not_true_is_refused(name, changes, message, copy_of):
    with pytest.raises(ValueError, match=re.escape(message)):
        load(edit_settings(copy_of(name), **changes))


def filled_with_byte(byte):
    return lambda tensor: torch.full_like(tensor.view(torch.uint8), byte).view(tensor.dtype)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("block-fp8", f"{Q}.weight_scale_inv", None, f"lacks {Q}.weight_scale_inv"),
        ("block-fp8", f"{Q}.weight", torch.Tensor.bfloat16, "is BF16, not F8_E4M3"),
        ("block-fp8", f"{Q}.weight", filled_with_byte(0x7F), "a weight that is NaN"),
        ("block-fp8", f"{Q}.weight", filled_with_byte(0xFF), "a weight that is NaN"),
        ("block-fp8", f"{Q}.weight", lambda codes: codes[:-1], "has shape [63, 64]"),
        ("block-fp8", "model.norm.weight_scale", lambda _: torch.ones(1), "holds model.norm.weight_scale"),
        ("modelopt-nvfp4", f"{Q}.pre_quant_scale", lambda _: torch.ones(64), f"nothing uses {Q}.pre_quant_scale"),
        ("modelopt-nvfp4", f"{Q}.weight_scale", filled_with_byte(0xB8), "negative or NaN"),
        ("compressed-nvfp4", f"{Q}.weight_global_scale", torch.zeros_like, "not finite"),
        ("compressed-w4a16", f"{Q}.weight_shape", lambda shape: shape + 1, "weight_shape is not [64, 64]"),
        ("compressed-mixed", "model.layers.0.mlp.up_proj.weight_zero_point", None, "and no zero points: not what"),
        ("compressed-experts", "model.layers.0.mlp.experts.2.up_proj.weight_packed", None, "lacks model.layers.0"),
        ("awq", f"{Q}.scales", lambda scales: scales / 0, "not finite"),
        ("awq", f"{Q}.qzeros", lambda zeros: zeros[:0], "has shape [0, 8]"),
        ("gptq", f"{Q}.g_idx", lambda groups: groups * 1000, "g_idx does not give 32 inputs to each group"),
        ("gptq", f"{Q}.bias", lambda _: torch.ones(64), f"holds {Q}.bias"),
        ("nf4", f"{Q}.weight.quant_map", lambda values: values / 2, "does not hold NF4's values"),
        ("nf4", f"{Q}.weight.quant_state.bitsandbytes__nf4", lambda text: text[:-1], "is not a JSON object"),
        ("nf4-nested", f"{Q}.weight.nested_absmax", None, f"lacks {Q}.weight.nested_absmax"),
        ("mlx", f"{Q}.biases", None, f"lacks {Q}.biases"),
    ],
)
def test_tensors_that_are_missing_unused_or_wrong_are_refused(name, tensor, change, message, copy_of):
    def edit(tensors):
        old = tensors.pop(tensor, None)
        tensors |= {tensor: change(old)} if change else {}

    with pytest.raises(ValueError, match=re.escape(message)):
        load(edit_tensors(copy_of(name), edit))


def test_a_cut_off_file_a_stale_config_and_an_mlx_adapter_are_refused(copy_of, checkpoint, tmp_path):
    file = copy_of("awq") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut off"):
        load(file.parent)
    dense = shutil.copytree(checkpoint("llama"), tmp_path / "dense")
    with pytest.raises(ValueError, match="says AWQ, but no matrix is stored so"):
        load(edit_config(dense, quantization_config={"quant_method": "awq"}))
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_parameters": {"rank": 4}}))
    with pytest.raises(ValueError, match="MLX's format"):
        load(DATA / "mlx", adapter=tmp_path)


@pytest.mark.parametrize(
    ("end", "change", "message"),
    [
        ("scales", torch.zeros_like, "its order of inputs leaves some out"),
        ("scales", lambda scales: scales[:-1], "scales"),
        ("scales", torch.Tensor.float, "not those of affine4_reordered"),
        ("blocks", lambda blocks: blocks[:-1], "scales"),
    ],
)
def test_a_saved_matrix_is_checked_too(end, change, message, tmp_path):
    fakmodels.save(load(DATA / "gptq-reordered"), tmp_path)
    name = f"{Q}.weight.affine4_reordered.{end}"
    with pytest.raises(ValueError, match=message):
        load(edit_tensors(tmp_path, lambda tensors: tensors.update({name: change(tensors[name])})))
