"""Any chat and any tool that OpenAI's API allows makes a prompt, with all of its text."""

import json
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fakmodels.text import label_chat
from tests.standins import STYLES
from tests.text.own_markup import OWN_MARKUP
from tests.text.test_labels import TOOLS, chatml, learnt_runs

QUESTION = {"role": "user", "content": "Sum?"}
REFUSE = "{{{{ raise_exception('No') if {} }}}}".format
COUNT_TURNS = (
    "{% for m in messages[(messages[0].role == 'system') | int :] if m.role != 'tool' and not m.tool_calls %}"
    + REFUSE("m.role != loop.cycle('user', 'assistant') or m.role == 'assistant' and not m.content")
    + "{% endfor %}"
)
CALLS = "{{ tools | tojson }}" + chatml("{{ m.tool_calls | tojson if m.tool_calls else m.content }}<|im_end|>")
# Habits of published templates.
HABITS = {
    "has no system turn": chatml(REFUSE("m.role == 'system'") + "{{ m.content }}<|im_end|>"),
    "needs a question": REFUSE("'user' not in messages | map(attribute='role')") + CALLS,
    "counts turns without calls": COUNT_TURNS + CALLS,
    "keeps the last system message": "{{ messages | selectattr('role', 'eq', 'system') | list | last }}"
    + chatml("{{ m.content if m.role != 'system' }}<|im_end|>"),
    "writes the system message before a last question": chatml(
        "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "{{ m.content if m.role != 'system' }}<|im_end|>"
    ),
}


@st.composite
def chats(draw):
    """A chat, and the words in it."""
    numbers, words, messages = count(), [], []

    def word():
        words.append(f"word{next(numbers)}x")
        return words[-1]

    kinds = ["system", "developer", "user", "assistant", "empty", "refusal", "calls", "calls", "function"]
    for kind in draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=6)):
        if kind == "calls":
            ids = [f"call_{next(numbers)}" for _ in range(draw(st.integers(1, 3)))]
            spellings = st.sampled_from(['{"a": "WORD"}', '{"a": "WORD', '["WORD"]'])
            functions = [{"name": "add", "arguments": draw(spellings).replace("WORD", word())} for _ in ids]
            calls = [{"id": id, "type": "function", "function": each} for id, each in zip(ids, functions, strict=True)]
            text = word() if draw(st.booleans()) else None
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
            messages += [{"role": "tool", "tool_call_id": id, "content": word()} for id in draw(st.permutations(ids))]
        elif kind == "function":
            if draw(st.booleans()):
                messages.append({"role": "assistant", "function_call": {"name": word(), "arguments": "{}"}})
            messages.append({"role": "function", "name": "add", "content": word()})
        elif kind == "refusal":
            spellings = [{"refusal": word()}, {"content": [{"type": "refusal", "refusal": words[-1]}]}]
            messages.append({"role": "assistant"} | draw(st.sampled_from(spellings)))
        elif kind == "empty":
            messages.append({"role": draw(st.sampled_from(["system", "user", "assistant"])), "content": ""})
        else:
            messages.append({"role": kind, "content": word()})
    return messages, words


def assert_nothing_is_dropped(tokenizer, messages, words, tools):
    prompt = tokenizer.render_chat(messages, tools=tools)
    assert [word for word in words if word not in prompt] == []


@pytest.mark.parametrize("style", [*STYLES, *OWN_MARKUP])
@settings(max_examples=40)
@given(chat=chats(), with_tools=st.booleans())
def test_any_order_of_messages_keeps_its_text(tokenizers, style, chat, with_tools):
    assert_nothing_is_dropped(tokenizers[style], *chat, TOOLS if with_tools and style != "gemma" else None)


@pytest.mark.parametrize("habit", HABITS)
def test_any_order_keeps_its_text_under_strict_templates(with_template, habit):
    tokenizer = with_template(HABITS[habit])

    @settings(max_examples=40)
    @given(chat=chats())
    def check(chat):
        assert_nothing_is_dropped(tokenizer, *chat, None)

    check()


def test_system_messages_keep_their_place(tokenizers):
    one, two, three = ({"role": "system", "content": text} for text in ("One.", "Two.", "Three."))
    chat = [one, two, QUESTION, three]
    assert tokenizers["gemma"].render_chat(chat) == (
        "<bos><start_of_turn>user\nOne.\n\nTwo.\n\nSum?\n\nThree.<end_of_turn>\n<start_of_turn>model\n"
    )
    assert tokenizers["qwen3"].render_chat(chat).count("<|im_start|>system") == 3


def test_calls_are_made_and_learnt_one_at_a_time_where_the_template_takes_one(tokenizers):
    tokenizer = tokenizers["llama3"]
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in ("add", "sub")]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in ("sub", "add")]
    chat = [QUESTION, {"role": "assistant", "content": "I will add.", "tool_calls": calls}, *results]
    prompt = tokenizer.render_chat(chat)
    said = ["I will add.", '"add"', "ADD", '"sub"', "SUB"]
    assert sorted(said, key=prompt.index) == said
    learnt = learnt_runs(tokenizer, label_chat(tokenizer, chat))
    assert learnt == [f'{{"name": "{name}", "parameters": {{}}}}<|eot_id|>' for name in ("add", "sub")]


def test_broken_arguments_are_context_and_are_never_learnt(tokenizers):
    def chat(arguments):
        calling = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": arguments}]}
        return [QUESTION, calling, {"role": "tool", "content": "No."}, {"role": "assistant", "content": "Sorry."}]

    tokenizer = tokenizers["qwen2.5"]
    assert tokenizer.render_chat(chat(json.dumps('{"a": 1}'))) == tokenizer.render_chat(chat({"a": 1}))
    labelled = label_chat(tokenizer, chat('{"a":'), learn=[False, False, False, True])
    assert learnt_runs(tokenizer, labelled) == ["Sorry.<|im_end|>"]
    with pytest.raises(ValueError, match="call to add are not a valid JSON object"):
        label_chat(tokenizer, chat('{"a":'))


SCHEMAS = [
    True,
    {},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"enum": ["a", None], "default": None},
    {"oneOf": [{"type": "boolean"}, {"type": "array"}], "default": [1]},
    {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    {"type": ["string", "null"], "description": None},
    {"type": "array", "items": True},
    {"type": "array", "items": [{"type": "string"}]},
    {"type": "array", "items": {"type": ["string", "null"]}},
    {"type": "object", "additionalProperties": True},
    {"type": "object", "properties": {"inner": True}},
    {"$ref": "#"},
]
FUNCTIONS = [
    {},
    {"description": None, "parameters": None, "strict": None},
    {"parameters": {}},
    {"parameters": {"type": "object"}},
    *({"parameters": {"type": "object", "properties": {"speed": schema}}} for schema in SCHEMAS),
]


@pytest.mark.parametrize("style", ["gpt-oss", "qwen3", "olmo3"])
def test_any_tool_is_offered(tokenizers, style):
    for function in FUNCTIONS:
        prompt = tokenizers[style].render_chat([QUESTION], tools=[{"name": "fan_on"} | function])
        assert "fan_on" in prompt and ("speed" in prompt) == ("speed" in str(function))
    assert '{"name": "fan_on"}' in tokenizers["qwen3"].render_chat([QUESTION], tools=[{"name": "fan_on"}])
