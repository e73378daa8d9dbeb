"""What is particular to Gemma 4. It also has rows in `new_families`, which all families' tests run over."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import fakmodels
from fakmodels.checkpoint.architecture import read_architecture
from fakmodels.data import Example
from fakmodels.training.memory import estimate
from fakmodels.verification import verify
from tests import checkpoints
from tests.checkpoints import relative_error
from tests.models.new_families import FULL, SLIDING, settings_of, write

IDS = torch.randint(3, 419, (2, 30), generator=torch.Generator().manual_seed(4))
CONFIG = settings_of("gemma4_text") | {"model_type": "gemma4_text"}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma4")
    return folder, write(folder, "gemma4_text")


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "model")


@pytest.mark.parametrize("keep", [1, 3])
@torch.no_grad()
def test_a_prompt_runs_the_borrowing_layers_only_for_the_kept_tokens(written, keep, backend, device):
    folder, theirs = written
    model, ids = fakmodels.load(folder, device), IDS.to(device)
    cache = model.new_cache(2)
    for chunk in (ids[:, :12], ids[:, 12:14]):
        with cache.placing(chunk.shape, None, 1) as batch:
            assert model.model(chunk, cache=batch).shape[1] == 1
    assert relative_error(model(ids[:, 14:], cache=cache, logits_to_keep=keep), theirs(IDS).logits[:, -keep:]) <= 1e-4

    seen = []
    model.model.layers[-2].register_forward_hook(lambda *call: seen.append(call[2].shape[1]))
    model(ids, cache=model.new_cache(2), logits_to_keep=keep)
    assert seen == [30]


def test_borrowing_layers_have_no_cache(written):
    states = fakmodels.load(written[0], "cpu").new_cache().states
    assert [state is not None for state in states] == [True] * 3 + [False] * 3


@torch.no_grad()
def test_unused_and_other_media_tensors_are_skipped(written, folder):
    spare = ["layers.5.self_attn.k_proj", "layers.3.self_attn.k_norm", "audio_tower.layers.0.proj", "embed_audio.proj"]
    checkpoints.edit_tensors(
        folder, lambda tensors: tensors.update({f"model.{n}.weight": torch.ones(2) for n in spare})
    )
    assert relative_error(fakmodels.load(folder, "cpu")(IDS), written[1](IDS).logits) <= 1e-4


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"dtype": "float32"}], ids=str)
def test_the_per_layer_table_stays_mapped_and_frozen_under_lora(folder, options):
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update({k: v.bfloat16() for k, v in tensors.items()}))
    model = fakmodels.load(folder, "cpu", **options)
    if "dtype" in options:
        assert relative_error(model(IDS), checkpoints.oracle(folder)(IDS).logits) <= 1e-4
    examples = [Example(row.tolist(), row.tolist()) for row in IDS]
    fakmodels.train(model, examples, None, fakmodels.Recipe(steps=1, eval_fraction=0), progress=False)
    table = model.model.embed_tokens_per_layer
    assert table.weight.dtype == torch.bfloat16 and not table.weight.untyped_storage().resizable()
    assert not table.weight.requires_grad and table.adapter() is None
    on_cpu, on_gpu = (estimate(model, examples, fakmodels.Recipe(), torch.device(name)) for name in ("cpu", "cuda"))
    assert on_gpu.weights - on_cpu.weights == table.weight.nbytes


def test_a_full_fine_tune_trains_the_table_and_not_the_scalars(written, tmp_path):
    model = fakmodels.load(written[0], "cpu")
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    examples = [Example(row.tolist(), row.tolist()) for row in IDS]
    recipe = fakmodels.Recipe(method="full", steps=2, eval_fraction=0, activation_checkpointing="on")
    fakmodels.train(model, examples, None, recipe, progress=False)
    unchanged = {name for name, tensor in model.state_dict().items() if torch.equal(tensor, before[name])}
    assert unchanged == {f"model.layers.{index}.layer_scalar" for index in range(6)}
    fakmodels.save(model, tmp_path)
    assert relative_error(checkpoints.oracle(tmp_path)(IDS).logits, model(IDS)) <= 1e-4


@torch.no_grad()
def test_an_adapters_pairs_for_unused_projections_are_skipped(written, tmp_path):
    model = fakmodels.add_lora(fakmodels.load(written[0], "cpu"), rank=2)
    fakmodels.save_adapter(model, tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    spare = {name.replace(".1.", ".5."): tensors[name].clone() for name in tensors if ".1.self_attn.k_proj" in name}
    assert len(spare) == 2
    save_file(tensors | spare, path)
    assert torch.equal(fakmodels.load(written[0], "cpu", adapter=path.parent)(IDS), model(IDS))


def test_verify_rounds_transformers_weights_as_loading_did(written):
    runs = verify(fakmodels.load(written[0], "cpu", dtype="bfloat16"), IDS.flatten().tolist(), transformers=True)
    assert [(run, stage) for run, stages in runs.items() for stage in stages if not stage.agrees] == []


@pytest.mark.slow
def test_gradients_reach_the_lenders_under_compiled_checkpointing(written):
    model = fakmodels.load(written[0], "cpu")
    wanted = torch.autograd.grad(model(IDS, labels=IDS), list(model.parameters()))
    compiled = torch.compile(model.checkpoint_activations(), backend="aot_eager", fullgraph=True)
    found = torch.autograd.grad(compiled(IDS, labels=IDS), list(model.parameters()))
    assert max(map(relative_error, found, wanted)) <= 1e-4


def test_embeddings_alone_are_refused(written):
    with pytest.raises(ValueError, match="pass input_ids"):
        fakmodels.load(written[0], "cpu")(inputs_embeds=torch.zeros(1, 2, 64))


@pytest.mark.parametrize("model_type", ["gemma4_text", "gemma4_unified_text"])
def test_absent_keys_have_transformers_defaults(model_type):
    import transformers

    full = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string(use_diff=False))
    assert read_architecture({"model_type": model_type}).spec == read_architecture(full).spec


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 6}, "num_kv_shared_layers must be from 0 to 5"),
        ({"layer_types": [SLIDING] * 3 + [FULL] * 3}, "layer 3 shares keys and values, but no earlier layer"),
        ({"per_layer_config": {"01": {"sliding_window": 4}}}, "'sliding_window'"),
        ({"rope_parameters": {FULL: {"rope_theta": 10}}}, "no settings for sliding_attention"),
        ({"enable_moe_block": True}, "moe_intermediate_size is missing"),
    ],
)
def test_what_cannot_run_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        read_architecture(CONFIG | changes)
