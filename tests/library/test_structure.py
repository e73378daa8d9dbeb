"""Imports run one way."""

import ast
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A part may import those on earlier lines.
LEVELS = [
    ("ops", "origin"),
    ("utils",),
    ("spec", "text"),
    ("cache",),
    ("layers",),
    ("decoder",),
    ("families", "lora"),
    ("checkpoint",),
    ("generation", "data"),
    ("training",),
    ("calibration", "evaluation"),
    ("exporting",),
    ("hf", "server", "verification"),
    ("cli",),
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def imports(folder):
    """(module, what it imports), both by their full names."""
    for path in (ROOT / folder).rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((parts, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                yield from ((parts, [*base.split("."), alias.name]) for alias in node.names)


def test_imports_run_one_way():
    edges = {(module[1], target[1]) for module, target in imports("fakmodels") if target[0] == "fakmodels"}
    assert ("decoder", "layers") in edges
    assert [(a, b) for a, b in edges if a not in (b, "__init__") and LEVEL[a] <= LEVEL[b]] == []


def test_ops_know_nothing_of_models():
    assert [module for module, target in imports("ops") if target[0] == "fakmodels"] == []


def test_only_verify_and_hf_import_transformers():
    oracles = ("transformers", "peft")
    users = {module[1] for folder in ("fakmodels", "ops") for module, target in imports(folder) if target[0] in oracles}
    assert users == {"hf", "verification"}
