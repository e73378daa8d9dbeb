"""What every command does with a mistake."""

import logging
import tomllib
from pathlib import Path

import pytest

from fakmodels.cli import main, models


@pytest.mark.parametrize("arguments", [["--version"], ["generate", "--version"], ["train", "--version"]])
def test_the_version_is_the_packages(arguments, capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert main(arguments) == 0
    assert capsys.readouterr().out == f"fakmodels {project['version']}\n"


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("generate --modle x", "--model"),
        ("generate --model x --temp 1", "--temperature"),
        ("generate --model x --max_tokens=1", "--max-new-tokens"),
        ("train --model x --epoch 1", "--epochs"),
        ("export --model x --quantise int8 --output y", "--quantize"),
    ],
)
def test_a_mistyped_flag_gets_a_suggestion(line, meant, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    (error,) = capsys.readouterr().err.splitlines()
    assert error.endswith(f"did you mean {meant}?")


def test_other_mistakes_in_flags_and_commands_are_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "--model", "x", "--top-k", "many"])
    assert "many" in capsys.readouterr().err
    assert main(["genrate"]) == 2
    assert "did you mean generate?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("train --model x --data a --data b --output a --output b", "--output"),
        ("train --model x --targets a --targets b", "--targets"),
        ("generate --model x --top_k=1 --top-k 2", "--top-k"),
        ("generate --model x --logit-bias 1 2 --logit-bias 3 4", "--logit-bias"),
        ("eval --model x --data a --generate --no-generate", "--generate"),
        ("serve --model x --allow-origin a --allow-origin b --port 1 --port 2", "--port"),
    ],
)
def test_a_flag_that_takes_one_value_is_refused_the_second_time(line, flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert capsys.readouterr().err == f"error: {flag} can be given only once\n"


def test_control_characters_from_data_are_shown_escaped(monkeypatch, capsys):
    def run(_):
        logging.getLogger("fakmodels").warning("column %s is not read", "\x1b[2Jé\r\u202e")
        raise OSError("\x07\x9b0m\n\n  on one line\n")

    monkeypatch.setattr(models, "run", run)
    assert main(["models"]) == 1
    assert capsys.readouterr().err.splitlines() == [
        r"column \x1b[2Jé\r\u202e is not read",
        r"error: \x07\x9b0m on one line",
    ]
