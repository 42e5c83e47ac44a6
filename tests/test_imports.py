"""Imports go one way."""

import ast

import pytest
from support.processes import ROOT

PACKAGE = ROOT / "ssl_models"
LAYERS = [
    {"errors", "legend", "preprocessing"},
    {"config", "console", "distributed", "in_hand", "signals", "storage"},
    {"outputs", "migrations"},
    {"nn"},
    {"data", "weights"},
    {"training", "exports"},
    {"evaluation"},
    {"methods"},
    {"library"},
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}
FILES = [file for file in sorted(PACKAGE.rglob("*.py")) if not file.name.startswith("__")]


def imported(file):
    """The modules of the package that `file` imports, as lists of parts."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return [name.split(".")[1:] for name in names if name.startswith("ssl_models.")]


def test_no_layer_imports_a_higher_one_and_no_method_another():
    for file in FILES:
        own = file.relative_to(PACKAGE).with_suffix("").parts
        for parts in imported(file):
            assert parts[0] == own[0] or HEIGHT[parts[0]] < HEIGHT[own[0]], (file, parts)
            assert parts[0] != "methods" or parts[1] == own[1], (file, parts)


@pytest.mark.parametrize(
    "file",
    [*PACKAGE.glob("methods/*/model.py"), *PACKAGE.glob("methods/*/loss.py")],
    ids=lambda file: file.parent.name + "/" + file.name,
)
def test_models_and_losses_can_be_lifted_into_another_loop(file):
    seen, pending = set(), [file]
    while pending:
        for parts in imported(pending.pop()):
            assert parts[0] not in ("training", "data"), parts
            if (found := PACKAGE.joinpath(*parts).with_suffix(".py")).exists() and found not in seen:
                seen.add(found)
                pending.append(found)
