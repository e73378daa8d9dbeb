"""`fakmodels export --output model.gguf`."""

import json
import logging
import re
import shutil

import pytest
import torch

import fakmodels
from fakmodels.checkpoint.architecture import read_architecture
from fakmodels.checkpoint.gguf import slots, writing
from fakmodels.checkpoint.gguf.mixes import choose_formats
from fakmodels.cli import main
from tests import checkpoints
from tests.checkpoints import relative_error
from tests.gguf.helpers import exported, load, logits, read, write_model
from tests.standins import TEMPLATES
from tests.training.helpers import adapted, edit_json

CONFIGS = TEMPLATES.parent / "published-configs"


def published(name):
    return read_architecture(json.loads((CONFIGS / f"{name}.json").read_text(encoding="utf-8"))).on_meta()


@pytest.fixture
def export(tmp_path, capsys):
    def export(model, *arguments, output="out/model.gguf", status=0):
        command = ["export", "--device", "cpu", "--model", model, "--output", tmp_path / output, *arguments]
        actual = main(list(map(str, command)))
        said = capsys.readouterr().err
        assert actual == status, said
        return said

    return export


NAMES = sorted(path.stem for path in CONFIGS.glob("*.json") if re.match("gemma|gpt|llama|mistral|qwen", path.stem))
NAMES.remove("qwen3.8-flash-next")  # a Qwen4, which is refused


@pytest.mark.parametrize("name", NAMES)
def test_the_keys_describe_published_models(name):
    model = published(name)
    [context] = [value for key, value in writing.describe(model).items() if key.endswith(".context_length")]
    assert context == (4096 if name == "mistral-7b-v0.1" else model.spec.context)


def test_the_mix_is_llama_cpps():
    """Its rules, worked out for Llama 3.2 1B and for Qwen2.5 0.5B, whose width is not whole K blocks."""
    formats = choose_formats(published("llama-3.2-1b"), "q4_k_m")
    finer = [
        f"model.layers.{i}.{m}.weight"
        for i in (0, 1, 4, 7, 10, 13, 14, 15)
        for m in ("self_attn.v_proj", "mlp.down_proj")
    ]
    assert {name: format for name, format in formats.items() if format != "q4_k"} == dict.fromkeys(
        ["model.embed_tokens.weight", *finer], "q6_k"
    )
    formats = choose_formats(published("qwen2.5-0.5b"), "q4_k_m")
    layer = [format for name, format in formats.items() if name.startswith("model.layers.0.")]
    assert [formats["model.embed_tokens.weight"], *layer] == [
        "q8_0",
        "q5_0",
        "q5_0",
        "q8_0",
        "q5_0",
        "q5_0",
        "q5_0",
        "q6_k",
    ]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_model(
        tmp_path_factory.mktemp("wide"), "llama", hidden_size=256, num_attention_heads=4, num_hidden_layers=1
    )


@pytest.mark.parametrize(
    ("mix", "types"),
    [
        ("q8_0", "Q8_0"),
        ("q4_0", "Q4_0 Q6_K"),
        ("q4_k_m", "Q4_K Q5_0 Q6_K Q8_0"),
        ("q5_k_m", "Q5_1 Q5_K Q6_K Q8_0"),
        ("q6_k", "Q6_K Q8_0"),
    ],
)
def test_each_mix(mix, types, wide, export, tmp_path):
    said = export(wide, "--quantize", mix)
    _, tensors = read(tmp_path / "out/model.gguf")
    assert sorted({kind.name for kind, _ in tensors.values()}) == ["F32", *types.split()]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["Modelfile", "model.gguf"]
    assert float(re.search(r"KL from the unquantised model is ([\d.]+),", said)[1]) > 0
    original = load(wide).state_dict()
    for name in ("q_proj", "k_proj", "v_proj"):
        matrix = load(tmp_path / "out/model.gguf").model.layers[0].self_attn.get_submodule(name).matrix().unpack()
        expected = original[f"model.layers.0.self_attn.{name}.weight"]
        assert (matrix - expected).norm() / expected.norm() < 0.1


