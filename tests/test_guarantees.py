"""Every row of docs/guarantees.md names a test that exists and runs by default."""

import ast
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


def rows_without_a_test(rows):
    def names_a_test(row):
        cells = re.fullmatch(r"\| [^|]+ \| [^|]+ \| \[`(test_\w+)`\]\((\S+\.py)\) \|", row)
        if not cells or not (DOCS / cells[2]).is_file():
            return False
        nodes = ast.parse((DOCS / cells[2]).read_text(encoding="utf-8")).body
        found = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == cells[1]]
        marks = [ast.unparse(mark) for node in found for mark in node.decorator_list]
        return bool(found) and not any(re.match(r"pytest\.mark\.(slow|skip|xfail)", mark) for mark in marks)

    return [row for row in rows if not names_a_test(row)]


def test_every_guarantee_has_its_test():
    lines = (DOCS / "guarantees.md").read_text(encoding="utf-8").splitlines()
    rows = [line for line in lines if line.startswith("|")][2:]
    assert len(rows) > 20 and rows_without_a_test(rows) == []


@pytest.mark.parametrize(
    "cell", ["[`test_gone`](../tests/ops/test_values.py)", "[`test_gradcheck`](../tests/gone.py)", "obvious"]
)
def test_a_missing_test_is_noticed(cell):
    assert rows_without_a_test([f"| A claim | exact | {cell} |"])
