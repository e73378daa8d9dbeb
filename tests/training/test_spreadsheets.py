"""Data as people keep it: prompts made of columns, workbooks, folders, and a model's own answers."""

import datetime
import json

import pytest
import xlsxwriter

import fakmodels
from fakmodels.cli import main
from fakmodels.cli.train import parse
from fakmodels.data import load_examples, show
from fakmodels.data.readers import read_rows
from fakmodels.data.shapes import Columns
from fakmodels.exporting import export
from fakmodels.training.splits import prepare
from tests import checkpoints
from tests.training.helpers import fit, load, read_lines

TEMPLATE = "{Subject}: {Body}"
TICKETS = {"prompt_template": TEMPLATE, "completion_column": ("Queue", "Priority")}
HEADER = ["Subject", "Body", "Queue", "Priority"]


@pytest.fixture
def tokenizer(tokenizers):
    return tokenizers["qwen3"]


@pytest.fixture
def shown(tokenizer):
    def shown(source, **options):
        return [show(each, tokenizer) for each in load_examples(source, tokenizer, max_length=512, **options).examples]

    return shown


def chat(prompt, answer, system=None):
    said = {"system": system, "user": prompt, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in said.items() if text]}


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return path


def test_a_template_and_several_columns_make_the_chat_that_a_script_would(shown):
    rows = [
        {"subject": "Größe", "BODY": "a {Subject} b", "Queue": 'The "shop"', "Priority": 2},
        {"subject": 7, "BODY": None, "Queue": "Büro", "Priority": float("nan")},
        {"subject": "", "BODY": " ", "Queue": "No prompt", "Priority": 1},
        {"subject": "No answer", "BODY": "", "Queue": "", "Priority": None},
    ]
    assert shown(rows, system="Sort {it}.", **TICKETS) == shown(
        [
            chat("Größe: a {Subject} b", '{"Queue": "The \\"shop\\"", "Priority": 2}', "Sort {it}."),
            chat("7: ", '{"Queue": "Büro", "Priority": null}', "Sort {it}."),
        ]
    )


def test_a_columns_name_may_hold_anything_but_a_brace(shown):
    row = {"No. [a]: b!": "x", "answer": "y"}
    assert shown([row], prompt_template="{{{no. [a]: b!}}} {No. [a]: b!}") == shown([chat("{x} x", "y")])


def test_cells_stay_text(shown, tokenizer, tmp_path):
    messages = '[ {"role":"user","content":"a"} ]'
    markup = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    path = write_workbook(tmp_path / "d.xlsx", A=[["Body", "answer"], [messages, "x"], [markup, "y"]])
    first, second = load_examples(path, tokenizer, max_length=512, prompt_template="{Body}").examples
    assert messages in show(first, tokenizer)
    start = tokenizer.token_id("<|im_start|>")
    assert second.ids.count(start) == first.ids.count(start) == 2


def test_a_column_that_the_user_named_has_no_other_meaning(shown):
    row = {"Body": "Down", "System": "Mail", "Tools": "None", "label": "false"}
    assert shown([row], prompt_template="{Body}", completion_column="Tools") == shown([chat("Down", "None")])
    row = {"Body": "Down", "System": "Mail"}
    assert shown([row], prompt_column="Body", completion_column="System") == shown([chat("Down", "Mail")])


def test_a_chat_keeps_its_own_system_prompt(shown):
    rows = [chat("a", "b", "Own"), {"system": "Own", "prompt": "a", "completion": "b"}]
    assert shown(rows, system="Default") == shown(rows)


def test_pairs_and_prompts_take_a_template(checkpoint, tokenizer):
    spec = load(checkpoint("qwen3")).spec
    for objective in ("dpo", "grpo"):
        row = {"Subject": "a", "Body": "b", "chosen": "c", "rejected": "d"}
        recipe = fakmodels.Recipe(objective=objective, prompt_template=TEMPLATE, system="S")
        (made,) = prepare([row], None, recipe, spec, tokenizer).examples
        row = {"system": "S", "prompt": "a: b", "chosen": "c", "rejected": "d"}
        (written,) = prepare([row], None, fakmodels.Recipe(objective=objective), spec, tokenizer).examples
        assert made.sequences == written.sequences
    assert made.asked == "a: b"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_template": "Body"}, "names no column"),
        ({"prompt_template": "{Body} }"}, "write such a brace twice"),
        ({"prompt_template": "{Bdoy}"}, "did you mean 'body'"),
        ({"prompt_template": "{Body}", "prompt_column": "Body"}, "not both"),
        ({"prompt_template": "{Body} {answer}", "completion_column": "Answer"}, "cannot both be"),
        ({"prompt_column": "Body", "completion_column": ("answer", "Answer")}, "named twice"),
    ],
)
def test_mistakes_are_named(shown, options, message):
    with pytest.raises(ValueError, match=message):
        shown([{"Body": "a", "answer": "b"}], **options)


