"""Imports run one way, between the parts and inside each, and few files lie loose."""

import ast
import functools
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {path.relative_to(ROOT).as_posix() for top in ("fakmodels", "ops") for path in (ROOT / top).rglob("*.py")}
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
    ("training", "parallel"),
    ("calibration", "embeddings", "evaluation"),
    ("exporting",),
    ("hf", "server", "verification"),
    ("cli",),
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}
# The imports that may close a circle. A back end runs projections, which call it in turn. And the stand-in that
# torch.compile traces asks, when the compiled code runs, which back end is the real one.
CALLS_BACK = {
    ("ops/backends/portable/__init__.py", "ops/core/projection.py"),
    ("ops/backends/compiled.py", "ops/backends/__init__.py"),
}


@functools.cache
def imports(folder):
    """(module, what it imports), both by their full names."""
    found = []
    for path in (ROOT / folder).rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found += [(parts, alias.name.split(".")) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                found += [(parts, [*base.split("."), alias.name]) for alias in node.names]
    return found


def test_imports_run_one_way():
    edges = {(module[1], target[1]) for module, target in imports("fakmodels") if target[0] == "fakmodels"}
    assert ("decoder", "layers") in edges
    assert [(a, b) for a, b in edges if a not in (b, "__init__") and LEVEL[a] <= LEVEL[b]] == []


def file_of(name):
    """The file of ours that holds a module or one of its members, if any."""
    for length in range(len(name), 0, -1):
        path = "/".join(name[:length])
        for file in (f"{path}.py", f"{path}/__init__.py"):
            if file in SOURCES:
                return file
    return None


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize("package", ["fakmodels", "ops"])
def test_no_files_import_each_other_in_a_circle(package):
    """An import inside a function, or only for types, counts too: a reader must still follow it."""
    graph = {}
    for module, target in imports(package):
        if target[0] == package and (edge := (file_of(module), file_of(target))) not in CALLS_BACK:
            graph.setdefault(edge[0], set()).add(edge[1])
    assert len(graph) > 20
    assert circle_in(graph) is None
    first, imported = next(iter(graph.items()))
    assert circle_in(graph | {min(imported): {first}})


@pytest.mark.parametrize(("package", "most"), [("fakmodels", 7), ("ops", 22)])
def test_few_files_lie_loose(package, most):
    assert len(list((ROOT / package).glob("*.py"))) <= most


def test_ops_know_nothing_of_models():
    assert [module for module, target in imports("ops") if target[0] == "fakmodels"] == []


def test_only_verify_and_hf_import_transformers():
    oracles = ("transformers", "peft")
    users = {module[1] for folder in ("fakmodels", "ops") for module, target in imports(folder) if target[0] in oracles}
    assert users == {"hf", "verification"}
