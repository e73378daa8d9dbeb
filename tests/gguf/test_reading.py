"""A GGUF file works wherever a model does."""

import itertools
import json
import logging

import gguf
import numpy
import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import fakmodels
from fakmodels.checkpoint.gguf.container import FORMAT_OF
from fakmodels.cli import main
from fakmodels.layers.matrices import named_matrices
from tests import checkpoints
from tests.checkpoints import oracle, relative_error
from tests.gguf.helpers import IDS, MODELS, exported, load, logits, read, rewritten, values, write, write_model
from tests.models import new_families
from tests.models.test_hub import REPOSITORY, hub, sharded  # noqa: F401
from tests.standins import write_tokenizer
from tests.training.helpers import adapted, train_once

CHAT = [{"role": "user", "content": "the user and <bos> <|im_end|>  日本"}, {"role": "assistant", "content": " of\n\n"}]


@pytest.mark.parametrize("name", MODELS)
def test_a_file_is_the_model_of_the_folder(name, folder_of, file_of):
    model, original = load(file_of(name)), load(folder_of(name))
    assert relative_error(logits(model), logits(original)) < 1e-5
    assert set(model.origin.generation_config["eos_token_id"]) == set(original.origin.generation_config["eos_token_id"])

    tokenizer, own = fakmodels.load_tokenizer(file_of(name)), fakmodels.load_tokenizer(folder_of(name))
    assert tokenizer.encode_chat(CHAT) == own.encode_chat(CHAT)
    assert tokenizer.encode(CHAT[0]["content"]) == own.encode(CHAT[0]["content"])
    assert (tokenizer.vocab_size, tokenizer.end_of_turn_ids) == (own.vocab_size, own.end_of_turn_ids)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A Llama with a matrix of random blocks in each type, and its twin with the `gguf` package's values for them."""
    place = tmp_path_factory.mktemp("mixed")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    folder = write_model(place / "folder", "llama", num_hidden_layers=4, **sizes)
    keys, tensors = read(exported(folder, place / "plain.gguf"))
    matrices = [name for name, (_, data) in tensors.items() if data.ndim == 2]
    draw = numpy.random.default_rng(0)
    kinds = itertools.cycle([*(Type[name] for name in FORMAT_OF), Type.F16, Type.BF16])
    for name, kind in zip(matrices, kinds, strict=False):
        if kind in (Type.F16, Type.BF16):
            tensors[name] = kind, gguf.quants.quantize(tensors[name][1], kind)
            continue
        block, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = draw.integers(256, size=(60_000 * 32 // block, size), dtype=numpy.uint8)
        with numpy.errstate(all="ignore"):
            blocks = blocks[numpy.abs(gguf.quants.dequantize(blocks, kind)).max(axis=1) < 0.5]
        rows = len(tensors[name][1])
        tensors[name] = kind, blocks[draw.integers(len(blocks), size=rows * 256 // block)].reshape(rows, -1)
    widened = {name: (Type.F32, values(tensor).numpy()) for name, tensor in tensors.items()}
    return write(place / "mixed.gguf", keys, tensors), write(place / "widened.gguf", keys, widened)


def test_every_type_stays_packed_and_mapped_in_one_file(mixed):
    model = load(mixed[0])
    assert relative_error(logits(model), logits(load(mixed[1]))) < 1e-4
    matrices = {path: module.matrix(name) for path, module, name in named_matrices(model)}
    packed = {path: each for path, each in matrices.items() if isinstance(each, fakmodels.ops.Packed)}
    assert {each.format for each in packed.values()} == set(FORMAT_OF.values())
    for path, matrix in matrices.items():
        is_copy = (matrix.blocks if path in packed else matrix).untyped_storage().resizable()
        assert is_copy == path.endswith(("q_proj", "k_proj")), path


def test_columns_that_a_block_straddles_are_widened(tmp_path):
    def pack(keys, tensors):
        tensors["blk.0.ssm_out.weight"] = Type.Q8_0, gguf.quants.quantize(tensors["blk.0.ssm_out.weight"][1], Type.Q8_0)

    def widen(keys, tensors):
        tensors["blk.0.ssm_out.weight"] = Type.F32, values(tensors["blk.0.ssm_out.weight"]).numpy()

    plain = exported(write_model(tmp_path / "folder", "qwen3_5_text", linear_value_head_dim=16), tmp_path / "a.gguf")
    packed = rewritten(plain, tmp_path / "packed.gguf", pack)
    assert relative_error(logits(load(packed)), logits(load(rewritten(packed, tmp_path / "wide.gguf", widen)))) < 1e-5


@pytest.mark.parametrize(
    ("name", "fused", "parts", "axis"),
    [
        ("llama", "attn_qkv", ["attn_q", "attn_k", "attn_v"], 0),
        ("gpt_oss", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], 1),
    ],
)
def test_tensors_that_a_converter_fused(name, fused, parts, axis, file_of, tmp_path):
    def fuse(keys, tensors):
        for ending in ("weight", "bias"):
            data = [tensors.pop(f"blk.1.{part}.{ending}")[1] for part in parts]
            tensors[f"blk.1.{fused}.{ending}"] = Type.F32, numpy.concatenate(data, axis)

    assert logits(load(rewritten(file_of(name), tmp_path / "fused.gguf", fuse))).equal(logits(load(file_of(name))))


def test_rope_divisors_that_no_config_gives(file_of, tmp_path):
    divisors = numpy.linspace(1, 3, 8, dtype=numpy.float32)
    edit = lambda keys, tensors: tensors.update({"rope_freqs.weight": (Type.F32, divisors)})  # noqa: E731
    rope = load(rewritten(file_of("llama"), tmp_path / "odd.gguf", edit)).spec.layers[1].attention.rope
    torch.testing.assert_close(rope.frequencies(), 5e5 ** -(torch.arange(8) / 8) / torch.from_numpy(divisors))


def split(source, folder):
    write(folder / "tiny-Q8_0.gguf", *read(source), split_max_tensors=10)
    return sorted(folder.glob("*.gguf"))


def test_a_split_file_opens_from_any_part(file_of, tmp_path):
    parts = split(file_of("qwen3"), tmp_path)
    assert len(parts) == 3
    assert logits(load(parts[1])).equal(logits(load(file_of("qwen3"))))
    assert fakmodels.load_tokenizer(parts[2]).has_chat_template
    with pytest.raises(ValueError, match=f"holds GGUF files: give one of them, such as {parts[0].name}"):
        load(tmp_path)
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(ValueError, match="is not part 3 of 3"):
        load(parts[0])
    parts[2].unlink()
    with pytest.raises(FileNotFoundError, match=r"00003-of-00003\.gguf is missing"):
        load(parts[0])


def test_a_tag_downloads_only_its_files_and_only_once(hub, file_of, tmp_path):  # noqa: F811
    parts = {path.name: path.read_bytes() for path in split(file_of("qwen3"), tmp_path)}
    others = ["tiny-Q4_K_M.gguf", "tiny-UD-Q4_K_M.gguf", "mmproj-Q8_0.gguf", "tiny-BF16.gguf"]
    hub.files = parts | dict.fromkeys(others, b"other") | {"tiny.f16.gguf": file_of("qwen2").read_bytes()}
    model = load(f"{REPOSITORY}:q8_0")
    assert logits(model).equal(logits(load(file_of("qwen3"))))
    assert model.origin.source == f"{REPOSITORY}:q8_0"
    assert {name for name in hub.requests if name.endswith(".gguf")} == set(parts)
    hub.requests.clear()
    assert fakmodels.load_tokenizer(f"{REPOSITORY}:Q8_0").has_chat_template
    assert hub.requests == []

    assert load(f"{REPOSITORY}:F16").origin.config["model_type"] == "qwen2"
    with pytest.raises(FileNotFoundError, match=r"no GGUF file tagged Q2_K.*BF16, Q4_K_M, Q8_0, f16"):
        load(f"{REPOSITORY}:Q2_K")
    with pytest.raises(ValueError, match=r"could be tiny-Q4_K_M\.gguf or tiny-UD-Q4_K_M\.gguf"):
        load(f"{REPOSITORY}:Q4_K_M")
    with pytest.raises(ValueError, match="is not a GGUF file"):
        load(f"{REPOSITORY}:tiny-Q4_K_M.gguf")


def test_tags_are_found_as_llama_cpp_finds_them(hub, file_of):  # noqa: F811
    beside = ["mtp-tiny-Q8_0.gguf", "eagle3-tiny-Q8_0.gguf", "imatrix_tiny.gguf"]
    hub.files = dict.fromkeys(beside, b"other") | {"tiny-Q8_0-imat.gguf": file_of("qwen2").read_bytes()}
    assert load(f"hf.co/{REPOSITORY}:Q8_0").origin.file.name == "tiny-Q8_0-imat.gguf"
    with pytest.raises(ValueError, match=f"holds GGUF files. Give {REPOSITORY}:TAG, with one of Q8_0$"):
        load(REPOSITORY)
    hub.commit = "d1" * 20
    hub.files["tiny-Q4_K_M.gguf"] = file_of("qwen3").read_bytes()
    assert load(REPOSITORY, revision="main").origin.source == f"{REPOSITORY}:Q4_K_M"


def test_an_unknown_pre_tokenizer_is_refused_unless_one_is_named(file_of, folder_of, tmp_path, capsys):
    path = rewritten(
        file_of("qwen3"), tmp_path / "new.gguf", lambda keys, _: keys.update({"tokenizer.ggml.pre": "new"})
    )
    command = ["generate", "--prompt", "the user", "--max-new-tokens", "4", "--model"]
    assert main([*command, str(path)]) == 1
    assert "unknown pre-tokenizer 'new': give --tokenizer" in capsys.readouterr().err
    assert main([*command, str(folder_of("qwen3"))]) == 0
    expected = capsys.readouterr().out
    for named in ("gpt-2", str(folder_of("qwen3"))):
        assert main([*command, str(path), "--tokenizer", named]) == 0
        assert capsys.readouterr().out == expected


def test_a_file_that_names_one_stop_token_stops_at_the_others_too(file_of, folder_of, tmp_path):
    def forget(keys, tensors):
        for name in ("eos_token_ids", "eot_token_id", "eom_token_id"):
            del keys[f"tokenizer.ggml.{name}"]
        keys["general.sampling.temp"] = 0.6

    settings = load(rewritten(file_of("llama"), tmp_path / "a.gguf", forget)).origin.generation_config
    stop_ids = load(folder_of("llama")).origin.generation_config["eos_token_id"]
    assert settings == {"eos_token_id": stop_ids, "temperature": 0.6, "do_sample": True}


def test_a_key_that_is_not_read_is_reported(file_of, tmp_path, caplog):
    load(rewritten(file_of("qwen3"), tmp_path / "a.gguf", lambda keys, _: keys.update({"qwen3.attention.new": 2})))
    assert ("fakmodels", logging.WARNING, "Ignoring the file's keys: qwen3.attention.new") in caplog.record_tuples


def test_ollamas_own_spelling_of_gemma_3(file_of, tmp_path):
    def respell(keys, tensors):
        for key in ("rope.freq_base", "rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon"):
            del keys[f"gemma3.{key}"]
        keys["gemma3.rope.local.freq_base"] = keys.pop("gemma3.rope.freq_base_swa")
        keys["gemma3.context_length"] = 131072
        tensors["v.patch_embedding.weight"] = Type.F32, numpy.zeros(4, numpy.float32)

    source = file_of("gemma3_text")
    assert load(rewritten(source, tmp_path / "a.gguf", respell)).spec.layers == load(source).spec.layers


def test_the_older_key_for_linear_scaling(file_of, tmp_path):
    older = {"qwen3.rope.scale_linear": 4.0, "qwen3.rope.scaling.attn_factor": 1.0}
    model = load(rewritten(file_of("qwen3"), tmp_path / "a.gguf", lambda keys, _: keys.update(older)))
    rope = model.spec.layers[0].attention.rope
    assert (rope.scaling, rope.factor) == ("linear", 4.0)


def test_an_adapter_fits_the_image_text_model_that_a_file_came_from(tmp_path):
    whole = new_families.write(tmp_path / "whole", "mistral3")
    write_tokenizer(tmp_path / "whole", "llama3")
    model = adapted(exported(tmp_path / "whole", tmp_path / "a.gguf"))
    fakmodels.save_adapter(model, tmp_path / "adapter")
    expected = peft.PeftModel.from_pretrained(whole, tmp_path / "adapter")(input_ids=IDS).logits
    assert relative_error(logits(model), expected) < 1e-4
    assert logits(load(tmp_path / "adapter")).equal(logits(model))


def test_commands_take_a_file(file_of, folder_of, tmp_path, capsys):
    blob = tmp_path / "sha256-0123"  # as Ollama names it
    blob.write_bytes(file_of("llama", "q8_0").read_bytes())
    assert main(["verify", "--model", str(blob), "--device", "cpu"]) == 0
    assert f"{blob}: q8_0, on cpu" in capsys.readouterr().out
    command = ["generate", "--model", str(folder_of("llama")), "--prompt", "the", "--max-new-tokens", "8", "--draft"]
    assert main([*command, "off"]) == 0
    expected = capsys.readouterr().out
    assert main([*command, str(blob)]) == 0
    assert capsys.readouterr().out == expected

    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"prompt": "Hi", "completion": "Ahoy"}), encoding="utf-8")
    assert (
        main(["train", "--model", str(blob), "--data", str(data), "--output", str(tmp_path / "run"), "--steps", "1"])
        == 0
    )
    assert load(tmp_path / "run").origin.file == blob
    assert main(["generate", "--model", str(blob), "--prompt", "the", "--quantize", "int4"]) == 1
    assert "already quantised" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt_oss"])
