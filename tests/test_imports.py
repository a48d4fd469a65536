"""Imports between the packages point the way that docs/architecture.md says."""

import ast
import pickle
from pathlib import Path

import slimtorch

PACKAGE = Path(slimtorch.__file__).parent
HELPERS = {"checks", "layer_selectors", "tables"}  # for all to use
USES = {
    "activations": {"ops"},
    "pruning": {"graph", "ops"},
    "partition": {"graph", "nn", "ops", "serialization"},
    "serialization": {"graph", "nn"},
    "nn": {"graph", "ops"},
    "ops": {"kernels", "_C"},
    **{name: set() for name in ("graph", "kernels", *HELPERS)},
}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (f"{alias.name}." for alias in node.names)


def test_imports_point_one_way():
    found = {}
    for file in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("__*__.py")):
        own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imported(file) if name.startswith("slimtorch.")}
        found.setdefault(own, set()).update(used - HELPERS - {own})
    assert found == USES


def test_pickles_find_a_class_that_has_moved():
    assert pickle.loads(b"cslimtorch.activations.trial\nCheckResult\n.") is slimtorch.CheckResult
