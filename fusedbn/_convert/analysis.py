"""Facts about a method that can be read from its syntax tree."""

import ast
import builtins
import inspect
from collections import Counter
from types import FunctionType, ModuleType
from typing import Any

from fusedbn._convert.source import Definition, Unsupported

SCOPES = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
    ast.Lambda,
    ast.GeneratorExp,
    ast.ListComp,
    ast.SetComp,
    ast.DictComp,
)
_READ_THE_FRAME = frozenset({"locals", "vars", "eval", "exec", "breakpoint"})


class Method:
    """A method, as seen by the instances of `owner`."""

    def __init__(self, definition: Definition, owner: type, name: str) -> None:
        self.name = name
        self.definition = definition
        self.owner = owner
        self.nodes = [node for statement in definition.tree.body for node in ast.walk(statement)]
        code = definition.function.__code__
        self.locals = {*code.co_varnames, *code.co_cellvars}
        self.self_name = code.co_varnames[0] if code.co_argcount else None

    def is_outermost(self) -> bool:
        """Whether instances call this definition, and not one that overrides it."""
        return inspect.getattr_static(self.owner, self.name) is self.definition.function

    def check_rewritable(self) -> None:
        if self.self_name is None:
            raise Unsupported("has no self argument")
        if inspect.isgeneratorfunction(self.definition.function):
            raise Unsupported("is a generator")
        for node in self.nodes:
            if isinstance(node, ast.Name) and node.id in _READ_THE_FRAME:
                raise Unsupported(f"calls {node.id}()")
            if (
                isinstance(node, ast.Name)
                and node.id == self.self_name
                and not isinstance(node.ctx, ast.Load)
            ):
                raise Unsupported("assigns to self")

    def private_variables(self) -> set[str]:
        """The local variables that no nested function, class or comprehension mentions."""
        scopes = [node for node in self.nodes if isinstance(node, SCOPES)]
        shared = {node.id for scope in scopes for node in ast.walk(scope) if isinstance(node, ast.Name)}
        return self.locals - shared - set(self.definition.function.__code__.co_cellvars)

    def called_methods(self) -> set[str]:
        """The names that are looked up on `self` or on `super()`."""
        return {
            node.attr
            for node in self.nodes
            if isinstance(node, ast.Attribute) and (self.is_self(node.value) or is_super(node.value))
        }

    def uses_own_class(self) -> bool:
        """Whether `type(self)` matters beyond its name, so that a subclass would behave differently."""
        named = [n.value for n in self.nodes if isinstance(n, ast.Attribute) and n.attr == "__name__"]
        return any(self.is_self(_class_of(node)) and node not in named for node in self.nodes)

    def compares_classes(self) -> bool:
        """Whether it tests an exact class, as in `type(layer) is nn.BatchNorm2d`, that may get swapped."""
        for node in self.nodes:
            if isinstance(node, ast.Compare):
                sides = [node.left, *node.comparators]
                others = [self.constant(side) for side in sides if _class_of(side) is None]
                harmless = any(isinstance(other, type) and not hasattr(other, "forward") for other in others)
                if len(others) < len(sides) and not harmless:
                    return True
        return False

    def is_self(self, node: ast.AST | None) -> bool:
        return isinstance(node, ast.Name) and node.id == self.self_name

    def is_stored_attribute(self, name: str) -> bool:
        """Whether reading `self.name` runs none of the model's code, as a property would."""
        attribute = inspect.getattr_static(self.owner, name, None)
        private = name.startswith("__")
        return not private and (
            isinstance(attribute, FunctionType) or not hasattr(type(attribute), "__get__")
        )

    def is_attribute_probe(self, call: ast.Call) -> bool:
        """Whether it is `hasattr(self, "name")` or `getattr(self, "name", None)`, for a stored attribute."""
        function = self.constant(call.func)
        match call.args:
            case [base, ast.Constant(value=str(name))] | [
                base,
                ast.Constant(value=str(name)),
                ast.Constant(),
            ]:
                probes = function is hasattr or function is getattr
                return probes and self.is_self(base) and self.is_stored_attribute(name)
        return False

    def constant(self, node: ast.expr) -> Any:
        """What a global name such as `F.relu` means now, or None."""
        function = self.definition.function
        if isinstance(node, ast.Name) and node.id not in {*self.locals, *function.__code__.co_freevars}:
            return function.__globals__.get(node.id, getattr(builtins, node.id, None))
        if isinstance(node, ast.Attribute) and isinstance(base := self.constant(node.value), ModuleType):
            return vars(base).get(node.attr)
        return None


def is_super(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "super"


def is_plain_call(node: ast.Call) -> bool:
    """Whether it has a positional argument, and unpacks none."""
    unpacks = any(isinstance(a, ast.Starred) for a in node.args) or not all(k.arg for k in node.keywords)
    return bool(node.args) and not unpacks


def reads(node: ast.AST) -> Counter[str]:
    """How often each variable is read."""
    names: Counter[str] = Counter()
    for child in ast.walk(node):
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Load):
            names[child.id] += 1
        elif isinstance(child, ast.AugAssign) and isinstance(child.target, ast.Name):
            names[child.target.id] += 1
    return names


def assigned_variable(statement: ast.AST) -> str | None:
    """The name in `name = value`, `name: T = value` or `name += value`."""
    match statement:
        case (
            ast.Assign(targets=[ast.Name(id=name)])
            | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr())
            | ast.AugAssign(target=ast.Name(id=name), op=ast.Add())
        ):
            return name
    return None


def live_before(statements: list[ast.stmt], live: set[str], everything: set[str]) -> set[str]:
    """The variables whose present value may yet be read, given those that may be read afterwards."""
    for statement in reversed(statements):
        if isinstance(statement, ast.If):
            branches = (
                live_before(branch, live, everything) for branch in (statement.body, statement.orelse)
            )
            live = set(reads(statement.test)).union(*branches)
        elif isinstance(statement, ast.For):
            live = live_in_loop(statement, live, everything) | set(reads(statement.iter))
        elif isinstance(statement, ast.Return):
            live = set(reads(statement))
        elif any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement)):
            live = everything
        else:
            live = (live - {assigned_variable(statement)}) | set(reads(statement))
    return live


def live_in_loop(loop: ast.For, live: set[str], everything: set[str]) -> set[str]:
    """The variables that are live between two iterations."""
    after = live_before(loop.orelse, live, everything)
    return after | live_before(loop.body, after, everything) | set(reads(loop.target))


def _class_of(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Call(func=ast.Name(id="type"), args=[value]) | ast.Attribute(value=value, attr="__class__"):
            return value
    return None
