"""The layers are those that docs/code.md lists."""

import ast
import re
from pathlib import Path

import frcnn
from tests.conftest import REPOSITORY

PACKAGE = Path(frcnn.__file__).parent
TABLE = (REPOSITORY / "docs/code.md").read_text(encoding="utf-8").partition("## Packages")[2].partition("\n## ")[0]
LAYERS = re.findall(r"^\| `(\w+(?:\.py)?)/?` \|", TABLE, re.MULTILINE)
FILES = sorted(PACKAGE.rglob("*.py"))


def imported_by(file):
    """Our files that this one imports, also inside its functions and for its annotations."""
    names = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            names += [f"{node.module}.{each.name}" for each in node.names]
    return {file_of(name) for name in names if name.partition(".")[0] == "frcnn"}


def file_of(name):
    """Of a module, or of the module that has this name in it."""
    path = PACKAGE.parent.joinpath(*name.split("."))
    found = (file for file in (path.with_suffix(".py"), path / "__init__.py") if file in FILES)
    return next(found, None) or file_of(name.rpartition(".")[0])


def layer_of(file):
    return file.relative_to(PACKAGE).parts[0]


def test_the_table_lists_every_package_and_top_level_file():
    assert sorted(LAYERS) == sorted(set(map(layer_of, FILES)))


def test_imports_point_down_the_table():
    upward = [
        f"{file.relative_to(PACKAGE)} imports {other.relative_to(PACKAGE)}"
        for file in FILES
        for other in sorted(imported_by(file))
        if LAYERS.index(layer_of(other)) < LAYERS.index(layer_of(file))
    ]
    assert not upward, "\n".join(upward)


def test_using_a_model_needs_nothing_of_training():
    waiting, reached = {PACKAGE / f"commands/{name}.py" for name in ("eval", "predict", "export")}, set()
    while waiting:
        reached |= waiting
        waiting = {other for file in waiting for other in imported_by(file)} - reached
    layers = set(map(layer_of, reached))
    assert "model" in layers
    assert "training" not in layers
