"""`add_lora`, and PEFT's format in both directions."""

import json
import shutil
import warnings
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import fakmodels
from fakmodels.layers.feed_forward import GatedFFN
from fakmodels.layers.matrices import named_matrices
from tests import checkpoints
from tests.checkpoints import FAMILIES, oracle, relative_error
from tests.training.helpers import IDS, adapted, edit_json, load, train_once

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
WEIGHTS = "adapter_model.safetensors"
CLOSE = 5e-5  # the adapters are large, and amplify float32's rounding


def adapted_names(model):
    return {f"{path}.{name}" for path, module, name in named_matrices(model) if module.adapter(name)}


def peft_adapter(base, folder, **options):
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 32, "task_type": "CAUSAL_LM"} | options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.03)
    model.save_pretrained(folder)
    return model.eval()(input_ids=IDS).logits


def in_peft(base, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected keyword|did not match).*")
        model = peft.PeftModel.from_pretrained(base, folder)
    assert (
        peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys() == load_file(folder / WEIGHTS).keys()
    )
    return model(input_ids=IDS).logits


def test_a_new_adapter_changes_nothing_and_only_it_trains(checkpoint):
    model = load(checkpoint("qwen3_moe"), dtype="bfloat16")
    before = model(IDS)
    fakmodels.add_lora(model)
    assert torch.equal(model(IDS), before)
    for name, parameter in model.named_parameters():
        is_lora = "_lora." in name
        assert (parameter.requires_grad, parameter.dtype) == (is_lora, torch.float32 if is_lora else torch.bfloat16)
    assert len(adapted_names(model)) == 3 * 4 + 3 + 2 * 2  # attention, the dense FFN and two mixtures


def test_an_adapter_from_a_later_release_is_refused(checkpoint, tmp_path):
    train_once(fakmodels.load(checkpoint("qwen3")), tmp_path)
    (tmp_path / "adapter_notes.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="format_version 2"):
        fakmodels.load(tmp_path)


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["layers.0.mlp"], ["0.mlp.experts.gate_up_proj", "0.mlp.experts.down_proj"]),
        (["mlp.down_proj"], ["0.mlp.experts.down_proj", "1.mlp.down_proj.weight", "2.mlp.experts.down_proj"]),
        (["gate"], ["0.mlp.gate.weight", "2.mlp.gate.weight"]),
        ("1.self_attn.q_proj", ["1.self_attn.q_proj.weight"]),
    ],
)
def test_targets_are_parts_of_names(checkpoint, targets, expected):
    model = fakmodels.add_lora(load(checkpoint("qwen3_moe")), targets=targets)
    assert adapted_names(model) == {f"model.layers.{name}" for name in expected}


@pytest.mark.parametrize("target", ["qkv_proj", "proj", "embed_tokens", "lm_head", "experts"])
def test_a_target_that_matches_nothing_is_an_error(checkpoint, target):
    model = load(checkpoint("qwen3"))
    with pytest.raises(ValueError, match=f"'{target}' matches nothing"):
        fakmodels.add_lora(model, targets=["q_proj", target])
    assert not adapted_names(model)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((family, None) for family in FAMILIES),
        *((family, [target]) for family in ("qwen3_moe", "gpt_oss") for target in ("gate_up_proj", "down_proj")),
        ("qwen3_moe", ["layers.1"]),
        ("qwen3_moe", ["gate", "layers.2"]),
        ("gpt_oss", ["router", "q_proj"]),
        ("llama", ["lm_head", "layers.1.mlp"]),
    ],
)
def test_ours_loads_in_peft_and_here(checkpoint, tmp_path, family, targets):
    model = adapted(checkpoint(family), targets=targets, std=0.03)
    fakmodels.save_adapter(model, tmp_path)
    logits = model(IDS)
    assert relative_error(load(checkpoint(family))(IDS), logits) > 0.01
    assert relative_error(logits, in_peft(oracle(checkpoint(family)), tmp_path)) < CLOSE
    assert torch.equal(load(tmp_path)(IDS), logits)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3_text", {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}),
        ("qwen2", {"target_modules": ATTENTION, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\..*v_proj": 7}}),
        ("llama", {"target_modules": ["lm_head", "up_proj"], "init_lora_weights": "gaussian"}),
        ("gpt_oss", {"target_modules": ATTENTION, "target_parameters": EXPERTS, "rank_pattern": {"down_proj": 3}}),
        ("gpt_oss", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
        ("qwen3_moe", {"target_modules": ATTENTION, "target_parameters": EXPERTS}),
        ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]}),
    ],
)
def test_pefts_loads_here_and_survives_saving(checkpoint, tmp_path, family, options):
    expected = peft_adapter(oracle(checkpoint(family)), tmp_path / "theirs", **options)
    model = load(checkpoint(family), adapter=tmp_path / "theirs")
    assert relative_error(model(IDS), expected) < CLOSE
    fakmodels.save_adapter(model, tmp_path / "ours")
    assert relative_error(in_peft(oracle(checkpoint(family)), tmp_path / "ours"), expected) < CLOSE


