"""Imports run one way, as docs/architecture.md says, and the files that users copy import public names."""

import ast

import pytest

import fusedbn
from fusedbn._fusions.catalogue import CONSUMERS
from tests.sources import SOURCES, imports_of

# A part may import itself and the parts in later rows. `layers` is every other module of the package.
ORDER = [
    ["_bench", "_build_command"],
    ["models", "reference"],
    ["_modelnew"],
    ["__init__"],
    ["_preview", "_released", "apex"],
    ["_convert", "_graph.backend"],
    ["layers"],
    ["_fusions"],
    ["_graph"],
    ["_norm", "_patches", "_report"],
    ["_ops"],
    ["extensions"],
    ["_torch"],
]
ROW = {part: row for row, parts in enumerate(ORDER) for part in parts}
PUBLIC = {"fusedbn"} | {f"fusedbn.{name}" for name in fusedbn.__all__}
PUBLIC |= {
    f"fusedbn.{module}.{name}" for module in ("functional", "apex") for name in vars(fusedbn)[module].__all__
}


def part_of(dotted):
    if dotted.startswith("fusedbn._graph.backend"):  # It hands the list of fusions to the rest of `_graph`.
        return "_graph.backend"
    name = [*dotted.split("."), "__init__"][1]
    if name in ROW:
        return name
    return "layers" if {f"fusedbn.{name}", f"fusedbn.{name}.__init__"} & SOURCES.keys() else "__init__"


def own_imports(module):
    return [dotted for _, dotted in imports_of(SOURCES[module], module) if dotted.split(".")[0] == "fusedbn"]


def test_imports_run_one_way():
    pairs = [
        (module, dotted)
        for module in SOURCES
        if module.startswith("fusedbn.")
        for dotted in own_imports(module)
    ]
    assert ("fusedbn._ops.dispatch", "fusedbn.extensions.loader.OPS") in pairs
    assert [(a, b) for a, b in pairs if part_of(a) != part_of(b) and ROW[part_of(a)] >= ROW[part_of(b)]] == []


@pytest.mark.parametrize(
    "module", [name for name in SOURCES if name.startswith(("fusedbn.models.", "examples."))]
)
def test_models_and_examples_use_public_names_only(module):
    spelt_out = [ast.unparse(node) for node in ast.walk(SOURCES[module]) if isinstance(node, ast.Attribute)]
    assert set(own_imports(module)) <= PUBLIC
    assert [name for name in spelt_out if name.startswith("fusedbn._")] == []


def test_references_are_plain_pytorch():
    assert [name for name in SOURCES if name.startswith("fusedbn.reference.") and own_imports(name)] == []


def test_the_backend_names_no_fusion():
    """Not a module of one, nor a keyword that chooses one."""
    trees = {name: tree for name, tree in SOURCES.items() if name.startswith("fusedbn._graph.")}
    imported = {dotted for name in trees for dotted in own_imports(name) if "._fusions." in dotted}
    assert imported == {"fusedbn._fusions.catalogue.FUSIONS", "fusedbn._fusions.call.fused_batch_norm"}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    words = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "arg", "value")}
    assert "twice" in CONSUMERS and "traced" in words and not words & CONSUMERS.keys()
