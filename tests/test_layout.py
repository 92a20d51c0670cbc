"""The layers are those that docs/code.md lists."""

import ast
import re
from pathlib import Path

import frcnn
from tests.conftest import REPOSITORY

PACKAGE = Path(frcnn.__file__).parent
LAYERS = re.findall(r"^\| `(\w+)/` \|", (REPOSITORY / "docs/code.md").read_text(encoding="utf-8"), re.MULTILINE)


def imported_by(file):
    """Our files that this one imports, also inside its functions."""
    nodes = [node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.ImportFrom)]
    names = [name for node in nodes for name in (node.module, *(f"{node.module}.{each.name}" for each in node.names))]
    files = {PACKAGE.parent / f"{name.replace('.', '/')}.py" for name in names}
    return {file for file in files if file.is_file() and file.is_relative_to(PACKAGE)}


def layer_of(file):
    return file.relative_to(PACKAGE).parts[0]


def test_imports_point_down_the_table():
    assert sorted(LAYERS) == sorted(file.parent.name for file in PACKAGE.glob("*/__init__.py"))
    upward = [
        (str(file), str(other))
        for place, layer in enumerate(LAYERS)
        for file in (PACKAGE / layer).rglob("*.py")
        for other in imported_by(file)
        if layer_of(other) in LAYERS[:place]
    ]
    assert upward == []


def test_using_a_model_needs_nothing_of_training():
    waiting, reached = {PACKAGE / f"commands/{name}.py" for name in ("eval", "predict", "export")}, set()
    while waiting:
        reached |= waiting
        waiting = {other for file in waiting for other in imported_by(file)} - reached
    layers = set(map(layer_of, reached))
    assert "model" in layers
    assert "training" not in layers
