"""Every promise in docs/guarantees.md names tests that exist and run by default."""

import ast
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
REAL_TEST = "[`test_gradcheck`](../tests/ops/test_gradients.py)"


def runs_by_default(link):
    parts = re.fullmatch(r"\[`(test_\w+)`\]\((\S+\.py)\)", link)
    if not parts or not (DOCS / parts[2]).is_file():
        return False
    nodes = ast.parse((DOCS / parts[2]).read_text(encoding="utf-8")).body
    found = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == parts[1]]
    marks = [ast.unparse(mark) for node in found for mark in node.decorator_list]
    return bool(found) and not any(re.match(r"pytest\.mark\.(slow|skip|xfail)", mark) for mark in marks)


def missing_tests(row):
    last_cell = row.split("|")[-2].strip()
    return [link for link in last_cell.split(", ") if not runs_by_default(link)]


def test_every_guarantee_has_its_test():
    lines = (DOCS / "guarantees.md").read_text(encoding="utf-8").splitlines()
    rows = [line for line in lines if line.startswith("| ") and not line.startswith("| Promise |")]
    assert len(rows) > 20
    assert [link for row in rows for link in missing_tests(row)] == []


@pytest.mark.parametrize(
    "link", ["[`test_gone`](../tests/ops/test_values.py)", "[`test_gradcheck`](../tests/gone.py)", "obvious"]
)
def test_a_missing_test_is_noticed(link):
    assert missing_tests(f"| A claim | Exact | {REAL_TEST}, {link} |") == [link]
