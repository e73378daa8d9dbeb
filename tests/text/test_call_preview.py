"""A preview is the start of the call's arguments as they are finally read, in any form."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fakmodels.text import ReplyReader, Tokenizer
from tests.standins import write_tokenizer
from tests.text.test_calls import as_deepseek, as_deepseek_v3_1, as_gemma_4, as_glm, as_json, as_xml, tool

TEXT = {"type": "string"}
TOOLS = [tool(a=TEXT, b={"type": "integer"}, c={"type": "array", "items": {"properties": {"a": TEXT}}}, z=TEXT)]
FORMS = {
    "json": lambda arguments: f"<tool_call>\n{as_json('add', arguments)}\n</tool_call>",
    "escaped": lambda arguments: (
        f"<tool_call>{json.dumps({'name': 'add', 'arguments': arguments}, indent=1)}</tool_call>"
    ),
    "xml": lambda arguments: f"<tool_call>\n{as_xml('add', arguments)}\n</tool_call>",
    "gemma": lambda arguments: as_gemma_4("add", arguments),
    "glm": lambda arguments: as_glm("add", arguments),
    "deepseek": lambda arguments: f"<｜tool▁calls▁begin｜>{as_deepseek('add', arguments)}<｜tool▁calls▁end｜>",
    "v3.1": lambda arguments: f"<｜tool▁calls▁begin｜>{as_deepseek_v3_1('add', arguments)}<｜tool▁calls▁end｜>",
    "mistral": lambda arguments: f"[TOOL_CALLS]add[ARGS]{json.dumps(arguments)}",
    "function": lambda arguments: f"<function=add>{json.dumps(arguments)}</function>",
    "llama3": lambda arguments: as_json("add", arguments, "parameters"),
    "gpt-oss": lambda arguments: f"<|channel|>commentary to=functions.add<|message|>{json.dumps(arguments)}",
}
AWKWARD = ["a", " ", "\n", '"', "\\", "é", "🦙", "}", "<", "</parameter>", "</tool_call>", "\n<parameter=y>", "2"]
TEXTS = st.lists(st.sampled_from(AWKWARD), max_size=6).map("".join)
VALUES = st.recursive(
    TEXTS | st.sampled_from([None, True, 2, 2.0, 1e-7]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    tokenizers = {}
    for style in ("qwen3", "llama3", "gpt-oss"):
        write_tokenizer(folder := tmp_path_factory.mktemp(style), style)
        tokenizers[style] = Tokenizer(folder)

    def read(form, text, preview_calls=True):
        tokenizer = tokenizers.get(form, tokenizers["qwen3"])
        reader = ReplyReader(tokenizer, tokenizer.encode("Hi"), tools=TOOLS, preview_calls=preview_calls)
        pieces = [piece for token in tokenizer.encode(text, add_special_tokens=False) for piece in reader.feed(token)]
        return [piece.text for piece in pieces if piece.kind in ("tool_name", "arguments")], reader.reply("stop")

    return read


@pytest.mark.parametrize("form", FORMS)
def test_arguments_come_typed_as_they_are_written(read, form):
    (name, *pieces), _ = read(form, FORMS[form]({"a": 'x "é"\n', "b": "2", "c": [{"a": "y"}, []], "z": "Quite long"}))
    assert name == "add" and "Q" in pieces
    assert "".join(pieces).removesuffix('"') == '{"a": "x \\"é\\"\\n", "b": 2, "c": [{"a": "y"}, []], "z": "Quite long'


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=30, derandomize=True, deadline=None)
@given(arguments=st.dictionaries(st.sampled_from("abcdz"), VALUES, max_size=3))
def test_a_preview_is_the_start_of_the_call_and_changes_no_reply(read, form, arguments):
    pieces, reply = read(form, FORMS[form](arguments))
    none, plain = read(form, FORMS[form](arguments), preview_calls=False)
    assert (none, reply.message) == ([], plain.message)
    for call in reply.tool_calls[:1]:
        assert json.dumps(call["function"]["arguments"], ensure_ascii=False)[:-1].startswith("".join(pieces[1:]))


def test_a_draft_in_the_reasoning_and_an_unknown_tool_have_no_preview(read):
    call = FORMS["json"]({"a": "x"})
    assert read("json", f"<think>{call} No.</think>Hi")[0] == read("json", call.replace("add", "sub"))[0] == []
