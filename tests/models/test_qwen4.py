"""What is particular to Qwen4. It also has rows in `new_families`, which all families' tests run over."""

import json
import shutil

import pytest
import torch

import fakmodels
from fakmodels import ops
from fakmodels.calibration import calibrate
from fakmodels.checkpoint.architecture import read_architecture
from fakmodels.cli import main
from fakmodels.data import Example
from fakmodels.layers.matrices import mapped_tables, without_frozen_host_modules
from fakmodels.ops import host_call
from fakmodels.training.memory import estimate
from fakmodels.training.trainable import mark_trainable
from fakmodels.verification import verify
from tests import checkpoints
from tests.checkpoints import relative_error
from tests.generation.helpers import ENDLESS, assert_greedy, finish_all, prompt
from tests.models.new_families import settings_of

NAME = "qwen4_moe_text"
CONFIG = settings_of(NAME) | {"model_type": NAME}
EMBEDDING = "model.layers.1.ple.ple_embedding"
IDS = torch.randint(3, 419, (2, 40), generator=torch.Generator().manual_seed(4))
IDS[:, [7, 20, 21, 23]] = 1  # the end of a text
EXAMPLES = [Example(row.tolist(), row.tolist()) for row in IDS]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """In bfloat16, and written without transformers."""
    folder = tmp_path_factory.mktemp("qwen4")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = fakmodels.build(folder / "config.json", device="cpu", dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data *= 5 if parameter.dim() == 2 else 1
    fakmodels.save(model, folder)
    return folder


@torch.no_grad()
def test_ngrams_start_anew_after_the_end_of_a_text(checkpoint, backend, device):
    model = fakmodels.load(checkpoint(NAME), device)
    cache = model.new_cache(2)
    wanted, ids = checkpoints.oracle(checkpoint(NAME))(IDS).logits, IDS.to(device)
    cached = torch.cat([model(part, cache=cache) for part in ids.split([8, 1, 11, 1, 1, 1, 17], dim=1)], dim=1)
    assert max(relative_error(model(ids), wanted), relative_error(cached, wanted)) <= 1e-4


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"dtype": "float32"}], ids=str)
def test_the_table_stays_mapped_on_the_host_and_frozen_under_lora(saved, options, device):
    model = fakmodels.load(saved, device, **options)
    fakmodels.train(model, EXAMPLES, None, fakmodels.Recipe(steps=2, eval_fraction=0), progress=False)
    shards = mapped_tables(model, torch.device("cuda")).values()
    assert len(shards) == 7
    for shard in shards:
        assert shard.is_cpu and shard.dtype == torch.bfloat16 and not shard.requires_grad
        assert not shard.untyped_storage().resizable()
    on_cpu, on_gpu = (estimate(model, EXAMPLES, fakmodels.Recipe(), torch.device(name)) for name in ("cpu", "cuda"))
    assert on_gpu.weights == on_cpu.weights
    assert not [name for name, _ in model.named_parameters() if "indexer" in name and "lora" in name]


def test_sharding_and_replicas_are_not_shown_a_frozen_table(saved):
    model = fakmodels.load(saved, "cpu")
    names = list(model.state_dict())
    with without_frozen_host_modules(model):
        assert list(model.state_dict()) == names
    with without_frozen_host_modules(model.requires_grad_(False)):
        assert list(model.state_dict()) == [name for name in names if EMBEDDING not in name]
    assert list(model.state_dict()) == names


def test_a_gpu_trains_no_table(saved, monkeypatch, caplog):
    model = fakmodels.load(saved, "cpu")
    monkeypatch.setattr(ops, "is_host", lambda device: False)
    mark_trainable(model, fakmodels.Recipe(method="full"))
    assert f"{EMBEDDING} stays on the host, where it is not trained" in caplog.text
    assert not any(shard.requires_grad for shard in model.get_submodule(EMBEDDING).parameters())
    with pytest.raises(ValueError, match="can train only an adapter"):
        mark_trainable(model, fakmodels.Recipe(method="full", shard=True))


def test_a_move_to_a_gpu_leaves_the_table_and_its_hashes_behind(saved, monkeypatch):
    model = fakmodels.load(saved, "cpu")
    monkeypatch.setattr(ops, "is_host", lambda device: device.type == "cpu")  # so that "meta" stands for a GPU
    model.to("meta")
    on_host = {name for name, tensor in model.state_dict().items() if tensor.device.type == "cpu"}
    assert on_host == {name for name in model.state_dict() if name.startswith(EMBEDDING)}


