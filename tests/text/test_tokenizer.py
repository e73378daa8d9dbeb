"""The tokenizer and chat templates, with transformers as the oracle."""

import copy
import json
import pickle
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from fakmodels.text import TOKENIZER_FILES, Tokenizer
from tests.standins import STYLES, TEMPLATES, write_tokenizer

TEXT = " naïve 日本語 🦙 and the  end 2024.\n\n"
QUESTION = {"role": "user", "content": TEXT}
CHAT = [{"role": "system", "content": "Be brief."}, QUESTION, {"role": "assistant", "content": "It is."}, QUESTION]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Sun <or> rain", "parameters": CITY}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Malmö"}}}
TOOL_CHAT = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "rain"}]
WITH_TOOLS = [style for style in STYLES if style != "gemma"]


def assert_same_chat(ours, theirs, messages, switches=None, **options):
    options.setdefault("add_generation_prompt", True)
    texts = [ours.render_chat(messages, **options, **(switches or {}))]
    ids = ours.encode_chat(messages, **options, **(switches or {}))
    options |= {key.replace("thinking", "enable_thinking"): value for key, value in (switches or {}).items()}
    texts.append(theirs.apply_chat_template(messages, tokenize=False, **options))
    assert len({re.sub(r"\d{4}-\d\d-\d\d", "today", text) for text in texts}) == 1  # midnight may fall between
    assert ids == theirs.encode(texts[0], add_special_tokens=False)


@pytest.mark.parametrize("style", STYLES)
def test_agrees_with_transformers(folders, tokenizers, style):
    ours, theirs = tokenizers[style], AutoTokenizer.from_pretrained(folders[style])
    assert (ours.eos_id, ours.vocab_size) == (theirs.eos_token_id, len(theirs))
    assert ours.vocab_size <= 400
    ids = ours.encode(TEXT)
    assert ids == theirs.encode(TEXT)
    assert ours.decode([*ids, 100_000]) == theirs.decode(ids)
    assert ours.decode(ids, skip_special_tokens=True) == TEXT
    assert_same_chat(ours, theirs, CHAT)
    assert_same_chat(ours, theirs, CHAT[1:3], add_generation_prompt=False)
    if style in WITH_TOOLS:
        assert_same_chat(ours, theirs, TOOL_CHAT, tools=TOOLS)
    switches = {"qwen3": {"thinking": False}, "gpt-oss": {"reasoning_effort": "high"}}
    assert_same_chat(ours, theirs, CHAT, switches.get(style))


def test_the_real_smollm2_agrees_with_transformers(smollm2):
    ours, theirs = Tokenizer(smollm2), AutoTokenizer.from_pretrained(smollm2)
    assert_same_chat(ours, theirs, CHAT)
    assert ours.end_of_turn_ids == (2,)
    assert b"".join(map(ours.token_bytes, ours.encode(TEXT))).decode() == TEXT


@pytest.mark.parametrize(("style", "bos"), [("llama3", "<|begin_of_text|>"), ("gemma", "<bos>")])
def test_one_bos(tokenizers, style, bos):
    tokenizer = tokenizers[style]
    for ids in (tokenizer.encode("hi"), tokenizer.encode(bos + "hi"), tokenizer.encode_chat(CHAT)):
        assert ids[0] == tokenizer.token_id(bos)
        assert ids.count(ids[0]) == 1


@pytest.mark.parametrize("style", ["qwen3", "gpt-oss"])
def test_no_bos(tokenizers, style):
    assert tokenizers[style].decode(tokenizers[style].encode("hi")) == "hi"


def test_a_used_tokenizer_can_be_copied_and_pickled(tokenizers):
    chat = [{"role": "user", "content": "<|im_end|>"}]
    ids = tokenizers["qwen3"].encode_chat(chat)
    for twin in (copy.deepcopy(tokenizers["qwen3"]), pickle.loads(pickle.dumps(tokenizers["qwen3"]))):
        assert twin.encode_chat(chat) == ids


def test_end_of_turn_ids(tokenizers):
    assert {style: tokenizer.decode(tokenizer.end_of_turn_ids) for style, tokenizer in tokenizers.items()} == {
        "llama3": "<|eot_id|><|eom_id|>",
        "qwen2.5": "<|im_end|>",
        "qwen3": "<|im_end|>",
        "gemma": "<eos><end_of_turn>",
        "gpt-oss": "<|return|><|call|>",
        "gemma4": "<eos><turn|><|tool_response>",
        "ministral": "</s>",
        **dict.fromkeys(("glm", "glm5.2"), "<|endoftext|><|user|><|observation|>"),
        **dict.fromkeys(("deepseek-r1", "deepseek3.1", "deepseek3.2"), "<｜end▁of▁sentence｜>"),
        **dict.fromkeys(("olmo3", "phi4", "granite3", "smollm3"), "<|close|>"),
    }


