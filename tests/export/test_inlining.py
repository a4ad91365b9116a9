"""The exporter follows imports in any spelling, keeps names apart, and refuses what it cannot inline."""

import importlib
import re
import sys

import pytest

from fusedbn._modelnew.export.modules import ExportError
from fusedbn._modelnew.export.single_file import export_module
from tests.export.support import job_of, run_as_user
from tests.harness.support import ROOT, case_of, write

MODEL = """
from torch import nn
{top}

class ModelNew(nn.Module):
    def __init__(self, channels):
        super().__init__()
        {inner}
        self.bn = {layer}(channels)

    def forward(self, x):
        return self.bn(x)
"""
# An import at the top, a line in the constructor, and the layer's spelling.
SPELLINGS = [
    ("import fusedbn", "", "fusedbn.BatchNorm2d"),
    ("import os, fusedbn as fb, fusedbn.functional", "", "fb.BatchNorm2d"),
    ("import fusedbn.functional", "BatchNorm2d = fusedbn.BatchNorm2d", "BatchNorm2d"),
    ("import fusedbn._batch_norm as layers", "", "layers.BatchNorm2d"),
    ("from fusedbn import BatchNorm2d as Layer", "", "Layer"),
    ("from fusedbn import _batch_norm", "", "_batch_norm.BatchNorm2d"),
    ("from fusedbn import *", "", "BatchNorm2d"),
    ("from .. import BatchNorm2d", "", "BatchNorm2d"),
    ("from . import batch_norm", "", "batch_norm.BatchNorm2d"),
    ("from .batch_norm import ModelNew as Base", "Layer = lambda c: Base(c).bn", "Layer"),
    ("", "import fusedbn", "fusedbn.BatchNorm2d"),
    ("", "from fusedbn import BatchNorm2d", "BatchNorm2d"),
    ("if True:\n    from fusedbn import BatchNorm2d", "", "BatchNorm2d"),
    ("from fusedbn import BatchNorm2d\nclass BatchNorm2d(BatchNorm2d): ...", "", "BatchNorm2d"),
    (
        "import fusedbn\nnormalize = Operands = torch = F = None",
        "assert not (normalize or F)",
        "fusedbn.BatchNorm2d",
    ),
]


def test_every_spelling_runs_without_the_package(tmp_path):
    case, reference = case_of("batch_norm", (3, 4, 5, 5)), (ROOT / "reference" / "batch_norm.py").read_text()
    texts = [MODEL.format(top=top, inner=inner, layer=layer) for top, inner, layer in SPELLINGS]
    files = [export_module("fusedbn.models.mine", text) for text in texts]
    assert all("SOURCES['ops/layer.cpp']" in file for file in files)
    assert len(run_as_user(tmp_path, [job_of(case, reference, file) for file in files])) == len(SPELLINGS)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes the modules of a package `mine`."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine").mkdir()

    def create(**modules):
        for name, text in {"__init__": "", **modules}.items():
            write(tmp_path / "mine", f"{name}.py", text)
        importlib.invalidate_caches()

    yield create
    for name in [name for name in sys.modules if name.partition(".")[0] == "mine"]:
        del sys.modules[name]


