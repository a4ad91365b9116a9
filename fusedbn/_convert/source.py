"""From a function to its syntax tree, and back."""

import __future__

import ast
import copy
import functools
import inspect
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple


class Unsupported(Exception):
    """Why a function or a module has to stay as it is, and what its author can do about that."""

    def __init__(self, reason: str, cure: str = "") -> None:
        super().__init__(reason)
        self.cure = cure


class Definition(NamedTuple):
    function: Any  # A FunctionType, which mypy would take for a method here.
    tree: ast.FunctionDef  # Shared with the cache: copy it before changing it.
    class_name: str  # Of the enclosing class, which decides how __private names are spelled.


def find_definition(function: FunctionType) -> Definition:
    """The tree of `function`, checked to compile to the code that runs: its file may have been edited."""
    if hasattr(function, "__wrapped__"):
        raise Unsupported("is wrapped by a decorator", "move its body to an undecorated sub-module")
    try:
        return _find_in_source(function)
    except Unsupported:
        linecache.checkcache(function.__code__.co_filename)  # After a reload, the cached text is the old one.
        return _find_in_source(function)


def place_of(function: Any, line: int | None = None) -> str:
    """`file:line`, by default of the function's start."""
    code = inspect.unwrap(function).__code__
    return f"{code.co_filename}:{line or code.co_firstlineno}"


def _future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def _find_in_source(function: FunctionType) -> Definition:
    code = function.__code__
    if code.co_name == "<lambda>":
        raise Unsupported("is a lambda", "write it with def")
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    flags = _future_flags(code)
    try:
        module, compiled = _parse(text, code.co_filename, flags)
    except SyntaxError:
        raise Unsupported("has source that does not compile", "mend the file, and reload it") from None
    for statement in module.body:
        for tree, class_name in _functions(statement, ""):
            first_line = (tree.decorator_list[0] if tree.decorator_list else tree).lineno
            if (tree.name, first_line) != (code.co_name, code.co_firstlineno):
                continue
            # A notebook compiles each statement alone, which gives slightly different bytecode.
            if code in _nested(compiled) or code in _nested(_compile([statement], code.co_filename, flags)):
                return Definition(function, tree, class_name)
    if text:
        raise Unsupported("differs from its source file", "reload the file")
    raise Unsupported("has no source file", "define it in a file or a notebook")


def build_function(definition: Definition, arguments: ast.arguments, body: list[ast.stmt]) -> FunctionType:
    """A function with the original's globals, closure, defaults and line numbers."""
    original = definition.function
    cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))

    # The leading underscores keep both definitions from shadowing a global; name mangling ignores them.
    scaffold: Any = ast.parse(
        f"def scope({', '.join(cells)}):\n class ___{definition.class_name}:\n  def method(): ..."
    ).body[0]
    method = copy.copy(definition.tree)
    method.args, method.body, method.decorator_list, method.returns = arguments, body, [], None
    scaffold.body[0].body = [ast.fix_missing_locations(method)]
    compiled = _compile([scaffold], original.__code__.co_filename, _future_flags(original.__code__))
    inside_scaffold = list(_nested(compiled))[2:]
    code = next(code for code in inside_scaffold if code.co_name == method.name)

    closure = tuple(cells[name] for name in code.co_freevars)
    function = FunctionType(code, original.__globals__, original.__name__, original.__defaults__, closure)
    function.__kwdefaults__ = original.__kwdefaults__
    return function


@functools.lru_cache(maxsize=16)
def _parse(text: str, filename: str, flags: int) -> tuple[ast.Module, CodeType]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Importing the file has shown them already.
        module = ast.parse(text, filename)
        return module, _compile(module.body, filename, flags)


def _compile(body: list[ast.stmt], filename: str, flags: int) -> CodeType:
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return compile(ast.Module(body, type_ignores=[]), filename, "exec", flags, dont_inherit=True)


def _functions(node: ast.AST, class_name: str) -> Iterator[tuple[ast.FunctionDef, str]]:
    if isinstance(node, ast.FunctionDef):
        yield node, class_name
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _functions(child, node.name if isinstance(node, ast.ClassDef) else class_name)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
