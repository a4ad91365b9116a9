"""Facts about a method that can be read from its syntax tree."""

import ast
import builtins
import functools
import inspect
from collections import Counter
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from fusedbn._convert.source import Definition, Unsupported

_COMPREHENSIONS = (ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, *_COMPREHENSIONS)
_READ_THE_FRAME = {"locals", "vars", "eval", "exec", "dir", "breakpoint", "_getframe", "currentframe"}
_MOVE = "move the layers to a sub-module"


class Method:
    """A method as seen by the instances of `owner`, or with no owner a plain function."""

    def __init__(self, definition: Definition, owner: type | None) -> None:
        self.definition = definition
        self.owner = owner
        self.nodes = [node for statement in definition.tree.body for node in ast.walk(statement)]
        self.attributes = [node for node in self.nodes if isinstance(node, ast.Attribute)]
        code = definition.function.__code__
        self.locals = {*code.co_varnames, *code.co_cellvars}
        positional = iter(code.co_varnames[: code.co_argcount])
        self.self_name = next(positional, None) if owner else None
        self.input_name = next(positional, None)

    def check_rewritable(self) -> None:
        if self.owner and self.self_name is None:
            raise Unsupported("has no self argument", "name it")
        if inspect.isgeneratorfunction(self.definition.function):
            raise Unsupported("is a generator", _MOVE)
        for node in self.nodes:
            name = getattr(node, "id", None) or getattr(node, "attr", None)
            is_method = isinstance(node, ast.Attribute) and self.constant(node) is None  # model.eval()
            if name in _READ_THE_FRAME and name not in self.locals and not is_method:
                raise Unsupported(f"calls {name}()", _MOVE)
            if self.is_self(node) and not isinstance(getattr(node, "ctx", None), ast.Load):
                raise Unsupported("assigns to self", "use another name")

    def private_variables(self) -> set[str]:
        """The local variables that no nested function, class or comprehension mentions."""
        scopes = [node for node in self.nodes if isinstance(node, SCOPES)]
        shared = {node.id for scope in scopes for node in ast.walk(scope) if isinstance(node, ast.Name)}
        return self.locals - shared - set(self.definition.function.__code__.co_cellvars)

    @functools.cached_property
    def called_methods(self) -> set[str]:
        """The names that are looked up on `self` or on `super()`."""
        return {a.attr for a in self.attributes if self.is_self(a.value) or self.is_super(a.value)}

    @functools.cached_property
    def calls_sub_module(self) -> bool:
        """Whether it reads an attribute of `self` that may be a sub-module, and makes a call."""
        calls = any(isinstance(node, ast.Call) for node in self.nodes)
        names = [read.attr for read in self.attributes if self.is_self(read.value)]
        return calls and not all(hasattr(self.owner, name) for name in names)

    def is_super(self, node: ast.AST) -> bool:
        """Whether it is `super()` in a method, or `super(kind, instance)`."""
        if not isinstance(node, ast.Call) or self.constant(node.func) is not super:
            return False
        in_class = self.self_name is not None and "__class__" in self.definition.function.__code__.co_freevars
        return (len(node.args) == 2 and is_plain_call(node)) or (in_class and not node.args)

    def inherits_from_sequential(self, name: str) -> bool:
        return getattr(self.owner, name, None) is getattr(nn.Sequential, name)

    def is_self(self, node: ast.AST | None) -> bool:
        return isinstance(node, ast.Name) and node.id == self.self_name

    def is_stored_attribute(self, name: str) -> bool:
        """Whether reading `self.name` runs none of the model's code, as a property would."""
        attribute = inspect.getattr_static(self.owner, name, None)
        is_plain = isinstance(attribute, FunctionType) or not hasattr(type(attribute), "__get__")
        return is_plain and not name.startswith("__")

    def is_attribute_probe(self, call: ast.Call) -> bool:
        """Whether it is `hasattr(self, "name")` or `getattr(self, "name", None)`, for a stored attribute."""
        function = self.constant(call.func)
        match call.args:
            case [base, ast.Constant(value=str(name)), *default] if all(map(is_literal, default)):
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


def is_plain_call(node: ast.Call) -> bool:
    """Whether it has a positional argument, and unpacks none."""
    unpacks = any(isinstance(a, ast.Starred) for a in node.args) or not all(k.arg for k in node.keywords)
    return bool(node.args) and not unpacks


def is_literal(node: ast.expr) -> bool:
    """Whether it is a constant, a negative one, or a list or tuple of those."""
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return all(map(is_literal, items))
        case ast.Constant() | ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
            return True
    return False


def reads(node: ast.AST) -> Counter[str]:
    """How often each variable is read, at most."""
    match node:
        case ast.Name(ctx=ast.Load()):
            return Counter([node.id])
        case ast.IfExp():
            return reads(node.test) + (reads(node.body) | reads(node.orelse))
        case ast.AugAssign(target=ast.Name(id=name)):
            return Counter([name]) + reads(node.value)
    names: Counter[str] = Counter()
    for child in ast.iter_child_nodes(node):
        names.update(reads(child))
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
            branches = [live_before(part, live, everything) for part in (statement.body, statement.orelse)]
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
