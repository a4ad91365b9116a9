"""From a function to its syntax tree, and back."""

import __future__

import ast
import copy
import functools
import linecache
import warnings
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple


class Unsupported(Exception):
    """Why a method or a class has to stay as it is."""


class Definition(NamedTuple):
    function: Any  # A FunctionType, which mypy would take for a method here.
    tree: ast.FunctionDef  # Shared with the cache: copy it before changing it.
    class_name: str  # Of the enclosing class, which decides how __private names are spelled.


def find_definition(function: FunctionType) -> Definition:
    """The tree of `function`, checked to compile to the code that runs: its file may have been edited."""
    code = function.__code__
    if hasattr(function, "__wrapped__"):
        raise Unsupported("is wrapped by a decorator")
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    flags = code.co_flags & __future__.annotations.compiler_flag
    try:
        module, compiled = _parse(text, code.co_filename, flags)
    except SyntaxError:
        raise Unsupported("has source that does not compile") from None
    for statement in module.body:
        for tree, class_name in _functions(statement, ""):
            first_line = (tree.decorator_list[0] if tree.decorator_list else tree).lineno
            if (tree.name, first_line) != (code.co_name, code.co_firstlineno):
                continue
            # A notebook compiles each statement alone, which gives slightly different bytecode.
            if code in _nested(compiled) or code in _nested(_compile([statement], code.co_filename, flags)):
                return Definition(function, tree, class_name)
    raise Unsupported("differs from its source file" if text else "has no source file")


def build_function(
    definition: Definition, arguments: ast.arguments, body: list[ast.stmt], helpers: Mapping[str, Any]
) -> FunctionType:
    """A function with the original's globals, closure, defaults and line numbers, plus `helpers`."""
    original = definition.function
    cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
    cells.update({name: CellType(value) for name, value in helpers.items()})

    # The leading underscores keep both definitions from shadowing a global; name mangling ignores them.
    scaffold: Any = ast.parse(
        f"def scope({', '.join(cells)}):\n class ___{definition.class_name}:\n  def method(): ..."
    ).body[0]
    method = copy.copy(definition.tree)
    method.args, method.body, method.decorator_list, method.returns = arguments, body, [], None
    scaffold.body[0].body = [ast.fix_missing_locations(method)]
    compiled = _compile([scaffold], original.__code__.co_filename, 0)
    code = next(code for code in _nested(compiled) if code.co_name == method.name)

    closure = tuple(cells[name] for name in code.co_freevars)
    function = FunctionType(code, original.__globals__, original.__name__, original.__defaults__, closure)
    function.__kwdefaults__ = original.__kwdefaults__
    for attribute in functools.WRAPPER_ASSIGNMENTS:
        setattr(function, attribute, getattr(original, attribute))
    function.__dict__.update(original.__dict__)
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
