"""What the files beside tokenizer.json change, with transformers as the oracle."""

import json

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, normalizers
from transformers import AutoTokenizer

from fakmodels.text import Tokenizer, label_chat
from tests.standins import write_tokenizer
from tests.text.test_reader import read
from tests.text.test_tokenizer import QUESTION, TOOL_CHAT, TOOLS, assert_same_chat


def edit_config(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes))


def assert_same_tokens(folder, *texts):
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert (ours.vocab_size, ours.eos_id) == (len(theirs), theirs.eos_token_id)
    for text in texts:
        ids = ours.encode(text)
        assert ids == theirs.encode(text)
        for skip in (False, True):
            assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip_special_tokens=skip)


def write_llama2(folder, **config):
    """A SentencePiece vocabulary as older converters wrote it."""
    write_tokenizer(folder, "gemma")
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    backend.save(str(folder / "tokenizer.json"))
    edit_config(folder, **{"tokenizer_class": "LlamaTokenizer", "unk_token": "<unk>"} | config)


@pytest.mark.parametrize("place", ["listed", "added_tokens.json", "named", "additional", "extra", "token map"])
def test_tokens_that_tokenizer_json_lacks(tmp_path, place):
    write_tokenizer(tmp_path, "qwen2.5")
    size = Tokenizer(tmp_path).vocab_size
    listed = {size + 1: {"content": "<b>", "special": True, "rstrip": True}, size: {"content": "<a>", "special": False}}
    config = {
        "listed": {"added_tokens_decoder": listed},
        "named": {"eos_token": "<a>", "pad_token": {"__type": "AddedToken", "content": "<b>"}},
        "additional": {"additional_special_tokens": ["<a>", "<b>", "<tool_call>"]},
        "extra": {"extra_special_tokens": {"image_token": "<a>", "audio_token": "<b>"}},
    }
    edit_config(tmp_path, **config.get(place, {}))
    if place == "added_tokens.json":
        (tmp_path / place).write_text(json.dumps({"<b>": size + 1, "<a>": size}))
    if place == "token map":
        (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<a>"}, "pad_token": "<b>"}')
    assert Tokenizer(tmp_path).vocab_size == size + 2
    assert_same_tokens(tmp_path, "x <a> y<b>  z<tool_call>")


def test_a_class_names_the_tokens_that_the_config_does_not(tmp_path):
    write_tokenizer(tmp_path, "qwen2.5")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    assert Tokenizer(tmp_path).eos_id is not None
    assert_same_tokens(tmp_path, "a<|endoftext|>")


def test_a_listed_token_that_cannot_have_its_id_is_named(tmp_path):
    write_tokenizer(tmp_path, "qwen2.5")
    edit_config(tmp_path, added_tokens_decoder={"999": {"content": "<a>"}})
    with pytest.warns(UserWarning, match="'<a>' as token 999"):
        Tokenizer(tmp_path)
    edit_config(tmp_path, added_tokens_decoder={"999": "<a>"})
    with pytest.raises(ValueError, match="added_tokens_decoder"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    "config", [{}, {"legacy": True}, {"add_prefix_space": False}, {"tokenizer_class": "PreTrainedTokenizerFast"}]
)
def test_sentencepiece_spaces(tmp_path, config):
    write_llama2(tmp_path, **config)
    assert_same_tokens(tmp_path, "the end", " the  end", "a<eos>the", "<eos> the\nend")


def test_the_prefix_space_is_no_part_of_a_reply(tmp_path):
    write_llama2(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert read(tokenizer, "the end", prompt="[/INST]").text == "the end"
    assert read(tokenizer, "the end", prompt="at", raw=True).text == " the end"
    assert read(tokenizer, "the end", prompt="def f():\n").text == " the end"

    (tmp_path / "chat_template.jinja").unlink()
    for answer in ("the)", " the)"):
        exchange = [{"role": "user", "content": "f("}, {"role": "assistant", "content": answer}]
        [(ids, _)] = label_chat(Tokenizer(tmp_path), exchange).sequences
        assert tokenizer.decode(ids, skip_special_tokens=True) == "f(" + answer


def test_named_templates_are_read_and_copied(tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    write_tokenizer(source, "qwen2.5")
    theirs = AutoTokenizer.from_pretrained(source)
    loops_over_tools = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}" + theirs.chat_template
    theirs.chat_template = {"default": "{{ messages[0].content }}", "tool_use": loops_over_tools}
    theirs.save_pretrained(source)
    Tokenizer(source).save(copy)
    ours = Tokenizer(copy)
    assert_same_chat(ours, theirs, [QUESTION])
    two_calls = [QUESTION, TOOL_CHAT[1] | {"tool_calls": TOOL_CHAT[1]["tool_calls"] * 2}]
    assert_same_chat(ours, theirs, two_calls, tools=TOOLS)
    assert any(label_chat(ours, two_calls, tools=TOOLS).sequences[0].learnt)

    write_tokenizer(tmp_path / "other", "qwen3")
    Tokenizer(tmp_path / "other").save(copy)
    assert list(copy.rglob("*.jinja")) == []


def test_files_saved_on_windows(tmp_path):
    write_tokenizer(tmp_path, "gpt-oss")
    expected = Tokenizer(tmp_path).encode_chat(TOOL_CHAT, tools=TOOLS)
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Tokenizer(tmp_path).encode_chat(TOOL_CHAT, tools=TOOLS) == expected
