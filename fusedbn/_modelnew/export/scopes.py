"""Finds every name in a module's syntax tree, and the scope that it belongs to."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

Import = ast.Import | ast.ImportFrom
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Scope:
    def __init__(self, node: ast.AST, parent: "Scope | None") -> None:
        self.node = node
        self.parent = parent
        self.binders: dict[str, list[ast.AST]] = {}  # the nodes that give each name a value
        self.declared: dict[str, ast.Global | ast.Nonlocal] = {}

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)

    @property
    def runs_at_import(self) -> bool:
        return self.parent is None or (not isinstance(self.node, _FUNCTIONS) and self.parent.runs_at_import)

    def visible(self) -> Iterator["Scope"]:
        """The scopes in which a name is looked for, in turn. A method does not see its class's."""
        yield self
        if self.parent:
            yield from (scope for scope in self.parent.visible() if not scope.is_class)

    def owner(self, name: str) -> "Scope":
        *inner, module = self.visible()
        for scope in inner:
            if isinstance(scope.declared.get(name), ast.Global):
                return module
            if name in scope.binders:
                return scope
        return module


class Mention(NamedTuple):
    name: str
    node: Any
    scope: Scope  # where it is written
    owner: Scope  # where its variable lives
    binds: bool


def bound_name(node: Import) -> str:
    """For an import of one name."""
    (alias,) = node.names
    return alias.asname or alias.name.partition(".")[0]


def find_mentions(tree: ast.Module) -> tuple[Scope, list[list[Mention]]]:
    """The module's scope, and the mentions in each of its statements. Each import must hold one name."""
    module = Scope(tree, None)
    found = [list(_mentions(statement, module)) for statement in tree.body]
    # Only now is it known which names each function binds.
    found = [[m._replace(owner=m.owner.owner(m.name)) for m in mentions] for mentions in found]
    for mention in (mention for mentions in found for mention in mentions):
        if mention.binds and mention.name in mention.scope.declared:
            mention.owner.binders.setdefault(mention.name, []).append(mention.node)
    return module, found


def _bind(name: str, node: ast.AST, scope: Scope) -> Mention:
    if name not in scope.declared:
        scope.binders.setdefault(name, []).append(node)
    return Mention(name, node, scope, scope, binds=True)


def _in_all(nodes: Iterable[ast.AST | None], scope: Scope) -> Iterator[Mention]:
    for node in filter(None, nodes):
        yield from _mentions(node, scope)


def _mentions(node: ast.AST, scope: Scope) -> Iterator[Mention]:
    """In the order in which Python evaluates them. `owner` is the scope in which the search starts."""
    match node:
        case ast.Name(ctx=ast.Load()):
            # Until a class body has bound a name, it reads the one outside: `linear = linear`.
            outside = scope.is_class and node.id not in scope.binders
            start = list(scope.visible())[outside]
            yield Mention(node.id, node, scope, start, binds=False)
        case ast.Name():
            yield _bind(node.id, node, scope)
        case ast.Import() | ast.ImportFrom():
            yield _bind(bound_name(node), node, scope)
        case ast.Global() | ast.Nonlocal():
            scope.declared |= dict.fromkeys(node.names, node)
            yield from (Mention(name, node, scope, scope, binds=False) for name in node.names)
        case ast.Assign():
            yield from _in_all([node.value, *node.targets], scope)
        case ast.AnnAssign():
            only_declares = node.value is None and scope.is_class
            yield from _in_all([node.value, node.annotation, None if only_declares else node.target], scope)
        case ast.NamedExpr():
            yield from _mentions(node.value, scope)
            holder = next(s for s in scope.visible() if not isinstance(s.node, _COMPREHENSIONS))
            yield _bind(node.target.id, node.target, holder)
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
            yield from _in_function(node, scope)
        case ast.ClassDef():
            yield from _in_all([*node.decorator_list, *node.bases, *node.keywords], scope)
            yield from _in_all(node.body, _inner_scope(node, scope))
            yield _bind(node.name, node, scope)
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            first = node.generators[0]
            yield from _mentions(first.iter, scope)
            rest = [child for child in ast.iter_child_nodes(node) if child is not first]
            yield from _in_all([first.target, *first.ifs, *rest], Scope(node, scope))
        case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
            yield _bind(name, node, scope)
            yield from _in_all(ast.iter_child_nodes(node), scope)
        case ast.MatchMapping(rest=str(name)):
            yield _bind(name, node, scope)
            yield from _in_all(ast.iter_child_nodes(node), scope)
        case _:
            yield from _in_all(ast.iter_child_nodes(node), scope)


def _inner_scope(node: ast.AST, parent: Scope) -> Scope:
    scope = Scope(node, parent)
    for parameter in getattr(node, "type_params", ()):  # from Python 3.12
        _bind(parameter.name, parameter, scope)
    return scope


def _in_function(
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, scope: Scope
) -> Iterator[Mention]:
    inner = _inner_scope(node, scope)
    for parameter in ast.iter_child_nodes(node.args):
        if isinstance(parameter, ast.arg):
            _bind(parameter.arg, parameter, inner)
    yield from _mentions(node.args, scope)  # the defaults and the annotations
    if isinstance(node, ast.Lambda):
        yield from _mentions(node.body, inner)
    else:
        yield from _in_all([*node.decorator_list, node.returns], scope)
        yield from _in_all(node.body, inner)
        yield _bind(node.name, node, scope)
