"""Data files as people save them."""

import csv
import io
import json
import sys

import pytest

from fakmodels.data import load_examples, show
from fakmodels.text import Tokenizer
from tests.standins import write_tokenizer

ROWS = [
    {"prompt": 'Say "naïve", please; now', "completion": "One\u2028line\nand\tanother 🦙"},
    {"prompt": "Two?", "completion": "007"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def table(delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


FILES = {
    "lines.jsonl": "\n".join(LINES) + "\n",
    "lines.json": "\n\n".join(LINES),
    "joined.jsonl": "\n\ufeff".join(LINES),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.JSONL": json.dumps(ROWS),
    "commas.csv": table(),
    "semicolons.csv": "sep=;\n" + table(";", (" Prompt", "COMPLETION ")) + ";\n",
    "titled.csv": "My data,\n,\n" + table(),
    "tabs.tsv": table("\t"),
}
SAVES = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank lines": lambda text: f"\n{text}\n \n\n",
    "no final newline": lambda text: text.rstrip("\n"),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"), "qwen3")
    return Tokenizer(folder)


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_examples(tmp_path / name, tokenizer, max_length=512)

    return load


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", FILES)
def test_every_file_reads_like_the_rows_in_memory(load, tokenizer, name, save):
    assert load(name, SAVES[save](FILES[name])) == load_examples(ROWS, tokenizer, max_length=512)


def test_plain_text_is_one_document(load, tokenizer):
    [example] = load("book.txt", "\ufeffOne é.\r\n\r\nTwo.\r\n\r\n").examples
    assert show(example, tokenizer) == "O[[ne é.\n\nTwo.<|im_end|>]]"


def test_cells_hold_chats_and_long_documents(load):
    messages = '"[{""role"": ""user"", ""content"": ""a""}, {""role"": ""assistant"", ""content"": ""b""}]"'
    assert load("a.csv", f"messages\n{messages}") == load("b.csv", "prompt,completion\na,b")
    assert load("long.csv", "text\n" + "x" * 140_000).labelled_tokens == 140_000


@pytest.mark.parametrize(
    "content",
    [
        'prompt, completion\n"Who, then?", "Jane ""A"""\nTwo?, 007\n',
        '"prompt", "completion"\n"Who, then?",  "Jane ""A"""\n"Two?", "007"\n',
        'prompt,completion\n"Who, then?", "Jane ""A"""\nTwo?, 007\n',
        'prompt | completion\nWho, then? | Jane "A"\nTwo?   | 007\n',
    ],
)
def test_a_table_typed_with_spaces(load, tokenizer, content):
    rows = [{"prompt": "Who, then?", "completion": 'Jane "A"'}, {"prompt": "Two?", "completion": "007"}]
    assert load("typed.csv", content) == load_examples(rows, tokenizer, max_length=512)


def test_a_written_table_keeps_its_spaces_and_says_so(load, tokenizer, caplog):
    rows = [{"prompt": 'Say, "sky"', "completion": "a, "}, {"prompt": "The sky is", "completion": " blue."}]
    content = 'prompt,completion\n"Say, ""sky""","a, "\nThe sky is, blue.\n'
    assert load("written.csv", content).examples == load_examples(rows, tokenizer, max_length=512).examples
    assert "line 3: a cell starts with a space, which is kept" in caplog.text


def test_named_columns_find_the_header(tokenizer, tmp_path):
    (tmp_path / "d.csv").write_text("Reviews\n;Review;Stars\n0;Fine.;4\n")
    dataset = load_examples(
        tmp_path / "d.csv", tokenizer, max_length=512, prompt_column="review", completion_column="stars"
    )
    assert dataset.examples == load_examples([{"prompt": "Fine.", "completion": 4}], tokenizer, max_length=512).examples
    assert dataset.unread_columns == {"column 1": 1}


GOOD = LINES[1] + "\n\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", GOOD + '{"text": "a"\n' + GOOD, "d.jsonl, line 3: not valid JSON"),
        ("d.jsonl", GOOD + '{"messages": [{"role": "robot", "content": "a"}]}', "line 3: unknown role 'robot'"),
        ("d.jsonl", GOOD + '{"conversations": [{"from": "bob", "value": "a"}]}', "line 3: unknown role 'bob'"),
        ("d.jsonl", GOOD + '{"prompt": "a", "compeltion": "b"}', "line 3: expected .* found prompt, compeltion"),
        ("d.jsonl", GOOD + '{"text": {"a": 1}}', "line 3: text must be text"),
        ("d.jsonl", GOOD + '{"text": NaN}', "line 3: text must be text"),
        ("d.jsonl", GOOD + '{"text": "\\ud83e"}', "line 3: the text is not valid Unicode"),
        ("d.jsonl", GOOD + '{"messages": [{"role": "assistant", "content": "a", "weight": 0}]}', "line 3: .*weight"),
        ("d.jsonl", GOOD + '"words"', "line 3: each row must be an object"),
        ("d.jsonl", GOOD.encode() + b'{"text": "\xe9"}', "line 3: not UTF-8"),
        pytest.param("d.jsonl", GOOD + "[" * 100_000, "line 3: not valid JSON", id="deep"),
        ("d.jsonl", "", "there are no rows"),
        ("d.json", f'[\n{LINES[1]},\n{{"txet": "a"}}\n]', "line 3: expected the keys"),
        ("d.json", f"[\n{LINES[1]},\n{LINES[1]}", "line 3: the file ends before"),
        ("d.json", f"[\n{LINES[1]}\n]\n[{LINES[1]}]", "line 3: not valid JSON"),
        ("d.csv", 'prompt,completion\n"a\nb",c\nd,e, f\n', "line 4: 3 cells under 2 headings"),
        ("d.csv", 'prompt,completion\na,b\nc,"d\ne,f\n', "line 3: unexpected end"),
        ("d.csv", "prompt,completion,Prompt\na,b,c", "two columns are named prompt"),
        ("d.csv", "q,a\n1,2", "expected a header .* starts 'q,a'"),
        ("d.txt", "hi".encode("utf-16"), "save the file as UTF-8"),
        ("d.txt", "hi".encode("utf-16-le"), "save the file as UTF-8"),
        ("d.xlsx", "PK", "not a readable workbook"),
        ("d.pdf", "%PDF", "must end in .jsonl"),
    ],
)
def test_bad_rows_are_named_by_file_and_line(load, name, content, message):
    with pytest.raises(ValueError, match=message) as raised:
        load(name, content)
    assert name in str(raised.value)


