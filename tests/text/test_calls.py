"""Each form of tool call, written here as its makers describe it, reads back as the call that it was."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fakmodels.text import ReplyReader, reply_markup
from fakmodels.text import calls as calls_module
from tests.text.test_reader import ANALYSIS, read

QUESTION = [{"role": "user", "content": "Sum?"}]
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def tool(name="add", /, **properties):
    return {"name": name, "description": "Any", "parameters": {"type": "object", "properties": properties}}


def functions(reply):
    """As JSON, in which 1, 1.0 and true differ."""
    return json.dumps([call["function"] for call in reply.tool_calls])


def as_json(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


def as_xml(name, arguments):
    values = {key: json.dumps(value) if isinstance(value, list | dict) else value for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<function={name}>\n{parameters}</function>"


def as_python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def as_function_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_function_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_function_gemma, value)) + "]"
    return f"<escape>{value}<escape>" if isinstance(value, str) else json.dumps(value)


def as_gemma_4(name, arguments):
    body = as_function_gemma(arguments).replace("<escape>", '<|"|>').replace("null", "None")
    return f"<|tool_call>call:{name}{body}<tool_call|>"


def as_deepseek(name, arguments):
    return (
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{json.dumps(arguments)}\n```<｜tool▁call▁end｜>"
    )


def as_deepseek_v3_1(name, arguments):
    return f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{json.dumps(arguments)}<｜tool▁call▁end｜>"


def bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def as_dsml(name, arguments):
    lines = [f'<｜DSML｜invoke name="{name}">']
    for key, value in arguments.items():
        is_string = json.dumps(isinstance(value, str))
        lines.append(f'<｜DSML｜parameter name="{key}" string="{is_string}">{bare(value)}</｜DSML｜parameter>')
    return "\n".join([*lines, "</｜DSML｜invoke>"])


def as_glm(name, arguments, gap=""):
    lines = [f"<tool_call>{name}"]
    for key, value in arguments.items():
        lines += [f"<arg_key>{key}</arg_key>", f"<arg_value>{bare(value)}</arg_value>"]
    return gap.join([*lines, "</tool_call>"])


def as_channel(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(arguments)}"


# For each form: a tokenizer, how one call is written, what stands between two, and what stands around them all.
FORMS = {
    "tagged json": ("qwen3", lambda *call: f"<tool_call>\n{as_json(*call)}\n</tool_call>", "\n", "{}"),
    "tagged xml": ("qwen3", lambda *call: f"<tool_call>\n{as_xml(*call)}\n</tool_call>", "\n", "{}"),
    "xml that is only closed": ("qwen3", lambda *call: f"{as_xml(*call)}\n</tool_call>", "\n", "{}"),
    "bare json": ("llama3", lambda *call: as_json(*call, "parameters"), "; ", "{}"),
    "json after python_tag": ("llama3", lambda *call: as_json(*call, "parameters"), "; ", "<|python_tag|>{}"),
    "json list": ("llama3", as_json, ", ", "[{}]"),
    "json list on lines": ("llama3", as_json, ",\n  ", "[\n  {}\n]"),
    "function tag": ("llama3", lambda name, values: f"<function={name}>{json.dumps(values)}</function>", "", "{}"),
    "python list": ("llama3", as_python, ", ", "[{}]"),
    "built-in": ("llama3", lambda name, values: as_python(f"{name}.call", values), ", ", "<|python_tag|>[{}]"),
    "tool_code": ("gemma", lambda *call: f"```tool_code\n{as_python(*call)}\n```", "\n", "{}"),
    "function gemma": (
        "gemma",
        lambda name, values: f"<start_function_call>call:{name}{as_function_gemma(values)}<end_function_call>",
        "",
        "{}",
    ),
    "gemma 4": ("gemma4", as_gemma_4, "", "{}"),
    "mistral list": ("ministral", as_json, ", ", "[TOOL_CALLS] [{}]"),
    "ministral": ("ministral", lambda name, values: f"[TOOL_CALLS]{name}[ARGS]{json.dumps(values)}", "", "{}"),
    "with ids": (
        "ministral",
        lambda name, values: f"[TOOL_CALLS]{name}[CALL_ID]a1[ARGS]{json.dumps(values)}",
        "",
        "{}",
    ),
    "python lines": ("olmo3", as_python, "\n", "<function_calls>{}</function_calls>"),
    "open list": ("granite3", as_json, ", ", "<|tool_call|>[{}]"),
    "closed list": ("phi4", as_json, ", ", "<|tool_call|>[{}]<|/tool_call|>"),
    "deepseek": ("qwen3", as_deepseek, "\n", "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>"),
    "deepseek v3.1": ("deepseek3.1", as_deepseek_v3_1, "", "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>"),
    "dsml": ("deepseek3.2", as_dsml, "\n", "\n\n<｜DSML｜function_calls>\n{}\n</｜DSML｜function_calls>"),
    "glm": ("glm", as_glm, "", "{}"),
    "glm on lines": ("glm", lambda *call: as_glm(*call, gap="\n"), "\n", "{}"),
    "channels": ("gpt-oss", as_channel, "<|end|><|start|>assistant", ANALYSIS + "{}"),
}
PARTS = ["a", "é", " ", "\n", '"', "'", "\\", "7", "true", "}", "]", ",b:", "f(x=", "</tool_call>", "</function>"]
PARTS += ["[TOOL_CALLS]", "</function_calls>", "<tool_call|>", ":None,"]
STRINGS = st.lists(st.sampled_from(PARTS), max_size=4).map("".join)
SCALARS = STRINGS | st.booleans() | st.integers(-99, 99) | st.sampled_from([0.5, -2.0, 1e-9])
KEYS = st.sampled_from(["a", "from", "max-size", "name"])
VALUES = SCALARS | st.lists(SCALARS | st.none(), max_size=2) | st.dictionaries(KEYS, SCALARS, max_size=2)


@pytest.mark.parametrize("form", FORMS)
@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    calls=st.dictionaries(st.sampled_from(["add", "look-up"]), st.dictionaries(KEYS, VALUES, max_size=3), min_size=1)
)
def test_a_call_reads_back(tokenizers, form, calls):
    style, write, between, around = FORMS[form]
    text = around.format(between.join(write(name, arguments) for name, arguments in calls.items()))
    tools = [
        tool(name, **{key: {"type": TYPES[type(value)]} for key, value in arguments.items()})
        for name, arguments in calls.items()
    ]
    reply = read(tokenizers[style], text, tools=tools)
    assert functions(reply) == json.dumps([{"name": name, "arguments": values} for name, values in calls.items()])
    assert reply.text == ""


@pytest.mark.parametrize("form", FORMS)
def test_a_call_that_is_cut_short_is_never_a_different_call(tokenizers, form):
    style, write, _, around = FORMS[form]
    arguments = {"a": 12, "b": "xy"}
    ids = tokenizers[style].encode(around.format(write("add", arguments)), add_special_tokens=False)
    for length in range(len(ids)):
        reader = ReplyReader(tokenizers[style], [], tools=[tool()])
        for token in ids[:length]:
            reader.feed(token)
        reply = reader.reply("length")
        assert functions(reply) in ("[]", json.dumps([{"name": "add", "arguments": arguments}]))
        assert "add" not in reply.text or reply.text.startswith("[add")  # at most the start of an opener is left


def test_an_answer_in_json_that_is_cut_short_is_kept(tokenizers):
    for text in ('{"name": "Ada", "ag', '```json\n{"a": ', 'Here: [{"name": "Ada"'):
        reader = ReplyReader(tokenizers["llama3"], [], tools=[tool()])
        for token in tokenizers["llama3"].encode(text):
            reader.feed(token)
        assert reader.reply("length").text == text


ADD = as_json("add", {"a": "x", "b": 2})
XML = "<tool_call>\n<function=add>\n<parameter=a>\nx\n{}<parameter=b>\n2\n{}</tool_call>".format


@pytest.mark.parametrize(
    ("style", "text", "answer"),
    [
        ("llama3", f"{ADD}\n\nMore?", "More?"),
        ("llama3", f"Adding. {ADD} {{braces}}", "Adding. {braces}"),
        ("llama3", f"<|python_tag|>{ADD} More?", "More?"),
        ("llama3", '<function=add>{"a": "x", "b": 2}', ""),
        ("qwen2.5", f"```json\n{ADD}\n```\nDone.", "Done."),
        ("qwen2.5", f"<tools>\n{ADD}\n</tools>", ""),
        ("qwen2.5", f"<function_call>{ADD}</function_call>", ""),
        ("qwen2.5", f"<tool_call>\n{ADD}", ""),
        ("qwen2.5", "<tool_call>{'name': 'add', 'arguments': {'a': 'x', 'b': 2}}</tool_call>", ""),
        ("qwen3", XML("", "</parameter>\n</function>\n"), ""),
        ("qwen3", XML("</parameter>\n", "</function>\n"), ""),
        ("qwen3", XML("</parameter>\n", "</parameter>\n"), ""),
        ("qwen3", XML("</parameter>\n", "</parameter>\n</function>\n</function_invocation>\n"), ""),
        ("gemma4", '<|tool_call>call:add{a:"x","b": 2}<tool_call|><tool_call|>', ""),
        ("gemma4", "<|tool_call>call:add{a='x', b=2}<tool_call|>", ""),
        ("gemma4", '<|tool_call>call:add{<|"|>a<|"|>:x,b:2}', ""),
        ("ministral", '[TOOL_CALLS]add{"a": "x", "b": 2}Done.', "Done."),
        ("ministral", f"[TOOL_CALLS][{ADD}]\n\nDone.", "Done."),
        ("phi4", f"functools[{ADD}]", ""),
    ],
)
def test_the_usual_slips_are_read_as_calls(tokenizers, style, text, answer):
    reply = read(tokenizers[style], text, tools=[tool()])
    assert (functions(reply), reply.text) == (f"[{ADD}]", answer)


@pytest.mark.parametrize("text", [f"{ADD} is the form.", f"```json\n{ADD}\n```", f" <tools>{ADD}</tools>"])
def test_json_about_a_tool_that_is_not_on_offer_is_text(tokenizers, text):
    assert read(tokenizers["llama3"], text, tools=[tool("other")]).text == text


def test_gemmas_quotes_mix(tokenizers):
    text = """<|tool_call>call:add{a:{"k": 'it\\'s "x"'},b:['}',<|"|>\\n"<|"|>,None]}<tool_call|>"""
    [call] = read(tokenizers["gemma4"], text, tools=[tool()]).tool_calls
    assert call["function"]["arguments"] == {"a": {"k": 'it\'s "x"'}, "b": ["}", '\\n"', None]}


DRAFT, MEANT = (f"<tool_call>\n{as_xml('add', {'a': value})}\n</tool_call>" for value in (7, 2))


@pytest.mark.parametrize(
    ("text", "reasoning", "values"),
    [
        (f"Hm.\n{MEANT}\n{MEANT}\n", "Hm.", [2, 2]),
        (f"Hm.\n{MEANT.removeprefix('<tool_call>')}", "Hm.", [2]),
        (f"{DRAFT} No.\n{MEANT}", f"{DRAFT} No.", [2]),
        (f"{DRAFT}\n</think>{MEANT}", DRAFT, [2]),
        (f"{DRAFT} No.", f"{DRAFT} No.", []),
        (f"I use <tool_call> here.</think>{MEANT}", "I use <tool_call> here.", [2]),
    ],
)
def test_a_call_in_the_reasoning_counts_only_if_the_reply_ends_with_it(tokenizers, text, reasoning, values):
    reply = read(tokenizers["qwen3"], text, prompt="<think>\n", tools=[tool()])
    assert (reply.reasoning, reply.text) == (reasoning, "")
    assert [call["function"]["arguments"]["a"] for call in reply.tool_calls] == values


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"a": "' + "</tool_call>" * 3000,
        (ADD + " and ") * 1500,
        "<tool_call>x</tool_call>" * 3000,
    ],
    ids=["closers in a string", "calls and remarks", "no calls"],
)
def test_a_reply_is_parsed_a_bounded_number_of_times(tokenizers, monkeypatch, text):
    lengths, read_calls = [], calls_module.read_calls
    monkeypatch.setattr(calls_module, "read_calls", lambda *args: lengths.append(len(args[1])) or read_calls(*args))
    ReplyReader(tokenizers["llama3"], [], tools=[tool()], begun=text).close()
    assert 0 < sum(lengths) <= 257 * len(text)