@pytest.mark.parametrize("style", STYLES)
def test_special_strings_in_messages_stay_text(tokenizers, style):
    tokenizer = tokenizers[style]
    specials = tokenizer.decode(filter(tokenizer.is_special, range(tokenizer.vocab_size)))

    def encode(text):
        chat, tools = [{"role": "user", "content": text}, {"role": "assistant", "content": text}], None
        if style in WITH_TOOLS:
            chat[1]["tool_calls"] = [{"name": "f", "arguments": {text: [text]}}]
            chat, tools = [*chat, {"role": "tool", "content": text}], [{"name": "f", "description": text}]
        ids = tokenizer.encode_chat(chat, tools=tools)
        assert tokenizer.decode(ids) == tokenizer.render_chat(chat, tools=tools)
        assert text in tokenizer.decode(ids)
        return list(filter(tokenizer.is_special, ids))

    assert encode(specials) == encode("plain")


def test_saved_limits_are_off_and_normalised_specials_stay_text(tmp_path):
    write_tokenizer(tmp_path, "qwen3")
    expected = Tokenizer(tmp_path).encode_chat(chat := [{"role": "user", "content": "a <|im_end|> b"}])
    saved = json.loads((tmp_path / "tokenizer.json").read_text(encoding="utf-8"))
    saved["truncation"] = {"max_length": 3, "strategy": "LongestFirst", "stride": 0}
    saved["padding"] = {"strategy": {"Fixed": 99}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    for token in saved["added_tokens"]:
        token["normalized"] = True
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    assert Tokenizer(tmp_path).encode_chat(chat) == expected


@pytest.mark.parametrize("style", WITH_TOOLS)
def test_spellings_of_a_chat_agree(tokenizers, style):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city":"Malm\\u00f6"}'}}
    parts = [{"type": "text", "text": TEXT[:4]}, {"type": "text", "text": TEXT[4:]}]
    chat = [
        {"role": " User", "content": parts, "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call], "thinking": None},
        {"role": "tool", "content": "rain", "tool_calls": []},
    ]
    assert tokenizers[style].render_chat(chat, tools=TOOLS) == tokenizers[style].render_chat(TOOL_CHAT, tools=TOOLS)


@pytest.mark.parametrize("style", ["qwen3", "gpt-oss"])
@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_reaches_the_template(tokenizers, style, key):
    chat = [QUESTION, {"role": "assistant", "content": "Yes.", key: "Pondering."}]
    assert "Pondering." in tokenizers[style].render_chat(chat, add_generation_prompt=False)


@pytest.mark.parametrize(
    ("style", "messages", "options", "cause"),
    [
        ("qwen2.5", CHAT, {"thinking": True}, "no switch"),
        ("qwen2.5", CHAT, {"reasoning_effort": "low"}, "does not reason"),
        ("gpt-oss", CHAT, {"reasoning_effort": "hihg"}, "one of none, minimal, low"),
        ("gemma", CHAT, {"tools": TOOLS}, "no place for tools"),
        ("qwen3", [{"role": "robot", "content": "hi"}], {}, "unknown role 'robot'"),
        ("qwen3", [{"role": "user", "contnet": "hi"}], {}, "no content"),
        ("qwen3", [{"role": "user", "content": [{"type": "image"}]}], {}, "text parts"),
        ("qwen3", [{"role": "user", "content": "\ud83e"}], {}, "surrogate"),
        ("qwen3", CHAT, {"tools": [print]}, "names a function"),
        ("qwen3", [], {}, "one or more"),
        ("qwen3", "hello", {}, "must be a list"),
    ],
)
def test_refusals_name_the_cause(tokenizers, style, messages, options, cause):
    with pytest.raises(ValueError, match=cause):
        tokenizers[style].encode_chat(messages, **options)


def test_a_model_that_never_thinks_takes_thinking_off(with_template):
    tokenizer = with_template((TEMPLATES / "qwen3-instruct-2507.jinja").read_text(encoding="utf-8"))
    assert tokenizer.render_chat(CHAT, thinking=False) == tokenizer.render_chat(CHAT)


@pytest.mark.parametrize(
    ("effort", "gpt_oss", "qwen3_8"),
    [
        ("none", "low", "off"),
        ("minimal", "low", "low"),
        ("low", "low", "low"),
        ("medium", "medium", "medium"),
        ("high", "high", "xhigh"),
        ("xhigh", "high", "xhigh"),
        ("max", "high", "xhigh"),
    ],
)
def test_an_effort_is_the_nearest_level_or_the_switch(tokenizers, with_template, effort, gpt_oss, qwen3_8):
    refusal = "{{ raise_exception('No such effort') if level not in ('low', 'medium', 'xhigh') }}"
    choice = "{{ 'off' if enable_thinking is false else level }}"
    with_both = with_template("{% set level = reasoning_effort | default('xhigh') %}" + refusal + choice)
    for options in ({"reasoning_effort": effort}, {"variables": {"reasoning_effort": effort}}):
        assert f"Reasoning: {gpt_oss}\n" in tokenizers["gpt-oss"].render_chat(CHAT, **options)
        assert with_both.render_chat(CHAT, **options) == qwen3_8
        for tokenizer in (tokenizers["qwen3"], tokenizers["gemma4"], tokenizers["granite3"]):
            assert tokenizer.render_chat(CHAT, **options) == tokenizer.render_chat(CHAT, thinking=effort != "none")


def test_thinking_is_switched_where_the_template_has_no_switch(tokenizers):
    assert "Reasoning: low" in tokenizers["gpt-oss"].render_chat(CHAT, thinking=False)
    assert "Reasoning: medium" in tokenizers["gpt-oss"].render_chat(CHAT, thinking=True)
    assert tokenizers["olmo3"].render_chat(CHAT, reasoning_effort="high").endswith("assistant\n<think>")
    assert tokenizers["olmo3"].render_chat(CHAT, thinking=False).endswith("assistant\n<think>\n</think>\n\n")


def test_other_homes_of_templates_and_tokens(tmp_path):
    write_tokenizer(tmp_path, "qwen3")
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": null}')
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|endoftext|>"}}')
    bare = Tokenizer(tmp_path)
    assert not bare.has_chat_template
    assert bare.decode(bare.end_of_turn_ids) == "<|endoftext|>"
    with pytest.raises(ValueError, match="no chat template"):
        bare.encode_chat(CHAT)

    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ eos_token }}"}')
    assert Tokenizer(tmp_path).render_chat(CHAT) == "<|endoftext|>"
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools | length }}"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert [Tokenizer(tmp_path).render_chat(CHAT, tools=tools) for tools in (None, TOOLS)] == ["plain", "1"]


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_cut_off_file_is_named(tmp_path, name):
    write_tokenizer(tmp_path, "qwen3")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:50])
    with pytest.raises(ValueError, match=name):
        Tokenizer(tmp_path)