def test_a_full_fine_tune_leaves_the_indexer_and_on_a_gpu_the_table(saved, device):
    model = fakmodels.load(saved, device, "float32")
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    recipe = fakmodels.Recipe(method="full", steps=2, eval_fraction=0, weight_decay=0.1, activation_checkpointing="on")
    fakmodels.train(model, EXAMPLES, None, recipe, progress=False)
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    assert frozen == {name for name in before if "indexer" in name or (EMBEDDING in name and device.type != "cpu")}
    assert frozen == {name for name, parameter in model.named_parameters() if torch.equal(parameter, before[name])}


def test_an_adapter_on_the_indexer_alone_is_refused(saved):
    with pytest.raises(ValueError, match="no gradient to any of the adapter's targets"):
        fakmodels.train(fakmodels.load(saved, "cpu"), EXAMPLES, None, fakmodels.Recipe(targets=("index_qk_proj",)))


@pytest.mark.parametrize("host", [None, "cpu", "portable"])
def test_shared_prefixes_and_drafts_keep_the_answers(saved, host, device, monkeypatch):
    """With a back end for the `host`, the lookup is one call of a traced step, as it is on a device without graphs."""
    model = fakmodels.load(saved, device, "float32")
    if host:
        with ops.use_backend(host):
            backend = ops.backends.running(torch.device("cpu"), torch.float32)
        monkeypatch.setattr(ops.backends, "for_host", lambda: backend)
        monkeypatch.setattr(host_call, "is_host", lambda device: False)
        monkeypatch.setenv("FAKMODELS_BACKEND", "portable")
    engine = fakmodels.Engine(model, draft=fakmodels.load(saved, device, "float32"), precision="exact", max_batch=2)
    start = prompt(50)
    requests = [engine.add(start, max_new_tokens=6, **ENDLESS)]
    finish_all(engine)
    for ids in ([*requests[0].tokens, 7, 1, 8], [*start[:45], 9, 9], prompt(21)):
        requests.append(engine.add(ids, max_new_tokens=6, **ENDLESS))
    finish_all(engine)
    assert engine.replay_obstacle is None and engine.stats.accepted > 0 and engine.stats.cached_tokens >= 80
    for request in requests:
        assert_greedy(model, request)


def test_verify_sees_a_wrong_choice_of_keys(saved, monkeypatch):
    model, choose = fakmodels.load(saved, "cpu", "float32"), ops.choose_keys
    monkeypatch.setattr(ops, "choose_keys", lambda q, *others, **options: choose(-q, *others, **options))
    runs = verify(model, IDS[0].tolist(), transformers=False)
    assert [stage.name for stage in runs["whole text"] if not stage.agrees] == ["layer 0"]
    assert all(stage.agrees for stage in runs["cached"])


def test_verify_says_if_the_text_is_too_short_to_test_the_indexer(saved, tmp_path, capsys):
    folder = checkpoints.edit_config(shutil.copytree(saved, tmp_path / "model"), indexer_budget=64)
    assert main(["verify", "--model", str(folder), "--device", "cpu", "--tokens", "32", "--no-transformers"]) == 0
    assert "inside the budget of 67 keys: --tokens 99 would test the indexer" in capsys.readouterr().out


def test_the_last_mixer_is_calibrated_on_the_last_layers_output(saved):
    model, seen = fakmodels.load(saved, "cpu", "float32"), []
    name = "model.hyper_connection_mixer.input_mix_weight_down.weight"
    packed = calibrate(model, IDS.tolist(), {name: "int4"})[name]
    mixer = model.model.hyper_connection_mixer
    with mixer.hc_norm.register_forward_hook(lambda *call: seen.append(call[2])), torch.no_grad():
        model(IDS)
    weight = mixer.input_mix_weight_down.weight
    calibrated, rounded = (
        (seen[0] @ (each.unpack() - weight).T).norm() for each in (packed, ops.quantize(weight, "int4"))
    )
    assert calibrated < 0.9 * rounded