SCRAPS = ["<tool_call>", "</tool_call>", "<function=", "</function>", "<parameter=", ">", "[add(", "x=", ")", "]", "{"]
SCRAPS += ["[TOOL_CALLS]", "[ARGS]", "<function_calls>", "</function_calls>", "<|tool_call>call:", "<tool_call|>", "}"]


@settings(derandomize=True, deadline=None)
@given(
    text=st.lists(st.sampled_from([*SCRAPS, '[{"name"', "```tool_code", "```", '"', " ", "_0"]), max_size=8).map(
        "".join
    )
)
def test_what_is_no_call_stays_in_the_answer(tokenizers, text):
    reply = read(tokenizers["llama3"], text, tools=[tool()])
    assert reply.tool_calls or reply.text == text


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "3", 3),
        ({"$ref": "#/properties/b"}, "3", "3"),
        ({"$ref": "#/properties/a"}, "3", 3),
        ({"anyOf": [*[{"$ref": "#/properties/a"}] * 2000, {"type": "string"}]}, "3", "3"),  # each is followed once
        ({"anyOf": [{"anyOf": [{"anyOf": [{"anyOf": [{"$ref": "#/properties/b"}]}]}]}]}, "3", "3"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "2.0", 2),
        ({"type": "integer"}, "two", "two"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array", "items": {"type": "integer"}}, "['1', 2]", [1, 2]),
        ({}, "true", True),
        ({}, "1, 2", "1, 2"),
    ],
)
def test_the_schema_types_a_bare_value(tokenizers, schema, written, expected):
    reply = read(tokenizers["qwen3"], as_xml("add", {"a": written}), tools=[tool(a=schema, b={"type": "string"})])
    assert functions(reply) == json.dumps([{"name": "add", "arguments": {"a": expected}}])


