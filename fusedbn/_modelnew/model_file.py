"""Turns a KernelBench problem's text into its ModelNew's: the same class, with a written forward."""

import ast
import copy
import inspect
import re
import symtable
import textwrap
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from fusedbn._assumptions import digest_of
from fusedbn._modelnew.export.reach import Weights
from fusedbn._modelnew.forward import Forward, write_forward
from fusedbn._modelnew.spelling import is_literal, literal
from fusedbn._modelnew.tracer import CaptureError

_WIDTH = 110
_SUMMARY = '"""A ModelNew for KernelBench: the constructor of its Model, and a forward of fused calls."""'
_IMPORTS = {
    "operator": "import operator",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "fused": "from fusedbn import fused",
}
_MEANINGS = {"operator": "operator", "torch": "torch", "F": "torch.nn.functional"}
_INHERITED_CONSTRUCTOR = "def __init__(self, *args, **kwargs):\n    super().__init__(*args, **kwargs)"


def without_values(make: Callable[[], Any]) -> Any:
    """On the meta device, which allocates nothing, unless the code needs values."""
    with torch.random.fork_rng(devices=()):
        try:
            with torch.device("meta"):
                return make()
        except (RuntimeError, NotImplementedError, TypeError):
            return make()


def write_model(problem: ModuleType, text: str, cuda_graph: bool = False) -> tuple[str, Weights]:
    """`problem` is the module that `text` has been run in. The text that it gives imports fusedbn."""
    model: nn.Module = without_values(lambda: problem.Model(*problem.get_init_inputs()))
    inputs = without_values(problem.get_inputs)
    tree = ast.parse(text)
    definition = _model_class(tree, problem)
    original: Any = _method(definition, "forward")
    if original.decorator_list:
        raise CaptureError(f"{problem.__file__}:{original.decorator_list[0].lineno}: forward has a decorator")
    arguments = [node.arg for node in ast.walk(original.args) if isinstance(node, ast.arg)]
    positional = [node.arg for node in [*original.args.posonlyargs, *original.args.args]]
    if positional[:1] != ["self"] or hasattr(model, "assumptions"):
        raise CaptureError(f"{problem.__file__}:{original.lineno}: the names self and assumptions are needed")
    mentioned = {node.id for node in ast.walk(original) if isinstance(node, ast.Name)}
    names = list(dict.fromkeys([*positional[1:], *arguments]))
    # An argument such as `fn=forward_fn` is followed into, and must then keep its default.
    defaults = dict(zip(positional[::-1], original.args.defaults[::-1], strict=False))
    parameters = list(inspect.signature(model.forward).parameters.values())[len(inputs) :]
    fixed = [
        p.name for p in parameters if isinstance(defaults.get(p.name), ast.Name) and not is_literal(p.default)
    ]
    unused = {*arguments} - mentioned
    forward = write_forward(model, inputs, names, {*unused, *fixed}, cuda_graph)
    conditions = [f"{name} is {ast.unparse(defaults[name])}" for name in fixed]
    forward.statements[:0] = [f"fused.require({condition}, {literal(condition)})" for condition in conditions]
    body = "\n".join([*forward.statements, literal(forward.settings)])
    for name in (name for name in _IMPORTS if re.search(rf"(?<![\w.]){name}\.", f"fused. {body}")):
        if name not in vars(problem):
            forward.imports.add(_IMPORTS[name])
        elif getattr(vars(problem)[name], "__name__", "") != _MEANINGS.get(name):
            raise CaptureError(f"{problem.__file__}: the written forward needs the name {name}; rename yours")
    original.decorator_list = [ast.parse("fused.cuda_graph", mode="eval").body] * cuda_graph
    return _assembled(tree, definition, forward, digest_of(model)), forward.weights


def _model_class(tree: ast.Module, problem: ModuleType) -> ast.ClassDef:
    """The definition of Model. Where it is another class's name, or inherits its forward, it is completed."""
    for place, node in reversed(list(enumerate(tree.body))):
        match node:
            case ast.ClassDef(name="Model"):
                definition = node
                break
            case ast.Assign(targets=[ast.Name(id="Model")], value=base):
                definition = tree.body[place] = ast.parse(f"class Model({ast.unparse(base)}): ...").body[0]  # type: ignore[assignment]
                definition.body.clear()
                break
    else:
        raise CaptureError(f"{problem.__file__}: it must define a class Model")
    if _method(definition, "forward") is None:
        definition.body.append(_inherited_forward(tree, problem))
    return definition


