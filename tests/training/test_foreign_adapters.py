"""Adapters as other tools write them: with whole tensors, on tied heads, beside configs and with keys of their own."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import fakmodels
from fakmodels.checkpoint.loading import find_architecture
from fakmodels.cli import main
from tests import checkpoints
from tests.checkpoints import oracle, relative_error
from tests.training.helpers import IDS, adapted, edit_json, examples, fit, load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on tied and resized embeddings
CLOSE = 5e-5
WEIGHTS = "adapter_model.safetensors"
BOTH = ["embed_tokens", "lm_head"]


def base_model(folder, vocabulary):
    base = oracle(folder)
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    return base


def write_with_peft(base, folder, *, vocabulary=None, save_embedding_layers="auto", **options):
    """Every trainable tensor is moved, as training would. It returns the logits."""
    torch.manual_seed(0)
    options = {"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM", "target_modules": ["q_proj"]} | options
    model = peft.get_peft_model(base_model(base, vocabulary), peft.LoraConfig(**options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return model(input_ids=IDS).logits


# llama's head is its own; qwen3's and gemma2's are tied, and Gemma scales its embedding.
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"save_embedding_layers": True}),
        ("llama", {"modules_to_save": [*BOTH, "score"]}),
        ("llama", {"modules_to_save": ["norm", "layers.1.mlp"]}),
        ("llama", {"vocabulary": 425}),
        ("llama", {"vocabulary": 425, "modules_to_save": BOTH}),
        ("llama", {"target_modules": [*BOTH, "q_proj"]}),
        ("qwen3", {"save_embedding_layers": True}),
        ("qwen3", {"modules_to_save": BOTH}),
        ("qwen3", {"modules_to_save": ["lm_head"]}),
        ("qwen3", {"modules_to_save": ["embed_tokens"]}),
        ("qwen3", {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("qwen3", {"vocabulary": 425}),
        ("qwen3", {"vocabulary": 425, "modules_to_save": ["embed_tokens"]}),
        ("qwen3", {"target_modules": ["lm_head"]}),
        ("qwen3", {"target_modules": ["lm_head"], "vocabulary": 425}),
        ("qwen3", {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]}),
        ("qwen3", {"target_modules": BOTH, "ensure_weight_tying": True}),
        ("gemma2", {"target_modules": ["embed_tokens", "q_proj"]}),
    ],
    ids=str,
)
def test_embeddings_and_heads_load_save_and_merge_as_in_peft(checkpoint, tmp_path, family, options):
    base = checkpoint(family)
    expected = write_with_peft(base, tmp_path / "theirs", **options)
    model = load(tmp_path / "theirs")
    assert relative_error(model(IDS), expected) < CLOSE
    assert find_architecture(base, adapter=tmp_path / "theirs").spec.vocab_size == expected.shape[-1]

    fakmodels.save_adapter(model, tmp_path / "ours")
    assert torch.equal(load(tmp_path / "ours")(IDS), model(IDS))
    in_peft = peft.PeftModel.from_pretrained(base_model(base, options.get("vocabulary")), tmp_path / "ours")
    assert relative_error(in_peft(input_ids=IDS).logits, expected) < CLOSE

    assert (
        main(["export", "--model", str(tmp_path / "ours"), "--output", str(tmp_path / "out"), "--device", "cpu"]) == 0
    )
    assert relative_error(oracle(tmp_path / "out")(IDS).logits, expected) < CLOSE


def test_unchanged_copies_leave_the_head_tied(checkpoint, tmp_path):
    write_with_peft(checkpoint("qwen3"), tmp_path, save_embedding_layers=True)
    model = load(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.origin.adapter_tensors == ()


@pytest.mark.parametrize("stored_packed", [False, True])
def test_a_trained_head_stays_dense_on_a_quantised_base(tmp_path, stored_packed):
    base = checkpoints.write(tmp_path / "base", "qwen3", **checkpoints.BLOCKS_OF_32)
    expected = write_with_peft(base, tmp_path / "adapter", modules_to_save=["lm_head"])
    if stored_packed:
        fakmodels.save(load(base, quantize="int8"), base)
    model = load(tmp_path / "adapter", quantize="int8")
    assert model.model.embed_tokens.matrix().format == "int8"
    assert torch.equal(
        model.lm_head.weight, load_file(tmp_path / "adapter" / WEIGHTS)["base_model.model.lm_head.weight"]
    )
    assert relative_error(model(IDS), expected) < 0.1


def test_further_training_keeps_the_whole_tensors(checkpoint, tmp_path):
    write_with_peft(checkpoint("qwen3"), tmp_path / "theirs", target_modules=["lm_head"], vocabulary=425)
    model = load(tmp_path / "theirs")
    before = model(IDS)
    fit(model, examples(4, 5), tmp_path / "run", steps=2, lr=1e-2)
    assert not torch.equal(model(IDS), before)
    assert torch.equal(load(tmp_path / "run")(IDS), model(IDS))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"lm_head.weight": torch.ones(425, 72)}, "vocabulary to 425 tokens, but lacks model.embed_tokens.weight"),
        ({"lm_head.weight": torch.ones(419, 71)}, r"lm_head.weight has shape \[419, 71\]"),
        ({"lm_head.weight": torch.ones(419, 72) / 0}, "not finite"),
        ({"model.layers.0.mlp.up_proj.weight": torch.ones(101, 72)}, "modules_to_save does not name it"),
    ],
)
def test_a_whole_tensor_that_does_not_fit_is_refused(checkpoint, tmp_path, tensors, message):
    fakmodels.save_adapter(adapted(checkpoint("llama")), tmp_path)
    added = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    pairs = {name: tensor.clone() for name, tensor in load_file(tmp_path / WEIGHTS).items()}
    save_file(pairs | added, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.fixture
def model(checkpoint, tmp_path):
    """Its adapter is saved in tmp_path/adapter."""
    model = adapted(checkpoint("llama"))
    fakmodels.save_adapter(model, tmp_path / "adapter")
    return model


def test_keys_that_change_no_arithmetic_are_accepted(model, tmp_path):
    edit_json(
        tmp_path / "adapter/adapter_config.json",
        unsloth_training_method="qlora",
        lorap_emb_lr=1e-6,
        loftq_config={"loftq_bits": 4},
        merge_weights=True,
        task_type="SEQ_2_SEQ_LM",
        init_lora_weights="nora",
        revision="main",
    )
    assert torch.equal(load(tmp_path / "adapter")(IDS), model(IDS))


def test_an_adapter_beside_a_copy_of_its_bases_config(model, checkpoint, tmp_path):
    config = json.loads((checkpoint("llama") / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes"}  # as it was loaded for training
    (tmp_path / "adapter/config.json").write_text(json.dumps(config))
    assert torch.equal(load(tmp_path / "adapter")(IDS), model(IDS))
    assert torch.equal(load(checkpoint("llama"), adapter=tmp_path / "adapter")(IDS), model(IDS))
    assert fakmodels.load_tokenizer(tmp_path / "adapter").folder == checkpoint("llama")


def test_an_adapter_in_a_models_folder_is_applied_or_reported(model, checkpoint, tmp_path, caplog):
    both = shutil.copytree(tmp_path / "adapter", tmp_path / "both")
    shutil.copytree(checkpoint("llama"), both, dirs_exist_ok=True)
    edit_json(both / "adapter_config.json", base_model_name_or_path="/elsewhere")
    assert torch.equal(load(both)(IDS), model(IDS))
    assert "also holds an adapter, which is applied" in caplog.text

    load(both, adapter=tmp_path / "adapter")
    assert "is not applied: another is used" in caplog.text

    (both / WEIGHTS).rename(both / "adapter_model.bin")
    assert torch.equal(load(both)(IDS), load(checkpoint("llama"))(IDS))
    assert "adapter_model.bin) is not applied" in caplog.text
