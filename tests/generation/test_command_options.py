"""generate.py with a schema, a draft and a file of rows, and its chat on a terminal."""

import json
import sys
from unittest.mock import MagicMock

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

import fakmodels
from fakmodels.cli import conversation
from fakmodels.cli.options import ModelOptions
from fakmodels.text import Reply
from tests import checkpoints
from tests.generation.scripted import script
from tests.generation.test_command import answer, run  # noqa: F401 (fixtures)

# ruff: noqa: F811 (fixtures)
SCHEMA = {"enum": ["é", 12]}


@pytest.mark.parametrize(
    "content", [SCHEMA, {"name": "x", "schema": SCHEMA}, {"type": "json_schema", "json_schema": {"schema": SCHEMA}}]
)
@pytest.mark.parametrize("flags", [["--raw"], ["--thinking", "off"]])
def test_the_answer_fits_the_schema_in_a_file(run, tmp_path, content, flags):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding="utf-8-sig", newline="\r\n")
    assert json.loads(run("--prompt", "Hi", "--schema", path, *flags)[1]) in SCHEMA["enum"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"city": "Rome"}', "not a JSON schema"), ('{"type": "text"}', "text"), ("{", "schema.json")],
)
def test_a_file_that_is_no_schema_is_refused(run, tmp_path, content, cause):
    (tmp_path / "schema.json").write_text(content)
    code, out, err = run("--prompt", "Hi", "--schema", tmp_path / "schema.json")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert cause in err


def test_penalties_and_bias_reach_the_sampler(run, answer):
    expected = answer("Hi", presence_penalty=-9, frequency_penalty=4, logit_bias={70: 6.0})
    assert expected != answer("Hi")
    flags = "--presence-penalty -9 --frequency-penalty 4 --logit-bias 70 6"
    assert run("--prompt", "Hi", *flags.split())[1] == expected + "\n"


def test_a_draft_changes_no_text_and_shows_on_the_last_line(run, tmp_path):
    small = checkpoints.write(tmp_path, "qwen3", num_hidden_layers=1, hidden_size=32, intermediate_size=32, head_dim=16)
    flags = ["--prompt", "Hi", "--max-new-tokens", 30, "--logit-bias", 70, 99]  # easy to guess
    _, plain, report = run(*flags, "--draft", "off")
    assert "draft" not in report
    for draft in ([], ["--draft", small, "--draft-quantize", "int8"]):
        _, out, report = run(*flags, *draft)
        assert out == plain
        assert "tokens kept" in report.splitlines()[-1]


def test_precision_reaches_the_engine(run, monkeypatch):
    spy = MagicMock(wraps=fakmodels.Engine)
    monkeypatch.setattr("fakmodels.generation.Engine", spy)
    assert run("--prompt", "Hi", "--precision", "exact")[0] == 0
    assert spy.call_args.kwargs["precision"] == "exact"


def test_the_last_line_names_what_stopped_replay(run, checkpoint, monkeypatch):
    assert "replay" not in run("--prompt", "Hi", "--device", "cpu")[2]
    model = fakmodels.load(checkpoint("qwen3"), "cpu")
    model.model.norm.register_forward_hook(lambda *_: None)
    monkeypatch.setattr(ModelOptions, "load", lambda _: model)
    assert "steps not replayed: model.norm" in run("--prompt", "Hi")[2].splitlines()[-1]


def test_a_terminal_gets_the_models_control_characters_escaped(run, checkpoint, monkeypatch):
    model = fakmodels.load(checkpoint("qwen3"))
    script(model, fakmodels.load_tokenizer(checkpoint("qwen3")).encode("\x1b[2J<|im_end|>" * 2))
    monkeypatch.setattr(ModelOptions, "load", lambda _: model)
    assert run("--prompt", "Hi")[1] == "\x1b[2J\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run("--prompt", "Hi")[1] == "\\x1b[2J\n"


def test_rows_come_back_with_their_answers_and_columns(run, answer, tmp_path):
    (tmp_path / "p.csv").write_text("id,text,label\n7,Hello,yes\n8,A much longer one,no\n")
    flags = "--prompt-column text --completion-column label --logprobs 1 --temperature 1 --seed 3 --batch-size 1"
    _, out, _ = run("--prompts-file", tmp_path / "p.csv", *flags.split())
    first, second = map(json.loads, out.split("\n")[:-1])
    expected = answer("A much longer one", temperature=1, seed=4)
    assert (first["prompt"], first["expected"], first["row"]) == ("Hello", "yes", {"id": "7"})
    assert second["text"] == expected
    assert [token["id"] for token in second["logprobs"]] == expected.ids


@pytest.fixture
def typing(monkeypatch, capsys):
    """typing(keys) holds a chat, and gives the user's messages in each prompt that it sent."""

    def chat(keys):
        session = MagicMock(raw=False)
        session.answer.return_value = Reply("Yes.", "", [], "stop", [])
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        monkeypatch.setattr(conversation, "create_output", lambda _: DummyOutput())
        with create_pipe_input() as keyboard, create_app_session(input=keyboard):
            keyboard.send_text(keys)
            conversation.converse(session)
        return [[message["content"] for message in call.args[0][::2]] for call in session.answer.call_args_list]

    return chat


def test_pasted_lines_are_one_message(typing):
    paste = "\x1b[200~  if a:\r\n\r\n    b\r\n/bye\x1b[201~"
    assert typing(f"{paste}\rone\x1b\rtwo\r/bye\rnever\r")[-1] == ["  if a:\n\n    b\n/bye", "one\ntwo"]


def test_the_chats_commands(typing, capsys):
    sent = typing("a\r/help\r\r/hlep\rdropped\x03/etc/hosts\r/clear\rb\r\x04")
    assert sent == [["a"], ["a", "/etc/hosts"], ["b"]]
    shown = capsys.readouterr().err
    assert "Alt-Enter" in shown
    assert "unknown command /hlep" in shown
