"""Generated ids become answer, reasoning and tool calls."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders

from fakmodels.text import Piece, Reply, ReplyReader, Tokenizer
from tests.standins import STYLES, write_tokenizer

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TAGGED = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def read(tokenizer, text, prompt="", **options):
    reader = ReplyReader(tokenizer, tokenizer.encode(prompt), **options)
    pieces = [piece for token in tokenizer.encode(text, add_special_tokens=False) for piece in reader.feed(token)]
    pieces += reader.close()
    reply = reader.reply("stop")
    for kind, whole in (("answer", reply.text), ("reasoning", reply.reasoning)):
        assert "".join(piece.text for piece in pieces if piece.kind == kind).strip() == whole.strip()
    return reply


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_streaming(tokenizers, style, raw):
    tokenizer, text = tokenizers[style], " naïve 日本語 🦙"
    ids = tokenizer.encode(text, add_special_tokens=False)
    reader = ReplyReader(tokenizer, [], raw=raw)
    assert "".join(piece.text for token in [*ids, 100_000] for piece in reader.feed(token)) == text
    assert reader.close() == []

    reader = ReplyReader(tokenizer, [], raw=raw)
    assert "".join(piece.text for token in ids[:-1] for piece in reader.feed(token)) == text[:-1]
    assert vars(reader.reply("length")) == vars(Reply(text[:-1] + "\ufffd", "", [], "length", ids[:-1]))


def test_a_decoder_that_strips_the_first_space_loses_none(tmp_path):
    write_tokenizer(tmp_path, "gemma")
    backend = Backend.from_file(str(tmp_path / "tokenizer.json"))
    backend.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback(), decoders.Fuse()])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert read(Tokenizer(tmp_path), " the end of it", prompt="at").text == " the end of it"


@settings(derandomize=True, deadline=None)
@given(ids=st.lists(st.integers(0, 330), max_size=30), style=st.sampled_from(["qwen3", "gpt-oss", "llama3"]))
def test_any_ids_read_as_they_decode(tokenizers, ids, style):
    raw, parsed = (ReplyReader(tokenizers[style], [], raw=raw, tools=True) for raw in (True, False))
    for token in ids:
        raw.feed(token)
        parsed.feed(token)
    assert raw.reply("length").text == tokenizers[style].decode(ids)
    assert "<|" not in parsed.reply("length").text


@settings(derandomize=True, deadline=None)
@given(text=st.text("ab é<\n", max_size=20), stop=st.text("ab é<\n", min_size=1, max_size=3), tools=st.booleans())
def test_stop_strings(tokenizers, text, stop, tools):
    assert read(tokenizers["qwen3"], text, stop=[stop, "zz"], tools=tools).text == text.partition(stop)[0]


def test_a_possible_stop_is_held_back(tokenizers):
    reader = ReplyReader(tokenizers["qwen3"], [], stop=["END"])
    steps = [(reader.feed(token), reader.stopped) for token in tokenizers["qwen3"].encode("EXEND!")]
    assert steps == [([], False), ([Piece("EX", "answer")], False), ([], False), ([], False), ([], True), ([], True)]


@pytest.mark.parametrize("style", ["qwen3", "llama3"])  # the tags as tokens, and spelt out
def test_thinking(tokenizers, style):
    reply = read(tokenizers[style], "<think>\nSTOP a < b\n</think>\n\nUse <think>.STOP", stop=["STOP"])
    assert (reply.reasoning, str(reply)) == ("STOP a < b", "Use <think>.")
    reply = read(tokenizers[style], "Hm.</think>Yes.", prompt="assistant\n<think>\n")
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")
    assert read(tokenizers[style], "Yes.", prompt="<think>\n\n</think>\n\n").text == "Yes."
    assert read(tokenizers[style], "<think>Hm.</think>", raw=True).text == "<think>Hm.</think>"


def test_channels(tokenizers):
    tokenizer, text = tokenizers["gpt-oss"], ANALYSIS + "<|channel|>final<|message|>Yes."
    reply = read(tokenizer, text, prompt="<|start|>assistant")
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")
    ids = tokenizer.encode(text)
    for cut in range(len(ids)):
        reply = read(tokenizer, tokenizer.decode(ids[:cut]))
        assert "Hm.".startswith(reply.reasoning)
        assert "Yes.".startswith(reply.text)
    assert read(tokenizer, "Hm.", prompt="<|start|>assistant<|channel|>analysis<|message|>").reasoning == "Hm."


@pytest.mark.parametrize(
    ("style", "text", "answer", "count"),
    [
        ("qwen3", f"<think>Hm.</think>\n\nAdding.\n{TAGGED}\n{TAGGED}", "Adding.", 2),
        ("qwen2.5", TAGGED, "", 1),
        ("llama3", '<|python_tag|>{"name": "add", "parameters": {"a": 1}}', "", 1),
        ("gpt-oss", ANALYSIS + '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":1}', "", 1),
        ("gpt-oss", ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}', "", 1),
        ("gpt-oss", '<|channel|>commentary to=functions.add<|message|>{"a":', '{"a":', 0),
        ("qwen3", "<tool_call>\n{oops}\n</tool_call> Sorry.", None, 0),
        ("qwen3", '<tool_call>\n{"name": "add", "argu', None, 0),
        ("llama3", '{"name": "Ada", "age": 36}', None, 0),
    ],
)
def test_tool_calls(tokenizers, style, text, answer, count):
    reply = read(tokenizers[style], text, tools=True)
    assert (reply.text, reply.tool_calls) == (text if answer is None else answer, [CALL] * count)


def test_calls_are_text_when_no_tools_were_offered(tokenizers):
    assert read(tokenizers["qwen3"], TAGGED).text == TAGGED


@pytest.mark.parametrize("style", STYLES)
def test_a_reply_goes_back_into_the_chat(tokenizers, style):
    question = {"role": "user", "content": "Sum?"}
    reply = Reply("Two.", "Hm.", [], "stop", [])
    assert "Two." in tokenizers[style].render_chat([question, reply.message, question])
    if style != "gemma":
        reply = Reply("Adding.", "Hm.", [CALL], "stop", [])
        assert '{"a": 1}' in tokenizers[style].render_chat([question, reply.message, {"role": "tool", "content": "2"}])


def test_a_preamble_is_for_the_user_and_the_final_answer_ends_the_reply(tokenizers):
    preamble = "<|channel|>commentary<|message|>Plan.<|end|><|start|>assistant"
    text = f"{ANALYSIS}{preamble}{ANALYSIS}<|channel|>final<|message|>Yes.<|end|><|start|>user<|message|>More?"
    reply = read(tokenizers["gpt-oss"], text, stop=[".!"])
    assert (reply.reasoning, reply.text) == ("Hm.\n\nHm.", "Plan.\n\nYes.")
    assert tokenizers["gpt-oss"].decode(reply.ids).endswith("Yes.<|end|>")


@pytest.mark.parametrize(
    ("begun", "text", "expected"),
    [
        ("It is", " <think>", ("", " <think>", [])),
        ("<think>So", " far.</think>Yes.", ("far.", "Yes.", [])),
        (TAGGED[:20], TAGGED[20:], ("", "", [CALL])),
    ],
)
def test_a_begun_reply_goes_on_where_it_was(tokenizers, begun, text, expected):
    reply = read(tokenizers["qwen3"], text, prompt=begun, begun=begun, tools=True, stop="is")
    assert (reply.reasoning, reply.text, reply.tool_calls) == expected


@pytest.mark.parametrize(
    ("style", "begun", "text"), [("llama3", '{"a":', " 1}"), ("qwen3", "<tool_call>no</tool_", "call><tool_call>nor")]
)
def test_a_begun_reply_that_proves_to_be_no_call_is_not_repeated(tokenizers, style, begun, text):
    assert read(tokenizers[style], text, prompt=begun, begun=begun, tools=True).text == text


@pytest.mark.parametrize(("after", "answer"), [("\n\n    return 1", "    return 1"), (" Yes.", "Yes.")])
def test_an_indent_after_the_reasoning_is_kept(tokenizers, after, answer):
    assert read(tokenizers["qwen3"], "<think>Hm.</think>" + after).text == answer
