"""The Python blocks of the docs run. Those of one page run in order, and share their names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if python_blocks(page)]
PRINTED = {"README.md": "Rome", "python.md": "Madrid", "engine.md": "Rome", "ops.md": "cpu", "transformers.md": "Rome"}


def test_the_pages_are_found():
    assert {page.name for page in PAGES} >= {*PRINTED, "models.md", "training.md"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_blocks_run(page, smollm2, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in python_blocks(page):
        exec(compile(block, page.name, "exec"), names)
    assert PRINTED.get(page.name, "") in capsys.readouterr().out
