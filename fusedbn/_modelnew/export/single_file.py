"""Writes a ModelNew as one file: the library's own Python and C++, cut down to what the model uses."""

import ast
import functools
import hashlib
import posixpath
import re
import sys
import textwrap
from collections.abc import Collection, Mapping
from pathlib import Path

import fusedbn
from fusedbn._modelnew.export import reach
from fusedbn._modelnew.export.inline import inline
from fusedbn._modelnew.export.modules import Definition, ExportError, Modules, is_installed, source_of
from fusedbn._modelnew.export.scopes import Import
from fusedbn._modelnew.export.selection import Selection
from fusedbn._released import OLD_MODULES
from fusedbn.extensions.build import compiled_sources
from fusedbn.extensions.catalogue import EXTENSIONS
from fusedbn.extensions.sources import read_sources

_ROOT = "ModelNew"
# KernelBench runs the file in the namespace that it ran the problem in.
_PROBLEM_NAMES = {"Model", "get_inputs", "get_init_inputs"}

# KernelBench forbids a fallback, so a failed build raises.
_FALLBACK = """
from collections.abc import Callable

def attempt_load(load: Callable[[], object], _strict: bool) -> bool:
    load()
    return True
"""
_SOURCES_MODULE = "fusedbn.extensions.sources"
_SOURCES = """
import hashlib

SOURCES: dict[str, str] = {{}}
{files}
# Files from one version of fusedbn share their operators and their build. An edited copy has its own.
_DIGEST = hashlib.sha256(repr(SOURCES).encode()).hexdigest()[:8]
NAMESPACE = "{namespace}" + ("" if _DIGEST == "{digest}" else "_" + _DIGEST)
NAMESPACE_TELLS_SOURCES = True

def read_sources() -> dict[str, str]:
    return SOURCES
"""


def export_task(name: str) -> str:
    """The text of a file that defines the task's ModelNew and does not import fusedbn."""
    reference = Modules({}).find(f"fusedbn.reference.{name}")
    binders = reference.scope.binders if reference else {}
    own_names = [bound for bound, nodes in binders.items() if not isinstance(nodes[0], Import)]
    return export_module(f"fusedbn.models.{name}", reserved=own_names)


def export_written(text: str, weights: reach.Weights, problem_names: Collection[str] = ()) -> str:
    """The same for a ModelNew that has been written for a problem, which defines these names."""
    return export_module("model_new", text, problem_names, reach.for_written(text, weights))


def export_module(
    module: str,
    text: str | None = None,
    reserved: Collection[str] = (),
    fusions: Mapping[str, str] | None = None,
) -> str:
    """The same for any module. `text` takes the place of its file; no `reserved` name is defined."""
    replacements = {"fusedbn.extensions.fallback": _FALLBACK, **(fusions or reach.for_any_model())}
    replacements |= {} if text is None else {module: text}
    for old, contents in OLD_MODULES.items():
        replacements[old] = f"from fusedbn._released import {', '.join(contents)}"
    modules = Modules(replacements)
    entry = modules.find(module)
    if entry is None:
        raise ExportError(f"cannot export: there is no module {module}")
    # The first selection tells which C++ is needed. The second holds it.
    modules.replace(_SOURCES_MODULE, _sources_module({}))
    declared = _extensions(Selection(modules, entry, _ROOT))
    cpp = _cpp_sources([name for name in declared if f"fusedbn._fusions.{name}" not in replacements])
    modules.replace(_SOURCES_MODULE, _sources_module(cpp))
    selection = Selection(modules, entry, _ROOT)
    body = inline(selection, _ROOT, {*reserved, *_PROBLEM_NAMES} - {_ROOT})
    return _with_header(body, module, selection, builds=bool(cpp))


def _sources_module(cpp: Mapping[str, str]) -> str:
    texts = {path: f"\n{source}" for path, source in cpp.items()}  # Each starts on a line of its own.
    files = "".join(f"\nSOURCES[{path!r}] = {_literal(text)}\n" for path, text in texts.items())
    return _SOURCES.format(files=files, namespace=f"fusedbn_{_library_digest()}", digest=_digest(texts))


@functools.cache
def _library_digest() -> str:
    """Of all that any file could hold, and not of what this one does."""
    package = Path(fusedbn.__file__).parent
    folders = ".", "_fusions", "_norm", "_ops", "extensions"
    paths = [path for folder in folders for path in sorted((package / folder).glob("*.py"))]
    return _digest(([path.read_text("utf-8") for path in paths], read_sources()))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _literal(source: str) -> str:
    return repr(source) if "'''" in source or source.endswith(("'", "\\")) else f"r'''{source}'''"


def _extensions(selection: Selection) -> list[str]:
    """The names in the selected calls of `lazy_extension`."""
    names = set()
    for use in selection.uses:
        is_declaration = isinstance(use.symbol, Definition) and use.symbol.name == "lazy_extension"
        if is_declaration and not use.mention.binds:
            match use.module.parents[use.node]:
                case ast.Call(args=[ast.Constant(value=str(name)), *_]) if name in EXTENSIONS:
                    names.add(name)
                case _:
                    cause = (
                        "lazy_extension must be called with a name of extensions/catalogue.py, written out"
                    )
                    raise use.module.refusal(use.node, cause)
    return sorted(names)


def _cpp_sources(extensions: list[str]) -> dict[str, str]:
    sources = read_sources()
    paths = compiled_sources(extensions) if extensions else []
    for path in paths:  # grows as it is walked
        for header in re.findall(r'^\s*#\s*include "(.+)"', sources[path], re.MULTILINE):
            beside = posixpath.normpath(posixpath.join(posixpath.dirname(path), header))
            paths += [found for found in {beside, header} if found in sources and found not in paths]
    return {path: sources[path] for path in sorted(paths)}


def _with_header(body: str, module: str, selection: Selection, builds: bool) -> str:
    tree = ast.parse(body)
    imports = [node for node in ast.walk(tree) if isinstance(node, Import)]
    packages = {source_of(node).partition(".")[0] for node in imports if is_installed(source_of(node))}
    with_torch = {"torch", "filelock", *sys.stdlib_module_names}
    needs = ", ".join(["torch 2.9 or later", *sorted(packages - with_torch)])
    if builds:
        needs += ", ninja, g++ and nvcc, and builds its kernels at the first call on a GPU"
    entry = selection.modules.find(module)
    summary = entry.summary if entry and entry.summary else "A ModelNew for KernelBench."
    about = f"Generated by fusedbn {fusedbn.__version__} (MIT licence) for {module}. It needs {needs}."
    header = "\n".join(
        f"# {line}".rstrip() for line in [*summary.splitlines(), "", *textwrap.wrap(about, 108)]
    )
    definitions = [node for node in tree.body if _defines_root(node)] or tree.body
    line = definitions[-1].lineno + header.count("\n") + 4
    return (
        f"{header}\n#\n# {_ROOT} is at line {line}. What comes before it is the code that it uses.\n\n{body}"
    )


def _defines_root(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0]) == _ROOT
    return getattr(node, "name", None) == _ROOT
