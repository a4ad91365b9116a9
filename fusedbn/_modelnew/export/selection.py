"""Selects the statements that a name needs, from all the modules that it reaches."""

import ast
import builtins
import re
from collections.abc import Iterator
from typing import NamedTuple

from fusedbn._modelnew.export.modules import (
    Definition,
    ExportError,
    Installed,
    Module,
    Modules,
    Statement,
    is_installed,
    origin_of,
    source_of,
)
from fusedbn._modelnew.export.scopes import Import, Mention

Symbol = Definition | Installed

# These would find the exported file, and not the module that they were written in.
_OWN_MODULE = {"__file__", "__package__", "__path__", "__spec__", "__loader__", "globals"}
_BY_TEXT = {"eval", "exec", "__import__", "import_module"}


class Use(NamedTuple):
    """A place that must be given the name which `symbol` has in the exported file."""

    module: Module
    mention: Mention
    node: ast.AST  # the mention's own, or all of `package.module.name`
    symbol: Symbol


class Selection:
    def __init__(self, modules: Modules, entry: Module, name: str) -> None:
        self.modules = modules
        self.statements: dict[Module, set[Statement]] = {}
        self.uses: list[Use] = []
        self.builtins: set[str] = set()
        self.inlined_imports: dict[ast.AST, Symbol | None] = {}  # None: nothing need take its place
        self.imported_by: dict[Module, list[Module]] = {}  # the modules that are run for their effects
        self._pending: list[tuple[Module, Statement]] = []
        root = modules.meaning(entry, entry.scope, name)
        if name not in entry.scope.binders or not isinstance(root, Definition):
            raise ExportError(f"cannot export: {entry.path} does not define {name}")
        self.root = root
        self._enter(entry)
        self._need(root)
        while self._pending:
            self._read(*self._pending.pop(0))

    def _keep(self, module: Module, statement: Statement) -> None:
        if statement not in self.statements[module]:
            self.statements[module].add(statement)
            self._pending.append((module, statement))

    def _enter(self, module: Module) -> None:
        """Takes what importing the module does."""
        if module in self.statements:
            return
        self.statements[module] = set()
        for statement in module.statements:
            if isinstance(statement.node, Import):
                self._run_imported(module, statement.node)
            # What the package's own import does concerns the installed package alone.
            elif module.name != "fusedbn" and _has_effect(statement.node, module.is_library):
                self._keep(module, statement)

    def _run_imported(self, importer: Module, node: Import) -> None:
        if importer.is_library or is_installed(source_of(node)):
            return
        parts = max(source_of(node), origin_of(node), key=len).split(".")
        for length in range(1, len(parts) + 1):
            module = self.modules.find(".".join(parts[:length]))
            if module and not module.is_library:
                self.imported_by.setdefault(importer, []).append(module)
                self._enter(module)

    def _need(self, symbol: Symbol) -> None:
        if isinstance(symbol, Definition):
            module = symbol.module
            self._enter(module)
            for statement in module.statements:
                if any(
                    m.binds and m.name == symbol.name and m.scope is module.scope for m in statement.mentions
                ):
                    self._keep(module, statement)

    def _read(self, module: Module, statement: Statement) -> None:
        if not module.is_library:
            _refuse_lookups_by_text(module, statement.node)
        for mention in statement.mentions:
            is_alias = bool(self.modules.alias(module, mention.owner, mention.name))
            if isinstance(mention.node, Import) and not is_installed(source_of(mention.node)):
                self._inline_import(module, mention, is_alias)
                if is_alias:
                    continue
            if mention.owner is module.scope and mention.name not in module.scope.binders:
                self._note_builtin(module, mention)
            elif mention.owner is module.scope or (is_alias and isinstance(mention.node, ast.Name)):
                self._follow(module, mention)

    def _inline_import(self, module: Module, mention: Mention, is_alias: bool) -> None:
        self._run_imported(module, mention.node)
        if is_alias:
            self.inlined_imports[mention.node] = None
            return
        target = self.modules.imported(module, mention.node)
        if isinstance(target, Module):
            cause = f"{mention.name} is the module {target.name} here, but is also a variable or an attribute"
            raise module.refusal(mention.node, cause)
        self.inlined_imports[mention.node] = target
        self.uses.append(Use(module, mention, mention.node.names[0], target))
        self._need(target)

    def _note_builtin(self, module: Module, mention: Mention) -> None:
        if mention.name in _OWN_MODULE:
            raise module.refusal(
                mention.node, f"{mention.name} would mean another thing in the exported file"
            )
        if not hasattr(builtins, mention.name) and mention.name != "__class__":
            raise module.refusal(mention.node, f"{mention.name} is not defined")
        self.builtins.add(mention.name)

    def _follow(self, module: Module, mention: Mention) -> None:
        node, target = mention.node, self.modules.meaning(module, mention.owner, mention.name)
        while isinstance(target, Module):
            node = module.parents[node]
            if not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)):
                cause = f"the module {target.name} is used as an object, and not to read a name"
                raise module.refusal(mention.node, cause)
            target = self.modules.member(target, node.attr, module, node)
        self.uses.append(Use(module, mention, node, target))
        self._need(target)


def _run_at_import(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
        for child in ast.iter_child_nodes(node):
            yield from _run_at_import(child)


def _has_effect(statement: ast.stmt, in_library: bool) -> bool:
    """Whether it may do more than define names. In the library, a call whose result is named does not."""
    if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
        return any(_has_effect(other, in_library) for other in statement.orelse)
    for node in _run_at_import(statement):
        match node:
            case ast.Expr(value=ast.Call()) | ast.Raise() | ast.Assert():
                return True
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                return True
            case ast.Call() | ast.AugAssign() if not in_library:
                return True
        for decorator in getattr(node, "decorator_list", ()):
            if not in_library or re.search(r"register|\bimpl\b", ast.unparse(decorator)):
                return True
    return False


def _refuse_lookups_by_text(module: Module, statement: ast.stmt) -> None:
    for node in ast.walk(statement):
        match node:
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr="import_module" as name)) if (
                name in _BY_TEXT
            ):
                raise module.refusal(node, f"what {name}() refers to cannot be seen in the source")
            case ast.Constant(value=str(text)) | ast.Attribute(attr=text) if re.fullmatch(
                r"fusedbn((\.|::)[\w.]+)?", text
            ):
                raise module.refusal(node, f"{text!r} names something that only the installed package has")
