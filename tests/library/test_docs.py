"""The docs stay short, their Python blocks run, their links lead somewhere, and their commands have real flags."""

import dataclasses
import importlib
import re
import shlex
from pathlib import Path

import pytest

from fakmodels.cli import COMMANDS

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
PRINTED = {"README.md": "Rome", "python.md": "Madrid", "ops.md": "cpu", "transformers.md": "Rome"}
OTHER_TOOLS_FLAGS = {"--think"}  # Ollama's
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [code for tag, code in FENCED.findall(page.read_text(encoding="utf-8")) if tag == language]


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """Those that GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [link for link in links if "://" not in link and not resolves(link)]


def flags_of(command):
    options = importlib.import_module(f"fakmodels.cli.{command}").Options
    flags = {"--help"}
    for field in dataclasses.fields(options):
        name = field.name.replace("_", "-")
        flags |= {f"--{name}", f"--no-{name}"} if field.type is bool else {f"--{name}"}
    return flags


def unknown_commands_and_flags(page):
    script = "".join(blocks(page, "sh")).replace("\\\n", " ")
    script = re.sub(r"\b(generate|train)\.py\b", r"fakmodels \1", script)
    unknown = []
    for command, arguments in re.findall(r"\bfakmodels (\w+)([^|&\n]*)", script):
        if command not in COMMANDS:
            unknown.append(command)
            continue
        given = [word.partition("=")[0] for word in shlex.split(arguments, comments=True) if word.startswith("--")]
        unknown += [f"{command} {flag}" for flag in given if flag not in flags_of(command)]
    return unknown


def unknown_flags_in_prose(page):
    """A flag that opens a span of code must be some command's."""
    known = set().union(*map(flags_of, COMMANDS), OTHER_TOOLS_FLAGS)
    return [flag for flag in re.findall(r"`(--[\w-]+)", prose(page)) if flag not in known]


PYTHON_PAGES = [page for page in PAGES if blocks(page, "python")]


def test_the_pages_are_found():
    assert {page.name for page in PYTHON_PAGES} >= {*PRINTED, "extending.md", "training.md"}


def test_the_manual_stays_short():
    words = {page.name: len(page.read_text(encoding="utf-8").split()) for page in MANUAL}
    assert sum(words.values()) <= 14_000, words


def run_in_order(programs, page):
    """The blocks of one page share their names."""
    names = {}
    for program in programs:
        exec(compile(program, page.name, "exec"), names)


@pytest.mark.parametrize("page", PYTHON_PAGES, ids=lambda page: page.name)
def test_the_blocks_run_on_a_tiny_model(page, on_a_tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_in_order(map(on_a_tiny_model, blocks(page, "python")), page)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.slow if page.name in PRINTED else pytest.mark.release)
        for page in PYTHON_PAGES
    ],
)
def test_the_blocks_run_as_they_are_written(page, smollm2, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_in_order(blocks(page, "python"), page)
    assert PRINTED.get(page.name, "") in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_are_real(page):
    assert broken_links(page) == []
    assert unknown_commands_and_flags(page) == []
    if page.name != "performance.md":  # which names those of the benchmarks and their peers
        assert unknown_flags_in_prose(page) == []


def test_bad_links_and_flags_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    lines = [
        "## Phi's `long` RoPE",
        "`--rank 8` `--ranks`",
        "[a](#phis-long-rope) [b](page.md#a-comment) [`c`](gone.md)",
        "```sh",
        "# A comment",
        "python train.py --no-packing --no-rank \\",
        "    --colour=red && fakmodels chat",
        "```",
    ]
    page.write_text("\n".join(lines), encoding="utf-8")
    assert broken_links(page) == ["page.md#a-comment", "gone.md"]
    assert unknown_commands_and_flags(page) == ["train --no-rank", "train --colour", "chat"]
    assert unknown_flags_in_prose(page) == ["--ranks"]
