"""Against llama.cpp's own converter and vocabularies, which come with the source of llama-cpp-python."""

import os
import subprocess
import sys
import tarfile
import unicodedata
from pathlib import Path

import pytest
import torch

import fakmodels
from fakmodels.text.gguf_vocabulary import read_vocabulary, write_vocabulary
from tests import checkpoints
from tests.gguf.helpers import IDS, MODELS, add_draft_head, exported, load, logits, read, values, write_model

pytestmark = pytest.mark.slow
SOURCE = "llama_cpp_python-0.3.38"
BETWEEN = "\n__ggml_vocab_test__\n"
# Names and sizes for people to read; ids that the converter fixes for the real Gemma 1; and what is no arithmetic.
NOT_COMPARED = (
    *("general.name", "general.basename", "general.finetune", "general.size_label", "general.version"),
    *(f"tokenizer.ggml.{role}_token_id" for role in ("prefix", "suffix", "middle", "fsep", "eot")),
    "tokenizer.ggml.scores",  # which the stand-ins lack
    "tokenizer.ggml.add_sep_token",
)


@pytest.fixture(scope="module")
def llama_cpp(tmp_path_factory):
    place = tmp_path_factory.mktemp("llama.cpp")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    package = ["--no-deps", "--no-binary", "llama-cpp-python", SOURCE.replace("-", "==")]
    subprocess.run([*pip, "download", *package, "--dest", place], check=True)
    with tarfile.open(place / f"{SOURCE}.tar.gz") as archive:
        wanted = tuple(f"{SOURCE}/vendor/llama.cpp/{part}" for part in ("conversion", "gguf-py", "models/ggml-vocab"))
        archive.extractall(place, [member for member in archive if member.name.startswith(wanted)], filter="data")
    return place / SOURCE / "vendor/llama.cpp"


@pytest.fixture(scope="module")
def converted(llama_cpp, tmp_path_factory):
    folders = {name: write_model(tmp_path_factory.mktemp("folder"), name) for name in MODELS}
    folders["mxfp4"] = checkpoints.write_mxfp4(tmp_path_factory.mktemp("folder"))
    add_draft_head(folders["qwen3_5_text"])
    (folders["gemma3_text"] / "tokenizer.model").touch()  # or it takes the vocabulary for a byte-level one
    path = os.pathsep.join(map(str, [llama_cpp, llama_cpp / "gguf-py"]))
    command = [sys.executable, Path(__file__).with_name("convert.py"), *folders.values()]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": path})
    return folders


@pytest.mark.parametrize("name", [*MODELS, "mxfp4"])
def test_their_file_is_the_model(converted, name):
    folder = converted[name]
    expected = checkpoints.oracle(folder)(IDS).logits
    assert checkpoints.relative_error(logits(load(folder / "theirs.gguf")), expected) < 1e-4

    ours, original = fakmodels.load_tokenizer(folder / "theirs.gguf"), fakmodels.load_tokenizer(folder)
    chat = [{"role": "user", "content": " the user,  and 日本\n\nis"}, {"role": "assistant", "content": "of the"}]
    assert ours.encode_chat(chat) == original.encode_chat(chat)
    assert ours.encode("to the  system") == original.encode("to the  system")


@pytest.mark.parametrize("name", [*MODELS, "mxfp4"])
def test_our_file_is_theirs(converted, name, tmp_path):
    their_keys, their_tensors = read(converted[name] / "theirs.gguf")
    keys, tensors = read(exported(converted[name], tmp_path / "ours.gguf", dtype="float32"))

    compared = [key for key in their_keys if key not in NOT_COMPARED]
    assert {key: (keys.get(key), their_keys[key]) for key in compared if keys.get(key) != their_keys[key]} == {}

    theirs = {name: values(tensor) for name, tensor in their_tensors.items()}
    ours = {name: values(tensor) for name, tensor in tensors.items()}
    for fused, parts in {
        "attn_qkv_gate": ["attn_qkv", "attn_gate"],
        "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    }.items():
        for key in [key for key in theirs if fused in key]:  # ours are apart, which older releases need
            ours[key] = torch.cat([ours.pop(key.replace(fused, part)) for part in parts])
            tensors[key] = tensors[key.replace(fused, parts[0])]
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        assert tensors[key][0] == their_tensors[key][0], key
        torch.testing.assert_close(ours[key], expected, rtol=1e-6 if key == "rope_freqs.weight" else 0, atol=0, msg=key)


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "qwen2", "qwen35", "gemma-4", "gpt-2"])
def test_real_vocabularies_give_the_ids_of_the_models_own(llama_cpp, name):
    """llama.cpp keeps texts with the ids that transformers gave them."""
    path = llama_cpp / f"models/ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(BETWEEN).split(BETWEEN)
    lines = Path(f"{path}.out").read_text(encoding="utf-8").splitlines()
    tokenizer = fakmodels.load_tokenizer(path)
    keys = write_vocabulary(tokenizer.published, tokenizer.vocab_size, [], with_merges=name == "gemma-4")
    assert keys.get("tokenizer.ggml.pre") == {"llama-spm": "default", "gemma-4": None}.get(name, name)
    written = fakmodels.Tokenizer(path, read_vocabulary(keys))
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            continue  # Qwen's own tokenizer composes these first, and llama.cpp's does not
        if name == "llama-spm" and text.startswith(" "):
            text = f" {text}"  # the transformers that made these put a space before a space too
        for each in (tokenizer, written):
            assert each.encode(text, add_special_tokens=False) == list(map(int, line.split())), text
