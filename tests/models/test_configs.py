"""The named models, and config files of users' own."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fakmodels
from fakmodels.checkpoint.loading import find_architecture
from fakmodels.checkpoint.packing import weight_bytes
from fakmodels.checkpoint.sources.catalog import CONFIGS, model_names
from fakmodels.cli import main
from fakmodels.ops import reference
from tests import checkpoints
from tests.checkpoints import relative_error

PUBLISHED = Path(__file__).parents[1] / "data" / "published-configs"
# What transformers builds from each published config: the text model, with a tied head counted once.
PARAMETERS = {
    "qwen3-0.6b": 596_049_920,
    "qwen3-1.7b": 1_720_574_976,
    "qwen3-4b": 4_022_468_096,
    "qwen3-8b": 8_190_735_360,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen2.5-0.5b": 494_032_768,
    "llama-3.2-1b": 1_235_814_400,
    "llama-3.1-8b": 8_030_261_248,
    "gemma-2b": 2_506_172_416,
    "gemma-2-2b": 2_614_341_888,
    "gemma-3-270m": 268_098_176,
    "gemma-3-1b": 999_885_952,
    "gemma-3-4b": 3_880_263_168,
    "gemma-3-27b": 27_009_346_304,
    "gpt-oss-20b": 20_914_757_184,
    "gpt-oss-120b": 116_829_156_672,
    "smollm2-135m": 134_515_008,
    "smollm2-360m": 361_821_120,
    "smollm2-1.7b": 1_711_376_384,
    "qwen3.5-0.8b": 752_393_024,
    "qwen3.5-9b": 8_953_803_264,
    "qwen3.5-27b": 26_895_998_464,
    "qwen3.5-35b-a3b": 34_660_610_688,
    "qwen3.6-35b-a3b": 34_660_610_688,
    "qwen3.8-27b": 26_895_998_464,
    "qwen3.8-flash-next": 176_943_899_520,
    "gemma-4-e2b": 4_628_569_344,
    "gemma-4-e4b": 7_463_013_376,
    "gemma-4-12b": 11_907_350_272,
    "gemma-4-26b-a4b": 25_233_141_760,
    "gemma-4-31b": 30_697_345_280,
    "deepseek-v3": 671_026_404_352,
    "deepseek-r1": 671_026_404_352,
    "deepseek-v3.1": 671_026_404_352,
    "deepseek-v3.2": 671_877_929_216,
    "glm-4.7-flash": 29_943_390_976,
    "glm-5": 743_911_199_232,
    "glm-5.1": 743_911_199_232,
    "glm-5.2": 743_377_000_704,
    "mistral-7b-v0.1": 7_241_732_096,
    "smollm3-3b": 3_075_098_624,
    "olmo-2-7b": 7_298_617_344,
    "olmo-3-7b": 7_298_011_136,
    "phi-3-mini-128k": 3_821_079_552,
    "phi-4": 14_659_507_200,
    "granite-4.1-30b": 28_865_728_512,
}
TINY = {"llama": "Llama", "qwen3": "Qwen3", "qwen3-moe": "Qwen3Moe", "gemma": "Gemma", "gpt-oss": "GptOss"}
TINY_LLAMA = (CONFIGS / "tiny-llama.toml").read_text()


def test_every_name_is_tested():
    assert set(model_names()) == {*PARAMETERS, *(f"tiny-{name}" for name in TINY)}


@pytest.mark.parametrize(("name", "count"), PARAMETERS.items())
def test_published_parameter_counts(name, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in fakmodels.build(name).parameters()) == count


@pytest.mark.parametrize("path", sorted(PUBLISHED.glob("*.json")), ids=lambda path: path.stem)
def test_named_configs_equal_the_published_ones(path, tmp_path):
    """Also as transformers writes them out, which spells the keys anew and fills in its defaults."""
    import transformers

    transformers.AutoConfig.from_pretrained(path).to_json_file(tmp_path / "config.json", use_diff=False)
    assert find_architecture(path.stem).spec == find_architecture(path).spec == find_architecture(tmp_path).spec


def test_smollm2s_config_equals_the_published_one(smollm2):
    assert find_architecture("smollm2-135m").spec == find_architecture(smollm2).spec


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_absent_keys_have_transformers_defaults(family, tmp_path):
    import transformers

    (tmp_path / "bare.json").write_text(json.dumps({"model_type": family}))
    transformers.AutoConfig.for_model(family).to_json_file(tmp_path / "full.json", use_diff=False)
    assert find_architecture(tmp_path / "bare.json").spec == find_architecture(tmp_path / "full.json").spec


@pytest.mark.parametrize(("name", "cls"), TINY.items())
@torch.no_grad()
def test_tiny_models_build_and_save_for_transformers(name, cls, tmp_path):
    model, ids = fakmodels.build(f"tiny-{name}"), torch.arange(20)[None]
    assert type(model) is getattr(fakmodels, cls)
    fakmodels.save(model, tmp_path)
    assert relative_error(model(ids), checkpoints.oracle(tmp_path)(ids).logits) <= 1e-5


def build_from(text, folder):
    (folder / "model.toml").write_bytes(text.encode())
    return fakmodels.build(folder / "model.toml")


@pytest.mark.parametrize("residual", ["pre", "post", "sandwich", "parallel"])
@torch.no_grad()
def test_residual_layouts_equal_a_block_rebuilt_from_primitives(residual, tmp_path, backend, device):
    changes = f'residual = "{residual}"\nactivation = "gelu_erf"\nqkv_bias = true\nout_bias = true\nffn_bias = true'
    model, x = build_from(f"{TINY_LLAMA}\n[changes]\n{changes}", tmp_path), torch.randn(2, 9, 64)
    for name, parameter in model.named_parameters():
        parameter.normal_(float("norm" in name), 0.2)
    weights = {name: tensor.double() for name, tensor in model.model.layers[0].state_dict().items()}
    table = reference.rope_table(fakmodels.ops.Rope(24), torch.arange(9)[None], torch.float64)

    def linear(name, x):
        return x @ weights[f"{name}_proj.weight"].T + weights[f"{name}_proj.bias"]

    def norm(name, x):
        return torch.nn.functional.rms_norm(x, [64], weights[f"{name}_layernorm.weight"], 1e-6)

    def attention(x):
        q, k, v = (linear(f"self_attn.{name}", x).view(2, 9, -1, 24).transpose(1, 2) for name in "qkv")
        out = reference.attention(reference.rope(q, *table), reference.rope(k, *table), v)
        return linear("self_attn.o", out.transpose(1, 2).flatten(2))

    def ffn(x):
        return linear("mlp.down", torch.nn.functional.gelu(linear("mlp.gate", x)) * linear("mlp.up", x))

    h = x.double()
    if residual == "pre":
        h = h + attention(norm("input", h))
        h = h + ffn(norm("post_attention", h))
    elif residual == "post":
        h = h + norm("post_attention", attention(h))
        h = h + norm("post_feedforward", ffn(h))
    elif residual == "sandwich":
        h = h + norm("post_attention", attention(norm("input", h)))
        h = h + norm("post_feedforward", ffn(norm("pre_feedforward", h)))
    else:
        h = h + attention(norm("input", h)) + ffn(norm("input", h))
    assert relative_error(model.to(device).model.layers[0](x.to(device)), h) <= 1e-5

    fakmodels.save(model, tmp_path / "saved")
    ids = torch.arange(9, device=device)[None]
    assert json.loads((tmp_path / "saved" / "config.json").read_text())["model_type"] == "fakmodels"
    assert torch.equal(fakmodels.load(tmp_path / "saved", device)(ids), model(ids))


def test_a_model_built_from_a_spec_saves_and_loads(tmp_path):
    model = fakmodels.build(replace(find_architecture("tiny-gpt-oss").spec, logit_softcap=3.0, tied=True))
    fakmodels.save(model, tmp_path)
    again, ids = fakmodels.load(tmp_path, "cpu"), torch.arange(9)[None]
    assert again.spec == model.spec and torch.equal(again(ids), model(ids))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TINY_LLAMA.replace("hidden_size", "hiden_size"), "'hiden_size': did you mean 'hidden_size'"),
        (TINY_LLAMA.replace("head_dim", "Head_Dim"), "'Head_Dim': did you mean 'head_dim'"),
        (TINY_LLAMA.replace("model_type", "model_typ"), "model_type"),
        (TINY_LLAMA.replace("[architecture]", "[arcitecture]"), "did you mean 'architecture'"),
        (TINY_LLAMA.replace("= 64", '= "64"'), "hidden_size must be of type int"),
        (TINY_LLAMA.replace("= 64", "= 64.5"), "hidden_size must be of type int"),
        (TINY_LLAMA.replace("= 64", "= 64,"), "line 6"),
        (TINY_LLAMA + "sliding_window = 8", "'sliding_window'"),
        (TINY_LLAMA + "rms_norm_eps = -1e-6", "eps"),
        (TINY_LLAMA + "rope_scaling = { rope_type = 'linear', factor = 2, facter = 2 }", "rope_scaling.facter"),
        (TINY_LLAMA + "quantization_config = { quant_method = 'mxfp4' }", "quantization_config"),
        (TINY_LLAMA + "[changes]\nresidaul = 'post'", "did you mean 'residual'"),
        (TINY_LLAMA + "[changes]\nresidual = 'pots'", "unknown residual 'pots'"),
        (TINY_LLAMA + "[changes]\nactivation = 'gelu'", "unknown activation 'gelu'"),
        (TINY_LLAMA + "[changes]\nffn_bias = 'yes'", "changes.ffn_bias must be of type bool"),
        ((CONFIGS / "gemma-3-1b.toml").read_text().replace("gemma3_text", "gemma3"), "text_config"),
        ("", "architecture is missing"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_typo_is_an_error_that_names_the_key(text, message, tmp_path):
    with pytest.raises(ValueError, match=rf"model\.toml.*{message}"):
        build_from(text, tmp_path)


def test_a_config_saved_on_windows(tmp_path):
    assert build_from("\ufeff" + TINY_LLAMA.replace("\n", "\r\n"), tmp_path).spec == fakmodels.build("tiny-llama").spec


def test_a_config_file_may_point_at_a_folder(copy_of, tmp_path):
    folder = copy_of("llama")
    config = {key: checkpoints.AWKWARD[key] for key in checkpoints.AWKWARD if "token" not in key}
    text = 'repository = "llama"\n[architecture]\nmodel_type = "llama"\n' + "".join(
        f"{k} = {v}\n" for k, v in config.items()
    )
    (tmp_path / "same.toml").write_text(text)
    (tmp_path / "changed.toml").write_text(text + "[changes]\nactivation = 'gelu_erf'")
    assert fakmodels.load(tmp_path / "same.toml", "cpu").spec == fakmodels.load(folder, "cpu").spec
    assert fakmodels.load(tmp_path / "changed.toml", "cpu").spec.layers[0].ffn.activation == "gelu_erf"


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(FileNotFoundError, match=r"Did you mean qwen3-0\.6b"):
        fakmodels.load("qwen3-06b")


def test_the_memory_of_gpt_oss_is_the_size_in_its_published_index():
    assert weight_bytes(find_architecture("gpt-oss-20b").on_meta(), None) == 13_761_264_768


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_the_memory_listed_is_what_a_loaded_model_holds(quantize, tmp_path):
    model = fakmodels.load(checkpoints.write_mxfp4(tmp_path, tie_word_embeddings=True), "cpu", quantize=quantize)
    held = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
    assert weight_bytes(find_architecture(tmp_path).on_meta(), quantize) == sum(held.values())


def test_the_models_command(capsys):
    assert main(["models"]) == 0
    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in capsys.readouterr().out.splitlines()}
    assert list(lines)[1:] == model_names()
    assert lines["qwen3-0.6b"] == "Qwen/Qwen3-0.6B 596,049,920 1.1 GiB 604 MiB 320 MiB"