def _inherited_forward(tree: ast.Module, problem: ModuleType) -> ast.stmt:
    code = inspect.unwrap(problem.Model.forward).__code__
    own = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    for node in own if code.co_filename == problem.__file__ else ():
        if min([node.lineno, *(part.lineno for part in node.decorator_list)]) == code.co_firstlineno:
            return copy.deepcopy(node)
    parameters = inspect.signature(problem.Model.forward).parameters.values()
    if any(p.default is not p.empty or p.kind != p.POSITIONAL_OR_KEYWORD for p in parameters):
        raise CaptureError(f"{problem.__file__}: Model needs a forward of its own, with plain arguments")
    names = ", ".join(p.name for p in parameters)
    return ast.parse(f"def forward({names}): {names}").body[0]


def _method(model: ast.ClassDef, name: str) -> ast.FunctionDef | None:
    return next((n for n in reversed(model.body) if isinstance(n, ast.FunctionDef) and n.name == name), None)


def _assembled(tree: ast.Module, model: ast.ClassDef, forward: Forward, structure: str) -> str:
    model.name = "ModelNew"
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id == "Model":
            node.id = model.name
    if _method(model, "__init__") is None:
        model.body[:0] = ast.parse(_INHERITED_CONSTRUCTOR).body
    given = ", ".join(["self", literal(structure), *[literal(forward.settings)] * bool(forward.settings)])
    additions = {
        "__init__": [f"self.assumptions = fused.Assumptions({given})"],
        "forward": ["self.assumptions.check(self)", *forward.statements],
    }
    for name in additions:  # Markers, since unparsing would undo the statements' layout.
        method: Any = _method(model, name)
        method.body = [*method.body * (name == "__init__"), *ast.parse(f"_written_{name}_").body]
    kept = _needed(tree.body)
    first = next(i for i, node in enumerate(kept) if not isinstance(node, ast.Import | ast.ImportFrom))
    own = sorted(forward.imports, key=lambda line: (line.startswith("from"), line))
    text = f"{_SUMMARY}\n\n" + "\n".join([*map(ast.unparse, kept[:first]), *own]) + "\n"
    for before, node in zip([kept[first - 1], *kept[first:]], kept[first:], strict=False):
        follows_alike = isinstance(before, ast.Assign) and isinstance(node, ast.Assign)
        text += "\n\n" * (not follows_alike) + ast.unparse(node) + "\n"
    for name, statements in additions.items():
        lines = [part for line in "\n".join(statements).split("\n") for part in _wrapped(line)]
        text = text.replace(f"        _written_{name}_", textwrap.indent("\n".join(lines), " " * 8))
    return text


def _needed(body: list[ast.stmt]) -> list[ast.stmt]:
    """Without the problem's docstring, inputs and sizes."""
    kept: list[ast.stmt] = []

    def names(node: ast.AST, context: type) -> set[str]:
        return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}

    for node in body:
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not is_text and getattr(node, "name", "") not in ("get_inputs", "get_init_inputs"):
            kept.append(node)
    while True:
        used = set(_globals_read(symtable.symtable(ast.unparse(ast.Module(kept, [])), "model", "exec")))
        assignments = [node for node in kept if isinstance(node, ast.Assign)]
        plain = [node for node in assignments if not any(names(target, ast.Load) for target in node.targets)]
        unused = [node for node in plain if not names(node, ast.Store) & used]
        if not unused:
            return kept
        kept = [node for node in kept if node not in unused]


def _globals_read(scope: symtable.SymbolTable) -> Iterator[str]:
    for symbol in scope.get_symbols():
        if symbol.is_referenced() and (symbol.is_global() or not isinstance(scope, symtable.Function)):
            yield symbol.get_name()
    for inner in scope.get_children():
        yield from _globals_read(inner)


def _wrapped(line: str, room: int = _WIDTH - 8) -> Iterator[str]:
    """A long line is broken inside its last brackets, and if need be after each of their commas."""
    indent = line[: len(line) - len(line.lstrip())]
    depth, quote, opening, commas = 0, "", 0, list[int]()
    for place, character in enumerate(line):
        if quote or character in "\"'":
            quote = "" if character == quote and line[place - 1] != "\\" else quote or character
        elif character in "([{":
            opening, commas = (place, []) if depth == 0 else (opening, commas)
            depth += 1
        elif character in ")]}":
            depth -= 1
        elif character == "," and depth == 1:
            commas.append(place)
    closing = len(line.rstrip(",")) - 1
    if len(line) <= room or line[closing] not in ")]}" or not commas:
        yield line
        return
    yield line[: opening + 1]
    if len(whole := f"{indent}    {line[opening + 1 : closing]}") <= room:
        yield whole
    else:
        for start, end in zip([opening, *commas], [*commas, closing], strict=True):
            if item := line[start + 1 : end].strip():
                yield from _wrapped(f"{indent}    {item},", room)
    yield indent + line[closing:]