def test_the_schema_types_json_too(tokenizers):
    offered = tool(a={"type": "integer"}, b={"type": "string"}, c={"type": "boolean"})
    reply = read(tokenizers["llama3"], as_json("add", {"a": "2", "b": 90210, "c": "true", "d": "4"}), tools=[offered])
    assert functions(reply) == json.dumps([{"name": "add", "arguments": {"a": 2, "b": "90210", "c": True, "d": "4"}}])


@pytest.mark.parametrize(
    ("style", "text"),
    [("llama3", "<|python_tag|>print(a=1)"), ("gpt-oss", "<|channel|>analysis to=python code<|message|>print(a=1)")],
)
def test_bare_code_goes_to_the_interpreter(tokenizers, style, text):
    reply = read(tokenizers[style], text, tools=[tool("python", source={"type": "string"})])
    assert functions(reply) == json.dumps([{"name": "python", "arguments": {"source": "print(a=1)"}}])


def test_calls_stream_in_their_place(tokenizers):
    tokenizer = tokenizers["qwen3"]
    reader = ReplyReader(tokenizer, [], tools=[tool()])
    text = f"A<tool_call>oops</tool_call><tool_call>{as_json('add', {})}</tool_call>B"
    pieces = [piece for token in tokenizer.encode(text) for piece in reader.feed(token)]
    assert [piece.text or piece.call["function"]["name"] for piece in pieces] == [
        "A",
        "<tool_call>oops</tool_call>",
        "add",
        "B",
    ]


@pytest.mark.parametrize("style", ["llama3", "qwen2.5", "qwen3", "gpt-oss"])
def test_text_in_the_markup_is_read_as_it_says(tokenizers, style):
    tokenizer, tools = tokenizers[style], [tool()]
    prompt = tokenizer.encode_chat(QUESTION, tools=tools)
    markup = reply_markup(tokenizer, prompt, tools)
    assert bool(markup.reasoning_start) == (style in ("qwen3", "gpt-oss"))
    reasoning = "Hm." if markup.reasoning_start else ""
    thought = reasoning and markup.reasoning_start + reasoning + markup.reasoning_end
    call = f'{markup.before_name}add{markup.before_arguments}{{"a": 1}}{markup.after_arguments}'
    assert call in tokenizer.render_chat(
        [*QUESTION, {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}], tools=tools
    )

    reply = read(tokenizer, thought + call, tokenizer.decode(prompt), tools=tools)
    assert (reply.reasoning, functions(reply)) == (reasoning, '[{"name": "add", "arguments": {"a": 1}}]')
    reply = read(tokenizer, thought + markup.answer_start + "Yes.", tokenizer.decode(prompt), tools=tools)
    assert (reply.reasoning, reply.text) == (reasoning, "Yes.")