@pytest.mark.parametrize("output", ["model.gguf", "folder"])
def test_calibration_lowers_the_error_on_text_of_its_kind(output, folder_of, export, tmp_path):
    words = ["the", "and", "is", "of", "to", "user", "system"]
    rows = torch.randint(len(words), (40, 50), generator=torch.Generator().manual_seed(0)).tolist()
    texts = [" ".join(words[index] for index in row) for row in rows]
    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(json.dumps({"text": text}) for text in texts[1:]), encoding="utf-8")
    source, format = folder_of("qwen3"), "int4" if output == "folder" else "q4_0"
    export(source, "--quantize", format, output=f"plain/{output}")
    assert "held back from calibration" in export(source, "--quantize", format, "--calibrate", data, output=output)

    ids = torch.tensor([fakmodels.load_tokenizer(source).encode(texts[0])])
    plain, calibrated = (
        (load(path)(ids) - load(source)(ids)).norm() for path in (tmp_path / "plain" / output, tmp_path / output)
    )
    assert calibrated < 0.8 * plain


@pytest.mark.parametrize("quantised_base", [False, True])
def test_an_adapter_is_merged(quantised_base, folder_of, file_of, export, tmp_path):
    model = adapted(file_of("llama", "q8_0") if quantised_base else folder_of("llama"))
    fakmodels.save_adapter(model, tmp_path / "adapter")
    export(tmp_path / "adapter")
    assert relative_error(logits(load(tmp_path / "out/model.gguf")), logits(model)) < 1e-4


def test_a_file_that_differs_from_the_model_is_not_put_in_place(folder_of, export, tmp_path, monkeypatch):
    monkeypatch.setattr(slots.Slot, "to_file", lambda self, values: values)
    assert "nothing was exported: reloaded" in export(folder_of("gemma"), status=1)
    assert list((tmp_path / "out").iterdir()) == []


def test_what_gguf_cannot_describe_is_refused(checkpoint, folder_of, export, tmp_path):
    assert "layers[0].attention.scale would change" in export(checkpoint("gemma2"), status=1)
    assert "cannot describe this model: layers[1].ffn" in export(checkpoint("qwen3_moe"), status=1)
    assert "cannot describe this tokenizer" in export(checkpoint("gemma"), status=1)
    granite = checkpoints.edit_config(shutil.copytree(folder_of("llama"), tmp_path / "granite"), model_type="granite")
    assert "granite models cannot be written as GGUF" in export(granite, status=1)
    assert "a GGUF file cannot be int4" in export(folder_of("llama"), "--quantize", "int4", status=1)
    assert "q4_0 is for GGUF files" in export(folder_of("llama"), "--quantize", "q4_0", output="folder", status=1)
    assert "needs --quantize" in export(folder_of("llama"), "--calibrate", "data.txt", status=1)
    export(folder_of("llama"), "--quantize", "int8", output="int8")
    assert "already int8" in export(tmp_path / "int8", status=1)
    assert not (tmp_path / "out").exists()


