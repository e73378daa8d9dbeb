"""What is particular to DeepSeek and GLM. test_agreement.py and test_families.py cover them with every other family."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import fakmodels
from fakmodels import ops
from fakmodels.checkpoint.loading import find_architecture
from fakmodels.checkpoint.packing import formats_held
from tests import checkpoints
from tests.checkpoints import edit_config, edit_tensors, relative_error
from tests.generation.helpers import ENDLESS, assert_greedy, finish_all, prompt
from tests.training.helpers import adapted, fit

IDS = torch.randint(3, 419, (1, 30), generator=torch.Generator().manual_seed(3))
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
TYPES = ("deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa")


@torch.no_grad()
def through_cache(model, ids):
    cache = model.new_cache()
    return torch.cat([model(chunk, cache=cache) for chunk in ids.to(model.device).split([17, 1, 11, 1], dim=1)], dim=1)


def with_next_token_layer(tensors):
    last = {name: each for name, each in tensors.items() if ".layers.1." in name}
    tensors |= {name.replace(".layers.1.", ".layers.2."): each.clone() for name, each in last.items()}
    tensors |= {f"model.layers.2.{name}.weight": torch.ones(4) for name in ("eh_proj", "enorm", "shared_head.head")}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """V3.2 in FP8 with its next-token layer, and transformers' logits for the same values. Most blocks are partial."""
    dense = checkpoints.write(tmp_path_factory.mktemp("dense"), "deepseek_v32", hidden_size=160, kv_lora_rank=160)
    packed = shutil.copytree(dense, tmp_path_factory.mktemp("packed"), dirs_exist_ok=True)
    generator = torch.Generator().manual_seed(0)
    values, stored = {}, {}
    for name, tensor in load_file(dense / "model.safetensors").items():
        if ".layers." in name and tensor.dim() == 2 and not name.endswith((".gate.weight", "weights_proj.weight")):
            rows, columns = tensor.shape
            scales = (1 + torch.rand(-(-rows // 128), -(-columns // 128), generator=generator)) / 300
            spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
            codes = (tensor / spread).to(torch.float8_e4m3fn)
            values[name] = codes.float() * spread
            stored |= {name: codes, f"{name}_scale_inv": scales}
    edit_tensors(dense, lambda tensors: tensors.update(values))
    edit_tensors(packed, lambda tensors: (tensors.update(stored), with_next_token_layer(tensors)))
    settings = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "scale_fmt": "ue8m0"}
    edit_config(packed, quantization_config=settings | {"weight_block_size": [128, 128]}, num_nextn_predict_layers=1)
    return packed, checkpoints.oracle(dense)(IDS).logits


@ops.precision("exact")
def test_a_checkpoint_as_it_is_published(published, backend, device):
    folder, wanted = published
    assert "model.layers.1.mlp.experts.11.up_proj.weight_scale_inv" in load_file(folder / "model.safetensors")
    model = fakmodels.load(folder, device)
    assert set(formats_held(model)) == {"fp8"} and model.model.layers[0].self_attn.kv_b_proj.matrix().format == "fp8"
    assert relative_error(model(IDS.to(device)), wanted) <= 1e-4
    assert relative_error(through_cache(model, IDS), wanted) <= 1e-4


def test_its_decoding_is_replayed_past_the_budget_with_an_adapter(published, backend, device):
    model = adapted(published[0]).eval().to(device)
    engine = fakmodels.Engine(model, precision="exact")
    requests = [engine.add(prompt(length), max_new_tokens=8, **ENDLESS) for length in (4, 21)]
    finish_all(engine)
    assert engine.replay_obstacle is None
    with ops.precision("exact"):
        for request in requests:
            assert_greedy(model.cpu(), request)


def test_a_further_layer_is_left_out_only_if_the_config_says_what_it_is(checkpoint, tmp_path):
    folder = edit_tensors(shutil.copytree(checkpoint("glm4_moe_lite"), tmp_path / "model"), with_next_token_layer)
    assert len(fakmodels.load(edit_config(folder, num_nextn_predict_layers=1), "cpu").model.layers) == 2
    with pytest.raises(ValueError, match=r"holds model\.layers\.2\."):
        fakmodels.load(edit_config(folder, num_nextn_predict_layers=0), "cpu")


@torch.no_grad()
def test_a_null_rope_interleave_is_false_as_in_transformers(checkpoint, tmp_path):
    path = shutil.copytree(checkpoint("deepseek_v3"), tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rope_interleave": None}))
    assert relative_error(fakmodels.load(path.parent, "cpu")(IDS), checkpoints.oracle(path.parent)(IDS).logits) <= 1e-4


@torch.no_grad()
def test_the_cache_holds_latents_and_the_index_of_the_layers_that_choose(checkpoint):
    model = fakmodels.load(checkpoint("glm_moe_dsa"), "cpu")
    cache = model.new_cache()
    cache.reserve(64)
    model(IDS, cache=cache)
    assert cache.nbytes == 64 * (4 * (32 + 12) + 2 * 16) * 4


@torch.no_grad()
def test_a_hook_on_the_folded_matrix_runs_without_a_cache_and_is_refused_with_one(checkpoint):
    model = fakmodels.load(checkpoint("deepseek_v32"), "cpu")
    wanted, seen = model(IDS), []
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert relative_error(through_cache(model, IDS), wanted) <= 1e-5
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *call: seen.append(call))
    assert relative_error(model(IDS), wanted) <= 1e-5 and len(seen) == 1
    with pytest.raises(ValueError, match="kv_b_proj is folded"):
        through_cache(model, IDS)


def test_the_routers_bias_stays_in_float32(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("glm4_moe_lite"), tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors[BIAS].add_(30))  # where bfloat16's steps are an eighth
    bias = load_file(folder / "model.safetensors")[BIAS]
    model = fakmodels.load(folder, "cpu", "bfloat16")
    fakmodels.save(fakmodels.load(folder, "cpu"), tmp_path / "saved", dtype=torch.bfloat16)
    fit(model, [{"prompt": "Hi", "completion": "Ahoy"}], tmp_path / "run", method="full", steps=1)
    others = [fakmodels.load(tmp_path / name, "cpu") for name in ("saved", "run")]
    for each in (model, *others, fakmodels.load(folder, "cpu").half()):
        assert each.dtype != torch.float32 and torch.equal(each.get_buffer(BIAS), bias)


def test_autocast_leaves_the_routers_choices_as_they_are(checkpoint, device):
    mixture = fakmodels.load(checkpoint("deepseek_v3"), device).model.layers[1].mlp
    tokens = torch.randn(500, 64, generator=torch.Generator().manual_seed(0)).to(device)
    _, wanted = mixture.route(tokens)
    with torch.autocast(device.type, torch.bfloat16):
        _, actual = mixture.route(tokens)
    assert torch.equal(actual.chosen, wanted.chosen) and torch.equal(actual.logits, wanted.logits)


def test_the_balancing_loss_takes_each_sigmoids_share(checkpoint):
    """As in the paper on DeepSeek-V3. transformers has no such loss for these models."""
    model, routing = fakmodels.load(checkpoint("deepseek_v3"), "cpu"), []
    model.model(IDS, routing=routing)
    ((logits, chosen, _),) = routing
    shares = logits.sigmoid() / logits.sigmoid().sum(dim=1, keepdim=True)
    wanted = 12 * (chosen.flatten().bincount(minlength=12) / 30 * shares.mean(dim=0)).sum()
    added = model(IDS, labels=IDS, router_loss_weight=1.0) - model(IDS, labels=IDS)
    assert relative_error(added, wanted) <= 1e-5


def spec_of(folder, **config):
    (folder / "given.json").write_text(json.dumps(config))
    return find_architecture(folder / "given.json").spec


@pytest.mark.parametrize("model_type", TYPES)
def test_absent_keys_have_transformers_defaults(model_type, tmp_path):
    transformers.AutoConfig.for_model(model_type).to_json_file(tmp_path / "full.json", use_diff=False)
    assert spec_of(tmp_path, model_type=model_type) == find_architecture(tmp_path / "full.json").spec


@pytest.mark.parametrize(
    "sharing",
    [{"index_topk_pattern": "FSSFFS"}, {"index_topk_freq": 3}, {"index_topk_freq": 2, "index_skip_topk_offset": 3}],
    ids=str,
)
def test_each_layer_takes_the_keys_of_the_latest_that_chooses(sharing, tmp_path):
    kinds = transformers.GlmMoeDsaConfig(num_hidden_layers=6, **sharing).indexer_types
    layers = spec_of(tmp_path, model_type="glm_moe_dsa", num_hidden_layers=6, **sharing).layers
    assert [layer.attention.indexer is not None for layer in layers] == [kind == "full" for kind in kinds]
    for index in (index for index, kind in enumerate(kinds) if kind == "shared"):
        latest = max(earlier for earlier in range(index) if kinds[earlier] == "full")
        assert layers[index].attention.chooser == layers[latest].attention.chooser == latest


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func = softmax"),
        ({"topk_method": "greedy"}, "topk_method = greedy"),
        ({"num_key_value_heads": 8}, "num_key_value_heads = 8"),
        ({"indexer_rope_interleave": False}, "indexer_rope_interleave = False"),
        ({"q_lora_rank": None}, "needs a q_lora_rank"),
        ({"n_group": 7}, "7 equal groups"),
        ({"index_topk_pattern": "S" * 78}, "first layer cannot share"),
        ({"index_topk_pattern": "FS"}, "each of 78 layers"),
        ({"mlp_layer_types": ["dense"]}, "each of 78 layers"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        spec_of(tmp_path, model_type="glm_moe_dsa", **changes)