def test_only_parquet_and_the_hub_need_datasets(load, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    monkeypatch.chdir(tmp_path)
    load("train.jsonl", GOOD)
    for name, hint in [("trian.jsonl", "did you mean train.jsonl"), ("data/train", "hf:OWNER/NAME")]:
        with pytest.raises(FileNotFoundError, match=hint):
            load_examples(name, tokenizer, max_length=512)
    with pytest.raises(ValueError, match="pip install datasets"):
        load("d.parquet", "")
    with pytest.raises(ValueError, match="pip install datasets"):
        load_examples("hf:owner/name", tokenizer, max_length=512)


def test_parquet_rows_borrow_no_keys(datasets, load, tokenizer, tmp_path):
    def row(**arguments):
        reply = {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": arguments}]}
        return {"messages": [{"role": "user", "content": "Go."}, reply]}

    rows = [row(city="Oslo"), row(days=2)]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "d.parquet")
    expected = load_examples(rows, tokenizer, max_length=512)
    assert load_examples(tmp_path / "d.parquet", tokenizer, max_length=512) == expected
    assert load_examples(datasets.Dataset.from_list(rows), tokenizer, max_length=512) == expected
    with pytest.raises(ValueError, match=r"cut\.parquet is not a readable Parquet file"):
        load("cut.parquet", (tmp_path / "d.parquet").read_bytes()[:99])


def test_hub_names(datasets, tokenizer, monkeypatch):
    asked = []

    def load_dataset(*names, split):
        asked.append((*names, split))
        return datasets.Dataset.from_list(ROWS)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    for name in ("hf:owner/name", "hf:owner/name/en:test[:10]"):
        assert load_examples(name, tokenizer, max_length=512).rows == 2
    assert asked == [("owner/name", None, "train"), ("owner/name", "en", "test[:10]")]


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        (
            "prompt,completion\nTotal,3\nTwo?,4\nSubtotal,7\nGrand total:,$7.00\n",
            "line 5: skipped as the table's total",
        ),
        ("```csv\nprompt,completion\nTotal,3\nTwo?,4\n```\n", ""),
        ("| prompt | completion |\n|---|:---:|\n| Total | 3 |\n| Two? | 4 |\n", ""),
    ],
)
def test_a_tables_footer_and_markdown_are_not_rows(load, tokenizer, caplog, text, notice):
    rows = [{"prompt": "Total", "completion": "3"}, {"prompt": "Two?", "completion": "4"}]
    dataset = load("d.csv", text)
    assert (dataset.rows, dataset.examples) == (2, load_examples(rows, tokenizer, max_length=512).examples)
    assert notice in caplog.text