def test_an_adapter_trained_on_a_file_fits_the_original_model(name, file_of, folder_of, tmp_path):
    model = adapted(file_of(name))
    fakmodels.save_adapter(model, tmp_path)
    expected = peft.PeftModel.from_pretrained(oracle(folder_of(name)), tmp_path)(IDS).logits
    assert relative_error(logits(model), expected) < 1e-4
    assert relative_error(logits(load(folder_of(name))), expected) > 0.1


@fakmodels.ops.precision("exact")
def test_training_leaves_the_base_packed(mixed, tmp_path):
    model, twin = adapted(mixed[0]), adapted(mixed[1])
    for each in (model, twin):
        each(IDS, labels=IDS).backward()
    gradients = [{name: p.grad for name, p in each.named_parameters() if p.requires_grad} for each in (model, twin)]
    assert checkpoints.gradient_error(*gradients) < 1e-4

    model.zero_grad()
    train_once(model, tmp_path)
    assert model.model.layers[0].mlp.up_proj.matrix().blocks.untyped_storage().resizable() is False
    assert logits(load(tmp_path)).equal(logits(model.eval()))


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@fakmodels.ops.precision("exact")
def test_packed_experts_stay_mapped(name, file_of, tmp_path, caplog):
    def widen(keys, tensors):
        tensors.update({key: (Type.F32, values(tensor).numpy()) for key, tensor in tensors.items()})

    source = file_of(name, "q8_0")
    targets = {"targets": ["gate_up_proj", "down_proj"]}
    model, twin = adapted(source, **targets), adapted(rewritten(source, tmp_path / "wide.gguf", widen), **targets)
    assert not any(buffer.untyped_storage().resizable() for buffer in model.buffers())
    assert relative_error(logits(model), logits(twin)) < 1e-4
    for each in (model, twin):
        each(IDS, labels=IDS).backward()
    gradients = [{name: p.grad for name, p in each.named_parameters() if p.requires_grad} for each in (model, twin)]
    assert checkpoints.gradient_error(*gradients) < 1e-4

    fakmodels.save_adapter(model, tmp_path / "adapter")
    caplog.clear()
    assert main(["verify", "--model", str(tmp_path / "adapter"), "--device", "cpu"]) == 0
    assert main(["generate", "--model", str(tmp_path / "adapter"), "--prompt", "the", "--max-new-tokens", "4"]) == 0
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
    assert relative_error(logits(load(exported(tmp_path / "adapter", tmp_path / "merged"))), logits(twin)) < 1e-4


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_moe_text", "gemma4_text"])
def test_a_file_becomes_a_folder_that_transformers_reads(name, file_of, tmp_path):
    import transformers

    source = file_of(name, "q8_0")
    folder = exported(source, tmp_path / "folder")
    assert relative_error(oracle(folder)(IDS).logits, logits(load(source))) < 1e-4
    chat = [{"role": "user", "content": "the  user and 日本"}]
    ids = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True)
    assert ids["input_ids"] == fakmodels.load_tokenizer(source).encode_chat(chat)


def test_mxfp4_experts_keep_their_bits_there_and_back(tmp_path):
    original = checkpoints.write_mxfp4(tmp_path / "original")
    back = exported(exported(original, tmp_path / "a.gguf"), tmp_path / "back")
    for source in (tmp_path / "a.gguf", back):
        assert load(source).dtype == torch.bfloat16
        assert relative_error(logits(load(source)), logits(load(original))) < 1e-5
    torch.testing.assert_close(load(back).state_dict(), load(original).state_dict(), rtol=0, atol=0)
    assert oracle(back)(IDS).logits.equal(oracle(original)(IDS).logits)