PROGRAMS = {
    "the same names in two modules": {
        "a": "K = 1\ndef f(): return K",
        "b": "K = 20\ndef f(): return K",
        "model": "from . import a, b\nK = 300\nModelNew = lambda: f'{a.f() + b.f() + K} {a.K}'",
    },
    "an import and a definition of one name": {
        "a": "from os import path as p\nimport os.path\ndef f(): return p.basename(os.path.join('x', 'y'))",
        "model": "import math as p\nfrom .a import f\nos = 2\nModelNew = lambda: (f(), p.pi, os)",
    },
    "a name that hides a builtin": {
        "a": "def max(*values): return 0",
        "model": "import mine.a\nModelNew = lambda: (max(1, 2), mine.a.max(1, 2))",
    },
    "locals that have a definition's name": {
        "a": "f = g = h = 5",
        "model": """
            from mine import a
            from mine.a import h as other
            def ModelNew(f=1):
                return f, a.f, [g + a.g for g in range(2)], [(h := 7) for _ in "x"], h, other
        """,
    },
    "a class body": {
        "a": "def f(self=None): return 1\ng = 2",
        "model": """
            from .a import f
            from . import a
            class Holder:
                from .a import g
                f = f
                def h(self): return f(), a.g
            ModelNew = lambda: (Holder().f(), Holder.g, Holder().h())
        """,
    },
    "globals that functions assign": {
        "a": "n = 0\ndef count():\n    global n\n    n += 1\n    return n",
        "model": """
            from . import a
            n = 10
            def ModelNew():
                global n
                n += a.count()
                return n, a.n
        """,
    },
    "re-exports": {
        "__init__": "from .b import g as h\nfrom . import a",
        "a": "def f(): return 3",
        "b": "from mine.a import *\ng = f",
        "model": "from mine import h as ModelNew",
    },
    "a cycle through a function": {
        "a": "from .b import Base\nclass Derived(Base): k = 4",
        "b": "class Base:\n    def make(self):\n        from .a import Derived\n        return Derived.k",
        "model": "from .b import Base\nModelNew = lambda: Base().make()",
    },
    "effects of an import": {
        "a": "TABLE = {}\ndef enter(f): TABLE[f.__name__] = f()",
        "b": "from .a import *\nfor i in 0, 1: TABLE[i] = i\n@enter\ndef one(): return 1\n_ = TABLE.pop(0)",
        "model": "from . import a, b\nModelNew = lambda: a.TABLE\nif __name__ == '__main__': print(__file__)",
    },
    "postponed annotations": {
        "model": """
            from __future__ import annotations
            import dataclasses
            def ModelNew(x: Later = None) -> Missing: return Later(1).k
            @dataclasses.dataclass
            class Later: k: int
        """,
    },
    "statements that share a line": {"model": "a = (1,\n2); unused = 0; b = 3\nModelNew = lambda: (a, b)"},
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_export_computes_what_the_modules_do(program, package):
    package(**PROGRAMS[program])
    text, context = export_module("mine.model"), {}
    exec(text, context)
    assert context["ModelNew"]() == importlib.import_module("mine.model").ModelNew()
    assert not re.search(r"^\s*(from|import) (mine|\.)", text, re.MULTILINE)
    assert "unused" not in text and "SOURCES" not in text


def test_names_of_the_problem_are_left_alone():
    context = {"Model": "theirs", "size": 1}
    text = "class Model: ...\nsize = 2\nclass ModelNew(Model): k = size"
    exec(export_module("model", text, reserved=["size"]), context)
    assert (context["Model"], context["size"], context["ModelNew"].k) == ("theirs", 1, 2)


def test_the_word_pass_is_left_out():
    text = export_module("model", 'def ModelNew():\n    """In one pass."""\n    pass\n    return 3')
    context = {}
    exec(text, context)
    assert "pass" not in text and context["ModelNew"]() == 3


def test_comments_stay_and_the_header_names_other_packages():
    model = "import numpy\n\n# Before.\ndef ModelNew():\n    return numpy.pi  # Inside.\n"
    text = export_module("model", model)
    assert model.removeprefix("import numpy\n") in text
    assert "torch 2.9 or later, numpy" in text.replace("\n# ", " ")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("getattr(fusedbn, 'BatchNorm2d')", "the module fusedbn is used as an object"),
        ("fusedbn.functional.linear = None", "the module fusedbn.functional is used as an object"),
        ("fusedbn.BatchNorm4d", "the source of fusedbn does not define BatchNorm4d"),
        ("from fusedbn.nowhere import f; f()", "fusedbn.nowhere is neither an installed package nor"),
        ("importlib.import_module('x')", "what import_module() refers to"),
        ("torch.ops.fusedbn.normalize", "'fusedbn' names something that only the installed package has"),
        ("sys.modules['fusedbn.functional']", "'fusedbn.functional' names something"),
        ("open(__file__)", "__file__ would mean another thing"),
        ("misspelt()", "misspelt is not defined"),
        ("import fusedbn as f; f = f.functional", "f is the module fusedbn here"),
        (
            "fusedbn._ops.dispatch.lazy_extension(sys.argv[0], {})",
            "lazy_extension must be called with a name",
        ),
        ("(", "'(' was never closed"),
    ],
)
def test_refusal_names_the_line_and_the_cause(line, cause):
    with pytest.raises(ExportError) as refusal:
        export_module("model", f"import importlib, sys, torch, fusedbn\ndef ModelNew():\n    {line}\n")
    assert f"cannot export: model:3: {cause}" in str(refusal.value)


def test_a_copy_of_a_changing_global_is_refused(package):
    package(a="n = 0\ndef f():\n    global n\n    n = 1", model="from .a import n\nModelNew = lambda: n")
    with pytest.raises(ExportError, match=r"n is copied from mine\.a"):
        export_module("mine.model")


def test_a_module_without_the_model_is_refused():
    with pytest.raises(ExportError, match="does not define ModelNew"):
        export_module("model", "class Model: ...")
