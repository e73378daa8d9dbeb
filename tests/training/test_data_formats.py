"""What the keys of OpenAI's, TRL's, axolotl's and LLaMA-Factory's rows mean."""

import json
import logging
import re

import pytest

import fakmodels
from fakmodels import Recipe
from fakmodels.data import load_examples, show
from fakmodels.training.splits import prepare


@pytest.fixture
def load(tokenizers):
    return lambda *rows, **options: load_examples(rows, tokenizers["qwen2.5"], max_length=4096, **options)


@pytest.fixture
def read(load, tokenizers):
    """A row's one example as `role: content` parts, without the template's own system message."""

    def read(row, **options):
        [example] = load(row, **options).examples
        text = show(example, tokenizers["qwen2.5"]).replace("<|im_end|>]]", "]]<|im_end|>")
        turns = re.findall(r"(?s)<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", text)
        return " | ".join(f"{role}: {content}" for role, content in turns if not content.startswith("You are Qwen"))

    return read


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def sharegpt(*values):
    return [{"from": ("human", "gpt")[index % 2], "value": value} for index, value in enumerate(values)]


def corrected(off, on):
    return {"messages": [user("2+2?"), assistant("5", **off), user("Again."), assistant("4", **on)]}


PROMPT = [user("2+2?"), assistant("5"), user("Again.")]
GOOD = [assistant("4")]
BAD = [assistant("6")]
LAST_REPLY_ONLY = {
    "weight": corrected({"weight": 0}, {"weight": 1}),
    "weight, as a table holds it": corrected({"weight": 0.0}, {"weight": None}),
    "train": corrected({"train": False}, {"train": True}),
    "training": corrected({"Training": "false"}, {}),
    "loss_weight": corrected({"loss_weight": 0.0}, {"loss_weight": 1.0}),
    "a part's mark": {
        "messages": [user("2+2?"), assistant([{"type": "text", "text": "5", "train": False}]), user("Again."), *GOOD]
    },
    "prompt and completion": {"prompt": PROMPT, "completion": GOOD},
    "a completion as text": {"prompt": PROMPT, "completion": "4"},
    "a completion that repeats the prompt": {"prompt": "2+2?", "completion": PROMPT + GOOD},
    "label": {"messages": PROMPT + GOOD, "label": True},
    "chosen": {"prompt": PROMPT, "chosen": GOOD, "rejected": BAD},
    "chosen with no prompt": {"chosen": PROMPT + GOOD, "rejected": PROMPT + BAD},
    "chosen_messages": {"chosen_messages": PROMPT + GOOD, "rejected_messages": PROMPT + BAD},
    "chosen that repeats the prompt": {"prompt": "Again.", "chosen": PROMPT + GOOD, "rejected": PROMPT + BAD},
    "chosen after ShareGPT": {"conversations": sharegpt("2+2?", "5", "Again."), "chosen": sharegpt("", "4")[1]},
    "chosen after history": {"instruction": "Again.", "history": [["2+2?", "5"]], "chosen": "4", "rejected": "6"},
    "preferred_output": {"input": {"messages": PROMPT}, "preferred_output": GOOD, "non_preferred_output": BAD},
}


@pytest.mark.parametrize("name", LAST_REPLY_ONLY)
def test_replies_marked_as_context_are_not_learnt(read, name):
    assert read(LAST_REPLY_ONLY[name]) == "user: 2+2? | assistant: 5 | user: Again. | assistant: [[4]]"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("2+2?"), assistant("5")], "label": False},
        {"messages": [user("2+2?"), assistant("5", weight=0)]},
        {"conversations": sharegpt("2+2?", "5", "Sure?", "Yes."), "kto_tag": 0},
        {"instruction": "2+2?", "output": "5", "kto_tag": False},
        {"prompt": "2+2?", "completion": "5", "label": "FALSE"},
        {"prompt": "2+2?", "completion": "5", "label": 0},
    ],
)
def test_a_bad_answer_is_skipped_and_counted(load, row):
    good = {"prompt": "2+2?", "completion": "4"}
    dataset = load(row, good)
    assert dataset.examples == load(good).examples
    assert dataset.summary().splitlines()[1:] == [
        "1 row skipped because weight, train, label or kto_tag leaves no reply to learn"
    ]