def test_an_adapter_with_a_pair_per_expert(checkpoint, tmp_path):
    """As under transformers 4. The oracle is the checkpoint with each update added to its own tensor."""
    merged = shutil.copytree(checkpoint("qwen3_moe"), tmp_path / "merged")
    weights, pairs = load_file(merged / "model.safetensors"), {}
    for name, weight in weights.items():
        if ".experts." in name and "experts.3.up_proj" not in name:
            rank = 2 if "gate_proj" in name else 4
            a, b = torch.randn(rank, weight.shape[1]) * 0.1, torch.randn(len(weight), rank) * 0.1
            weight += 32 / rank * b @ a
            stem = "base_model.model." + name.removesuffix(".weight")
            pairs |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    save_file(weights, merged / "model.safetensors", metadata={"format": "pt"})
    save_file(pairs, tmp_path / WEIGHTS)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 32, "rank_pattern": {"gate_proj": 2}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert relative_error(load(checkpoint("qwen3_moe"), adapter=tmp_path)(IDS), oracle(merged)(IDS).logits) < CLOSE


def test_stacks_from_before_peft_0_19_have_their_axes_exchanged(checkpoint, tmp_path):
    base, pairs = oracle(checkpoint("qwen3_moe")), {}
    for matrix, suffix in (("gate_up_proj", ".base_layer"), ("down_proj", "")):
        stack = getattr(base.model.layers[0].mlp.experts, matrix)
        count, rows, columns = stack.shape
        a, b = torch.randn(count * 4, rows) * 0.1, torch.randn(columns, 4 * count) * 0.1
        stack.data += 8 * torch.einsum("ore,eri->eio", b.view(-1, 4, count), a.view(count, 4, -1))
        stem = f"base_model.model.model.layers.0.mlp.experts{suffix}"
        pairs |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    save_file(pairs, tmp_path / WEIGHTS)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 32, "peft_version": "0.18.1"}))
    assert relative_error(load(checkpoint("qwen3_moe"), adapter=tmp_path)(IDS), base(IDS).logits) < CLOSE


def test_adapters_of_an_image_text_model(checkpoint, tmp_path):
    import transformers

    text = transformers.AutoConfig.from_pretrained(checkpoint("gemma3_text"))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 28}, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    expected = peft_adapter(oracle(tmp_path / "base"), tmp_path / "theirs", target_modules=ATTENTION)
    assert any("vision_tower" in name for name in load_file(tmp_path / "theirs" / WEIGHTS))
    model = load(tmp_path / "theirs")
    assert relative_error(model(IDS), expected) < CLOSE
    fakmodels.save_adapter(model, tmp_path / "ours")
    assert relative_error(in_peft(oracle(tmp_path / "base"), tmp_path / "ours"), expected) < CLOSE