def test_a_workbook_reads_as_its_sheet_looks(tmp_path, caplog):
    path = tmp_path / "d.xlsx"
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "Ask Kim")
        sheet = workbook.add_worksheet("March")
        sheet.merge_range("B2:E2", "Tickets, March")
        sheet.write_row("B4", HEADER)
        sheet.write_row("B5", [datetime.date(2026, 3, 1), "007"])
        sheet.write_row("B6", [datetime.datetime(2026, 3, 1, 9, 30), 0.1 + 0.2])
        sheet.merge_range("D5:D6", "Billing")
        sheet.write_column("E5", [1234567890123, True])
        sheet.write_formula("B8", "=1+1", None, 2)
        sheet.write_row("C8", ["One\r\ntwo", "Shop", -1.5])
        sheet.write_row("B9", ["Total", None, None, 3])
        hidden = workbook.add_worksheet("Old")
        hidden.write_row(0, 0, HEADER)
        hidden.write_row(1, 0, HEADER)
        hidden.hide()
    rows = list(read_rows(path, Columns(completion="Queue", template=TEMPLATE)))
    assert [[cells[name] for name in HEADER] for _, cells in rows] == [
        ["2026-03-01", "007", "Billing", "1234567890123"],
        ["2026-03-01 09:30:00", "0.3", "Billing", "TRUE"],
        ["2", "One\ntwo", "Shop", "-1.5"],
    ]
    assert str(rows[2][0]) == f"{path}:March, row 8"
    assert "read March; but not Notes" in caplog.text
    with pytest.raises(ValueError, match=r"March has Subject, Body, Queue, Priority; did you mean 'queue'"):
        list(read_rows(path, Columns(completion="Qeue", template=TEMPLATE)))
    with pytest.raises(ValueError, match="no sheet April; it has Notes, March, Old"):
        list(read_rows(f"{path}:April", Columns()))


def test_a_header_may_have_two_tiers_but_a_row_is_not_taken_for_one(shown, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "d.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.merge_range("A1:A2", "prompt")
        sheet.merge_range("B1:B2", "completion")
        sheet.write_row("A3", ["text", "a noun"])
    assert shown(tmp_path / "d.xlsx") == shown([chat("text", "a noun")])


def test_a_formulas_error_stops_a_run_only_where_it_is_read(shown, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "d.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["prompt", "completion", "Queue"])
        sheet.write_row(1, 0, ["a", "b"])
        sheet.write_formula(1, 2, "=NA()", None, "#N/A")
    assert shown(tmp_path / "d.xlsx") == shown([chat("a", "b")])
    for columns in ("Queue", ("completion", "Queue")):
        with pytest.raises(ValueError, match=r"(?i)row 2: queue must be text, not the error #N/A"):
            shown(tmp_path / "d.xlsx", completion_column=columns)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "b.csv").write_text("prompt,completion\nb,2\n")
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "completion": "1"}\n')
    header = ["prompt", "completion"]
    write_workbook(tmp_path / "c.xlsx", One=[header, ["c", 3]], Two=[header, ["d", 4]])
    for name in ("README.md", "~$c.xlsx", ".DS_Store"):
        (tmp_path / name).write_text("No data")
    return tmp_path


def test_a_folder_is_its_data_files_in_order(shown, folder, caplog):
    expected = shown([chat(prompt, str(number)) for number, prompt in enumerate("abcd", 1)])
    assert shown(folder) == shown([folder / "a.jsonl", folder / "b.csv", f"{folder}/c.xlsx"]) == expected
    assert "but not README.md" in caplog.text
    assert shown(f"{folder}/c.xlsx:two") == expected[3:]
    with pytest.raises(ValueError, match=r"names .*b\.csv twice"):
        shown([folder, folder / "b.csv"])


def test_a_held_out_file_or_sheet_is_not_trained_on_with_its_folder(checkpoint, tokenizer, folder):
    held_out = [folder / "a.jsonl", f"{folder}/c.xlsx:Two"]
    splits = prepare(folder, held_out, fakmodels.Recipe(), load(checkpoint("qwen3")).spec, tokenizer)
    answers = [[show(each, tokenizer).partition("[[")[2][0] for each in part] for part in splits[:2]]
    assert answers == [["2", "3"], ["1", "4"]]


