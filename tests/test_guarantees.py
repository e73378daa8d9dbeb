"""Every row of docs/guarantees.md names a test that exists and runs by default."""

import ast
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


def rows_without_a_witness(rows):
    def has_witness(row):
        cells = re.fullmatch(r"\| [^|]+ \| [^|]+ \| \[`(test_\w+)`\]\((\S+\.py)\) \|", row)
        if not cells or not (DOCS / cells[2]).is_file():
            return False
        nodes = ast.parse((DOCS / cells[2]).read_text(encoding="utf-8")).body
        found = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == cells[1]]
        marks = [ast.unparse(mark) for node in found for mark in node.decorator_list]
        return bool(found) and not any(re.match(r"pytest\.mark\.(slow|skip|xfail)", mark) for mark in marks)

    return [row for row in rows if not has_witness(row)]


def test_every_guarantee_has_its_witness():
    lines = (DOCS / "guarantees.md").read_text(encoding="utf-8").splitlines()
    rows = [line for line in lines if line.startswith("|")][2:]
    assert len(rows) > 20 and rows_without_a_witness(rows) == []


@pytest.mark.parametrize(
    "witness", ["[`test_gone`](../tests/ops/test_values.py)", "[`test_gradcheck`](../tests/gone.py)", "obvious"]
)
def test_a_missing_witness_is_noticed(witness):
    assert rows_without_a_witness([f"| A claim | exact | {witness} |"])
