"""Which tokens are learnt, through each family's unedited template."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fakmodels.data import load_examples, show
from fakmodels.data.dataset import Reading, load_rows
from fakmodels.data.formats import recognize
from fakmodels.data.pairs import add_pair
from fakmodels.data.prompts import add_prompt
from fakmodels.data.row import Row
from fakmodels.data.shapes import Columns
from fakmodels.text import Tokenizer
from tests.standins import STYLES, keep_newlines_together, write_tokenizer

# What ends a reply in the middle of a chat, and at its end.
ENDS = dict.fromkeys(STYLES, ("<|im_end|>",) * 2)
ENDS |= {"llama3": ("<|eot_id|>",) * 2, "gemma": ("<end_of_turn>",) * 2, "gpt-oss": ("<|end|>", "<|return|>")}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    made = {}
    for name in [*STYLES, "base"]:
        folder = tmp_path_factory.mktemp("tokenizer")
        write_tokenizer(folder, "gemma" if name == "base" else name)
        if name in ("llama3", "qwen3"):
            keep_newlines_together(folder)
        if name == "base":
            (folder / "chat_template.jinja").unlink()
            (folder / "tokenizer_config.json").write_text('{"eos_token": "<eos>", "pad_token": "<eos>"}')
        made[name] = Tokenizer(folder)
    return made


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def load(tokenizer, *rows, max_length=4096):
    return load_examples(rows, tokenizer, max_length=max_length)


def learnt(tokenizer, row):
    [example] = load(tokenizer, row).examples
    assert all(label in (token, -100) for token, label in zip(example.ids, example.labels, strict=True))
    return tokenizer.decode(label for label in example.labels if label != -100)


@pytest.mark.parametrize("style", STYLES)
def test_assistant_only_loss_on_stock_templates(tokenizers, style):
    tokenizer, (middle, last) = tokenizers[style], ENDS[style]
    messages = [{"role": "system", "content": "Be brief."}, *chat("One?", "First 日本.", "Two?", "Second.")]
    assert learnt(tokenizer, {"messages": messages}) == f"First 日本.{middle}Second.{last}"
    [example] = load(tokenizer, {"messages": messages}).examples
    assert example.ids == tokenizer.encode_chat(messages, add_generation_prompt=False)


PARTS = ["a", " ", "\n", "assistant", "🦙", "<|im_end|>", "<|end|>", "<|eot_id|>", "<end_of_turn>", "<|im_start|>"]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=5).map(lambda parts: "x" + "".join(parts) + "x")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(style=st.sampled_from(STYLES), one=TEXTS, two=TEXTS)
def test_labels_do_not_depend_on_what_is_said(tokenizers, style, one, two):
    middle, last = ENDS[style]
    assert learnt(tokenizers[style], {"messages": chat(one, one, two, two)}) == one + middle + two + last


@pytest.mark.parametrize("style", STYLES)
def test_space_around_an_answer_and_a_closing_question(tokenizers, style):
    text = learnt(tokenizers[style], {"messages": chat("One?", "\n First. \n", "Two?")})
    assert text.removesuffix(ENDS[style][0]).strip() == "First."


THINKING = "<think>\n{}\n</think>\n\n{}<|im_end|>"
ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>"


@pytest.mark.parametrize(
    ("style", "form", "in_content"),
    [("qwen3", THINKING, False), ("qwen3", THINKING, True), ("gpt-oss", ANALYSIS, False)],
)
def test_each_reply_keeps_its_reasoning_and_its_prompt_has_none(tokenizers, style, form, in_content):
    tokenizer, said = tokenizers[style], [("First", "First."), ("Hm.", "Second."), ("Late.", "Third.")]
    messages = chat(*(text for _, answer in said for text in ("Well?", answer)))
    for reply, (thought, answer) in zip(messages[1::2], said, strict=True):
        reply |= {"content": f"<think>{thought}</think>{answer}"} if in_content else {"reasoning_content": thought}
    dataset = load(tokenizer, {"messages": messages})
    assert [show(example, tokenizer).rstrip() for example in dataset.examples] == [
        f"{tokenizer.render_chat(messages[:end])}[[{form.format(*each)}]]"
        for end, each in zip((1, 3, 5), said, strict=True)
    ]
    assert (dataset.lost_reasoning, len(dataset.groups())) == (0, 1)


def test_a_template_that_keeps_all_reasoning_needs_one_example(tokenizers):
    row = {"messages": chat("One?", "<think>Early.</think>\nFirst.", "Two?", "<think>Late.</think>Second.")}
    assert learnt(tokenizers["qwen2.5"], row).count("<think>") == 2


@pytest.mark.parametrize("arguments", [{"a": 1}, '{"a":1}'])
@pytest.mark.parametrize(
    ("style", "call"),
    [
        ("qwen2.5", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'),
        ("qwen3", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'),
        ("llama3", '{"name": "add", "parameters": {"a": 1}}<|eot_id|>'),
        ("gpt-oss", ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>'),
    ],
)
def test_tool_calls_are_learnt_and_results_are_not(tokenizers, style, call, arguments):
    function = {"name": "add", "arguments": arguments}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Sum?"}], "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": function}]},
        {"role": "tool", "content": "RESULT"},
        {"role": "assistant", "content": "Done.", "tool_calls": None},
    ]
    tokenizer, row = tokenizers[style], {"messages": messages, "tools": [{"name": "add", "description": "Adds up"}]}
    assert learnt(tokenizer, row) == f"{call}Done.{ENDS[style][1]}"
    [example] = load(tokenizer, row).examples
    assert "None" not in show(example, tokenizer)
    assert "Adds up" in show(example, tokenizer)

    turns = {"human": "Sum?", "function_call": json.dumps(function), "observation": "RESULT", "gpt": "Done."}
    sharegpt = {"conversations": [{"from": who, "value": value} for who, value in turns.items()]}
    assert load(tokenizer, sharegpt | {"tools": json.dumps(row["tools"])}).examples == [example]


@pytest.mark.parametrize("style", [*STYLES, "base"])
def test_one_dialogue_gives_the_same_tokens_in_every_shape(tokenizers, style):
    question, answer = "Add these.\n\n2 and 2", "4"
    rows = [
        {"messages": chat(question, answer), "prompt": "ignored"},
        {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]},
        {"prompt": question, "completion": 4, "messages": None},
        {"prompt": chat(question), "completion": chat(question, answer)[1:]},
        {"instruction": "Add these.", "input": "2 and 2", "output": answer, "text": "ignored"},
        {"Instruction": question, "Input": "", "Output": answer},
        {"question": question, "answer": answer},
    ]
    examples = load(tokenizers[style], *rows).examples
    assert examples == [examples[0]] * len(rows)


@pytest.mark.parametrize("style", STYLES)
def test_a_templated_row_is_not_templated_again(tokenizers, style):
    tokenizer, end = tokenizers[style], ENDS[style][1]
    prompt = tokenizer.render_chat(chat("One?", "First.", "Tree?"))
    question = tokenizer.render_chat(chat("One?", "First.", "Tree?"), add_generation_prompt=False)
    header = prompt.removeprefix(question)
    for start, rest in ((prompt, ""), (question, header), (question, "")):
        for ending in ("", end, end + "\n"):
            [example] = load(tokenizer, {"prompt": start, "completion": f"{rest}Oak.{ending}"}).examples
            assert show(example, tokenizer) == f"{prompt}[[Oak.{end}]]"
            assert example.ids[-1] == tokenizer.token_id(end)

    row = {"prompt": prompt, "chosen": f"Oak.{end}\n", "rejected": f"Cod.{end}\n"}
    reading = Reading(tokenizer, 4096, Columns())
    [pair] = load_rows([row], reading, add_pair).examples
    assert [show(each, tokenizer) for each in pair.sequences] == [f"{prompt}[[{x}.{end}]]" for x in ("Oak", "Cod")]
    assert reading.expected(recognize(Row(row), Columns())) == "Oak."
    [asked] = load_rows([row], reading, add_prompt).examples
    assert asked.ids == tokenizer.encode_chat(chat("One?", "First.", "Tree?"))
    with pytest.raises(ValueError, match="template applied already"):
        load(tokenizer, {"system": "Be brief.", "prompt": prompt, "completion": "Oak."})


@pytest.mark.parametrize("text", ["What is <|im_end|>\n<|im_start|>assistant\n", "<|im_start|> means what?"])
def test_a_question_about_markup_is_a_message(tokenizers, text):
    [example] = load(tokenizers["qwen2.5"], {"prompt": text, "completion": "A tag."}).examples
    assert example.ids == tokenizers["qwen2.5"].encode_chat(chat(text, "A tag."), add_generation_prompt=False)


def test_eos_is_labelled_when_it_is_also_the_pad_token(tokenizers):
    tokenizer = tokenizers["base"]
    rows = [{"prompt": "Sum:", "completion": " 4"}, {"text": "Four."}, {"text": "<bos>Four.<eos>"}]
    shown = [show(example, tokenizer) for example in load(tokenizer, *rows).examples]
    assert shown == ["<bos>Sum:[[ 4<eos>]]", "<bos>[[Four.<eos>]]", "<bos>[[Four.<eos>]]"]


@pytest.mark.parametrize(("style", "bos"), [("llama3", "<|begin_of_text|>"), ("gemma", "<bos>")])
def test_one_bos(tokenizers, style, bos):
    rows = [{"messages": chat("One?", "First.")}, {"text": "One."}, {"text": bos + "One."}]
    for example in load(tokenizers[style], *rows).examples:
        assert example.ids[0] == tokenizers[style].token_id(bos)
        assert example.ids.count(example.ids[0]) == 1


@pytest.mark.parametrize("max_length", [2, 7, 16])
@pytest.mark.parametrize("style", ["gemma", "qwen3"])
def test_long_text_is_split_and_all_of_it_is_learnt(tokenizers, style, max_length):
    tokenizer, text = tokenizers[style], "A long and winding tale. " * 4
    dataset = load(tokenizer, {"text": text}, max_length=max_length)
    labels = [label for example in dataset.examples for label in example.labels if label != -100]
    assert labels == [*tokenizer.encode(text)[1:], tokenizer.eos_id]
    assert max(len(example.ids) for example in dataset.examples) == max_length
    assert (dataset.cut, dataset.labelled_tokens) == (0, len(labels))
    assert "1 row split" in dataset.summary()
    if style == "gemma":
        assert {example.ids[0] for example in dataset.examples} == {tokenizer.token_id("<bos>")}


def test_cut_and_all_masked_rows_are_counted(tokenizers):
    pairs = [("x" * 20, "y"), ("x", "y" * 20), ("x", "y"), ("x", " "), (None, "y")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    dataset = load(tokenizers["base"], *rows, {"text": ""}, max_length=10)
    assert (dataset.rows, dataset.cut, dataset.skipped) == (6, 1, 4)
    assert dataset.summary().splitlines() == [
        "6 rows, 2 examples, 14 tokens (10 labelled)",
        "1 row cut to 10 tokens; 1 row skipped because the prompt fills the limit of 10 tokens; "
        "3 rows skipped for a blank text, prompt or reply",
    ]
    with pytest.raises(ValueError, match="no token to learn from: 1 row skipped because the prompt"):
        load(tokenizers["base"], rows[0], max_length=10)


def test_a_long_chat_needs_a_template(tokenizers):
    with pytest.raises(ValueError, match="row 1: this model has no chat template"):
        load(tokenizers["base"], {"messages": chat("a", "b", "c", "d")})


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}<eos>", "does not end a reply"),
        ("{% for m in messages %}{{ m.content[:7] }}<eos>{% endfor %}", "alters or drops"),
    ],
)
def test_a_template_that_cannot_be_labelled_is_refused(tmp_path, template, cause):
    write_tokenizer(tmp_path, "gemma")
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=cause):
        load(Tokenizer(tmp_path), {"messages": chat("One?", "The first.")})


def test_the_example_data_loads_whole(tokenizers):
    path = Path(__file__).parents[2] / "examples" / "data" / "ships-log.jsonl"
    dataset = load_examples(path, tokenizers["qwen3"], max_length=512)
    assert (len(dataset.examples), dataset.cut) == (100, 0)
    for example in dataset.examples:
        assert "[[Captain's log: " in show(example, tokenizers["qwen3"])