@torch.no_grad()
def test_a_table_in_fp8_with_one_scale_stays_mapped(saved, tmp_path, device):
    """As in the published FP8 folder, whose config speaks only of blocks."""
    table = f"{EMBEDDING}.ngram_embedding"

    def to_fp8(tensors):
        tensors |= {name: (each * 64).to(torch.float8_e4m3fn) for name, each in tensors.items() if table in name}
        tensors[f"{table}.weight_scale"] = torch.tensor([1 / 64], dtype=torch.bfloat16)

    folder = checkpoints.edit_tensors(shutil.copytree(saved, tmp_path / "model"), to_fp8)
    checkpoints.edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    model, wanted = fakmodels.load(folder, device, "float32"), fakmodels.load(saved, "cpu", "float32")
    for shard in wanted.get_submodule(table).parameters():
        shard.copy_((shard * 64).to(torch.float8_e4m3fn).float() / 64)
    assert relative_error(model(IDS.to(device)), wanted(IDS)) <= 1e-4
    for shard in mapped_tables(model, device).values():
        assert shard.format == "fp8" and shard.blocks.is_cpu and not shard.blocks.untyped_storage().resizable()


def test_a_damaged_hash_is_an_error(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "model")
    checkpoints.edit_tensors(folder, lambda tensors: tensors[f"{EMBEDDING}.ngram_heads_vocab_sizes"].zero_())
    with pytest.raises(IndexError, match="row -1 is outside"):
        fakmodels.load(folder, "cpu")(IDS)


def test_a_conversion_by_mlx_is_refused(saved, tmp_path):
    def turn(tensors):
        tensors |= {name: each.mT.contiguous() for name, each in tensors.items() if "conv1d" in name}

    with pytest.raises(ValueError, match="which norms MLX changes"):
        fakmodels.load(checkpoints.edit_tensors(shutil.copytree(saved, tmp_path / "model"), turn))


@pytest.mark.release
def test_it_compiles_without_a_graph_break(saved):
    torch.compiler.reset()
    model = fakmodels.load(saved, "cpu", "float32")
    loss = torch.compile(model, fullgraph=True, backend="aot_eager")(IDS, labels=IDS)
    wanted = model(IDS, labels=IDS)
    assert relative_error(loss, wanted) <= 1e-5
    assert checkpoints.gradient_error(*(checkpoints.gradients(model, each) for each in (loss, wanted))) <= 1e-4


def test_embeddings_alone_are_refused(saved):
    with pytest.raises(ValueError, match="pass input_ids"):
        fakmodels.load(saved, "cpu")(inputs_embeds=torch.zeros(1, 2, 64))


def test_ngrams_end_at_the_text_models_own_end_token():
    wrapped = read_architecture({"model_type": "qwen4_moe", "text_config": CONFIG, "eos_token_id": [9, 1]})
    assert wrapped.spec.layers[1].ngrams.end_id == 1 and wrapped.config["eos_token_id"] == [1, 9]


@pytest.mark.parametrize("model_type", ["qwen4_text", "qwen4_moe_text", "qwen4_exp_text"])
def test_absent_keys_have_transformers_defaults(model_type):
    import transformers

    given = {} if model_type == "qwen4_text" else {"ple_layer_ids": [2], "eos_token_id": 5}
    if model_type == "qwen4_exp_text":  # whose indexer has no defaults
        given |= {key: value for key, value in CONFIG.items() if "indexer" in key} | {"indexer_head_dim": 256}
    full = json.loads(transformers.AutoConfig.for_model(model_type, **given).to_json_string(use_diff=False))
    assert read_architecture({"model_type": model_type} | given).spec == read_architecture(full).spec


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output_gate_type": "tanh"}, "output_gate_type 'tanh'"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads = 2"),
        ({"indexer_budget": 18}, "budget of 18 keys is no multiple of its blocks of 4"),
        ({"indexer_head_dim": 8}, "the indexer's have 8"),
        ({"ple_layer_ids": [0]}, "ple_layer_ids must name layers from 1 to 2"),
        ({"ple_embed_dim": 130}, "4 heads cannot share 2 n-grams and 130 channels"),
        ({"eos_token_id": None}, "needs an eos_token_id"),
        ({"ngram_vocab_size_base": 2**62}, "ngram_vocab_size_base"),
    ],
)
def test_what_cannot_run_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        read_architecture(CONFIG | changes)
