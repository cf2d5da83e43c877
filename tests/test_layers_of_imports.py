"""Imports point down the list in docs/architecture.md."""

import ast
from pathlib import Path

import dnc_ext

LAYERS = [
    "cli",
    "experiments",
    "pipelines",
    "report",
    "recipes",
    "training",
    "fewshot",
    "inference",
    "adapt",
    "layers",
    "data",
    "models",
    "ops",
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_no_layer_imports_one_above_it():
    package = Path(dnc_ext.__file__).parent
    assert {path.parent.name for path in package.glob("*/__init__.py")} == set(LAYERS)
    upward = [
        (path.relative_to(package), name)
        for depth, layer in enumerate(LAYERS)
        for path in (package / layer).rglob("*.py")
        for name in imported(path)
        if name[0] == "dnc_ext" and set(name[1:2]) & set(LAYERS[:depth])
    ]
    assert not upward
