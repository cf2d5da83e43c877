"""Imports point down the table in docs/architecture.md."""

import ast
import re
from pathlib import Path

import dnc_ext

PACKAGE = Path(dnc_ext.__file__).parent
PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
LAYERS = re.findall(r"^\| `(\w+)/` \|", PAGE.read_text(encoding="utf-8"), re.MULTILINE)


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_the_table_has_every_folder():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


def test_no_layer_imports_one_above_it_or_an_old_path():
    upward = [
        (path.relative_to(PACKAGE), name)
        for depth, layer in enumerate(LAYERS)
        for path in (PACKAGE / layer).rglob("*.py")
        for name in imported(path)
        if name[0] == "dnc_ext" and set(name[1:2]) & {*LAYERS[:depth], "backbones", "conform"}
    ]
    assert not upward