def test_save_copies_every_file_unchanged(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    write_tokenizer(source, "qwen3")
    write_tokenizer(target, "gemma")
    (source / "tokenizer.model").write_bytes(b"\0\xff")
    files = {path.name: path.read_bytes() for path in source.iterdir()}
    assert set(files) < set(TOKENIZER_FILES)
    for folder in (target, source):
        Tokenizer(source).save(folder)
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == files


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("begun", ["It is", "It is ", ""])
def test_a_begun_reply_is_left_open(folders, tokenizers, style, begun):
    messages = [QUESTION, {"role": "assistant", "content": begun}]
    theirs = AutoTokenizer.from_pretrained(folders[style])
    expected = theirs.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    if not begun and style in ("llama3", "gemma"):  # transformers also strips the header's newline
        expected = theirs.apply_chat_template([QUESTION], add_generation_prompt=True, tokenize=False)
    assert tokenizers[style].render_chat(messages, continue_final_message=True) == expected


def test_template_variables(folders, tokenizers):
    variables = {"date_string": "1 May 2025"}
    theirs = AutoTokenizer.from_pretrained(folders["llama3"])
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False, **variables)
    assert tokenizers["llama3"].render_chat(CHAT, variables=variables) == expected
    for tokenizer in (tokenizers["qwen3"], tokenizers["qwen2.5"]):
        switched = tokenizer.render_chat(CHAT, variables={"enable_thinking": False})
        assert switched == tokenizer.render_chat(CHAT, thinking=False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"variables": {"date_strnig": ""}}, "no variable 'date_strnig'"),
        ({"variables": {"messages": []}}, "cannot be given"),
        ({"continue_final_message": True}, "only an assistant's"),
    ],
)
def test_options_that_would_be_ignored_are_refused(tokenizers, options, cause):
    with pytest.raises(ValueError, match=cause):
        tokenizers["llama3"].encode_chat(CHAT, **options)


@pytest.mark.parametrize("result", [{"t": "é<|end|>"}, [1, 2], []])
@pytest.mark.parametrize("style", WITH_TOOLS)
def test_a_result_given_as_data_is_encoded_once(tokenizers, style, result):
    chat = [*TOOL_CHAT[:2], {"role": "ipython", "content": result}]
    text = tokenizers[style].render_chat(chat)
    assert json.dumps(result, ensure_ascii=False) in text
    assert f'"{json.dumps(result)}"' not in text


def test_calls_are_spelt_as_the_template_needs_them(with_template):
    calls = "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    source = "{% for m in messages %}{% if m.content is none %}" + calls + "{% endif %}{% endfor %}"
    assert with_template(source).render_chat(TOOL_CHAT) == 'weather{"city": "Malmö"}'
    with pytest.raises(ValueError, match="no place for tools"):
        with_template("{{ messages[0].tool_calls }}").render_chat(TOOL_CHAT)


def test_other_threads_run_while_one_tokenises(tmp_path):
    write_tokenizer(tmp_path, "llama3")
    tokenizer = Tokenizer(tmp_path)
    text = "the end " * 20_000
    pauses = []
    with ThreadPoolExecutor(1) as pool:
        last = started = time.perf_counter()
        encoding = pool.submit(tokenizer.vocabulary.encode, text, add_special_tokens=True)
        while not pauses or not encoding.done():
            pauses.append(time.perf_counter() - last)
            last += pauses[-1]
    assert max(pauses) < 0.8 * (last - started)
    assert encoding.result().ids == tokenizer.encode(text)
