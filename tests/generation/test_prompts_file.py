"""A file of prompts may be a training file: the model never sees a row's answer."""

import json

import pytest

from fakmodels.cli import main
from fakmodels.cli.prompts import PromptRow, read_prompts
from fakmodels.origin import Usage
from fakmodels.text import Tokenizer
from tests.standins import write_tokenizer

HI = {"role": "user", "content": "Hi"}
AHOY = {"role": "assistant", "content": "Ahoy"}
SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"type": "function", "function": {"name": "wave", "arguments": {}}}


@pytest.fixture
def read(tmp_path):
    write_tokenizer(tmp_path / "model", "qwen3")
    tokenizer = Tokenizer(tmp_path / "model")

    def read(name, text, *columns):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return list(read_prompts(tmp_path / name, tokenizer, *columns).values())

    return read


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("Hi", PromptRow("Hi")),
        ({"system": "Be brief.", "prompt": "Hi"}, PromptRow([SYSTEM, HI])),
        (
            {"prompt": "Hi", "ID": 7, "text": "Old", "x": None},
            PromptRow("Hi", None, {"ID": 7, "text": "Old", "x": None}),
        ),
        ({"messages": [HI, AHOY, HI]}, PromptRow([HI, AHOY, HI])),
        ({"messages": [HI, AHOY, HI, AHOY], "id": 7}, PromptRow([HI, AHOY, HI], "Ahoy", {"id": 7})),
        ({"messages": [HI, {"role": " Assistant", "content": "<think>Hm.</think>\nAhoy"}]}, PromptRow([HI], "Ahoy")),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ahoy"}]},
            PromptRow([HI], "Ahoy"),
        ),
        ({"prompt": [HI], "completion": [AHOY]}, PromptRow([HI], "Ahoy")),
        ({"instruction": "Hi", "input": "you", "output": {"a": 1}}, PromptRow("Hi\n\nyou", '{"a": 1}')),
        ({"prompt": "Hi", "chosen": "Ahoy", "rejected": "No"}, PromptRow("Hi", "Ahoy", {"rejected": "No"})),
        ({"prompt": "Hi", "completion": "No", "label": False}, PromptRow("Hi", None, {"label": False})),
        ({"prompt": "Hi", "score": float("nan")}, PromptRow("Hi", None, {"score": None})),
        ({"text": "Hi", "label": "greeting"}, PromptRow("Hi", None, {"label": "greeting"})),
        ({"messages": [HI, AHOY | {"tool_calls": [CALL]}]}, PromptRow([HI], AHOY | {"tool_calls": [CALL]})),
    ],
)
def test_a_row_gives_its_prompt_its_answer_and_the_rest(read, row, expected):
    assert read("p.jsonl", json.dumps(row)) == [expected]


def test_tables_and_arrays(read):
    expected = [PromptRow("Hi", "Ahoy", {"Id": "1"}), PromptRow("Hi", "Ahoy", {"Id": "2"})]
    assert read("p.csv", "Id, prompt, completion\n1, Hi, Ahoy\n2, Hi, Ahoy\n") == expected
    assert read("p.tsv", "Id\tq\ta\n1\tHi\tAhoy\n2\tHi\tAhoy\n", "q", "a") == expected
    assert (
        read("p.json", json.dumps([{"Id": number, "question": "Hi", "answer": "Ahoy"} for number in "12"])) == expected
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [AHOY]}, "no prompt before its answer"),
        ({"messages": [HI], "functions": [{"name": "wave"}]}, "tools are taken only from Python"),
        ({"messages": [HI], "chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs"),
        ({"prompt": "Hi", "images": ["a.png"]}, "images"),
        ({"query": "Hi"}, "expected the keys .* found query; .*--prompt-column"),
    ],
)
def test_a_row_that_cannot_be_asked_is_refused(read, row, message):
    with pytest.raises(ValueError, match=rf"p\.jsonl:2: .*{message}"):
        read("p.jsonl", "\n" + json.dumps(row))


def test_the_answer_is_held_back_and_returned(checkpoint, tmp_path, capsys):
    rows = [{"messages": [HI]}, {"messages": [HI, AHOY], "id": 7, "text": "mine"}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--model", checkpoint("qwen3"), "--prompts-file", tmp_path / "p.jsonl"]
    assert main(["generate", *map(str, flags), "--max-new-tokens", "8", "--temperature", "0"]) == 0
    alone, answered = map(json.loads, capsys.readouterr().out.split("\n")[:-1])
    assert answered == alone | {"expected": "Ahoy", "row": {"id": 7, "text": "mine"}}


def test_the_columns_of_the_run_are_the_default(read):
    usage = Usage(prompt_column="Body", completion_column="Queue")
    assert read("p.csv", "text,Body,Queue\nOld,Hi,Ahoy\n", None, None, usage) == [
        PromptRow("Hi", "Ahoy", {"text": "Old"})
    ]
    assert read("p.csv", "Body\nHi\n", None, None, usage) == read("p.csv", "prompt\nHi\n", None, None, usage)


def test_a_templated_answer_loses_its_stop_token(read):
    row = {"prompt": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "completion": "Ahoy<|im_end|>\n"}
    assert [each.expected for each in read("a.jsonl", json.dumps(row))] == ["Ahoy"]