@pytest.fixture
def adapter(checkpoint, tmp_path):
    fakmodels.save_adapter(adapted(checkpoint("qwen3"), targets=["q_proj"]), tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("option", "value"),
    {
        "use_dora": True,
        "lora_bias": True,
        "bias": "all",
        "fan_in_fan_out": True,
        "modules_to_save": ["lm_head"],
        "trainable_token_indices": [3],
        "layer_replication": [[0, 1]],
        "alora_invocation_tokens": [5],
        "init_lora_weights": "pissa",
        "peft_type": "IA3",
        "task_type": "SEQ_CLS",
        "an_option_of_next_year": {"on": True},
        "rank_pattern": {"(.*)*x": 4},
        "alpha_pattern": {"[": 4},
        "r": "four",
    }.items(),
)
def test_options_are_refused_by_name(adapter, option, value):
    edit_json(adapter / "adapter_config.json", **{option: value})
    with pytest.raises(ValueError, match=rf"\b{option} "):
        load(adapter)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.1.self_attn.q_proj.lora_B.weight": None}, r"lacks model.layers.1.self_attn.q_proj.lora_B"),
        ({"model.layers.1.self_attn.q_proj.lora_A.weight": torch.ones(5, 72)}, r"A \[5, 72\].*imply \[4, 72\]"),
        ({"model.layers.1.self_attn.q_proj.lora_A.weight": torch.ones(4, 72) / 0}, "not finite"),
        ({f"model.layers.7.mlp.up_proj.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}, "no model.layers.7"),
        ({f"lm_head.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}, r"lm_head has A \[4, 4\]"),
        ({"model.embed_tokens.lora_embedding_A": torch.ones(4, 419)}, "changes the embedding"),
        ({"lm_head.base_layer.weight": torch.ones(419, 72)}, "lm_head.base_layer.weight is neither"),
        ({"model.norm.weight": torch.ones(72)}, "model.norm.weight is not a LoRA matrix"),
    ],
)
def test_every_tensor_is_accounted_for(adapter, changes, message):
    tensors = load_file(adapter / WEIGHTS) | {f"base_model.model.{name}": each for name, each in changes.items()}
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, adapter / WEIGHTS)
    with pytest.raises(ValueError, match=message):
        load(adapter)


def test_an_adapter_says_when_its_base_is_gone_or_differs(tmp_path, caplog):
    base = checkpoints.write(tmp_path / "base", "llama", **checkpoints.BLOCKS_OF_32)
    model = adapted(base, quantize="int4")
    fakmodels.save_adapter(model, tmp_path / "adapter")
    assert torch.equal(load(tmp_path / "adapter")(IDS), model(IDS))
    assert torch.equal(load(tmp_path / "adapter", quantize="none")(IDS), adapted(base)(IDS))
    assert not caplog.text
    fakmodels.save(load(base, quantize="int8"), tmp_path / "int8")
    load(tmp_path / "int8", adapter=tmp_path / "adapter")
    assert "trained on int4 weights" in caplog.text
    base.rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match=r"trained on .*base, which is not there"):
        load(tmp_path / "adapter")
    fakmodels.save_adapter(fakmodels.add_lora(fakmodels.build("tiny-llama")), tmp_path / "of-built")
    with pytest.raises(ValueError, match="does not name its base"):
        load(tmp_path / "of-built")


@pytest.mark.parametrize("family", ["qwen2", "llama"])
def test_weights_that_train_beside_an_adapter_are_saved_with_it(checkpoint, tmp_path, family):
    model = adapted(checkpoint(family), targets=["down_proj"])
    layer = model.model.layers[0]
    for weight in (model.model.embed_tokens.weight, model.model.norm.weight, layer.self_attn.q_proj.weight):
        weight.requires_grad_(True).data.mul_(1.3)
    fakmodels.save_adapter(model, tmp_path)
    assert load(tmp_path)(IDS).equal(model(IDS))
    in_peft = peft.PeftModel.from_pretrained(oracle(checkpoint(family)), tmp_path)
    assert relative_error(in_peft(input_ids=IDS).logits, model(IDS)) < CLOSE
    layer.mlp.down_proj.weight.requires_grad_(True)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.down_proj has trainable weights beside adapted"):
        fakmodels.save_adapter(model, tmp_path)


class Doubled(GatedFFN):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "another class": lambda layer: setattr(layer.mlp, "__class__", Doubled),
    "another forward": lambda layer: setattr(layer.mlp, "forward", torch.tanh),
    "another spec": lambda layer: setattr(layer.mlp, "spec", replace(layer.mlp.spec, activation="gelu_erf")),
    "another epsilon": lambda layer: setattr(layer.input_layernorm, "eps", 0.1),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("save", [fakmodels.save, fakmodels.save_adapter])
def test_a_model_with_a_replaced_module_is_not_saved_as_stock(checkpoint, tmp_path, save, change):
    model = adapted(checkpoint("llama"))
    CHANGES[change](model.model.layers[1])
    with pytest.raises(ValueError, match=r"model\.layers\.1\.\w+ is not the module that the model's spec describes"):
        save(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_run_that_could_not_be_saved_does_not_start(checkpoint, tmp_path):
    model = load(checkpoint("qwen3"))
    CHANGES["another class"](model.model.layers[0])
    with pytest.raises(ValueError, match="is not the module"):
        train_once(model, tmp_path)
    assert not list(tmp_path.glob("*.json*"))
