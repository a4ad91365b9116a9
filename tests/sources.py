"""The project's Python sources as syntax trees, for the tests of its structure."""

import ast
import importlib.util
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def _read():
    for folder in ("fusedbn", "extensions", "models", "reference", "examples"):
        package = {"fusedbn": [], "examples": []}.get(folder, ["fusedbn"])
        for path in sorted((ROOT / folder).rglob("*.py")):
            if path == path.resolve():  # and not again through a link
                yield (
                    ".".join([*package, *path.relative_to(ROOT).with_suffix("").parts]),
                    ast.parse(path.read_text()),
                )


SOURCES = dict(_read())  # by module name; a package is `name.__init__`


def imports_of(tree, module):
    """For each import anywhere in the tree: the name that it binds, and the dotted name that it asks for."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.Import):
                yield alias.asname or alias.name.partition(".")[0], alias.name
            else:
                source = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), module.rpartition(".")[0]
                )
                yield alias.asname or alias.name, f"{source}.{alias.name}"
