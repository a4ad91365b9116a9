"""Reads Python modules, and follows a name through their imports to where it is defined."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fusedbn._modelnew.export.scopes import Import, Mention, Scope, bound_name, find_mentions


class ExportError(ValueError):
    """Something cannot be inlined. The message names the place and the cause."""


class Definition(NamedTuple):
    """A top-level name of a module that is inlined."""

    module: "Module"
    name: str


class Installed(NamedTuple):
    """A name that the exported file still imports: from PyTorch, Python's library or another package."""

    origin: str
    name: str


@dataclass(eq=False)
class Statement:
    node: ast.stmt
    mentions: list[Mention]
    comments: str  # the lines between the statement before and this one
    text: str


class Module:
    def __init__(self, name: str, text: str, path: str = "") -> None:
        self.name = name
        self.path = path or name
        try:
            tree = ast.parse(text, self.path)
        except SyntaxError as error:
            raise ExportError(f"cannot export: {self.path}:{error.lineno}: {error.msg}") from error
        self.summary = ast.get_docstring(tree)
        tree = _Simplifier(self).visit(tree)
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self.scope, mentions = find_mentions(tree)
        self.statements = []
        lines, end = text.split("\n"), 0
        for node, found in zip(tree.body, mentions, strict=True):
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]) - 1
            comments = "".join(f"{line}\n" for line in lines[end:start] if line.lstrip()[:1] in ("", "#"))
            end = node.end_lineno or start
            self.statements.append(Statement(node, found, comments, "\n".join(lines[start:end])))

    @property
    def package(self) -> str:
        return self.name if Path(self.path).name == "__init__.py" else self.name.rpartition(".")[0]

    @property
    def is_library(self) -> bool:
        """Whether it is fusedbn's own code, and not a model or something that a model brings along."""
        top, *rest = self.name.split(".")
        return top == "fusedbn" and rest[:1] not in (["models"], ["reference"])

    def refusal(self, node: Any, cause: str) -> ExportError:
        return ExportError(f"cannot export: {self.path}:{node.lineno}: {cause}")


class _Simplifier(ast.NodeTransformer):
    """Leaves one absolute import for each name, and nothing from `__future__`."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.postpones_annotations = False

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        return [ast.copy_location(ast.Import([alias]), node) for alias in node.names]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        if node.module == "__future__":  # KernelBench puts text of its own ahead of the file's
            self.postpones_annotations |= any(alias.name == "annotations" for alias in node.names)
            return []
        aliases = node.names
        try:
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), self.module.package)
            if aliases[0].name == "*":
                names = vars(importlib.import_module(source))
                public = names.get("__all__", [name for name in names if not name.startswith("_")])
                aliases = [ast.alias(name) for name in public]
        except ImportError as error:
            raise self.module.refusal(node, str(error)) from error
        return [ast.copy_location(ast.ImportFrom(source, [alias], 0), node) for alias in aliases]

    def generic_visit(self, node: ast.AST) -> ast.AST:
        for field in ("annotation", "returns") if self.postpones_annotations else ():
            if annotation := getattr(node, field, None):
                setattr(node, field, ast.copy_location(ast.Constant(ast.unparse(annotation)), annotation))
        return super().generic_visit(node)


def source_of(node: Import) -> str:
    """The module that the import reads."""
    return node.names[0].name if isinstance(node, ast.Import) else node.module or ""


def origin_of(node: Import) -> str:
    """The dotted name of what the import binds."""
    (alias,) = node.names
    if isinstance(node, ast.ImportFrom):
        return f"{node.module}.{alias.name}"
    return alias.name if alias.asname else bound_name(node)


def is_installed(name: str) -> bool:
    """Whether the exported file can import this module wherever it is taken."""
    top = name.partition(".")[0]
    if top in ("torch", "fusedbn") or top in sys.stdlib_module_names:
        return top != "fusedbn"
    spec = importlib.util.find_spec(top)
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places)


class Modules:
    """Reads each module once. `replacements` holds texts that take the place of some modules' own."""

    def __init__(self, replacements: Mapping[str, str]) -> None:
        self._replacements = replacements
        self._read: dict[str, Module | None] = {}
        self.imports: dict[Installed, list[Import]] = {}  # of those that have been followed

    def find(self, name: str) -> Module | None:
        if name not in self._read:
            text = self._replacements.get(name)
            self._read[name] = _read_file(name) if text is None else Module(name, text)
        return self._read[name]

    def replace(self, name: str, text: str) -> None:
        self._read[name] = Module(name, text)

    def alias(self, module: Module, scope: Scope, name: str) -> list[Import]:
        """The imports that bind the name, if it has no other meaning and so they need not stay in place."""
        binders = scope.binders.get(name, [])
        imports = [node for node in binders if isinstance(node, Import)]
        if scope.is_class or len(imports) < len(binders) or len(set(map(origin_of, imports))) != 1:
            return []
        unconditional = all(module.parents[node] is module.scope.node for node in imports)
        return imports if unconditional or not is_installed(source_of(imports[0])) else []

    def meaning(self, module: Module, scope: Scope, name: str) -> Module | Definition | Installed:
        """For a top-level name, or an alias in any scope."""
        imports = self.alias(module, scope, name)
        if not imports:
            return Definition(module, name)
        if not is_installed(source_of(imports[0])):
            return self.imported(module, imports[0])
        installed = Installed(origin_of(imports[0]), name)
        self.imports.setdefault(installed, []).extend(imports)
        return installed

    def imported(self, module: Module, node: Import) -> Module | Definition | Installed:
        name = origin_of(node) if isinstance(node, ast.Import) else source_of(node)
        source = self.find(name)
        if source is module and isinstance(node, ast.ImportFrom):  # a package imports one of its modules
            name = origin_of(node)
            source = self.find(name)
        if source is None:
            raise module.refusal(node, f"{name} is neither an installed package nor a Python source file")
        if name == origin_of(node):
            return source
        wanted = node.names[0].name
        mentions = (mention for statement in source.statements for mention in statement.mentions)
        if any(mention.name == wanted and isinstance(mention.node, ast.Global) for mention in mentions):
            raise module.refusal(node, f"{wanted} is copied from {name}, where a function reassigns it")
        return self.member(source, wanted, module, node)

    def member(self, of: Module, name: str, user: Module, node: ast.AST) -> Module | Definition | Installed:
        if name in of.scope.binders:
            return self.meaning(of, of.scope, name)
        if submodule := self.find(f"{of.name}.{name}"):
            return submodule
        raise user.refusal(node, f"the source of {of.name} does not define {name}")


def _read_file(name: str) -> Module | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec and spec.origin is None:  # a folder without __init__.py
        return Module(name, "")
    if spec and spec.origin and spec.origin.endswith(".py"):
        return Module(name, importlib.util.decode_source(Path(spec.origin).read_bytes()), spec.origin)
    return None
