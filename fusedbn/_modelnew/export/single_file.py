"""Writes a ModelNew as one file: the library's own Python and C++, cut down to what the model uses."""

import ast
import hashlib
import posixpath
import re
import sys
import textwrap
from collections.abc import Collection, Mapping

import fusedbn
from fusedbn._fusions import catalogue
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
_SOURCES = """
import hashlib

SOURCES: dict[str, str] = {{}}
{files}
# Of its own, so that the package, other exported files and an edited copy can share a process with this one.
NAMESPACE = "{namespace}_" + hashlib.sha256(repr(SOURCES).encode()).hexdigest()[:8]

def read_sources() -> dict[str, str]:
    return SOURCES
"""


def export_task(name: str) -> str:
    """The text of a file that defines the task's ModelNew and does not import fusedbn."""
    reference = Modules({}).find(f"fusedbn.reference.{name}")
    binders = reference.scope.binders if reference else {}
    own_names = [bound for bound, nodes in binders.items() if not isinstance(nodes[0], Import)]
    return export_module(f"fusedbn.models.{name}", reserved=own_names)


def export_written(text: str, problem_names: Collection[str] = ()) -> str:
    """The same for a ModelNew that has been written for a problem, which defines these names."""
    return export_module("model_new", text, problem_names)


def export_module(module: str, text: str | None = None, reserved: Collection[str] = ()) -> str:
    """The same for any module. `text` takes the place of its file; no `reserved` name is defined."""
    replacements = {"fusedbn.extensions.fallback": _FALLBACK, catalogue.__name__: _catalogue()}
    replacements |= {} if text is None else {module: text}
    for old, contents in OLD_MODULES.items():
        replacements[old] = f"from fusedbn._released import {', '.join(contents)}"

    def select(namespace: str, cpp: Mapping[str, str]) -> Selection:
        files = "".join(f"\nSOURCES[{path!r}] = {_literal(source)}\n" for path, source in cpp.items())
        sources = _SOURCES.format(namespace=namespace, files=files)
        modules = Modules(replacements | {"fusedbn.extensions.sources": sources})
        entry = modules.find(module)
        if entry is None:
            raise ExportError(f"cannot export: there is no module {module}")
        return Selection(modules, entry, _ROOT)

    # The first selection tells which C++ is needed. The second holds it.
    reserved = {*reserved, *_PROBLEM_NAMES} - {_ROOT}
    draft = select("", {})
    cpp = _cpp_sources(_extensions(draft))
    # Of the library alone, so that models which need the same kernels share a build.
    library = {part.name: [s.text for s in part.statements] for part in draft.statements if part.is_library}
    digest = hashlib.sha256(repr((sorted(library.items()), cpp)).encode()).hexdigest()[:8]
    label = re.sub(r"\W", "_", module.rpartition(".")[2], flags=re.ASCII)
    selection = select(f"fusedbn_{label}_{digest}", cpp)
    return _with_header(inline(selection, _ROOT, reserved), module, selection, builds=bool(cpp))


def _catalogue() -> str:
    """With its tables written out, so that the file takes no fusion's matching along."""
    functions = [*catalogue.PRODUCERS, *catalogue.LOADERS, *catalogue.CONSUMERS.values()]
    names = {function: f"{function.__module__}.{function.__name__}" for function in functions}
    producers = ", ".join(names[function] for function in catalogue.PRODUCERS)
    loaders = ", ".join(names[function] for function in catalogue.LOADERS)
    consumers = ", ".join(f"{key!r}: {names[function]}" for key, function in catalogue.CONSUMERS.items())
    return (
        f"import fusedbn\n\nPRODUCERS = [{producers}]\nLOADERS = [{loaders}]\nCONSUMERS = {{{consumers}}}\n"
    )


def _literal(source: str) -> str:
    return repr(source) if "'''" in source or source.endswith(("'", "\\")) else f"r'''\n{source}'''"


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
