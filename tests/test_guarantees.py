"""Every promise in docs/guarantees.md names tests that exist, and says so if they do not run by default."""

import ast
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
REAL_TEST = "[`test_gradcheck`](../tests/ops/test_gradients.py)"


def runs_as_stated(link):
    parts = re.fullmatch(r"\[`(test_\w+)`\]\((\S+\.py)\)( with `-m slow`)?", link)
    if not parts or not (DOCS / parts[2]).is_file():
        return False
    nodes = ast.parse((DOCS / parts[2]).read_text(encoding="utf-8")).body
    found = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == parts[1]]
    marks = [ast.unparse(mark) for node in found for mark in node.decorator_list]
    marks += [line for line in map(ast.unparse, nodes) if line.startswith("pytestmark = ")]
    obstacles = re.findall(
        r"^(?:pytestmark = .*)?pytest\.mark\.(slow|release|skip|xfail)", "\n".join(marks), re.MULTILINE
    )
    return bool(found) and obstacles == (["slow"] if parts[3] else [])


def missing_tests(row):
    last_cell = row.split("|")[-2].strip()
    return [link for link in last_cell.split(", ") if not runs_as_stated(link)]


def test_every_guarantee_has_its_test():
    lines = (DOCS / "guarantees.md").read_text(encoding="utf-8").splitlines()
    rows = [line for line in lines if line.startswith("| ") and not line.startswith("| Promise |")]
    assert len(rows) > 20
    assert [link for row in rows for link in missing_tests(row)] == []


@pytest.mark.parametrize(
    "link",
    [
        "[`test_gone`](../tests/ops/test_values.py)",
        "[`test_gradcheck`](../tests/gone.py)",
        "[`test_our_file_is_theirs`](../tests/gguf/test_converter.py)",  # its whole file is slow
        "obvious",
    ],
)
def test_a_missing_test_is_noticed(link):
    assert missing_tests(f"| A claim | Exact | {REAL_TEST}, {link} |") == [link]