def test_generated_answers_train_as_they_are_unless_they_were_cut_off(shown, tokenizer):
    asked = [{"role": "user", "content": "b"}]
    rows = [
        {"prompt": "a", "text": "1", "finish": "stop", "expected": "x", "row": {"id": 1}},
        {"messages": asked, "text": "2", "finish": "stop", "reasoning": "Hm"},
        {"prompt": "c", "text": "Once upon a", "finish": "length"},
    ]
    reasoned = {"messages": [*asked, {"role": "assistant", "content": "2", "reasoning": "Hm"}]}
    assert shown(rows) == shown([chat("a", "1"), reasoned])
    summary = load_examples(rows, tokenizer, max_length=512).summary()
    assert "1 row skipped because the generated answer was cut off" in summary
    assert "Unread" not in summary


def test_lists_may_be_repeated_and_replace_those_of_a_recipe(tmp_path):
    (tmp_path / "r.toml").write_text('data = ["x", "y"]\ncompletion_column = ["a", "b"]\nreward_weight = [1, 0.5]\n')
    options = parse(["--data", "a", "b", "--rank", "2", "--data=c", "--recipe", str(tmp_path / "r.toml")])
    assert (options.data, options.completion_column, options.rank) == (("a", "b", "c"), ("a", "b"), 2)
    options = parse(["--reward-weight", "-1", "--data", "a", "--reward_weight", "2"])
    assert (options.data, options.reward_weight) == ("a", (-1, 2))


def test_an_export_is_calibrated_on_rows_as_the_run_read_them(tmp_path, caplog):
    base = checkpoints.write(tmp_path / "base", "qwen2", **checkpoints.BLOCKS_OF_32)
    data = write_workbook(tmp_path / "d.xlsx", A=[HEADER, *([f"Ticket {n}", "Help", "A", n] for n in range(20))])
    fit(load(base), data, tmp_path / "run", steps=1, system="Sort.", **TICKETS)
    with caplog.at_level("INFO", "fakmodels"):
        export(tmp_path / "run", tmp_path / "small", quantize="int8", calibrate=data)
    read = load_examples(data, fakmodels.load_tokenizer(base), max_length=512, system="Sort.", **TICKETS)
    assert f"Calibration data: {read.summary()}" in caplog.text


def test_a_workbook_becomes_a_classifier_that_is_prompted_as_it_was_trained(checkpoint, tmp_path, capsys):
    def run(*arguments):
        assert main([*map(str, arguments), "--device", "cpu"]) == 0
        return capsys.readouterr()

    rows = [["Bill", "$$$", "A", 1], ["Crash", "!!!!!", "B", 2]]
    data, out = write_workbook(tmp_path / "tickets.xlsx", Tickets=[HEADER, *rows]), tmp_path / "out"
    flags = ["--prompt-template", TEMPLATE, "--completion-column", "Queue", "--completion-column", "Priority"]
    flags += ["--system", "Sort.", "--method", "full", "--steps", 60, "--lr", 3e-3]
    run("train", "--model", checkpoint("qwen2"), "--data", data, "--output", out, *flags)

    printed = run("eval", "--model", out, "--data", data, "--base", "--max-new-tokens", 40)
    scores = json.loads(printed.out)
    assert (scores["parsed"], scores["base"]["parsed"]) == (1, 0)
    assert scores["fields"]["Queue"]["confusion"] == {"A": {"A": 1}, "B": {"B": 1}}
    assert "100.0% (34% to 100%)" in printed.err
    told = fakmodels.evaluate(load(checkpoint("qwen2")), data, generate=False, system="Sort.", **TICKETS)
    assert scores["base"]["loss"] == pytest.approx(told["loss"])

    printed = run("generate", "Crash: !!!!!", "--model", out, "--temperature", 0)
    assert printed.out == '{"Queue": "B", "Priority": "2"}\n'
    assert TEMPLATE in printed.err
    (tmp_path / "answers.jsonl").write_text(run("generate", "--model", out, "--prompts-file", data).out)
    assert [line["prompt"] for line in read_lines(tmp_path / "answers.jsonl")] == ["Bill: $$$", "Crash: !!!!!"]
    assert json.loads(run("eval", "--model", out, "--data", tmp_path / "answers.jsonl").out)["exact_match"] == 1

    tokenizer = fakmodels.load_tokenizer(out)
    engine = fakmodels.Engine(load(out), tokenizer)
    for system, read in ((None, "Sort."), ("Other", "Other")):
        expected = tokenizer.encode_chat(chat("Hi", None, read)["messages"])
        assert engine.chat_request(chat("Hi", None, system)["messages"]).prompt == expected