def test_a_window_that_llama_cpp_would_ignore_limits_the_context(tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    path = exported(write_model(tmp_path / "folder", "mistral", sliding_window=8), tmp_path / "model.gguf")
    assert load(path).spec.context == 8
    assert "the file's context is 8 tokens" in caplog.text


def test_no_file_is_replaced_unasked(folder_of, export, tmp_path):
    export(folder_of("qwen3"))
    first = (tmp_path / "out/Modelfile").read_bytes()
    assert "model.gguf exists already" in export(folder_of("llama"), status=1)
    assert "is being read from" in export(tmp_path / "out/model.gguf", "--overwrite", status=1)
    assert "other.Modelfile" in export(folder_of("llama"), output="out/other.gguf")
    assert (tmp_path / "out/Modelfile").read_bytes() == first
    export(folder_of("llama"), "--overwrite")
    assert (tmp_path / "out/Modelfile").read_bytes() != first


def run_go_template(template, system, messages):
    """The little of Go's template language that a Modelfile of ours uses, turned into Python."""
    names = {".System": "system", ".Role": "message['role']", ".Content": "message['content']", "$last": "last"}
    lines, depth = ["from datetime import date"], 0
    for action in re.findall(r'\{\{-? ((?:"(?:\\.|[^"\\])*"|[^"])+?) \}\}', template):
        words = [names.get(word, word) for word in action.split()]
        depth -= words[0] in ("else", "end")
        test = f"{words[-2]} == {words[-1]}" if "eq" in words else words[-1]
        if action.startswith('"') or len(words) == 1:
            line = {"else": "else:", "end": "pass", "currentDate": "out.append(str(date.today()))"}.get(action)
            line = line or f"out.append({names.get(action, action)})"
        else:
            opening = {"if": f"if {test}:", "else": f"elif {test}:", "range": "for message in messages:"}
            line = opening.get(words[0], f"last = {words[-1]}")
        lines.append("    " * depth + line)
        depth += line.endswith(":")
    out = []
    exec("\n".join(lines), {"system": system, "messages": messages, "out": out})
    return "".join(out)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gemma", "gpt_oss"])
def test_the_modelfile_frames_chats_as_the_template_does(name, file_of, folder_of):
    text = file_of(name).with_name("Modelfile").read_text(encoding="utf-8")
    template = re.search(r'^TEMPLATE """(.*?)"""$', text, re.DOTALL | re.MULTILINE)[1]
    tokenizer = fakmodels.load_tokenizer(folder_of(name))
    bos = tokenizer.decode(tokenizer.encode(""))
    turns = [{"role": role, "content": f"text {index}"} for index, role in enumerate(["user", "assistant"] * 3)][:-1]
    for system in ("", "Be brief."):
        for chat in (turns[:1], turns):
            chat = [{"role": "system", "content": system}] * bool(system) + chat
            assert bos + run_go_template(template, system, chat) == tokenizer.render_chat(chat)
    stops = re.findall(r'PARAMETER stop "(.*)"', text)
    assert list(map(tokenizer.token_id, stops)) == load(folder_of(name)).origin.generation_config["eos_token_id"]


def test_the_modelfile_keeps_the_default_system_prompt_and_sampling(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("qwen2"), tmp_path / "folder")
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.7, top_p=0.8, repetition_penalty=1.05)
    lines = exported(folder, tmp_path / "model.gguf").with_name("Modelfile").read_text(encoding="utf-8").splitlines()
    assert lines[0] == "FROM ./model.gguf"
    assert 'SYSTEM """You are Qwen, created by Alibaba Cloud. You are a helpful assistant."""' in lines
    settings = ["temperature 0.7", "repeat_penalty 1.05", "top_k 50", "top_p 0.8"]
    assert lines[-4:] == [f"PARAMETER {setting}" for setting in settings]
    assert load(tmp_path / "model.gguf").origin.generation_config["top_p"] == 0.8


def test_suppressed_tokens_are_kept(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("qwen2"), tmp_path / "folder")
    edit_json(folder / "generation_config.json", suppress_tokens=[7, 9])
    assert load(exported(folder, tmp_path / "model.gguf")).origin.generation_config["suppress_tokens"] == [7, 9]


def test_a_template_that_moves_the_system_prompt_is_reported(folder_of, export, tmp_path):
    folder = shutil.copytree(folder_of("qwen2"), tmp_path / "folder")
    system = "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    turns = "{% for m in messages if m.role != 'system' %}[{{ m.role }}]" + system + "{{ m.content }}{% endfor %}"
    edit_json(folder / "tokenizer_config.json", chat_template=turns)
    assert "moves the system prompt" in export(folder)
    assert "moves the system prompt" not in export(folder_of("qwen2"), "--overwrite")


def test_the_kl_says_what_it_is_from(folder_of, file_of, export, tmp_path):
    assert "KL from the unquantised model" in export(folder_of("qwen3"), "--quantize", "int4", output="int4")
    said = export(file_of("qwen3", "q8_0"), "--quantize", "int4", output="again")
    assert "KL from the source model" in said and "errors add up" in said
    assert "already int4" in export(
        tmp_path / "int4", "--quantize", "int4", "--calibrate", "a.txt", output="b", status=1
    )


def test_calibration_reads_prompts_without_answers(folder_of, export, tmp_path):
    rows = [json.dumps({"ask": f"What is {index} and {index * 7}?"}) for index in range(60)]
    (tmp_path / "data.jsonl").write_text("\n".join(rows), encoding="utf-8")
    flags = ["--quantize", "q4_0", "--calibrate", tmp_path / "data.jsonl", "--prompt-column", "ask"]
    assert "held back from calibration" in export(folder_of("qwen3"), *flags)