BOTH_ROUNDS = "user: a | assistant: [[b]] | user: c | assistant: [[d]]"
WITH_SYSTEM = "system: s | user: a | assistant: [[b]]"
PLAIN = "user: a | assistant: [[b]]"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, BOTH_ROUNDS),
        ({"instruction": "c", "output": "d", "history": '[["a", "b"]]'}, BOTH_ROUNDS),
        ({"system_prompt": "s", "question": "a", "response": "b"}, WITH_SYSTEM),
        ({"system": "other", "messages": [{"role": "system", "content": "s"}, *sharegpt("a", "b")]}, WITH_SYSTEM),
        ({"article": "c", "question": "a", "answer": "b"}, "user: a\n\nc | assistant: [[b]]"),
        ({"prompt": "a", "generation": "b"}, PLAIN),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, PLAIN),
        ({"conversations": [{"role": "human", "value": "a"}, {"role": "bot", "value": "b"}]}, PLAIN),
        ({"messages": [user([{"type": "text", "value": "a"}], weight=1), assistant(None, refusal="b")]}, PLAIN),
        ({"question": "a", "answer": "b", "label": 0}, PLAIN),
    ],
)
def test_keys_that_add_to_a_chat(read, row, expected):
    assert read(row) == expected


def test_the_older_function_keys_mean_tools(load):
    function = {"name": "add", "description": "Adds up"}
    call = {"name": "add", "arguments": '{"a": 1}'}
    result = {"name": "add", "content": "1"}
    old = [user("Sum?"), assistant(None, function_call=call), {"role": "function", **result}, assistant("One.")]
    new = [user("Sum?"), assistant(None, tool_calls=[call]), {"role": "tool", **result}, assistant("One.")]
    assert load({"messages": old, "functions": [function]}) == load({"messages": new, "tools": [function]})


def test_typed_parts_mean_reasoning_and_calls(tokenizers):
    call = {"name": "add", "arguments": {"a": 1}}
    parts = [{"type": "reasoning", "value": "Hm."}, {"type": "tool_call", "value": json.dumps(call)}]
    typed = [user("Sum?"), assistant(parts), {"role": "tool", "content": [{"type": "text", "value": "1"}]}]
    plain = [user("Sum?"), assistant("", reasoning="Hm.", tool_calls=[call]), {"role": "tool", "content": "1"}]
    rows = [{"messages": [*messages, assistant("One.")]} for messages in (typed, plain)]
    first, second = (load_examples([row], tokenizers["qwen3"], max_length=4096) for row in rows)
    assert first == second
    assert "Hm." in show(first.examples[0], tokenizers["qwen3"])


def test_a_rows_variables_reach_the_template(tokenizers):
    row = {"messages": [user("a"), assistant("b")], "chat_template_kwargs": {"reasoning_effort": "high"}}
    [example] = load_examples([row], tokenizers["gpt-oss"], max_length=4096).examples
    assert "Reasoning: high" in show(example, tokenizers["gpt-oss"])


@pytest.mark.parametrize(
    "answer",
    [
        {"city": "Tromsø", "days": [1, None]},
        {"role": "captain", "content": "none"},
        {"type": "file", "text": "a.txt"},
        {"from": "NOK", "value": 3},
        [{"type": "PERSON", "text": "Ada"}],
        ["a", "b"],
        [],
    ],
)
def test_an_object_or_an_array_is_learnt_as_json(read, answer):
    expected = f"user: a | assistant: [[{json.dumps(answer, ensure_ascii=False)}]]"
    assert read({"prompt": "a", "completion": answer}) == expected
    if answer:  # as a message's content, an empty array is a list of no parts
        assert read({"messages": [user("a"), assistant(answer)]}) == expected


PAIR = {"instruction": "a", "output": "b"}
MIXED_PARTS = [{"type": "text", "text": "b", "weight": 0}, {"type": "text", "text": "c"}]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (corrected({"weight": 0.5}, {}), "weight must be 0, 1, true or false, not 0.5"),
        (corrected({"train_detail": [{"begin_offset": 0, "end_offset": 0, "train": False}]}, {}), "train_detail"),
        (corrected({"audio": {"id": "a"}}, {}), "audio"),
        ({"messages": [user("a", train=True), assistant("b")]}, "train marks a user message"),
        ({"messages": [user("a"), assistant(MIXED_PARTS)]}, "weight differs between the parts"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}]), assistant("b")]}, "image_url"),
        ({"messages": [user("a"), assistant([{"type": "tool_use", "name": "f"}])]}, "tool_use"),
        ({"prompt": [user("a"), assistant("b")], "completion": GOOD}, "prompt ends in a reply that completion"),
        (PAIR | {"images": ["a.png"]}, "images"),
        (PAIR | {"videos": ["a.mp4"]}, "videos"),
        (PAIR | {"kto_tag": "perhaps"}, "kto_tag must be"),
        (PAIR | {"history": [["a"]]}, "history"),
        (PAIR | {"reflection": "Wrong.", "corrected": "c"}, "corrected.*--completion-column"),
        ({"question": "a", "choices": ["b", "c"], "answer": 1}, "choices"),
        ({"chosen": "a b", "rejected": "a c"}, "chosen needs a prompt"),
        ({"prompt": "a", "completions": ["b"], "labels": [True]}, "completions is not supported"),
        ({"segments": [{"label": True, "text": "a"}]}, "segments is not supported"),
        ({"input_ids": [1, 2]}, "input_ids is not supported"),
        ({"text": "a", "input_ids": [1, 2], "completion_mask": [0, 1]}, "input_ids with completion_mask"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(load, row, named):
    with pytest.raises(ValueError, match=f"row 1: .*{named}"):
        load(row)


def test_the_summary_names_every_unread_column(load):
    dataset = load(
        {"text": "Fine.", "Label": "good", "system": "s", "notes": None},
        {"prompt": "a", "chosen": "b", "rejected": "c", "Label": 3, "history": "Asthma.", "images": []},
        {"messages": [user("a", name="Ada"), assistant("b", weight=1)], "tools": None, "parallel_tool_calls": False},
    )
    assert dataset.summary().splitlines()[1:] == [
        "Unread columns: Label (2 rows), system (1 row), rejected (1 row), history (1 row), "
        "parallel_tool_calls (1 row); --prompt-column and --completion-column choose what is read",
        "Keys of messages that only a chat template could read: name (1 row)",
    ]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"text": "a", "label": "b"}, {"prompt_column": "text", "completion_column": "label"}),
        ({"text": "a", "label": "b"}, {"completion_column": "Label"}),
        ({"My Query": "a", "answer": "b", "context": "c"}, {"prompt_column": "my query"}),
        ({"instruction": "a", "output": "c", "corrected": "b"}, {"completion_column": "corrected"}),
        ({"messages": [user("a")], "gold": "b"}, {"completion_column": "gold"}),
    ],
)
def test_named_columns(read, row, columns):
    assert read(row, **columns) == PLAIN


def test_a_label_that_is_named_as_the_answer_is_no_verdict(read):
    assert read({"prompt": "a", "label": False}, completion_column="label") == "user: a | assistant: [[false]]"


def test_a_named_column_must_be_there(load):
    with pytest.raises(ValueError, match="'lable', but found text, label; did you mean 'label'"):
        load({"text": "a", "label": "b"}, completion_column="lable")
    with pytest.raises(ValueError, match="cannot both be"):
        load({"text": "a"}, prompt_column="text", completion_column="Text")


def test_a_recipe_chooses_the_columns_and_the_unread_ones_are_a_warning(tokenizers, caplog):
    tokenizer = tokenizers["qwen2.5"]
    spec = fakmodels.build("tiny-qwen3", device="meta").spec
    rows = [{"text": "a", "label": "<|im_start|>", "id": 1}]
    recipe = Recipe(prompt_column="text", completion_column="label", parse_special_tokens=True)
    [example] = prepare(rows, None, recipe, spec, tokenizer).examples
    assert [label for label in example.labels if label != -100] == tokenizer.encode("<|im_start|><|im_end|>")
    [record] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert record.message.endswith("Unread columns: id (1 row)")  # with no advice to name what is named


def test_the_examples_of_one_chat_stay_on_one_side_of_the_split(tokenizers):
    tokenizer = tokenizers["qwen3"]
    spec = fakmodels.build("tiny-qwen3", device="meta").spec
    rows = [{"messages": [user(f"#{number}"), assistant("b"), user("c"), assistant("d")]} for number in range(8)]
    parts = prepare(rows, None, Recipe(eval_fraction=0.5), spec, tokenizer)[:2]
    trained, held_out = ({re.search(r"#\d", show(example, tokenizer))[0] for example in part} for part in parts)
    assert len(trained) == len(held_out) == 4


def test_control_characters_are_shown_escaped(load, read):
    clear = "\x1b[2J\r\x9b\u202e"
    shown = r"\x1b[2J\r\x9b\u202e"
    assert read({"prompt": "a\tb\n", "completion": clear}) == f"user: a\tb\n | assistant: [[{shown}]]"
    assert rf"Unread columns: {shown}\n! (1 row)" in load({"text": "a", clear + "\n!": 1}).summary()
    with pytest.raises(ValueError, match=re.escape(shown.lower())):
        load({clear: 1})
